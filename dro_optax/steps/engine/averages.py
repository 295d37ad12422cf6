"""Debiased exponential averages, stored as their current value."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dro_optax._common.arrays import times


def newest_weight(decay: ArrayLike, count: jax.Array) -> jax.Array:
    """The weight of term number `count` in the average of the first `count`."""
    decay = jnp.asarray(decay, float)
    return (1 - decay) / (1 - decay ** count.astype(decay.dtype))


def average_variance(decay: ArrayLike, count: jax.Array) -> jax.Array:
    """The variance of an average of `count` independent terms of variance one."""
    decay = jnp.asarray(decay, float)
    return newest_weight(decay, count) * (1 + decay ** count.astype(decay.dtype)) / (1 + decay)


def blend(old: jax.Array, new: jax.Array, weight: ArrayLike) -> jax.Array:
    return times(1 - weight, old) + times(weight, new)
