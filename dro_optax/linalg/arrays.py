"""Small operations on stacks of matrices, `[..., rows, columns]`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

MATRIX_AXES = (-2, -1)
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


def adjoint(x: jax.Array) -> jax.Array:
    return x.mT.conj()


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """A product in the operands' own precision, which accelerators would otherwise lower."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def outer(a: jax.Array, b: jax.Array) -> jax.Array:
    """a·bᴴ, without the copy that XLA makes of an explicit transpose."""
    return jnp.einsum("...ik,...jk->...ij", a, b.conj(), precision=lax.Precision.HIGHEST)


def across(a: jax.Array, b: jax.Array) -> jax.Array:
    """aᴴ·b, likewise."""
    return jnp.einsum("...ki,...kj->...ij", a.conj(), b, precision=lax.Precision.HIGHEST)


def inner(a: jax.Array, b: jax.Array) -> jax.Array:
    """The real inner product of each pair of matrices."""
    return jnp.sum((a.conj() * b).real, MATRIX_AXES)


def times(factors: ArrayLike, x: jax.Array) -> jax.Array:
    """Multiplies each matrix by its own real number, or all by the same."""
    factors = jnp.asarray(factors).astype(x.dtype)
    return factors.reshape(factors.shape + (1,) * (x.ndim - factors.ndim)) * x


def identity_like(x: jax.Array) -> jax.Array:
    return jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape)


def nonzero(x: jax.Array) -> jax.Array:
    """A safe divisor: one in place of zero. A NaN stays."""
    return jnp.where(x == 0, 1, x)


def split_scale(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each matrix as a scale times entries of order one, whose squares stay in range."""
    largest = jnp.max(jnp.abs(lax.stop_gradient(x)), MATRIX_AXES, initial=0)
    # Beyond these bounds the reciprocal would overflow or flush to zero.
    tiny = float(jnp.finfo(x.dtype).tiny)
    scale = jnp.clip(largest, tiny, 1 / tiny)
    return scale, times(1 / scale, x)


def normalize(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each matrix over its Frobenius norm, and that norm. Zero stays zero."""
    squares = inner(x, x)
    reciprocal = lax.rsqrt(nonzero(squares))
    return times(reciprocal, x), squares * reciprocal
