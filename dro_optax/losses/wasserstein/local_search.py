"""Several candidates for each row, each on its way up to a local maximum of the row's loss.

Under a price on length, a candidate also tries a shorter and a longer move at every step.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from dro_optax._common.arrays import argmax
from dro_optax.losses.search.ascent import FULL_STRIDE, Ascent, Probe, ascend, start_ascent
from dro_optax.losses.wasserstein.moved_loss import MovedLoss
from dro_optax.losses.wasserstein.transport import Moves, Plan, Pricing, choose, pick

Prices = TypeVar("Prices", bound=Plan | Pricing | None)

_FIRST_SPREAD, _WIDEST_SPREAD = 0.5, 3.0
_STAYED, _WENT_ON, _TURNED = 0.35, 1.7, -0.5  # the spread's factors, by what the length did
_STAYED_ON_A_RIDGE = 0.7  # there a length pays only once the direction has caught up
_MOMENTUM = 0.7  # of the drift
_LEAST_DRIFT = 0.85  # as a share of one direction's length, where there is no ridge
_SAME_PEAK = 0.5  # moves closer than this, relative to their size, lead to one maximum


class Candidate(NamedTuple):
    """The notes of an `Ascent` with aims [rows, count, width]."""

    best: Moves
    length: Array  # of the next move
    drift: Array  # a running mean of the steepest directions
    spread: Array  # the log of the factor to the other lengths tried, signed by the last change


def start_candidates(aims: Array, lengths: Array, spread: float = _FIRST_SPREAD) -> Ascent:
    lengths = jnp.broadcast_to(lengths, aims.shape[:-1])
    unknown = Moves(jnp.zeros_like(aims), jnp.full_like(lengths, -jnp.inf), lengths)
    return start_ascent(
        aims, Candidate(unknown, lengths, jnp.zeros_like(aims), jnp.full_like(lengths, spread))
    )


def with_best(candidates: Ascent, best: Moves) -> Ascent:
    return candidates._replace(notes=candidates.notes._replace(best=best))


def score(prices: Plan | Pricing | None, moves: Moves) -> Array:
    if prices is None:
        return jnp.where(jnp.isnan(moves.gain), -jnp.inf, moves.gain)
    return prices.score(moves)


def try_lengths(moved: MovedLoss, aims: Array, lengths: Array) -> Moves:
    """The moves along aims [rows, count, width] at lengths [rows, count, each], side by side."""
    moves = moved.project(aims[:, :, None], lengths).reshape(len(aims), -1, aims.shape[-1])
    return Moves(moves, moved.gains(moves), moved.norm.length(moves))


def refine(
    moved: MovedLoss, candidates: Ascent, steps: Array | int, prices: Prices
) -> tuple[Ascent, Prices]:
    """Without prices, lengths stay as they are. A `Plan` takes up every move that is tried."""

    def probe(_: Array, ascent: Ascent) -> Probe:
        (best, length, drift, spread), prices = ascent.notes
        if prices is None:
            move = moved.project(ascent.aim, length)
            gain, gradient = moved.gains_and_gradients(move)
            taken = aimed = Moves(move, gain, length)
        else:
            factors = jnp.exp(spread[..., None] * jnp.array([[[0, -1, 1]]], spread.dtype))
            lengths = jnp.minimum(length[..., None] * factors, moved.reach[..., None])
            tried = try_lengths(moved, ascent.aim, lengths)
            prices = prices.updated(tried)
            stayed = jnp.where(_cancellation(moved, drift) > 0, _STAYED_ON_A_RIDGE, _STAYED)
            aimed, taken, length, spread = _choose_length(tried, prices, length, spread, stayed)
            gradient = moved.gains_and_gradients(taken.move)[1]
        record = score(prices, best)
        rounding = 8 * jnp.finfo(length.dtype).eps * jnp.abs(aimed.gain + moved.at_data)
        has_improved = score(prices, aimed._replace(gain=aimed.gain + rounding)) >= record
        best = choose(score(prices, taken) >= record, taken, best)
        # Short strides zigzag across a ridge, and the mean of their directions runs along it.
        direction = moved.norm.steepest(gradient)
        is_short = ~has_improved | (ascent.stride < FULL_STRIDE)
        drift = jnp.where(
            is_short[..., None], direction + _MOMENTUM * (drift - direction), direction
        )
        notes = Candidate(best, length, drift, spread), prices
        return Probe(taken.move / length[..., None], drift, has_improved, notes)

    start = candidates._replace(notes=(candidates.notes, prices))
    end = ascend(probe, start, steps, steepest=lambda drift: drift, shorten=_shorten)
    return end._replace(notes=end.notes[0]), end.notes[1]


def is_on_ridges(moved: MovedLoss, candidates: Ascent) -> Array:
    """Whether successive gradients cancel at the rows' best moves, as where concave pieces meet."""
    notes = pick(candidates.notes, argmax(candidates.notes.best.gain)[:, None])
    gains = jnp.where(notes.best.gain > 0, notes.best.gain, 0)[:, 0]
    return moved.rows.mean(gains * _cancellation(moved, notes.drift)[:, 0]) > 0


def _cancellation(moved: MovedLoss, drift: Array) -> Array:
    """Positive where the drift is so much shorter than one direction that it shows a ridge."""
    return jnp.sum((_LEAST_DRIFT * moved.norm.steepest(drift)) ** 2 - drift**2, -1)


def _shorten(stride: Array) -> Array:
    """17, 8, 5, 3.6, ...: long at first, since the mean direction on a ridge is short."""
    return 1 / (0.06 + 1.1 / stride)


@jax.jit
def _choose_length(
    tried: Moves, prices: Plan | Pricing, length: Array, spread: Array, stayed: Array
) -> tuple[Moves, Moves, Array, Array]:
    """Of each candidate's three moves the aimed and the best, and its next length and spread."""
    shape = (*length.shape, 3)
    choice = argmax(prices.score(tried).reshape(shape))
    gains = tried.gain.reshape(shape)
    # Where the loss is flat, go farther.
    choice = jnp.where((gains == 0).all(-1), jnp.where(spread > 0, 2, 1), choice)
    aimed, back, onward = (Moves(*(leaf[:, k::3] for leaf in tried)) for k in range(3))
    taken = choose(choice == 0, aimed, choose(choice == 1, back, onward))
    factor = jnp.where(choice == 0, stayed, jnp.where(choice == 2, _WENT_ON, _TURNED))
    spread = jnp.clip(factor.astype(spread.dtype) * spread, -_WIDEST_SPREAD, _WIDEST_SPREAD)
    return aimed, taken, jnp.where(taken.length > 0, taken.length, length), spread


def select(candidates: Ascent, scores: Array, count: int) -> Ascent:
    """The best few of each row that are on different peaks, the very best first."""
    moves, picks = candidates.notes.best.move, []
    sizes = jnp.linalg.norm(moves, axis=-1)
    for _ in range(count):
        picks.append(argmax(scores)[:, None])
        distances = jnp.linalg.norm(moves - pick(moves, picks[-1]), axis=-1)
        scores = jnp.where(distances <= _SAME_PEAK * sizes, -jnp.inf, scores)
    return pick(candidates, jnp.hstack(picks))
