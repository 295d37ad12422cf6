"""The ground norms ℓ₁, ℓ₂ and ℓ∞: lengths, steepest directions, and projections within a box."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dro_optax._common.arrays import safe_divisor
from dro_optax.losses.search.ascent import unit

_NEWTON_STEPS = 6  # each takes more features to the box's faces; stopping early is still feasible
_BISECTIONS = 20  # tell apart gradient entries that differ by a millionth


class GroundNorm(NamedTuple):
    order: float
    dual_order: float
    steepest: Callable[[Array], Array]  # the direction of a stride, from a gradient
    # The nearest point of the unit ball to non-negative `sizes`, with no entry above its `room`.
    shrink: Callable[[Array, Array | None], Array]

    def length(self, moves: Array) -> Array:
        """Along the last axis. The derivative at zero is zero."""
        is_zero = (moves == 0).all(-1)
        lengths = jnp.linalg.norm(jnp.where(is_zero[..., None], 1, moves), self.order, -1)
        return jnp.where(is_zero, 0, lengths)


def _total(values: Array) -> Array:
    return values.sum(-1, keepdims=True)


@jax.jit
def _shrink_euclidean(sizes: Array, room: Array | None) -> Array:
    """min(f·sizes, room). Its squared length is concave in f², so Newton's method stays inside."""
    if room is None:
        return sizes * lax.rsqrt(jnp.maximum(_total(sizes**2), 1))

    def grow(_: int, square: Array) -> Array:
        is_free = square * sizes**2 < room**2
        used, free = _total(jnp.where(is_free, 0, room**2)), _total(jnp.where(is_free, sizes**2, 0))
        return jnp.clip((1 - used) / safe_divisor(free), square, 1)

    square = lax.fori_loop(0, _NEWTON_STEPS, grow, jnp.zeros_like(_total(sizes + room)))
    return jnp.minimum(jnp.sqrt(square) * sizes, room)


@jax.jit
def _shrink_sum(sizes: Array, room: Array | None) -> Array:
    """clip(sizes − threshold, 0, room), interpolated between two close thresholds."""
    limit = 1 if room is None else jnp.minimum(room, 1)

    def above(threshold: Array) -> Array:
        return jnp.clip(sizes - threshold, 0, limit)

    def bisect(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        is_outside = _total(above(middle)) >= 1
        return jnp.where(is_outside, middle, bracket[0]), jnp.where(is_outside, bracket[1], middle)

    highest = jnp.where(limit > 0, sizes, 0).max(-1, keepdims=True)
    outer, inner = map(above, lax.fori_loop(0, _BISECTIONS, bisect, (0 * highest, highest)))
    share = (1 - _total(inner)) / safe_divisor(_total(outer - inner))
    return inner + jnp.clip(share, 0, 1) * (outer - inner)


def _shrink_maximum(sizes: Array, room: Array | None) -> Array:
    return jnp.minimum(sizes, 1 if room is None else jnp.minimum(room, 1))


NORMS = {
    1: GroundNorm(1, math.inf, unit, _shrink_sum),
    2: GroundNorm(2, 2, unit, _shrink_euclidean),
    math.inf: GroundNorm(
        math.inf, 1, lambda gradient: unit(gradient) * gradient.shape[-1] ** 0.5, _shrink_maximum
    ),
}


def check_order(order: float, allowed: tuple[float, ...]) -> None:
    if isinstance(order, jax.core.Tracer) or order not in allowed:
        raise ValueError(f"order must be static and one of {allowed}, got {order!r}.")
