"""Types and small operations for arrays of any shape."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

PyTree = Any
Function = TypeVar("Function", bound=Callable[..., Any])


def promoting(function: Function) -> Function:
    """Lets types mix inside, whatever the user's setting.

    This is for sums over a tree of mixed precision, and for Optax, which mixes counts and floats.
    """
    return jax.numpy_dtype_promotion("standard")(function)


def as_inexact(x: ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(jnp.float32)


def working_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The type that sums and state are kept in: at least float32."""
    wide = jnp.issubdtype(dtype, jnp.inexact) and jnp.dtype(dtype).itemsize >= 4
    return jnp.dtype(dtype if wide else jnp.float32)


def real_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The type of the norms of such arrays."""
    return jnp.finfo(working_dtype(dtype)).dtype


def widen(x: ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    return x.astype(working_dtype(x.dtype))


def per_row(values: jax.Array, like: jax.Array) -> jax.Array:
    """Adds trailing axes to `values` so that it broadcasts against `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def times(factors: ArrayLike, x: jax.Array) -> jax.Array:
    """Multiplies each entry along the leading axes by its own real number, or all by the same."""
    return per_row(jnp.asarray(factors).astype(x.dtype), x) * x


def safe_divisor(x: jax.Array) -> jax.Array:
    """One in place of zero. A NaN stays."""
    return jnp.where(x == 0, 1, x)


def normalize_masses(masses: jax.Array) -> jax.Array:
    """Scales the last axis to sum to one, unless it is all zero."""
    total = masses.sum(-1, keepdims=True)
    return masses / safe_divisor(total)


@jax.jit
def length_and_direction(vectors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Splits vectors along the last axis, without underflow. Non-finite entries count as zero."""
    vectors = jnp.where(jnp.isfinite(vectors), vectors, 0)
    largest = jnp.abs(vectors).max(-1, keepdims=True)
    scaled = vectors / jnp.where(largest > 0, largest, 1)
    norm = jnp.maximum(jnp.linalg.norm(scaled, axis=-1, keepdims=True), 1)
    return (largest * norm)[..., 0], scaled / norm


def argmax(values: jax.Array) -> jax.Array:
    """Over a short last axis, where XLA's own is slow on a CPU. Zero if there is a NaN."""
    count = values.shape[-1]
    places = jnp.broadcast_to(jnp.arange(count, dtype=values.dtype), values.shape)
    first = jnp.where(values == values.max(-1, keepdims=True), places, count).min(-1)
    return first.astype(int) % count


def polynomial(coefficients: np.ndarray, x: jax.Array) -> jax.Array:
    """`jnp.polyval`, unrolled so that it fuses with its neighbours."""
    return functools.reduce(lambda total, term: total * x + term, coefficients.tolist())


def take_rows(tree: PyTree, index: jax.Array | int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)
