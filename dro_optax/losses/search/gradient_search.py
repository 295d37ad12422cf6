"""Finds the direction in which each row's loss changes, from a few input gradients."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dro_optax._common.arrays import length_and_direction
from dro_optax.losses.batch.rows import Rows
from dro_optax.losses.dual import Dual, gaussian_temperature
from dro_optax.losses.search.ascent import Ascent, Probe, ascend, evaluator, start_ascent, unit
from dro_optax.losses.search.growth import RATE_ROUNDING, growth
from dro_optax.losses.search.noise import Draws, components, expand
from dro_optax.losses.search.perturbed_loss import PerturbedLoss

_PAIRS = 2
_GROWTH_STEPS = 12


class Search(NamedTuple):
    direction: Array  # [rows, width]
    evidence: Array  # [rows], the sum of the gradients' lengths; zero until one is seen
    slope: Array  # [rows], the first seen
    shift: Array  # [rows], how far the row would move if its loss were linear
    turn: Array  # [rows], the squared sine between the last gradient and the direction before it
    steepening: Array  # [rows], the log of the last slope over the first


def draws_to_search(steps: int) -> int:
    """How many leading draws of each row `search` uses up."""
    return 1 + steps * _PAIRS


def search(perturbed: PerturbedLoss, noise: Draws, rows: Rows, dual: Dual, steps: int) -> Search:
    def probe(step: Array, ascent: Ascent) -> Probe:
        found = Search(unit(ascent.aim), *ascent.notes)
        return _observe(found, perturbed.slopes(*_draws(noise, found, step)), rows, dual)

    ascent = ascend(probe, _start(noise, rows), steps)
    return Search(unit(ascent.aim), *ascent.notes)


def critical_temperature(perturbed: PerturbedLoss, start: Array) -> Array:
    """The loss's greatest curvature far out in the noise. Below it, the true dual is infinite.

    It is itself infinite if the loss grows faster than a quadratic there. The search for
    that curvature begins along the directions `start`.
    """
    evaluate = evaluator(lambda noise: perturbed.losses(Draws(noise)), start[:, None])
    return 2 * growth(evaluate, start, perturbed.batch.rows, 2, _GROWTH_STEPS).rate


def is_finite(critical: Array, temperature: Array, is_solved: bool) -> Array:
    """A solved temperature can always rise to a finite critical one; a fixed one cannot."""
    return (critical <= RATE_ROUNDING * temperature) | (is_solved & (critical < jnp.inf))


@jax.jit
def borrow_direction(direction: Array, evidence: Array, rows: Rows) -> Array:
    """A row whose loss looks flat all around is most likely to change where another's does."""
    is_lost = (evidence == 0) & (rows.max(evidence) > 0)
    return jnp.where(is_lost[:, None], rows.best(direction, evidence)[None], direction)


@jax.jit
def _start(noise: Draws, rows: Rows) -> Ascent:
    random, zeros = expand(noise.columns(0, 1), rows.weights)[:, 0], jnp.zeros_like(rows.weights)
    return start_ascent(random, (zeros,) * 5)


@jax.jit
def _draws(noise: Draws, found: Search, step: Array) -> tuple[Draws, Array]:
    """Mirrored points around the present guess, and the weights that average their gradients."""
    plain = noise.columns(1 + step * _PAIRS, _PAIRS)
    assert plain.sets is not None
    dtype, width = plain.sets.dtype, plain.sets.shape[-1]
    near = found.shift[:, None] + jnp.array([[0.4, 1.3, -0.4, -1.3]], dtype)
    # Without a gradient the direction is random, so it takes √width times as far to find one.
    far = width**0.5 * (4 + found.shift[:, None]) * jnp.array([[1, 10, -1, -10]], dtype)
    positions = jnp.where((step == 0) | (found.evidence[:, None] > 0), near, far)
    lengthwise = components(plain, found.direction)[0]
    steps = positions - jnp.hstack([lengthwise, -lengthwise])
    # Slightly uneven, so that opposite gradients at the bottom of a bowl do not cancel.
    mix = jnp.array([0.251, 0.252, 0.249, 0.248], dtype)
    return Draws(jnp.hstack([plain.sets, -plain.sets]), plain.signs, found.direction, steps), mix


@jax.jit
def _observe(found: Search, gradient: Array, rows: Rows, dual: Dual) -> Probe:
    (slope, heading), is_first = length_and_direction(gradient), found.evidence == 0
    evidence, is_compared = found.evidence + slope, (found.slope > 0) & (slope > 0)
    turn = jnp.where(is_compared, 1 - jnp.sum(heading * found.direction, -1) ** 2, 0)
    before, after = (jnp.log(jnp.where(is_compared, each, 1)) for each in (found.slope, slope))
    # Far out, a curved loss is steep; only the first slope, at the row, predicts the shift.
    slope = jnp.where(rows.max(found.slope) > 0, found.slope, slope)
    typical = gaussian_temperature(slope, rows, jnp.full((), 0.5, slope.dtype))
    if dual.temperature is None:
        shift = jnp.sqrt(2 * dual.budget) * jnp.where(slope > typical, slope / typical, 1)
    else:
        shift = jnp.where(typical > 0, jnp.maximum(slope, typical) / dual.temperature, 0)
    # The gradients are noisy, so all after the first are averaged in by ever shorter strides.
    position = jnp.where(is_first[:, None], 0, found.direction)
    notes = evidence, slope, jnp.minimum(shift, 1e6), turn, after - before
    return Probe(position, gradient, is_first, notes)
