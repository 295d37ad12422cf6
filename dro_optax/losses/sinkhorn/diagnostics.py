"""The worst-case distribution behind a Sinkhorn risk, and whether to believe it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dro_optax._common.arrays import PyTree, length_and_direction
from dro_optax._common.meshes import count_devices
from dro_optax.losses.batch.batch import Batch
from dro_optax.losses.batch.explicit_meshes import on_any_mesh
from dro_optax.losses.batch.inputs import MOST_NUMBERS
from dro_optax.losses.batch.rows import Rows
from dro_optax.losses.dual import (
    Dual,
    WeightedSamples,
    budget_price,
    dual_value,
    estimate_at,
    tilt,
)
from dro_optax.losses.search.gradient_search import critical_temperature, is_finite
from dro_optax.losses.search.noise import random_directions
from dro_optax.losses.search.perturbed_loss import PerturbedLoss
from dro_optax.losses.sinkhorn.estimators.estimator import Estimator
from dro_optax.losses.sinkhorn.estimators.sampling import (
    DEFAULT_ESTIMATOR,
)

_COPIES = 8
# Eight times the samples show only about half of a bias, so this guards against one of 10%.
_TOLERATED_GAP = 0.05


class WorstCase(NamedTuple):
    """The result of `worst_case`, for n rows and m samples a row.

    Attributes:
        value: the risk.
        multiplier: λ.
        standard_error: of the value, over random keys.
        reliable: False if the value is biased, or the true one infinite.
        samples: like x, with leaves [n, m, ...].
        weights: [n, m], summing to one.
        divergence: from the kernel, in nats. It is radius/ε where λ is solved for.
        effective_sample_size: [n], from 1 to m.
        kernel_mean: the value at radius zero.
        finite: False if the loss outgrows the transport cost.
    """

    value: Array
    multiplier: Array
    standard_error: Array
    reliable: Array
    samples: PyTree
    weights: Array
    divergence: Array
    effective_sample_size: Array
    kernel_mean: Array
    finite: Array

    @on_any_mesh("self")
    def draw(self, key: Array, count: int) -> tuple[PyTree, Array]:
        """`count` points from the worst case, and the row of x (and y) that each came from."""
        picks = jax.random.choice(key, self.weights.size, (count,), p=self.weights.ravel())
        rows, columns = jnp.divmod(picks, self.weights.shape[1])
        return jax.tree.map(lambda leaf: leaf[rows, columns], self.samples), rows


@jax.jit
def _mean_and_deviation(
    copies: WeightedSamples, rows: Rows, budget: Array, temperature: Array
) -> tuple[Array, Array]:
    """Of the values that the copies give on their own."""
    separate = jax.tree.map(lambda array: array.reshape(len(array) * _COPIES, -1), copies)
    values = tilt(separate, temperature).value.reshape(-1, _COPIES)
    totals = rows.mean(values - values[:, :1])
    mean = budget_price(budget, temperature) + rows.mean(values[:, 0]) + totals.mean()
    return mean, length_and_direction(totals - totals.mean())[0] / (_COPIES - 1) ** 0.5


@jax.jit
def _missed_tail(copies: WeightedSamples, rows: Rows, temperature: Array) -> Array:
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
    return jnp.where(is_regular, scale * rows.mean(nats), 0)


def _audit(
    perturbed: PerturbedLoss,
    key: Array,
    dual: Dual,
    sampler: Estimator,
    temperature: Array,
) -> tuple[Array, Array, Array]:
    """The standard error, a reference value from better samples, and the likely bias."""
    rows = perturbed.batch.rows
    copies = reference = sampler.sample(perturbed, key, dual, _COPIES)
    if not sampler.is_adaptive:
        reference = DEFAULT_ESTIMATOR.sample(perturbed, key, dual, _COPIES)
    else:
        temperature = copies.temperature
    reference_value = dual_value(reference.samples, rows, dual.budget, reference.temperature)
    missed = _missed_tail(reference.samples, rows, reference.temperature)
    mean, deviation = _mean_and_deviation(copies.samples, rows, dual.budget, temperature)
    noise = 1.5 * deviation / _COPIES**0.5
    return deviation, reference_value, missed + jnp.maximum(reference_value - mean - noise, 0)


def check_samples_fit(batch: Batch, estimator: Estimator) -> None:
    if batch.size * estimator.num_samples * batch.width > MOST_NUMBERS * count_devices(batch):
        raise ValueError(
            "worst_case returns up to 2**30 numbers a device; use fewer rows or samples, or "
            "sinkhorn_risk for the value alone."
        )


def has_finite_dual(
    perturbed: PerturbedLoss, key: Array, dual: Dual, temperature: Array
) -> tuple[Array, Array]:
    """Whether the true dual is finite, and the temperature below which it is not."""
    batch = perturbed.batch
    critical = critical_temperature(perturbed, random_directions(key, batch.rows, batch.width))
    return is_finite(critical, temperature, is_solved=dual.temperature is None), critical


def examine(perturbed: PerturbedLoss, key: Array, dual: Dual, sampler: Estimator) -> WorstCase:
    batch = perturbed.batch
    draws, samples, temperature = sampler.sample(perturbed, key, dual)
    value = estimate_at(samples, batch.rows, dual, temperature).value
    tilted = tilt(samples, temperature)

    audit_key, mean_key, growth_key = jax.random.split(jax.random.fold_in(key, 1), 3)
    standard_error, reference, bias = _audit(perturbed, audit_key, dual, sampler, temperature)
    plain = perturbed.losses(perturbed.draw(mean_key, sampler.num_samples)[0])
    kernel_mean = batch.rows.mean(plain.mean(-1))
    finite, critical = has_finite_dual(perturbed, growth_key, dual, temperature)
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
        multiplier=temperature / jnp.asarray(perturbed.kernel.epsilon).astype(batch.dtype),
        standard_error=standard_error,
        reliable=finite & is_unbiased & jnp.isfinite(value),
        samples=perturbed.points(draws),
        weights=batch.rows.weights[:, None] * tilted.probabilities,
        divergence=batch.rows.mean(tilted.divergence),
        effective_sample_size=1 / jnp.sum(tilted.probabilities**2, -1),
        kernel_mean=kernel_mean,
        finite=finite,
    )
