"""The worst-case distribution behind a Sinkhorn risk, and whether to believe it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dro_optax.losses.batch import LossFn, PyTree, length_and_direction, make_batch
from dro_optax.losses.dual import Atoms, Dual, budget_price, dual_value, make_dual, tilt
from dro_optax.losses.estimators import Estimator, ImportanceSampling, MonteCarlo, Multilevel
from dro_optax.losses.growth import critical_temperature, is_finite
from dro_optax.losses.kernels import Kernel
from dro_optax.losses.landscape import Landscape, make_landscape
from dro_optax.losses.risk import DEFAULT_ESTIMATOR, check_estimator

_COPIES = 8
_MOST_NUMBERS = 2**30
# Eight times the samples show only about half of a bias, so this guards against one of 10%.
_TOLERATED_GAP = 0.05


class WorstCase(NamedTuple):
    """The result of `worst_case`, for n rows and m samples a row."""

    value: Array
    multiplier: Array  # λ
    standard_error: Array  # of the value, over random keys
    reliable: Array  # False if the value is biased or the true one infinite
    samples: PyTree  # like x, with leaves [n, m, ...]
    weights: Array  # [n, m], summing to one
    divergence: Array  # from the kernel, in nats; radius/ε where λ is solved for
    effective_sample_size: Array  # [n], from 1 to m
    kernel_mean: Array  # the value at radius zero
    finite: Array  # False if the loss outgrows the transport cost

    def draw(self, key: Array, count: int) -> tuple[PyTree, Array]:
        """`count` points from the worst case, and the row of x (and y) that each came from."""
        picks = jax.random.choice(key, self.weights.size, (count,), p=self.weights.ravel())
        rows, columns = jnp.divmod(picks, self.weights.shape[1])
        return jax.tree.map(lambda leaf: leaf[rows, columns], self.samples), rows


@jax.jit
def _mean_and_deviation(
    copies: Atoms, weights: Array, budget: Array, temperature: Array
) -> tuple[Array, Array]:
    """Of the values that the copies give on their own."""
    separate = jax.tree.map(lambda array: array.reshape(len(weights) * _COPIES, -1), copies)
    values = weights[:, None] * tilt(separate, temperature).value.reshape(-1, _COPIES)
    totals = (values - values[:, :1]).sum(0)
    mean = budget_price(budget, temperature) + values[:, 0].sum() + totals.mean()
    return mean, length_and_direction(totals - totals.mean())[0] / (_COPIES - 1) ** 0.5


@jax.jit
def _missed_tail(copies: Atoms, weights: Array, temperature: Array) -> Array:
    """How much value lies beyond the reach of the samples, if their weights' tail is log-normal.

    m samples reach about √(2·log m) deviations out, and a spread s puts the mass s out.
    """
    assert copies.log_ratio is not None
    is_regular = (temperature > 0) & (temperature < jnp.inf)
    scale = jnp.where(is_regular, temperature, 1)
    logits = (copies.losses - copies.losses[:, :1]) / scale + copies.log_ratio
    high, higher = jnp.quantile(logits, jnp.array([0.8413, 0.9772], logits.dtype), axis=1)
    reach = math.sqrt(2 * math.log(logits.shape[1] / _COPIES))
    nats = jnp.maximum(higher - high - reach, 0) ** 2 / 2
    return jnp.where(is_regular, scale * jnp.sum(weights * nats), 0)


def _audit(
    landscape: Landscape,
    key: Array,
    dual: Dual,
    sampler: MonteCarlo | ImportanceSampling,
    temperature: Array,
) -> tuple[Array, Array, Array]:
    """The standard error, a second opinion from better samples, and the likely bias."""
    weights = landscape.batch.weights
    copies = reference = sampler.sample(landscape, key, dual, _COPIES)
    if isinstance(sampler, MonteCarlo):
        reference = DEFAULT_ESTIMATOR.sample(landscape, key, dual, _COPIES)
    else:
        temperature = copies.temperature
    opinion = dual_value(reference.atoms, weights, dual.budget, reference.temperature)
    missed = _missed_tail(reference.atoms, weights, reference.temperature)
    mean, deviation = _mean_and_deviation(copies.atoms, weights, dual.budget, temperature)
    noise = 1.5 * deviation / _COPIES**0.5
    return deviation, opinion, missed + jnp.maximum(opinion - mean - noise, 0)


def worst_case(
    loss_fn: LossFn,
    key: Array,
    x: PyTree,
    y: PyTree = None,
    *,
    kernel: Kernel,
    radius: ArrayLike = 0.0,
    multiplier: ArrayLike | None = None,
    estimator: Estimator = DEFAULT_ESTIMATOR,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    linear: ArrayLike | None = None,
    chunk_size: int | None = None,
) -> WorstCase:
    """The value of `sinkhorn_risk` for the same arguments, with its samples and diagnostics.

    The diagnostics take about ten times as many evaluations as the value. `Multilevel` has no
    weighted samples, so it is replaced by the `MonteCarlo` estimator that it is unbiased for.

    >>> import jax, dro_optax as dro
    >>> key, kernel = jax.random.key(0), dro.Gaussian(0.25)
    >>> examine = lambda x: dro.worst_case(lambda z: z, key, x, kernel=kernel, radius=0.5)
    >>> worst = jax.jit(examine)(jax.numpy.array([1.0, 3.0]))
    >>> print(f"{worst.value:.3f} {worst.divergence:.3f} {worst.reliable}")
    3.000 2.000 True
    """
    check_estimator(estimator)
    sampler = MonteCarlo(2**estimator.max_level) if isinstance(estimator, Multilevel) else estimator
    batch = make_batch(x, y, where, weights)
    if batch.size * sampler.num_samples * batch.width > _MOST_NUMBERS:
        raise ValueError("worst_case can return up to 2**30 numbers; use fewer rows or samples.")
    landscape = make_landscape(loss_fn, batch, kernel, linear, chunk_size)
    dual = make_dual(kernel.epsilon, radius, multiplier, batch.dtype)

    draws, atoms, temperature = sampler.sample(landscape, key, dual)
    value = dual_value(atoms, batch.weights, dual.budget, temperature)
    tilted = tilt(atoms, temperature)

    audit_key, mean_key, growth_key = jax.random.split(jax.random.fold_in(key, 1), 3)
    standard_error, reference, bias = _audit(landscape, audit_key, dual, sampler, temperature)
    plain = landscape.losses(landscape.draw(mean_key, sampler.num_samples)[0])
    kernel_mean = jnp.sum(batch.weights * plain.mean(-1))
    critical = critical_temperature(landscape, landscape.random_direction(growth_key))
    finite = is_finite(critical, temperature, is_solved=dual.temperature is None)
    premium, gap = reference - kernel_mean, jnp.abs(value - reference)
    if dual.temperature is None:
        # The true temperature cannot be below the critical one, whatever the samples say.
        gap += jnp.where(finite & (critical > temperature), critical - temperature, 0) * dual.budget
    else:
        premium -= budget_price(dual.budget, temperature)
    rounding = 100 * jnp.finfo(batch.dtype).eps * jnp.abs(value)
    tolerance = _TOLERATED_GAP * jnp.maximum(premium, 0) + rounding
    is_close = (gap <= tolerance + 4 * standard_error) & (bias <= tolerance)
    is_unbiased = jnp.isinf(temperature) | is_close
    return WorstCase(
        value=value,
        multiplier=temperature / jnp.asarray(kernel.epsilon).astype(batch.dtype),
        standard_error=standard_error,
        reliable=finite & is_unbiased & jnp.isfinite(value),
        samples=landscape.points(draws),
        weights=batch.weights[:, None] * tilted.probabilities,
        divergence=jnp.sum(batch.weights * tilted.divergence),
        effective_sample_size=1 / jnp.sum(tilted.probabilities**2, -1),
        kernel_mean=kernel_mean,
        finite=finite,
    )
