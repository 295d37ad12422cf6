"""Two ways to find the log temperature at which a falling divergence meets its budget."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dro_optax.losses.batch.loops import repeat_while

# Maps log T to the divergence, and to minus its derivative.
Divergence = Callable[[Array], tuple[Array, Array]]

_MAX_NEWTON_STEPS = 64
_LONGEST_LOG_STEP = 4.0
_LEAST_SHRINKAGE = 0.7  # a step back that is longer than this share of the last one is a cycle
_GRID_CELLS = 32


class _Newton(NamedTuple):
    log_t: Array
    low: Array
    high: Array
    last_step: Array
    steps: Array


def by_newton(
    divergence: Divergence, budget: Array, start: Array, low: Array, high: Array
) -> Array:
    """Newton's method on the log divergence, in a shrinking bracket. It does the least work."""
    eps = jnp.finfo(start.dtype).eps

    def improve(state: _Newton) -> _Newton:
        log_t, low, high, last_step, steps = state
        found, variance = divergence(log_t)
        too_cold = found > budget
        low, high = jnp.where(too_cold, log_t, low), jnp.where(too_cold, high, log_t)
        miss = jnp.log(found / budget)
        step = miss * found / variance
        step = jnp.where(jnp.isnan(step), -jnp.inf, step)
        newton = log_t + jnp.clip(step, -_LONGEST_LOG_STEP, _LONGEST_LOG_STEP)
        is_cycling = (step * last_step < 0) & (
            jnp.abs(step) > _LEAST_SHRINKAGE * jnp.abs(last_step)
        )
        is_inside = (low <= newton) & (newton <= high) & ~is_cycling
        following = jnp.where(is_inside, newton, (low + high) / 2)
        # Newton's method squares the miss, so there is no need to check a step from this close.
        is_last = is_inside & (jnp.abs(miss) < 10 * eps**0.5) & (jnp.abs(step) < 10 * eps**0.5)
        return _Newton(following, low, high, jnp.where(is_last, 0, following - log_t), steps + 1)

    def is_moving(state: _Newton) -> Array:
        return (jnp.abs(state.last_step) > 100 * eps) & (state.steps < _MAX_NEWTON_STEPS)

    first_step = jnp.where(_is_unresolvable(budget), 0, jnp.inf).astype(start.dtype)
    return repeat_while(
        is_moving, improve, _Newton(start, low, high, first_step, jnp.array(0))
    ).log_t


def by_grids(divergence: Divergence, budget: Array, start: Array, low: Array, high: Array) -> Array:
    """Nested grids, each in one pass. An accelerator then never waits for the host's verdict."""
    eps = float(jnp.finfo(start.dtype).eps)
    # The last cell is interpolated, which squares its width. The first spans 4·log(1/eps).
    passes = math.ceil(math.log(-4 * math.log(eps) / (10 * eps**0.5), _GRID_CELLS))
    points = jnp.arange(_GRID_CELLS + 1, dtype=start.dtype)
    width = high - low
    for _ in range(passes):
        width /= _GRID_CELLS
        found = jax.vmap(divergence)(low + width * points)[0]
        cell = jnp.sum(found[1:-1] > budget)
        low += width * cell.astype(low.dtype)
    excess, fall = found[cell] - budget, found[cell] - found[cell + 1]
    share = jnp.where(excess <= 0, 0, jnp.where(excess < fall, excess / fall, 1))
    return jnp.where(_is_unresolvable(budget), start, low + width * share)


def _is_unresolvable(budget: Array) -> Array:
    """Such a small divergence drowns in rounding, but there the start is already accurate."""
    return budget < 100 * jnp.finfo(budget.dtype).eps ** 1.5
