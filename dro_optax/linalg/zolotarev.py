"""The polar factor in one rational step: (c·I + Σ wⱼ·(R + sⱼ·I)⁻¹)·X, with R = X·Xᴴ.

A tall X takes R = Xᴴ·X and the product on the right, since transposing it would be slow.
"""

import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dro_optax._common.arrays import safe_divisor, times
from dro_optax.linalg.arrays import identity_like, matmul, matmul_nt, matmul_tn
from dro_optax.linalg.blocks import Triangle, join_hermitian, spans, squared_norm, triangle
from dro_optax.linalg.cholesky import VECTOR, count_panels, inverse_cholesky
from dro_optax.linalg.coefficients import Rational, zolotarev_rational
from dro_optax.linalg.newton_schulz import polish

# A fourth pole would sit within reach of the Gram matrix's float32 rounding.
_MOST_POLES = 3
# What that rounding can add to the error at the smallest singular values.
_ROUNDING = 0.007
_BLOCKS_A_SIDE = 4
_SHORT_SUM = 64


def zolotarev(x: jax.Array, tolerance: float) -> jax.Array:
    """The approximate polar factors of `[count, rows, columns]`."""
    for poles in range(1, _MOST_POLES + 1):
        rational = zolotarev_rational(poles)
        if rational.error + _ROUNDING <= tolerance:
            return _rational_step(x, rational)
    return polish(_rational_step(x, rational), rational.error + _ROUNDING, tolerance)


def _rational_step(x: jax.Array, rational: Rational) -> jax.Array:
    is_tall = x.shape[1] > x.shape[2]
    size = min(x.shape[1:])
    cuts = spans(size, min(_BLOCKS_A_SIDE, count_panels(size)), VECTOR)
    panels = [_turn(x[:, :, cut], 1) if is_tall else _turn(x[:, cut], 2) for cut in cuts]
    gram = triangle(
        len(cuts), lambda i, j: (matmul_tn if is_tall else matmul_nt)(panels[i], panels[j])
    )
    # ‖R‖_F bounds the largest eigenvalue, so this brings the spectrum into [0, 1].
    shrink = lax.rsqrt(safe_divisor(squared_norm(gram)))
    gram = triangle(len(cuts), lambda i, j: times(shrink, gram[i][j]))
    inverses = join_hermitian(_sum_of_inverses(gram, rational))
    root = times(jnp.sqrt(shrink), inverses + rational.constant * identity_like(inverses))
    return matmul(x, root) if is_tall else matmul(root, x)


def _turn(x: jax.Array, axis: int) -> jax.Array:
    """Rotates pairs of entries along the axis that R sums over, which leaves R as it is.

    A long sum of equal terms rounds the same way at every term. On a low-rank gradient with
    entries of one size, that error would outweigh the smallest shift and break the Cholesky step.
    """
    if x.shape[axis] <= _SHORT_SUM:
        return x
    padded = jnp.pad(x, [(0, size % 2 if each == axis else 0) for each, size in enumerate(x.shape)])
    pairs = padded.reshape(*x.shape[:axis], 2, -1, *x.shape[axis + 1 :])
    angles = np.arange(pairs.shape[axis + 1])
    cos, sin = np.cos(angles), np.sin(angles)
    first, second = (
        half * jnp.asarray(np.expand_dims(column, (0, 3 if axis == 1 else 1)), x.dtype)
        for half, column in zip(jnp.split(pairs, 2, axis), ([cos, sin], [-sin, cos]), strict=True)
    )
    return (first + second).reshape(padded.shape)


def _sum_of_inverses(gram: Triangle, rational: Rational) -> Triangle:
    """Σ wⱼ·(R + sⱼ·I)⁻¹ = Σ wⱼ·PⱼᴴPⱼ, with all the poles of all the matrices in one batch."""
    count, side = len(gram[0][0]), len(gram)
    shifts = jnp.asarray(rational.shifts, gram[0][0].dtype).reshape(1, -1, 1, 1)

    def shifted(i: int, j: int) -> jax.Array:
        block = jnp.repeat(gram[i][j][:, None], shifts.size, 1)
        block = block + shifts * identity_like(block) if i == j else block
        return block.reshape(-1, *block.shape[2:])

    factors = inverse_cholesky(triangle(side, shifted))

    def weighted_sum(i: int, j: int) -> jax.Array:
        inverses = jnp.asarray(sum(matmul_nt(row[i], row[j]) for row in factors[i:]))
        by_pole = jnp.unstack(inverses.reshape(count, -1, *inverses.shape[1:]), axis=1)
        return sum(map(operator.mul, rational.weights.tolist(), by_pole))

    return triangle(side, weighted_sum)
