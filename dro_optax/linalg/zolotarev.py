"""The polar factor in one rational step: (c·I + Σ wⱼ·(R + sⱼ·I)⁻¹)·X, with R = X·Xᴴ."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dro_optax.linalg.arrays import adjoint, identity_like, inner, matmul, nonzero, outer, times
from dro_optax.linalg.blocks import Triangle, join_hermitian, spans, triangle
from dro_optax.linalg.cholesky import PANEL, inverse_cholesky
from dro_optax.linalg.coefficients import Rational, zolotarev_rational
from dro_optax.linalg.newton_schulz import polish

# A fourth pole would sit within reach of the Gram matrix's float32 rounding.
_MOST_POLES = 3
# What that rounding can add to the error at the smallest singular values.
_ROUNDING = 0.007
_BLOCKS_A_SIDE = 4
_SHORT_SUM = 64


def zolotarev(x: jax.Array, tolerance: float) -> jax.Array:
    """The approximate polar factors of wide matrices, `[count, rows, columns]`."""
    for poles in range(1, _MOST_POLES + 1):
        rational = zolotarev_rational(poles)
        if rational.error + _ROUNDING <= tolerance:
            return _rational_step(x, rational)
    return polish(_rational_step(x, rational), rational.error + _ROUNDING, tolerance)


def _rational_step(x: jax.Array, rational: Rational) -> jax.Array:
    cuts = spans(x.shape[-2], _BLOCKS_A_SIDE, PANEL)
    panels = [_turn_columns(x[:, cut]) for cut in cuts]
    gram = triangle(len(cuts), lambda i, j: outer(panels[i], panels[j]))
    squares = sum(
        (1 if i == j else 2) * inner(block, block)
        for i, row in enumerate(gram)
        for j, block in enumerate(row)
    )
    # ‖R‖_F bounds the largest eigenvalue, so this brings the spectrum into [0, 1].
    shrink = lax.rsqrt(nonzero(jnp.asarray(squares)))
    gram = triangle(len(cuts), lambda i, j: times(shrink, gram[i][j]))
    inverses = join_hermitian(_sum_of_inverses(gram, rational))
    root = times(jnp.sqrt(shrink), inverses + rational.constant * identity_like(inverses))
    return matmul(root, x)


def _turn_columns(x: jax.Array) -> jax.Array:
    """Rotates pairs of columns, each by its own angle, which leaves X·Xᴴ as it is.

    A long sum of equal terms rounds the same way at every term. On a low-rank gradient with
    entries of one size, that error would outweigh the smallest shift and break the Cholesky step.
    """
    count, rows, columns = x.shape
    if columns <= _SHORT_SUM:
        return x
    pairs = jnp.pad(x, [(0, 0), (0, 0), (0, columns % 2)]).reshape(count, rows, 2, -1)
    angles = np.arange(pairs.shape[-1])
    cos, sin = np.cos(angles), np.sin(angles)
    first, second = (
        jnp.asarray(np.array([[column]]), x.dtype) for column in ([cos, sin], [-sin, cos])
    )
    return (pairs[:, :, :1] * first + pairs[:, :, 1:] * second).reshape(count, rows, -1)


def _sum_of_inverses(gram: Triangle, rational: Rational) -> Triangle:
    """Σ wⱼ·(R + sⱼ·I)⁻¹ = Σ wⱼ·PⱼᴴPⱼ, with all the poles of all the matrices in one batch."""
    count, side = len(gram[0][0]), len(gram)
    shifts, roots = (
        jnp.asarray(numbers, gram[0][0].dtype).reshape(1, -1, 1, 1)
        for numbers in (rational.shifts, rational.weights**0.5)
    )

    def shifted(i: int, j: int) -> jax.Array:
        block = jnp.repeat(gram[i][j][:, None], shifts.size, 1)
        block = block + shifts * identity_like(block) if i == j else block
        return block.reshape(-1, *block.shape[2:])

    def weighted(factor: jax.Array) -> jax.Array:
        # With a matrix's factors stacked on one another, their product sums over the poles.
        factor = roots * factor.reshape(count, -1, *factor.shape[1:])
        return factor.reshape(count, -1, factor.shape[-1])

    factors = [list(map(weighted, row)) for row in inverse_cholesky(triangle(side, shifted))]
    return triangle(
        side,
        lambda i, j: jnp.asarray(sum(matmul(adjoint(row[i]), row[j]) for row in factors[i:])),
    )
