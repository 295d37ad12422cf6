"""Inverse Cholesky factors from matrix products alone.

LAPACK is slow beside XLA's products, and its batched calls can deadlock XLA's thread pool.
Inverting by Schur complements would save products, but breaks down at low rank.
"""

import jax
import jax.numpy as jnp
from jax import lax

from dro_optax.linalg.arrays import adjoint, identity_like, matmul
from dro_optax.linalg.blocks import Triangle, spans, triangle

# Blocks up to this size are eliminated row by row. XLA leaves narrower loops unvectorised.
SMALLEST_BLOCK = 32


def inverse_cholesky(blocks: Triangle) -> Triangle:
    """The lower triangular P with P·A·Pᴴ = I, for a stack of positive definite A."""
    rest = [list(row) for row in blocks]
    lower: Triangle = [[] for _ in blocks]
    inverse: Triangle = []
    for j in range(len(blocks)):
        pivot = _invert_block(rest[j][j])
        for i in range(j + 1, len(blocks)):
            lower[i].append(matmul(rest[i][j], adjoint(pivot)))
            for k in range(j + 1, i + 1):
                rest[i][k] -= matmul(lower[i][j], adjoint(lower[k][j]))
        sums = [sum(matmul(lower[j][k], inverse[k][i]) for k in range(i, j)) for i in range(j)]
        inverse.append([matmul(pivot, jnp.negative(total)) for total in sums] + [pivot])
    return inverse


@jax.jit  # Each block size is traced once.
def _invert_block(a: jax.Array) -> jax.Array:
    if a.shape[-1] <= SMALLEST_BLOCK:
        return _eliminate(a)
    cuts = spans(a.shape[-1], 2, SMALLEST_BLOCK)
    (top,), bottom = inverse_cholesky(triangle(2, lambda i, j: a[..., cuts[i], cuts[j]]))
    return jnp.block([[top, jnp.zeros_like(bottom[0].mT)], bottom])


def _eliminate(a: jax.Array) -> jax.Array:
    """Gaussian elimination turns [A, I] into [D·Lᴴ, L⁻¹], where A = L·D·Lᴴ."""
    size = a.shape[-1]

    def entries(x: jax.Array, j: jax.Array, axis: int) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, j, 1, axis, allow_negative_indices=False)

    # The next row and its multipliers are carried, so that the update can run in place.
    def with_pivot(table: jax.Array, j: jax.Array) -> tuple[jax.Array, ...]:
        row = entries(table, j, -2)
        multipliers = adjoint(row[..., :size] / entries(row, j, -1))
        below = lax.broadcasted_iota(j.dtype, multipliers.shape, a.ndim - 2) > j
        return table, row, jnp.where(below, multipliers, 0)

    def clear_column(j: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        table, row, multipliers = carry
        return with_pivot(table - multipliers * row, j + 1)

    start = with_pivot(jnp.concatenate([a, identity_like(a)], -1), jnp.int32(0))
    table = lax.fori_loop(0, size - 1, clear_column, start)[0]
    pivots = jnp.diagonal(table, axis1=-2, axis2=-1).real
    return table[..., size:] * lax.rsqrt(pivots).astype(a.dtype)[..., None]
