import gc
import os

import hypothesis
import jax
import pytest

# Implicit broadcasting between ranks hides shape faults, and users may have it switched off.
jax.config.update("jax_numpy_rank_promotion", "raise")
# Tolerances here are the CPU's, and parallel workers cannot share an accelerator's memory.
if "JAX_PLATFORMS" not in os.environ:
    jax.config.update("jax_platforms", "cpu")
# For the sharding tests. Everything else runs on the first device.
jax.config.update("jax_num_cpu_devices", 8)

# Most tests compile much and compute little, and this halves their time.
jax.config.update("jax_disable_most_optimizations", True)

# Tracing makes millions of short-lived objects, and Python would search them for cycles too often.
gc.set_threshold(100_000, 20, 100)

# The same examples on every run. The first one compiles, so none can have a deadline.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40
)
hypothesis.settings.register_profile("thorough", database=None, deadline=None, max_examples=2000)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _freeze_survivors():
    """JAX's leak check collects garbage after each trace, which would scan all earlier tests'."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def optimized():
    """The machine code that users get, for tests that its rounding or its speed could change."""
    # The setting is no part of a compilation's key, so tests would otherwise depend on their order.
    jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
    jax.clear_caches()
