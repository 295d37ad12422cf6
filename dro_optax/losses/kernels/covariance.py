"""The factor F of a covariance C = FFᵀ, with a derivative that needs no eigenvector's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

_TOLERANCE = 1e-4  # in the correlations


def _factor(covariance: Any) -> Any:
    is_concrete = not isinstance(covariance, jax.core.Tracer)
    xp: Any = np if is_concrete else jnp
    matrix = xp.asarray(covariance).astype(float)
    if matrix.ndim != 2 or matrix.shape != matrix.T.shape:
        raise ValueError(f"covariance must be a square matrix, got shape {matrix.shape}.")
    # Factoring the correlations keeps features of very different units apart from rounding.
    deviations = xp.sqrt(xp.abs(xp.diag(matrix)))
    divisors = xp.where(deviations > 0, deviations, 1)
    correlations = matrix / xp.outer(divisors, divisors)
    values, vectors = xp.linalg.eigh(correlations)
    if is_concrete and max(-values[0], np.abs(correlations - correlations.T).max()) > _TOLERANCE:
        raise ValueError("covariance must be symmetric and positive semi-definite.")
    rounding = 8 * jnp.finfo(jnp.promote_types(covariance.dtype, "float32")).eps * values[-1]
    return vectors * xp.outer(deviations, xp.sqrt(xp.where(values > rounding, values, 0)))


def square_root(covariance: Any) -> Any:
    """F with FFᵀ = covariance, whose leading columns are zero if the rank is not full."""
    if not isinstance(covariance, jax.core.Tracer):
        return _factor(covariance)
    root = jnp.asarray(_factor(stop_gradient(covariance)))
    return _following(covariance.astype(root.dtype), root)


@jax.jit
def current_root(covariance: Array, root: Array) -> Array:
    """A stored `root`, as a function of the `covariance` that is a pytree's leaf beside it.

    If an optimizer has changed either leaf, the covariance is factored again.
    """
    covariance, root = covariance.astype(root.dtype), stop_gradient(root)
    fixed = stop_gradient(covariance)
    deviations = _deviations(root)
    probe = jnp.cos(jnp.arange(len(root), dtype=root.dtype)) / deviations
    miss = jnp.sum(root * (root * probe[:, None]).sum(0)[None], 1) - (fixed * probe[None]).sum(1)
    is_stale = jnp.abs(miss / deviations).max() > _TOLERANCE / 10 * len(root) ** 0.5
    root = jax.lax.cond(is_stale, lambda: _factor(fixed).astype(root.dtype), lambda: root)
    return _following(covariance, root)


def _deviations(root: Array) -> Array:
    variances = jnp.sum(root**2, 1)
    return jnp.sqrt(jnp.where(variances > 0, variances, 1))


@jax.custom_jvp
def _following(covariance: Array, root: Array) -> Array:
    """`root`, moving with the covariance in any way that keeps its rank."""
    return root


@_following.defjvp
@jax.default_matmul_precision("highest")
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """dF = (I − P/2)·dC·Gᵀ, where G inverts F on its range and P = FG projects onto that."""
    root, change = _following(*primals), (tangents[0] + tangents[0].T) / 2
    deviations = _deviations(root)
    cutoff = float(jnp.finfo(root.dtype).eps) ** 0.5
    inverse = jnp.linalg.pinv(root / deviations[:, None], cutoff) / deviations[None]
    whole = change @ inverse.T
    return root, whole - root @ (inverse @ whole) / 2
