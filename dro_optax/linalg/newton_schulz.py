"""The polar factor from matrix products alone, in 16 bits where the tolerance allows."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dro_optax._common.arrays import safe_divisor, times
from dro_optax.linalg.arrays import adjoint, matmul, normalize
from dro_optax.linalg.blocks import join_hermitian, spans, triangle
from dro_optax.linalg.coefficients import FLOOR, Quintic, minimax_quintics


class Arithmetic(NamedTuple):
    """The type that products read, and the allowances that its rounding needs."""

    dtype: str | None  # None is the input's own.
    rounding: float  # The part of the tolerance that is left to rounding.
    margin: float  # How far rounding may push a singular value out of its range, per step.
    gram_steps: int  # The most steps that the Gram matrix survives without being formed anew.


FULL = Arithmetic(None, rounding=0.0, margin=1e-3, gram_steps=2)
FLOAT16 = Arithmetic("float16", rounding=0.005, margin=0.02, gram_steps=2)
BFLOAT16 = Arithmetic("bfloat16", rounding=0.012, margin=0.02, gram_steps=1)

# Above this ratio of the sides, steps on the Gram matrix take fewer operations.
_GRAM_ASPECT = 1.5
# Narrower blocks would lose more in launches than symmetry saves.
_BLOCK = 512
# Entries are of order 1/size, which float16 would hold as subnormals. None exceeds 100.
_LIFT = 256.0


def newton_schulz(x: jax.Array, tolerance: float, arithmetic: Arithmetic = FULL) -> jax.Array:
    """The approximate polar factors of `[count, rows, columns]`."""
    if x.shape[1] > x.shape[2]:
        return newton_schulz(x.mT, tolerance, arithmetic).mT
    if jnp.iscomplexobj(x) or tolerance < 3 * arithmetic.rounding:
        arithmetic = FULL
    error = min(tolerance - arithmetic.rounding, 0.95 * tolerance)
    first, *rest = minimax_quintics(FLOOR, 1.0, error, arithmetic.margin)

    # ‖X·Xᴴ·X·Xᴴ‖^¼ bounds the largest singular value closely, and the first step needs both powers.
    x, _ = normalize(x)
    gram, gram_norm = normalize(_hermitian(x, x, arithmetic))
    square, square_norm = normalize(_hermitian(gram, gram, arithmetic))
    shrink = lax.rsqrt(safe_divisor(square_norm))
    x = times(jnp.sqrt(shrink / safe_divisor(gram_norm)), x)
    a, b, c = first
    x = a * x + _product(b * times(shrink, gram) + c * square, x, arithmetic)

    rows, columns = x.shape[-2:]
    stride = arithmetic.gram_steps if columns > _GRAM_ASPECT * rows else 1
    for start in range(0, len(rest), stride):
        x = _gram_steps(x, rest[start : start + stride], arithmetic)
    return x


def polish(x: jax.Array, error: float, tolerance: float) -> jax.Array:
    """Brings singular values that are within `error` of 1 to within `tolerance`."""
    if x.shape[1] > x.shape[2]:
        return polish(x.mT, error, tolerance).mT
    for quintic in minimax_quintics(1 - error, 1 + error, 0.5 * tolerance, FULL.margin):
        x = _gram_steps(x, [quintic], FULL)
    return x


def _gram_steps(x: jax.Array, quintics: list[Quintic], arithmetic: Arithmetic) -> jax.Array:
    """Runs the steps on R = X·Xᴴ, and applies their product to X once.

    A step is X ← (a·I + Z)·X with Z = b·R + c·R². The multiple of I stays out of every rounded
    matrix, where it would drown the small singular values.
    """
    hermitian = functools.partial(_hermitian, arithmetic=arithmetic)
    gram = hermitian(x, x)
    for step, (a, b, c) in enumerate(quintics):
        z = b * gram + c * hermitian(gram, gram)
        if step == 0:
            total_a, total_z = a, z
        else:
            total_a, total_z = a * total_a, a * total_z + total_a * z + hermitian(z, total_z)
        if step + 1 < len(quintics):
            half = a * gram + hermitian(z, gram)
            gram = a * half + hermitian(half, z)
    return total_a * x + _product(total_z, x, arithmetic)


def _hermitian(a: jax.Array, b: jax.Array, arithmetic: Arithmetic) -> jax.Array:
    """a·bᴴ, where that is known to be Hermitian."""
    size = a.shape[-2]
    cuts = spans(size, min(4, max(1, size // _BLOCK)), 128)
    blocks = triangle(
        len(cuts), lambda i, j: _product(a[:, cuts[i]], adjoint(b[:, cuts[j]]), arithmetic)
    )
    return join_hermitian(blocks)


def _product(a: jax.Array, b: jax.Array, arithmetic: Arithmetic) -> jax.Array:
    if arithmetic.dtype is None:
        return matmul(a, b)
    lifted = [(_LIFT * x).astype(arithmetic.dtype) for x in (a, b)]
    total = jnp.matmul(*lifted, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)
    return total.astype(a.dtype) / _LIFT**2
