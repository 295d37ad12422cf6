"""Tells how fast a loss grows far away, which decides whether a risk is finite. No sample can."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dro_optax.losses.batch.loops import repeat
from dro_optax.losses.batch.rows import Rows
from dro_optax.losses.search.ascent import (
    FULL_STRIDE,
    Ascent,
    Evaluate,
    Probe,
    ascend,
    start_ascent,
    unit,
)

FAR = 1e4  # in the caller's units: where the steepest direction is sought
RATE_ROUNDING = 1.0001  # a rate within this factor of a fixed price does not beat it
_FARTHEST = 1e7  # where growth is judged, so far out that no kink of the loss is near
_FRACTIONS = np.array([1 / 8, 1 / 4, 1 / 2, 1])  # of that length; one kink steepens only once
_RETREAT = 30.0  # the factor by which a search comes back from an overflow
_BISECTIONS, _LEAST_EDGE = 12, 1e-12  # find the edge of an overflow to within 1%
# Rates that differ by less than this are the same but for rounding, even in bfloat16.
_SAME_RATE = 1.125
# exp overflows with the loss above this, even in float16; log(1 + exp) with the loss under 1e3.
_HUGE = 1e4


class Growth(NamedTuple):
    rate: Array  # the limit of gain over length^p: 0 for slower growth, infinity for faster
    aims: Array  # [rows, 2, width]: the steepest directions found
    reach: Array  # [rows]: a length within which the loss and its gradient do not overflow


class _Bracket(NamedTuple):
    finite: Array  # a length at which the loss is finite
    beyond: Array  # a longer one at which it is not; the same if there is none
    loss: Array  # beyond: +inf, or another value that is not finite
    steepness: Array  # beyond: the gradient's largest entry, which an overflow leaves NaN


def growth(
    evaluate: Evaluate,
    start: Array,
    rows: Rows,
    p: ArrayLike,
    steps: int,
    project: Callable[[Array, Array], Array] = lambda aims, lengths: (
        lengths[..., None] * unit(aims)
    ),
    steepest: Callable[[Array], Array] = unit,
) -> Growth:
    """Climbs from the directions ±`start` [rows, width], and compares the gains with length^p.

    `evaluate` gives the losses and gradients at moves [rows, count, width], in units of the data's
    size or more. `project(aims, lengths)` gives moves in the caller's norm.
    """

    def outermost(aims: Array) -> Array:
        return FULL_STRIDE * unit(aims)

    def probe(_: Array, ascent: Ascent) -> Probe:
        lengths, last = ascent.notes
        moves = project(outermost(ascent.aim), lengths)
        losses, gradients = evaluate(moves)
        is_finite = jnp.isfinite(losses) & jnp.isfinite(gradients).all(-1)
        notes = jnp.where(is_finite, lengths, lengths / _RETREAT), losses
        gradients = jnp.where(is_finite[..., None], gradients, 0)
        has_improved = ~(is_finite & jnp.isfinite(last)) | (losses > last)
        return Probe(moves / lengths[..., None], gradients, has_improved, notes)

    starts = jnp.stack([start, -start], 1)
    ones = jnp.ones_like(starts[..., 0])
    found = ascend(probe, start_ascent(starts, (FAR * ones, -jnp.inf * ones)), steps, steepest)
    aims = outermost(found.aim)

    def bisect(step: Array, bracket: _Bracket) -> _Bracket:
        middle = jnp.sqrt(bracket.finite) * jnp.sqrt(bracket.beyond)
        lengths = jnp.where(step == 0, bracket.beyond, middle)
        losses, gradients = evaluate(project(aims, lengths))
        inside = bracket._replace(finite=lengths)
        outside = _Bracket(bracket.finite, lengths, losses, jnp.abs(gradients).max(-1))
        return jax.tree.map(lambda a, b: jnp.where(jnp.isfinite(losses), a, b), inside, outside)

    edge = _Bracket(_LEAST_EDGE * _FARTHEST * ones, _FARTHEST * ones, 0 * ones, 0 * ones)
    edge = repeat(bisect, 1 + _BISECTIONS, edge, lambda edge: ~rows.any(edge.finite < edge.beyond))
    lengths = edge.finite[..., None] * jnp.array([[[0, 1e-5, *_FRACTIONS]]], ones.dtype)
    moves = project(aims[:, :, None], lengths).reshape(len(aims), -1, aims.shape[-1])
    rate, reach = _judge(evaluate(moves)[0].reshape(lengths.shape), edge, rows, p)
    return Growth(rate, aims, reach)


@jax.jit
def _judge(losses: Array, edge: _Bracket, rows: Rows, p: Array) -> tuple[Array, Array]:
    counts, overflows = (rows.weights > 0)[:, None], edge.finite < edge.beyond
    gains = jnp.where(counts[..., None], losses[..., 1:] - losses[..., :1], 0)
    near, gain = gains[..., 0], gains[..., -1]
    # The slope of the gain's p-th root is the same wherever the growth sets in.
    spans = edge.finite[..., None] * jnp.asarray(np.diff(_FRACTIONS)[None, None], losses.dtype)
    slopes = jnp.diff(jnp.maximum(gains[..., 1:], 0) ** (1 / p)) / spans
    first, inner, outer = jnp.moveaxis(jnp.maximum(slopes, 0) ** p, -1, 0)
    steepens = (first > 0) & (inner > _SAME_RATE * first) & (outer > _SAME_RATE * inner)
    is_level = (inner > 0) & (outer < _SAME_RATE * inner) & (inner < _SAME_RATE * outer)
    is_unbounded = gain > jnp.where(overflows, _HUGE, 1e3 * rows.max(jnp.fmax(jnp.abs(near), 0)))
    # log(1 + exp) is a straight line up to its overflow, and would go on as one.
    is_steady = is_level & (is_unbounded | (overflows & (p == 1)))
    is_pole = (edge.steepness == jnp.inf) & (gain < _HUGE)
    is_barrier = counts & (edge.loss == jnp.inf) & (is_pole | (edge.steepness >= 0) & (gain <= 0))
    rates = jnp.where(
        is_barrier | (steepens & is_unbounded), jnp.inf, jnp.where(is_steady, outer, 0)
    )
    # Just short of an overflow, the gradient underflows instead.
    reach = jnp.where(overflows & (is_steady | (edge.loss == jnp.inf)), 0.75 * edge.finite, jnp.inf)
    return rows.max(rates), reach.min(1)
