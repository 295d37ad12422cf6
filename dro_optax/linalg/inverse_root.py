"""Inverse square roots of positive definite matrices, from matrix products alone."""

import jax
import jax.numpy as jnp
from jax import lax

from dro_optax._common.arrays import times
from dro_optax.linalg.arrays import identity_like, inner, matmul
from dro_optax.linalg.coefficients import minimax_polynomials
from dro_optax.linalg.products import FULL

# A preconditioner needs no more, and four quintics reach it over a range of 10,000.
_TOLERANCE = 0.05


def inverse_root(x: jax.Array, floor: float) -> jax.Array:
    """x^(−½) within 5% on each eigenvalue that is at least `floor`·‖x‖_F, for `[count, n, n]`.

    This is the coupled Newton-Schulz iteration: the polar factor's quintics take the eigenvalues of
    x^½ to one. It needs full precision, since rounding must not make an eigenvalue negative.
    """
    shrink = lax.rsqrt(inner(x, x))
    identity = identity_like(x)
    root, inverse = times(shrink, x), None
    for a, b, c in minimax_polynomials(floor**0.5, 1.0, _TOLERANCE, FULL.margin):
        rest = root if inverse is None else matmul(inverse, root)
        factor = a * identity + b * rest + c * matmul(rest, rest)
        root = matmul(root, factor)
        inverse = factor if inverse is None else matmul(factor, inverse)
    return times(jnp.sqrt(shrink), jnp.asarray(inverse))
