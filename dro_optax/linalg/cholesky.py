"""Inverse Cholesky factors from matrix products alone.

LAPACK is slow beside XLA's products, and its batched calls can deadlock XLA's thread pool.
Inverting by Schur complements would save products, but breaks down at low rank.
"""

import jax
import jax.numpy as jnp
from jax import lax

from dro_optax.linalg.arrays import adjoint, identity_like, matmul
from dro_optax.linalg.blocks import Triangle

# This many rows are eliminated one by one. XLA leaves narrower loops unvectorised.
PANEL = 32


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
    """Grows P by a panel of rows at a time, in a loop whose code is the same at every size."""
    size = a.shape[-1]
    if size <= PANEL:
        return _eliminate(a)
    if padding := -size % PANEL:
        padded = jnp.pad(a, [(0, 0), (0, padding), (0, padding)])
        corner = jnp.diag(jnp.arange(size + padding) >= size).astype(a.dtype)
        return _invert_block(padded + corner[None])[:, :size, :size]

    def add_panel(panel: jax.Array, inverse: jax.Array) -> jax.Array:
        start = panel * PANEL
        rows = _slice(a, start, PANEL, 1)
        lower = matmul(rows, adjoint(inverse))  # Zero from `start` on, as those rows still are.
        pivot = _eliminate(_slice(rows, start, PANEL, 2) - matmul(lower, adjoint(lower)))
        unit = _slice(identity_like(a), start, PANEL, 1)
        new_rows = matmul(pivot, unit - matmul(lower, inverse))
        return lax.dynamic_update_slice_in_dim(inverse, new_rows, start, 1)

    return lax.fori_loop(0, size // PANEL, add_panel, jnp.zeros_like(a))


def _eliminate(a: jax.Array) -> jax.Array:
    """Gaussian elimination turns [A, I] into [D·Lᴴ, L⁻¹], where A = L·D·Lᴴ."""
    size = a.shape[-1]

    # The next row and its multipliers are carried, so that the update can run in place.
    def with_pivot(table: jax.Array, j: jax.Array) -> tuple[jax.Array, ...]:
        row = _slice(table, j, 1, 1)
        multipliers = adjoint(row[..., :size] / _slice(row, j, 1, 2))
        below = lax.broadcasted_iota(j.dtype, multipliers.shape, 1) > j
        return table, row, jnp.where(below, multipliers, 0)

    def clear_column(j: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        table, row, multipliers = carry
        return with_pivot(table - multipliers * row, j + 1)

    start = with_pivot(jnp.concatenate([a, identity_like(a)], -1), jnp.int32(0))
    table = lax.fori_loop(0, size - 1, clear_column, start)[0]
    pivots = jnp.sum(table[..., :size] * identity_like(a), -1).real
    return table[..., size:] * lax.rsqrt(pivots).astype(a.dtype)[..., None]


def _slice(x: jax.Array, start: jax.Array, size: int, axis: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)
