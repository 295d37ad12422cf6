"""Searches from several starts, for a worst case that lies where no gradient at the row points."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dro_optax._common.arrays import argmax, length_and_direction, normalize_masses
from dro_optax.losses.batch.loops import repeat
from dro_optax.losses.search.ascent import FULL_STRIDE, Ascent, Probe, ascend, start_ascent, unit
from dro_optax.losses.search.gradient_search import Search
from dro_optax.losses.search.noise import Draws, substream
from dro_optax.losses.search.perturbed_loss import PerturbedLoss

# In standard deviations. Starts this far out favour other classes than the row's nearest rival,
# and the margin carries even a confident row across its decision boundary.
_START_SPREAD, _MARGIN = 3.0, 4.0
_STEPS_PER_ROUND = 3

_POPULATION = 8
_GENERATIONS_PER_ROUND = 128
_WIDEST_SPREAD = 32.0
_LEARNING_RATE = 0.3


def _pick(values: Array, scores: Array) -> Array:
    """Each row's [1, width] of values [rows, count, width] with the highest score."""
    best = argmax(jnp.where(jnp.isnan(scores), -jnp.inf, scores))
    is_best = jnp.arange(scores.shape[1])[None] == best[:, None]
    return jnp.where(is_best[..., None], values, 0).sum(1, keepdims=True)


def best_direction(
    perturbed: PerturbedLoss, key: Array, found: Search, starts: int, rounds: Array | int
) -> Array:
    """[rows, width]: the direction with the highest loss on a sphere beyond the typical shift.

    In each round, the best so far competes with fresh starts. A last step averages the winner's
    gradient over the kernel's noise. With no rounds, the direction stays the one `found`.
    """
    radius = _MARGIN + perturbed.batch.rows.mean(found.shift)
    last = _STEPS_PER_ROUND * rounds
    is_holder = (jnp.arange(starts) == 0)[None, :, None]

    def probe(step: Array, ascent: Ascent) -> Probe:
        noise = perturbed.draw_points(substream(key, 0, step), starts // 2)[0]
        noise, directions = jnp.hstack([noise, -noise]), unit(ascent.aim)
        is_start, is_last = step % _STEPS_PER_ROUND == 0, step == last
        directions = jnp.where(is_start, _pick(directions, ascent.notes), directions)
        is_fresh = is_start & ~is_last & ~is_holder
        points = radius * directions + jnp.where(is_last, noise, 0)
        losses, slopes = perturbed.losses_and_slopes(
            jnp.where(is_fresh, _START_SPREAD * noise, points)
        )
        slopes = jnp.where(is_last, slopes.mean(1, keepdims=True), slopes)
        # The old direction counts half as much as the new gradient.
        position = jnp.where(is_fresh, 0, FULL_STRIDE / 2 * directions)
        return Probe(position, slopes, jnp.ones_like(losses, bool), losses)

    aims = jnp.repeat(found.direction[:, None], starts, 1)
    start = start_ascent(aims, jnp.zeros_like(aims[..., 0]))
    ascent = ascend(probe, start, jnp.where(rounds > 0, last + 1, 0))
    return jnp.where(rounds > 0, unit(_pick(ascent.aim, ascent.notes)[:, 0]), found.direction)


class _Evolution(NamedTuple):
    centre: Array  # [rows, width]; zero until a higher loss than the row's is met
    total: Array  # of the later centres
    baseline: Array  # [rows], the loss at the row


def nearest_rise(perturbed: PerturbedLoss, key: Array, budget: Array, rounds: Array | int) -> Array:
    """[rows, width]: where the loss gains most for the nats spent, found without a gradient.

    Ever wider draws look for any gain. An evolution strategy then follows the best two of each
    generation. The result is zero for a row that meets no gain, and for all with no rounds.
    """
    batch, generations = perturbed.batch, _GENERATIONS_PER_ROUND * rounds

    def evolve(step: Array, state: _Evolution) -> _Evolution:
        noise = perturbed.draw_points(substream(key, 0, step), _POPULATION // 2)[0]
        progress = step.astype(batch.dtype) / jnp.asarray(generations).astype(batch.dtype)
        points = _offspring(state.centre, noise, progress)
        return _select(state, points, perturbed.losses(Draws(points)), budget, progress)

    zeros = jnp.zeros_like(batch.rows.weights, shape=(batch.size, batch.width))
    centre, total, _ = repeat(evolve, generations, _Evolution(zeros, zeros, zeros[:, 0]))
    direction = unit(total)
    return direction * jnp.sum(direction * centre, -1, keepdims=True)


@jax.jit
def _offspring(centre: Array, noise: Array, progress: Array) -> Array:
    distance = length_and_direction(centre)[0][:, None, None]
    searching = jnp.where(progress > 0, _WIDEST_SPREAD ** jnp.minimum(3 * progress, 1), 0)
    # In the last quarter the spread shrinks, which brings the centre to the edge of an event.
    following = distance / (1 + noise.shape[-1] ** 0.5) * jnp.clip(4 - 4 * progress, 0.1, 1)
    spread = jnp.where(distance > 0, following, searching)
    return centre[:, None] + spread * jnp.hstack([noise, -noise])


@jax.jit
def _select(
    state: _Evolution, points: Array, losses: Array, budget: Array, progress: Array
) -> _Evolution:
    baseline = jnp.where(progress > 0, state.baseline, losses[:, 0])
    scores = (losses - baseline[:, None]) / (1 + budget + jnp.sum(points**2, -1) / 2)
    ranks = jnp.sum(scores[:, None] > scores[..., None], -1)
    is_new = ~state.centre.any(-1, keepdims=True)
    is_parent = (scores > 0) & (ranks < jnp.where(is_new, 1, 2))
    shares = normalize_masses(is_parent.astype(points.dtype))
    move = jnp.sum(shares[..., None] * (points - state.centre[:, None]), 1)
    centre = state.centre + jnp.where(is_new, move, _LEARNING_RATE * move)
    return _Evolution(centre, state.total + jnp.where(progress > 0.4, centre, 0), baseline)
