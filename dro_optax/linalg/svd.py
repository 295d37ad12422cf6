"""Exact functions of the compact singular value decomposition."""

import jax
import jax.numpy as jnp
from jax import lax

from dro_optax._common.arrays import safe_divisor
from dro_optax.linalg.arrays import MATRIX_AXES, adjoint, matmul


def compact_svd(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """U, σ and Vᴴ of `[count, rows, columns]`, all three zero past the numerical rank.

    A matrix that is not finite gives NaN throughout.
    """
    finite = jnp.all(jnp.isfinite(x), MATRIX_AXES, keepdims=True)
    u, values, vh = lax.map(_svd, jnp.where(finite, x, 0))
    # The usual cutoff grows with the size, and on large matrices would drop real directions.
    resolution = min(max(x.shape[-2:]), 1024) * float(jnp.finfo(x.dtype).eps)
    kept = (values > resolution * values[:, :1]).astype(values.dtype)
    kept = jnp.where(finite[:, 0], kept, jnp.nan)
    mask = kept.astype(x.dtype)
    return u * mask[:, None, :], values * kept, vh * mask[:, :, None]


# One matrix at a time, also under `vmap`: batched LAPACK calls can deadlock XLA's thread pool.
@jax.custom_batching.sequential_vmap
def _svd(x: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(jnp.linalg.svd(x, full_matrices=False))


@jax.custom_jvp
def exact_polar(x: jax.Array) -> jax.Array:
    u, _, vh = compact_svd(x)
    return matmul(u, vh)


@exact_polar.defjvp
def _exact_polar_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The SVD's own derivative divides by σᵢ − σⱼ; the polar factor's needs only σᵢ + σⱼ."""
    (x,), (dx,) = primals, tangents
    u, values, vh = compact_svd(x)
    rows = safe_divisor(values).astype(x.dtype)[:, :, None]
    columns = rows.mT
    left, right = matmul(adjoint(u), dx), matmul(dx, adjoint(vh))
    core = matmul(left, adjoint(vh))
    turn = (core - adjoint(core)) / (rows + columns) - core / rows - core / columns
    return matmul(u, vh), matmul(u, matmul(turn, vh) + left / rows) + matmul(right / columns, vh)
