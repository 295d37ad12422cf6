"""The checks behind the `reliable` of the Wasserstein and adversarial worst cases."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree, take_rows
from dro_optax.losses.wasserstein.moved_loss import MovedLoss

_TOLERANCE = 0.02


def search_twice(search: Callable[[Array], PyTree], key: Array) -> tuple[PyTree, PyTree]:
    """`search(key)`, and the same from other starts, compiled once."""
    both = jax.lax.stop_gradient(jax.lax.map(search, jnp.stack([key, jax.random.fold_in(key, 1)])))
    return take_rows(both, 0), take_rows(both, 1)


def agrees(moved: MovedLoss, value: Array, other: Array, noise: ArrayLike = 0) -> Array:
    """Whether a value is finite, and within a small share of its premium of another."""
    premium = jnp.abs(value - moved.rows.mean(moved.at_data[:, 0]))
    rounding = 100 * jnp.finfo(value.dtype).eps * jnp.abs(value)
    return jnp.isfinite(value) & (jnp.abs(value - other) <= _TOLERANCE * premium + rounding + noise)


def is_resolved(moved: MovedLoss, moves: Array, masses: Array) -> Array:
    """Whether the moves survive being added to x, which they do not if x is far larger."""

    def mean_length(moves: Array) -> Array:
        return moved.rows.sum(jnp.sum(masses * moved.norm.length(moves), 1))

    moves = moved.in_box(moves)
    lost = moved.moves_to(moved.points(moves)) - moves
    return mean_length(lost) <= _TOLERANCE * mean_length(moves)
