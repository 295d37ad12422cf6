"""Small array helpers that all the losses use."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

PyTree = Any


def per_row(values: Array, like: Array) -> Array:
    """Adds trailing axes to `values` so that it broadcasts against `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def normalize(masses: Array) -> Array:
    """Scales the last axis to sum to one, unless it is all zero."""
    total = masses.sum(-1, keepdims=True)
    return masses / jnp.where(total == 0, 1, total)


@jax.jit
def length_and_direction(vectors: Array) -> tuple[Array, Array]:
    """Splits vectors along the last axis, without underflow. Non-finite entries count as zero."""
    vectors = jnp.where(jnp.isfinite(vectors), vectors, 0)
    largest = jnp.abs(vectors).max(-1, keepdims=True)
    scaled = vectors / jnp.where(largest > 0, largest, 1)
    norm = jnp.maximum(jnp.linalg.norm(scaled, axis=-1, keepdims=True), 1)
    return (largest * norm)[..., 0], scaled / norm


def argmax(values: Array) -> Array:
    """Over a short last axis, where XLA's own is slow on a CPU. Zero if there is a NaN."""
    count = values.shape[-1]
    places = jnp.broadcast_to(jnp.arange(count, dtype=values.dtype), values.shape)
    first = jnp.where(values == values.max(-1, keepdims=True), places, count).min(-1)
    return first.astype(int) % count


def polynomial(coefficients: np.ndarray, x: Array) -> Array:
    """`jnp.polyval`, unrolled so that it fuses with its neighbours."""
    return functools.reduce(lambda total, term: total * x + term, coefficients.tolist())


def take_rows(tree: PyTree, index: Array | int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)
