"""Small operations on stacks of matrices, `[..., rows, columns]`."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from dro_optax._common.arrays import safe_divisor, times

MATRIX_AXES = (-2, -1)

# These round float32 operands to TF32 on a GPU, and take three bfloat16 passes on a TPU.
quick_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGH)
quick_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGH)


def adjoint(x: jax.Array) -> jax.Array:
    return x.mT.conj()


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """A product in the operands' own precision, which accelerators would otherwise lower."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def matmul_nt(a: jax.Array, b: jax.Array) -> jax.Array:
    """a·bᴴ, without the copy that XLA makes of an explicit transpose."""
    return jnp.einsum("...ik,...jk->...ij", a, b.conj(), precision=lax.Precision.HIGHEST)


def matmul_tn(a: jax.Array, b: jax.Array) -> jax.Array:
    """aᴴ·b, likewise."""
    return jnp.einsum("...ki,...kj->...ij", a.conj(), b, precision=lax.Precision.HIGHEST)


def inner(a: jax.Array, b: jax.Array) -> jax.Array:
    """The real inner product of each pair of matrices."""
    return jnp.sum((a.conj() * b).real, MATRIX_AXES)


def identity_like(x: jax.Array) -> jax.Array:
    return jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape)


def row_maxima(x: jax.Array) -> jax.Array:
    return jnp.max(jnp.abs(lax.stop_gradient(x)), -1, initial=0)


def split_scale(x: jax.Array, maxima: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
    """Each matrix as a scale times entries of order one, whose squares stay in range.

    `maxima` are its `row_maxima`, if those are at hand.
    """
    largest = jnp.max(row_maxima(x) if maxima is None else maxima, -1, initial=0)
    # Beyond these bounds the reciprocal would overflow or flush to zero.
    tiny = float(jnp.finfo(x.dtype).tiny)
    scale = jnp.clip(largest, tiny, 1 / tiny)
    return scale, times(1 / scale, x)


def normalize(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each matrix over its Frobenius norm, and that norm. Zero stays zero."""
    squares = inner(x, x)
    reciprocal = lax.rsqrt(safe_divisor(squares))
    return times(reciprocal, x), squares * reciprocal
