"""Debiased exponential averages, stored as their current value."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dro_optax._common.arrays import promoting, times

# A decay of 0.996 leaves less than float32's rounding after this many steps.
_REMEMBERED_STEPS = 4096


def newest_weight(decay: ArrayLike, count: jax.Array) -> jax.Array:
    """The weight of term number `count` in the average of the first `count`."""
    decay = jnp.asarray(decay, float)
    return (1 - decay) / (1 - decay ** count.astype(decay.dtype))


def average_variance(decay: ArrayLike, count: jax.Array) -> jax.Array:
    """The variance of an average of `count` independent terms of variance one."""
    decay = jnp.asarray(decay, float)
    return newest_weight(decay, count) * (1 + decay ** count.astype(decay.dtype)) / (1 + decay)


@promoting
def equivalent_steps(schedule: Callable[[jax.Array], ArrayLike], count: jax.Array) -> jax.Array:
    """The n with βⁿ = β₀·β₁···β, where β = schedule(count). It debiases a varying decay.

    The product is formed anew, so that a run can change to a schedule with the state that it has.
    Steps too old to be remembered count as the oldest that is.
    """
    steps = count - jnp.arange(_REMEMBERED_STEPS, dtype=count.dtype)
    decays = jax.vmap(lambda step: jnp.asarray(schedule(step), float))(jnp.maximum(steps, 0))
    logs = jnp.log(jnp.maximum(decays, jnp.finfo(decays.dtype).tiny))
    total = jnp.sum(logs, where=steps >= 0) + jnp.maximum(steps[-1], 0) * logs[-1]
    return total / logs[0]


def blend(old: jax.Array, new: jax.Array, weight: ArrayLike) -> jax.Array:
    return times(1 - weight, old) + times(weight, new)
