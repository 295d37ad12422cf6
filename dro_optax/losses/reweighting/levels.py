"""Follows the dual variables of CVaR and of the divergence balls, by stochastic Newton steps.

Each dual is a + E g(loss − a). The slope of g is the worst case's density ratio, and the best
level a is the one at which that ratio has a mean of one.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from dro_optax.losses.dual import Dual, budget_price
from dro_optax.losses.reweighting.entries import Entries
from dro_optax.losses.reweighting.state import Step, zero

_COLDEST = 3e-3  # the least λ, over the losses' distance from the level; below it λ regrows slowly


class Level(NamedTuple):
    """The dual variables, and the running means that scale their steps."""

    level: Array
    remainder: Array  # of the moves, which are lost in rounding where the level is large
    scale: Array  # λ; for CVaR, the mean excess of the tail
    distance: Array  # of the losses from the level; zero until two of them differ
    mean_ratio: Array


def fresh_level() -> Level:
    return Level(*(zero() for _ in Level._fields))


def move_level(
    old: Level,
    entries: Entries,
    step: Step,
    mean_ratio: Array,
    scale: Array,
    spread_to_scale: Array,
) -> Level:
    """The next variables, given the batch's mean ratio and the next scale."""
    losses = stop_gradient(entries.losses)
    mean = losses[0] + entries.mean(losses - losses[0])
    distance = entries.mean(jnp.abs(losses - jnp.where(step.is_first, mean, old.level)))
    start = Level(
        mean, jnp.zeros_like(mean), spread_to_scale * distance, distance, jnp.ones_like(mean)
    )

    distance = old.distance + step.size * (distance - old.distance)
    running_ratio = old.mean_ratio + step.size * (mean_ratio - old.mean_ratio)
    # Above all the losses there is no gradient and no curvature, so the distance sets the pace.
    reach = (
        old.scale / jnp.maximum(running_ratio, 1)
        + distance * jnp.maximum(1 - running_ratio, 0) ** 2
    )
    move = old.remainder + step.size * reach * (mean_ratio - 1)
    move = jnp.clip(
        move, jnp.minimum(losses.min() - old.level, 0), jnp.maximum(losses.max() - old.level, 0)
    )
    level = old.level + move
    moved = Level(level, move - (level - old.level), scale, distance, running_ratio)
    return Level(*(jnp.where(old.distance > 0, a, b) for a, b in zip(moved, start, strict=True)))


def track_divergence(
    conjugate: Callable[[Array], tuple[Array, Array]],
    dual: Dual,
    old: Level,
    entries: Entries,
    step: Step,
) -> tuple[Array, Level]:
    """For the ball E f(ratio) ≤ radius, whose dual is a + λ·radius + λ·E f*((loss − a)/λ).

    `conjugate` gives f* and its slope.
    """
    radius, gaps = dual.budget, entries.losses - old.level
    multiplier = old.scale if dual.temperature is None else dual.temperature
    multiplier = jnp.maximum(multiplier, _COLDEST * old.distance)
    is_plain = (old.distance == 0) | (
        radius == 0 if dual.temperature is None else jnp.isinf(multiplier)
    )
    multiplier = jnp.where(is_plain, 1, multiplier)
    scores = jnp.where(is_plain, 0, gaps) / multiplier
    conjugates, ratios = conjugate(scores)
    premium = budget_price(radius, multiplier) + multiplier * entries.mean(conjugates)
    value = old.level + jnp.where(is_plain, entries.mean(gaps), premium)

    budget = jnp.where(radius > 0, radius, 1)
    if dual.temperature is None:  # a small divergence falls as 1/λ²
        divergence = entries.mean(scores * ratios - conjugates)
        multiplier *= jnp.sqrt(1 + step.size * (divergence / budget - 1))
    return value, move_level(
        old, entries, step, entries.mean(ratios), multiplier, (2 * budget) ** -0.5
    )
