"""Starts for losses that are sums over features, and for losses that have no gradient.

A sum over d features can have 2^d local maxima, which no number of restarts would cover. So each
feature's term is tabulated on a grid, and every feature takes the best entry of its own table.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dro_optax._common.arrays import safe_divisor
from dro_optax.losses.search.ascent import FULL_STRIDE, Ascent
from dro_optax.losses.wasserstein.local_search import start_candidates
from dro_optax.losses.wasserstein.moved_loss import MovedLoss
from dro_optax.losses.wasserstein.transport import Moves, Pricing, join

_LEVELS = 10  # on each side of a feature; a table's error falls as the square of this
_BEYOND = 1.5  # how much farther the grid goes than any feature has yet moved
_BISECTIONS, _LEAST_PRICE = 14, 1e-5
# Without gradients, steps are sought from a little past the best move, at these distances.
_OVERSHOOT, _OFFSETS = 1.1, np.geomspace(0.1, 3, 12)
_FINE_SPREAD = 0.04  # so that a direction only this much better shows it in the first trials
_TRIMS = 0.5 ** np.arange(7)  # shares of a feature's move that it tries to do without


def points_per_row(moved: MovedLoss) -> int:
    return 2 * _LEVELS + (0 if moved.is_differentiable else 2 + 2 * len(_OFFSETS) + len(_TRIMS))


def _column(numbers: np.ndarray, like: Array) -> Array:
    return jnp.asarray(numbers[None, :, None], like.dtype)


def _grid(moved: MovedLoss, extent: Array, shares: Array) -> Array:
    """[rows, 2·count, width]: these shares of the way up, and down, to `extent` or the box."""
    ends = extent[..., None] * jnp.sign(moved.scale) * _column(np.array([1, -1]), extent)
    return (moved.in_box(ends)[:, :, None] * shares[:, None]).reshape(len(ends), -1, ends.shape[-1])


def _integrated_table(moved: MovedLoss, extent: Array) -> tuple[Array, Array]:
    """Levels and gains [rows, count, width]. One gradient holds the slopes of all the features."""
    shares = _column(np.arange(1, _LEVELS + 1) / _LEVELS, extent)
    levels = _grid(moved, extent, shares)
    slopes = moved.gains_and_gradients(_grid(moved, extent, shares - 0.5 / _LEVELS))[1]
    slopes = jnp.where(jnp.isfinite(slopes), slopes, 0).reshape(len(levels), 2, _LEVELS, -1)
    gains = (jnp.cumsum(slopes, 2) * levels[:, ::_LEVELS, None]).reshape(levels.shape)
    return join((0 * levels[:, :1],) * 2, (levels, gains))


def _probed_table(
    moved: MovedLoss, best: Moves, extent: Array, phase: Array
) -> tuple[Array, Array, Array]:
    """Levels and gains from changing one feature at a time, and the steepest secant of each."""
    base, width = moved.in_box(_OVERSHOOT * best.move), best.move.shape[-1]
    offsets = jnp.linalg.norm(base, axis=-1, keepdims=True) * _column(_OFFSETS, base) * 0.75**phase
    shares = jnp.minimum((_column(np.arange(1, _LEVELS + 1), base) - phase) / (_LEVELS - 1), 1)
    trimmed = best.move * (1 - _column(_TRIMS, base) * 0.5 ** (1 + phase))
    parts = (
        0 * base,
        best.move,
        trimmed,
        _grid(moved, extent, shares),
        base + offsets,
        base - offsets,
    )
    levels = moved.in_box(jnp.sign(moved.scale) * jnp.hstack(parts))

    def vary(feature: Array) -> Array:
        return moved.gains(jnp.where(jnp.arange(width)[None, None] == feature, levels, base))

    # One past the last feature, nothing is varied.
    gains = jnp.moveaxis(lax.map(vary, jnp.arange(width + 1)), 0, -1)
    gains = jnp.where(jnp.isfinite(gains), gains, gains[..., -1:])
    secants = (gains[..., :-1] - gains[..., -1:]) / safe_divisor(levels - base)
    return levels, gains[..., :-1] - gains[:, :1, :-1], (secants.max(1) + secants.min(1))[:, None]


def coordinate_candidates(
    moved: MovedLoss, best: Moves, extent: Array, pricing: Pricing | None, phase: Array
) -> Ascent:
    """Candidates from the table's best move as long as `best`, and from its best at the price.

    `extent` [rows, 1] is the most that a feature has moved, and `phase` in [0, 1) shifts a grid.
    """
    extent, order = jnp.minimum(_BEYOND * extent, moved.reach), moved.norm.order
    if moved.is_differentiable:
        levels, gains = _integrated_table(moved, extent)
    else:
        levels, gains, secants = _probed_table(moved, best, extent, phase)
    length = safe_divisor(best.length)
    costs = (jnp.abs(levels) / (1.0001 * length[..., None])) ** order

    moves = _respond(levels, gains, costs, _price_of_length(gains, costs))
    if pricing is None:
        candidates = start_candidates(moves / length[..., None], length)
    else:
        # What the pricing charges for a little more of length^order.
        price = pricing.multiplier * pricing.p * pricing.cost(length) / order
        moves = join(moves, _respond(levels, gains, costs, price[..., None]))
        lengths = moved.norm.length(moves)
        lengths = jnp.where(lengths > 0, lengths, length)
        candidates = start_candidates(moves / lengths[..., None], lengths)
    if moved.is_differentiable:
        return candidates
    # Secants are rough, so their mean with the best direction so far is often better than either.
    normal = moved.norm.steepest(secants)
    aims = join(FULL_STRIDE * normal, 2 * best.move / length[..., None] + normal)
    return join(candidates, start_candidates(aims, length, _FINE_SPREAD))


def _surplus(gains: Array, costs: Array, price: Array) -> Array:
    return jnp.where(
        costs < jnp.inf, gains - price * jnp.where(costs < jnp.inf, costs, 0), -jnp.inf
    )


@jax.jit
def _respond(levels: Array, gains: Array, costs: Array, price: Array) -> Array:
    """[rows, 1, width]: each feature's best level at this price."""
    return jnp.take_along_axis(levels, _surplus(gains, costs, price).argmax(1)[:, None], 1)


@jax.jit
def _price_of_length(gains: Array, costs: Array) -> Array:
    """[rows, 1, 1]: about the price at which the features' costs come to one."""

    def bisect(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        price = jnp.sqrt(bracket[0]) * jnp.sqrt(bracket[1])
        surplus = _surplus(gains, costs, price)
        spent = jnp.where(surplus == surplus.max(1, keepdims=True), costs, jnp.inf).min(1)
        is_over = spent.sum(-1)[:, None, None] > 1
        return jnp.where(is_over, price, bracket[0]), jnp.where(is_over, bracket[1], price)

    # At this price, a cost of one would take all that there is to gain.
    highest = gains.max(1, keepdims=True).sum(-1, keepdims=True)
    return lax.fori_loop(0, _BISECTIONS, bisect, (_LEAST_PRICE * highest, highest))[1]
