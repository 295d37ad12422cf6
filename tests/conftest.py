import jax

# Implicit broadcasting between ranks hides shape faults, and users may have it switched off.
jax.config.update("jax_numpy_rank_promotion", "raise")
# For the sharding tests. Everything else runs on the first device.
jax.config.update("jax_num_cpu_devices", 8)
