"""Steps against every gradient distribution whose first two moments are near the samples'.

With μ the gradient and Σ = (1/k)·Σᵢ (Gᵢ − Ḡ)(Gᵢ − Ḡ)ᵀ over the whole tree, the means of those
distributions fill the ellipsoid {μ + Σ^½·u : ‖u‖² ≤ γ}. In Delage and Ye's terms γ = min(γ₁, γ₂).
"""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from dro_optax._common.arrays import as_inexact, promoting, safe_divisor, times, widen
from dro_optax._common.checks import check_scalar
from dro_optax.linalg.arrays import adjoint, matmul
from dro_optax.linalg.meshes import keeping_sharding, refuse_slices
from dro_optax.steps.samples import matching_samples, sample_scale, sum_rows

Covariance = Literal["full", "diagonal"]

_MOST_NEWTON_STEPS = 50
# The full covariance takes the eigenvectors of a k × k matrix at every step.
_MOST_ROWS = 4096


@promoting
def moment_set_value(
    step: Any,
    sample_grads: Any,
    *,
    gamma: ArrayLike,
    covariance: Covariance = "full",
    relu: bool = False,
) -> jax.Array:
    """The worst expected slope of a step d over the moment set: ⟨d, Ḡ⟩ + √(γ·dᵀΣd).

    Args:
        step: A tree like the parameters.
        sample_grads: The same tree, with k gradients on a leading axis.
        gamma: The squared Mahalanobis radius.
        covariance: "full" or "diagonal".
        relu: Count only descent, min(0, ⟨d, G⟩). The worst case is then min(0, the above).

    Returns:
        A scalar. If it is negative, the step descends under every distribution in the set.

    Examples:
        >>> samples = jnp.array([[2.0], [4.0]])
        >>> round(float(moment_set_value(jnp.array([-1.0]), samples, gamma=4.0)), 4)
        -1.0
    """
    _check(gamma, covariance)
    samples = matching_samples(step, sample_grads, "moment_set_value")
    terms = [
        (_rows(x) * widen(d).reshape(1, -1).conj()).real
        for d, x in zip(jax.tree.leaves(step), samples, strict=True)
    ]
    slopes = jnp.stack([x.sum(1) for x in terms]).sum(0)
    spreads = [_residuals(x) for x in (terms if covariance == "diagonal" else [slopes])]
    variance = jnp.asarray(sum(jnp.sum(x**2) for x in spreads))
    # Not sqrt(variance), whose gradient at the zero step is infinite.
    value = slopes.mean() + jnp.sqrt(gamma) * variance * lax.rsqrt(safe_divisor(variance))
    return jnp.minimum(value, 0) if relu else value


def scale_by_moment_set(
    gamma: ArrayLike, covariance: Covariance = "full"
) -> optax.GradientTransformationExtraArgs:
    """Replaces the gradient with the shortest one in the moment set.

    Its negative, times η, minimises `moment_set_value` + ‖d‖²/(2η). Pass
    `update(..., sample_grads=tree)`, with k gradients on a leading axis. Memory is
    O(k × parameters).

    Args:
        gamma: The squared Mahalanobis radius. Zero leaves the gradient as it is.
        covariance: "full", which is exact and takes up to 4,096 rows, or "diagonal".

    Returns:
        A transformation with no state, which keeps the gradient's sign.

    Examples:
        >>> tx, samples = scale_by_moment_set(gamma=4.0), jnp.array([[2.0], [4.0]])
        >>> shortest, _ = tx.update(samples.mean(0), tx.init(samples[0]), sample_grads=samples)
        >>> round(float(shortest[0]), 4)
        1.0
    """
    _check(gamma, covariance)

    def update(
        updates: Any, state: Any, params: Any = None, *, sample_grads: Any = None, **_: Any
    ) -> tuple[Any, Any]:
        samples = matching_samples(updates, sample_grads, "scale_by_moment_set")
        if covariance == "full" and samples and len(samples[0]) > _MOST_ROWS:
            raise ValueError(
                f"covariance='full' takes at most {_MOST_ROWS} rows of sample_grads, got "
                f"{len(samples[0])}. Average them into microbatches, or use 'diagonal'."
            )
        gradients = jax.tree.map(as_inexact, updates)
        refuse_slices(gradients)
        return (_shortest(gradients, samples, gamma, covariance) if samples else updates), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)


