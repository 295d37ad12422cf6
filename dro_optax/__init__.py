"""Distributionally robust optimizer steps and losses for JAX and Optax."""
