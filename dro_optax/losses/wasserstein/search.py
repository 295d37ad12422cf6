"""Finds the worst transport plan, by offering it ever better moves."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from dro_optax._common.arrays import argmax, length_and_direction, safe_divisor
from dro_optax.losses.search.ascent import FULL_STRIDE, Ascent
from dro_optax.losses.search.growth import FAR, RATE_ROUNDING, growth
from dro_optax.losses.search.noise import random_directions
from dro_optax.losses.wasserstein.local_search import (
    is_on_ridges,
    refine,
    score,
    select,
    start_candidates,
    try_lengths,
    with_best,
)
from dro_optax.losses.wasserstein.moved_loss import MovedLoss
from dro_optax.losses.wasserstein.restarts import KEPT, alternate, random_phase
from dro_optax.losses.wasserstein.transport import Moves, Plan, Pricing, choose, join, pick

DEFAULT_ROUNDS = 12
_GROWTH_STEPS = 6
_FIRST_PROBES = [0, 3, -3, 300, -300]  # where a gradient is sought, in sizes of the data
_NEAR_LENGTHS = np.append(3.0 ** np.arange(-4, 0), 2.0 ** np.arange(7))  # in units
_SHORT_LENGTHS = 4  # how many of those are shorter than a unit
_FAR_LENGTHS = 3  # how many more lead from those to the farthest
_RISE = 1.1  # in gain per length from one length to the next, more than rounding explains
_LINE_POINTS = 8  # lengths at which a line across the adversarial ball is tried
_SECANT = 0.8  # past an overflow, the loss goes on along its secant over this last share of the way
_MORE_STEPS_ON_RIDGES = 3  # for each one taken
_LONGEST = 1e15  # in units; its square must not overflow


class Found(NamedTuple):
    plan: Plan
    candidates: Ascent
    reach: Array  # [rows, 1]: beyond this, the loss is extrapolated
    is_infinite: Array


def extrapolated_losses(moved: MovedLoss, moves: Array, reach: Array) -> Array:
    """The losses at moves, some of which may go past the length `reach` at which it overflows."""
    stretch = stop_gradient(jnp.maximum(moved.norm.length(moves) / reach, 1))
    shares = jnp.hstack([1 / stretch, jnp.where(stretch > 1, _SECANT, 1) / stretch])
    ends, inside = jnp.split(moved.losses(shares[..., None] * jnp.hstack([moves, moves])), 2, 1)
    rise = jnp.where(stretch > 1, ends, 0) - jnp.where(stretch > 1, inside, 0)
    return ends + (stretch - 1) / (1 - _SECANT) * rise


def _extent(moved: MovedLoss) -> Array:
    """The size of the data and of the box, in units of the scale."""
    corners = [jnp.where(jnp.isfinite(corner), corner, 0) for corner in moved.bounds or ()]
    sizes = [jnp.where(moved.scale > 0, jnp.abs(each), 0) for each in (moved.x, *corners)]
    largest = jnp.stack([moved.rows.max(size / safe_divisor(moved.scale)) for size in sizes]).max()
    return safe_divisor(largest)


def _unit(slope: Array, extent: Array, p: Array, radius: Array, multiplier: Array | None) -> Array:
    """The length of a typical move; at a fixed λ, roughly that under a linear loss."""
    unit = radius
    if multiplier is not None:
        linear = Pricing(p, jnp.ones_like(p), multiplier).best_length(slope)
        unit = jnp.where((p > 1) & (multiplier > 0), linear, 0)
    return jnp.where(unit > 0, unit, extent / 30)


def _first_aims(moved: MovedLoss, random: Array, size: Array) -> tuple[Array, Array]:
    """The slope at each row, and aims [rows, 2, width] along and against the nearest gradient."""
    probes = _FIRST_PROBES if moved.is_differentiable else _FIRST_PROBES[:1]
    distances = size * random.shape[-1] ** 0.5 * jnp.array([probes], random.dtype)
    gradients = moved.at_points(moved.x + moved.scale * distances[..., None] * random[:, None])[1]
    slopes, headings = length_and_direction(jnp.hstack([gradients, random[:, None]]))
    aim = FULL_STRIDE * moved.norm.steepest(pick(headings, argmax(jnp.sign(slopes))[:, None]))
    return slopes[:, 0], jnp.hstack([aim, -aim])


def search(
    moved: MovedLoss,
    key: Array,
    p: Array,
    radius: Array,
    multiplier: Array | None,
    rounds: int,
    restarts: int,
) -> Found:
    rows, p, radius, multiplier = stop_gradient((moved.rows, p, radius, multiplier))
    growth_key, restart_key = jax.random.split(key)
    stay = Moves(*stop_gradient((jnp.zeros_like(moved.x), *[jnp.zeros_like(moved.at_data)] * 2)))
    extent, random = _extent(moved), random_directions(growth_key, rows, stay.move.shape[-1])
    slope, lines = _first_aims(moved, random, extent + radius)
    unit = _unit(rows.mean(slope), extent, p, radius, multiplier)
    size = jnp.minimum(extent + unit, _LONGEST / FAR * unit)

    def evaluate(moves: Array) -> tuple[Array, Array]:
        return moved.gains_and_gradients(size * moves)

    def project(aims: Array, lengths: Array) -> Array:
        return moved.project(aims, size * lengths) / size

    far = growth(evaluate, random, rows, p, _GROWTH_STEPS, project, moved.norm.steepest)
    reach = size * far.reach[:, None]
    moved = dataclasses.replace(moved, reach=jnp.minimum(reach, FAR * size))

    # At p = 1 the worst case may send ever less mass ever farther; these moves stand for that.
    farthest = stop_gradient(moved.project(far.aims, FAR * size * jnp.ones_like(far.aims[..., 0])))
    gains = stop_gradient(extrapolated_losses(moved, farthest, reach)) - moved.at_data
    best = argmax(jnp.where(jnp.isfinite(gains), gains, -jnp.inf))[:, None]
    standing = join(stay, pick(Moves(farthest, gains, moved.norm.length(farthest)), best))
    zero = jnp.zeros_like(unit)
    pricing = Pricing(p, unit, zero if multiplier is None else multiplier * unit**p)
    budget = pricing.cost(radius) if multiplier is None else None
    plan = Plan(pricing, join(stay, stay), zero, standing, rows, budget)

    aims = lines if moved.has_one_score else jnp.hstack([lines[:, :1], far.aims])
    candidates, plan = _first_candidates(moved, aims, plan, random_phase(key, unit))
    candidates, plan = alternate(moved, restart_key, candidates, plan, rounds, restarts)
    limit = jnp.inf if multiplier is None else RATE_ROUNDING * multiplier * size**p
    return Found(plan, candidates, reach, (far.rate == jnp.inf) | (far.rate > limit))


def _first_candidates(
    moved: MovedLoss, aims: Array, plan: Plan, phase: Array
) -> tuple[Ascent, Plan]:
    """Tries lengths of all sizes. A candidate starts at each aim's best, and one near the row."""
    unit, (size, count, _) = plan.pricing.unit, aims.shape
    near = unit * jnp.asarray(_NEAR_LENGTHS[None], unit.dtype) ** (1 - phase / 5)
    powers = jnp.asarray(np.arange(1, _FAR_LENGTHS + 1)[None] / (_FAR_LENGTHS + 1), unit.dtype)
    far = near[:, -1:] * (moved.reach / near[:, -1:]) ** powers
    lengths = jnp.minimum(jnp.hstack([jnp.tile(near, (size, 1)), far]), moved.reach)
    tried, places = try_lengths(moved, aims, jnp.stack([lengths] * count, 1)), lengths.shape[1]
    plan = plan.updated(tried)
    scores = plan.score(tried).reshape(size, count, places)
    nearest = argmax(scores[:, :1, :_SHORT_LENGTHS])
    # A far peak shows as a rise in gain per length, even where the slope near the row pays better.
    rates = (tried.gain / safe_divisor(tried.length)).reshape(scores.shape)
    is_peak = (rates > _RISE * jnp.roll(rates, 1, -1))[..., _SHORT_LENGTHS:]
    is_peak |= ~is_peak.any(-1, keepdims=True)
    choice = argmax(jnp.where(is_peak, scores[..., _SHORT_LENGTHS:], -jnp.inf)) + _SHORT_LENGTHS
    best = pick(tried, jnp.hstack([nearest, choice + places * jnp.arange(count)[None]]))
    candidates = start_candidates(
        jnp.hstack([aims[:, :1], aims]), jnp.where(best.length > 0, best.length, unit)
    )
    return select(with_best(candidates, best), plan.score(best), KEPT), plan


