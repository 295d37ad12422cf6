"""Inverse square roots of positive definite matrices, from matrix products alone."""

import jax
import jax.numpy as jnp
from jax import lax

from dro_optax._common.arrays import times
from dro_optax.linalg.arrays import identity_like, inner, matmul, quick_matmul
from dro_optax.linalg.coefficients import minimax_polynomials
from dro_optax.linalg.products import FULL

# A preconditioner needs no more, and four quintics reach it over a range of 10,000.
_TOLERANCE = 0.05


def inverse_root(x: jax.Array, floor: float) -> jax.Array:
    """x^(−½) within 5% on each eigenvalue that is at least `floor`·‖x‖_F, for `[count, n, n]`.

    This is a coupled Newton-Schulz iteration. It keeps `rest` = Zᴴ·x·Z, and the polar factor's
    quintics take the eigenvalues of its square root to one.
    """
    shrink = lax.rsqrt(inner(x, x))
    rest, root = times(shrink, x), None
    for a, b, c in minimax_polynomials(floor**0.5, 1.0, _TOLERANCE, FULL.margin):
        factor = a * identity_like(x) + b * rest + c * quick_matmul(rest, rest)
        # Until the first step has raised the smallest eigenvalues, rounding could flip their sign.
        product = matmul if root is None else quick_matmul
        rest = product(product(factor, rest), factor)
        root = factor if root is None else quick_matmul(root, factor)
    return times(jnp.sqrt(shrink), jnp.asarray(root))
