"""Optax transformations that take each update as a robust decision."""