def find_peaks(moved: MovedLoss, key: Array, steps: int, restarts: int) -> Ascent:
    """Candidates at the highest points of each row's unit ball."""
    random = random_directions(key, moved.rows, moved.x.shape[-1])
    aims = _first_aims(moved, random, _extent(moved) + 1)[1]
    if not moved.is_differentiable:
        # Inside the ball the loss may be flat. The worst plan at p = 1 shows where it first rises.
        one = jnp.ones((), aims.dtype)
        aims = search(moved, key, one, one / 100, None, DEFAULT_ROUNDS, restarts).candidates.aim
        steps = 1
    # Each candidate starts from the highest of some points on its line, the last on the surface.
    places = _LINE_POINTS if moved.has_one_score else 1
    below = jnp.arange(places, dtype=aims.dtype) * (1 - random_phase(key, aims) / places) / places
    tried = try_lengths(moved, aims, jnp.ones_like(aims[..., :1]) - below[None, None])
    place = argmax(score(None, tried).reshape(*aims.shape[:2], places))
    best = pick(tried, place + places * jnp.arange(aims.shape[1])[None])
    candidates = start_candidates(choose(place > 0, best.move, aims), jnp.ones_like(moved.at_data))
    candidates = candidates._replace(stride=jnp.where(place > 0, 0.5 / places, candidates.stride))
    candidates = with_best(candidates, best._replace(length=candidates.notes.length))
    candidates = alternate(moved, key, candidates, None, steps, restarts)[0]
    if not (restarts and moved.is_differentiable) or moved.has_one_score:
        return candidates
    more = jnp.where(is_on_ridges(moved, candidates), _MORE_STEPS_ON_RIDGES * steps, 0)
    return refine(moved, candidates, more, None)[0]
