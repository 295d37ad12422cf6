"""Bounds and widths given per feature."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from dro_optax._common.arrays import PyTree
from dro_optax.losses.batch.inputs import as_arrays


def per_feature(name: str, value: PyTree, row: PyTree) -> Array:
    """Spreads a number, an array or a pytree of them over the flattened features of a row."""

    def spread(part: Array, subtree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: jnp.broadcast_to(part.astype(x.dtype), x.shape), subtree)

    try:
        return ravel_pytree(jax.tree.map(spread, as_arrays(value), row))[0]
    except ValueError as error:
        shapes = jax.tree.map(jnp.shape, row)
        raise ValueError(f"{name} does not fit a row of x, which has shape {shapes}.") from error


def box(lower: PyTree, upper: PyTree, row: PyTree) -> tuple[Array, Array]:
    """Flat bounds for a row, where None means no bound."""
    return (
        per_feature("lower", -jnp.inf if lower is None else lower, row),
        per_feature("upper", jnp.inf if upper is None else upper, row),
    )


def check_inside_box(lower: PyTree, upper: PyTree, x: PyTree) -> None:
    def is_outside(row: PyTree) -> Array:
        low, high = box(lower, upper, row)
        flat = ravel_pytree(row)[0]
        return jnp.any((flat < low) | (flat > high))

    if lower is not None or upper is not None:
        outside = jax.vmap(is_outside)(x)
        if not isinstance(outside, jax.core.Tracer) and outside.any():
            raise ValueError(f"Row {outside.argmax()} of x lies outside [lower, upper].")
