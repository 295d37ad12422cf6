import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _compile_quickly():
    """These tests compile much and compute little."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
