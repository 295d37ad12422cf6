"""Types and small operations for arrays of any shape."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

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


def times(factors: ArrayLike, x: jax.Array) -> jax.Array:
    """Multiplies each entry along the leading axes by its own real number, or all by the same."""
    factors = jnp.asarray(factors).astype(x.dtype)
    return factors.reshape(factors.shape + (1,) * (x.ndim - factors.ndim)) * x


def safe_divisor(x: jax.Array) -> jax.Array:
    """A safe divisor: one in place of zero. A NaN stays."""
    return jnp.where(x == 0, 1, x)
