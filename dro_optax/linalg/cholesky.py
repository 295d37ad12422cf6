"""Inverse Cholesky factors from matrix products alone.

LAPACK is slow beside XLA's products, and its batched calls can deadlock XLA's thread pool.
Inverting by Schur complements would save products, but breaks down at low rank.
"""

import jax
import jax.numpy as jnp
from jax import lax

from dro_optax.linalg.arrays import adjoint, identity_like, matmul, matmul_nt
from dro_optax.linalg.blocks import Triangle

# About this many rows are eliminated one by one. XLA leaves loops under 48 wide unvectorised.
_PANEL = 64
VECTOR = 8


def count_panels(size: int) -> int:
    return max(1, round(size / _PANEL))


def inverse_cholesky(blocks: Triangle) -> Triangle:
    """The lower triangular P with P·A·Pᴴ = I, for a stack of positive definite A of norm near 1.

    Each block of P comes as its adjoint, so that no product has the slow form aᴴ·b. The masks on
    the transposes change no entry, but keep XLA from folding them back into that form.
    """
    rest = [list(row) for row in blocks]
    lower: Triangle = [[] for _ in blocks]
    inverse: Triangle = []
    for j in range(len(blocks)):
        pivot = _invert_block(rest[j][j])
        for i in range(j + 1, len(blocks)):
            lower[i].append(matmul_nt(rest[i][j], pivot))
            for k in range(j + 1, i + 1):
                rest[i][k] -= matmul_nt(lower[i][j], lower[k][j])
        sums = [sum(matmul_nt(inverse[k][i], lower[j][k]) for k in range(i, j)) for i in range(j)]
        inverse.append(
            [matmul_nt(jnp.asarray(total), -pivot) for total in sums] + [jnp.triu(adjoint(pivot))]
        )
    return inverse


@jax.jit  # Each block size is traced once.
def _invert_block(a: jax.Array) -> jax.Array:
    size = a.shape[-1]
    panels = count_panels(size)
    if panels == 1:
        return _eliminate(a)
    width = VECTOR * -(-size // (VECTOR * panels))
    if padding := -size % width:
        padded = jnp.pad(a, [(0, 0), (0, padding), (0, padding)])
        corner = jnp.diag(jnp.arange(size + padding) >= size).astype(a.dtype)
        return _invert_in_panels(padded + corner[None], width)[:, :size, :size]
    return _invert_in_panels(a, width)


def _invert_in_panels(a: jax.Array, width: int) -> jax.Array:
    """Grows P by a panel of rows at a time, in a loop whose code is the same at every size."""
    size = a.shape[-1]
    columns = jnp.arange(size, dtype=jnp.int32)[None, None]
    offsets = columns[..., :width].mT

    # Finished rows hold P. Right of the diagonal, until used, they hold the adjoint of its inverse.
    def add_panel(panel: jax.Array, table: jax.Array) -> jax.Array:
        start = panel * width
        lower = jnp.where(columns < start + offsets, adjoint(_slice(table, start, width, 2)), 0)
        rows = jnp.where(columns >= start, _slice(a, start, width, 1), 0) - matmul(lower, table)
        pivot = _eliminate(_slice(rows, start, width, 2))
        table = _write(table, matmul(pivot, rows), start, 1)
        return _write(table, _write(jnp.zeros_like(lower.mT), pivot, start, 1), start, 2)

    return lax.fori_loop(0, size // width, add_panel, jnp.zeros_like(a))


def _eliminate(a: jax.Array) -> jax.Array:
    """Gaussian elimination in place. With A = L·D·Lᴴ it leaves D on the diagonal and L⁻¹ below."""
    index = jnp.arange(a.shape[-1], dtype=jnp.int32)
    rows, columns = index[None, :, None], index[None, None, :]

    # The next row and its multipliers are carried, so that the update is one fused pass.
    def with_pivot(table: jax.Array, j: jax.Array) -> tuple[jax.Array, ...]:
        row = _slice(table, j, 1, 1)
        multipliers = jnp.where(columns > j, row, 0) / _slice(row, j, 1, 2)
        # The added one turns the column that is being cleared into the column of L⁻¹.
        return table, row + (columns == j).astype(a.dtype), multipliers

    def clear_column(j: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        table, row, multipliers = carry
        return with_pivot(table - adjoint(multipliers) * row, jnp.int32(j + 1))

    table = lax.fori_loop(0, len(index) - 1, clear_column, with_pivot(a, jnp.int32(0)))[0]
    pivots = jnp.diagonal(table, axis1=1, axis2=2)[..., None].real
    return jnp.where(rows > columns, table, identity_like(a)) * lax.rsqrt(pivots).astype(a.dtype)


def _slice(x: jax.Array, start: jax.Array, size: int, axis: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)


def _write(x: jax.Array, part: jax.Array, start: jax.Array, axis: int) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(x, part, start, axis, allow_negative_indices=False)
