import jax

# Implicit broadcasting between ranks hides shape faults, and users may have it switched off.
jax.config.update("jax_numpy_rank_promotion", "raise")