def _check(gamma: ArrayLike, covariance: str) -> None:
    check_scalar("gamma", gamma, at_least=0)
    if covariance not in ("full", "diagonal"):
        raise ValueError(f"covariance must be 'full' or 'diagonal', got {covariance!r}.")


def _rows(samples: jax.Array) -> jax.Array:
    return widen(samples).reshape(len(samples), -1)


def _residuals(rows: jax.Array) -> jax.Array:
    """R, with Σ = RᵀR."""
    return (rows - sum_rows(rows)[None] / len(rows)) / math.sqrt(len(rows))


@functools.partial(jax.jit, static_argnums=3)
def _shortest(updates: Any, samples: list[jax.Array], gamma: ArrayLike, covariance: str) -> Any:
    shifts = _full_shifts if covariance == "full" else _diagonal_shifts
    return keeping_sharding(functools.partial(_shift, shifts), updates, updates, samples, gamma)


@promoting
def _shift(solve: Any, updates: Any, samples: list[jax.Array], gamma: ArrayLike) -> Any:
    gradients = jax.tree.leaves(updates)
    residuals = [_residuals(_rows(x)) for x in samples]
    # In units of the largest residual, no square leaves the floating-point range.
    unit = safe_divisor(jnp.stack([jnp.max(jnp.abs(x), initial=0) for x in residuals]).max())
    residuals = [times(1 / unit, x) for x in residuals]
    unit *= sample_scale(gradients, samples)
    means = [times(1 / unit, widen(x).ravel()) for x in gradients]
    shifts = solve(means, residuals, jnp.asarray(gamma, unit.dtype))
    leaves = [
        times(unit, mean - shift).reshape(x.shape).astype(x.dtype)
        for x, mean, shift in zip(gradients, means, shifts, strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(updates), leaves)


def _full_shifts(
    means: list[jax.Array], residuals: list[jax.Array], gamma: jax.Array
) -> list[jax.Array]:
    """Σ(Σ + τI)⁻¹μ, through the eigenvectors of the k × k matrix RRᵀ."""
    gram = sum(matmul(r, adjoint(r)).real for r in residuals)
    overlap = sum(matmul(r.conj(), mean).real for r, mean in zip(residuals, means, strict=True))
    variances, basis = jnp.linalg.eigh(jnp.asarray(gram))
    is_rounding = variances <= 8 * jnp.finfo(variances.dtype).eps * variances[-1]
    loads = jnp.where(is_rounding, 0, matmul(jnp.asarray(overlap), basis))
    variances = jnp.where(is_rounding, 1, variances)
    weights = matmul(basis, loads / (variances + _ridge(variances, loads, gamma)))
    return [matmul(weights.astype(r.dtype), r) for r in residuals]


def _diagonal_shifts(
    means: list[jax.Array], residuals: list[jax.Array], gamma: jax.Array
) -> list[jax.Array]:
    variances = [sum_rows(jnp.abs(r) ** 2) for r in residuals]
    joined = jnp.concatenate(variances)
    loads = jnp.sqrt(joined) * jnp.concatenate([jnp.abs(mean) for mean in means])
    ridge = _ridge(safe_divisor(joined), loads, gamma)
    shares = [1 - jnp.where(s == 0, 1, 1 / (1 + s / ridge)) for s in variances]
    return list(map(times, shares, means))


def _ridge(variances: jax.Array, loads: jax.Array, gamma: jax.Array) -> jax.Array:
    """The least τ ≥ 0 with h(τ) = Σ (load/(variance + τ))² ≤ γ.

    Newton's method on 1/√h rises monotonically to it from the τ that the largest term needs.
    """
    loads = jnp.abs(loads) * lax.rsqrt(safe_divisor(gamma))

    def rise(carry: Any) -> Any:
        count, ridge, _ = carry
        terms = (loads / (variances + ridge)) ** 2
        total, slope = terms.sum(), jnp.sum(terms / (variances + ridge))
        step = jnp.maximum(total * (jnp.sqrt(total) - 1) / safe_divisor(slope), 0)
        return count + 1, ridge + step, step > 4 * jnp.finfo(ridge.dtype).eps * ridge

    start = jnp.int32(0), jnp.max(loads - variances, initial=0), jnp.bool(True)
    ridge = lax.while_loop(lambda x: x[2] & (x[0] < _MOST_NEWTON_STEPS), rise, start)[1]
    return jnp.where(gamma == 0, jnp.inf, ridge)
