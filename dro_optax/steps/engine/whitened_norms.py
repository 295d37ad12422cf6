"""The norm ‖A·G·B‖ for fixed A and B, and its direction A·O·B, rescaled to the size of O."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from dro_optax._common.arrays import safe_divisor, times, widen
from dro_optax.linalg.arrays import (
    adjoint,
    identity_like,
    inner,
    normalize,
    quick_matmul,
    split_scale,
)
from dro_optax.linalg.block_diagonal import between
from dro_optax.linalg.coefficients import minimax_polynomials
from dro_optax.linalg.platforms import Platform
from dro_optax.steps.norms import Norm

# It takes singular values from 0.08 to 1 within a factor of four of each other. Two quintics, or a
# narrower range, train no better.
_QUINTIC = minimax_polynomials(0.08, 1.0, 0.2, 0.01)[0]
# The roots' largest entry, and the trace of K. At these sizes, products stay well within float16.
_ROOT_SIZE, _TRACE = 4.0, 64.0


@dataclass(frozen=True)
class Whitened(Norm):
    """Another norm, whitened by the block-diagonal A and B."""

    left: jax.Array
    right: jax.Array
    norm: Norm

    def decompose(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        left, right = _one_for_each(x, self.left, self.right)
        factor, _ = self.norm.decompose(split_scale(between(left, x, right))[1])
        return _rescaled(x, between(left, factor, right), normalize(factor)[1])


@dataclass(frozen=True)
class RoughlyWhitened(Norm):
    """The whitened nuclear norm, with one quintic for the polar factor. It is given A² and B²."""

    left: jax.Array
    right: jax.Array
    platform: Platform

    def decompose(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        # float16 has TF32's digits. In bfloat16, whitening would magnify the rounding too much.
        dtype = jnp.float16 if (self.platform, x.dtype) == ("gpu", jnp.float32) else x.dtype
        roots = (_at_root_size(root).astype(dtype) for root in (self.left, self.right))
        left, right = _one_for_each(x, *roots)
        return _rescaled(x, *_rough_direction(left, x.astype(dtype), right))


def _at_root_size(root: jax.Array) -> jax.Array:
    return times(_ROOT_SIZE / jnp.diagonal(root, axis1=2, axis2=3).real.max((1, 2)), root)


def _one_for_each(x: jax.Array, *roots: jax.Array) -> list[jax.Array]:
    """A radius estimator may ask about several errors of each matrix."""
    return [jnp.repeat(root, len(x) // len(root), 0) for root in roots]


def _rescaled(x: jax.Array, direction: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The direction at this Frobenius norm, and ⟨x, it⟩, which only rounding can make negative."""
    gain = size * lax.rsqrt(safe_divisor(inner(direction, direction)))
    return times(gain, direction), gain * jnp.maximum(inner(x, direction), 0)


def _rough_direction(
    left: jax.Array, x: jax.Array, right: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A multiple of A·f(A·x·B)·B for the quintic f, and the root of an estimate of x's rank.

    With f(X) = X·P(Xᴴ·X), Y = A²·x·B² and K = xᴴ·Y, it is Y·P(K). That needs no fourth root, and
    two products fewer. K is similar to Xᴴ·X, so the traces of their powers agree.
    """
    if x.shape[1] < x.shape[2]:
        direction, size = _rough_direction(right, adjoint(x), left)
        return adjoint(direction), size
    y, wide = between(left, x, right), widen(x).dtype
    k = quick_matmul(adjoint(x), y, preferred_element_type=wide)
    k = times(_TRACE / safe_divisor(jnp.trace(k, axis1=1, axis2=2).real), k).astype(x.dtype)
    k, square = widen(k) / _TRACE, quick_matmul(k, k, preferred_element_type=wide) / _TRACE**2
    sum_of_squares = safe_divisor(jnp.trace(square, axis1=1, axis2=2).real)
    sum_of_fourths = safe_divisor(inner(adjoint(square), square))
    shrink = jnp.abs(sum_of_fourths) ** -0.25  # Its inverse bounds the largest eigenvalue closely.
    a, b, c = _QUINTIC
    polynomial = a * identity_like(k) + times(b * shrink, k) + times(c * shrink**2, square)

    # With Σλ = 1, 1/Σλ² counts the eigenvalues if they are equal, and too few if they differ.
    # `spread` is one in the first case, and makes up for the second.
    spread = sum_of_fourths / sum_of_squares**3
    rank = jnp.clip(spread**2 / sum_of_squares, 1, x.shape[2])
    return quick_matmul(y, polynomial.astype(x.dtype), preferred_element_type=wide), jnp.sqrt(rank)
