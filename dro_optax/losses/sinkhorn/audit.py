"""Checks an estimate against runs that restart from afar and then anneal, whatever they see."""

import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from dro_optax._common.arrays import length_and_direction
from dro_optax.losses.batch.loops import repeat
from dro_optax.losses.batch.rows import Rows
from dro_optax.losses.dual import Dual, Estimate, budget_price
from dro_optax.losses.search.gradient_search import critical_temperature, is_finite
from dro_optax.losses.search.noise import random_directions, substream
from dro_optax.losses.search.perturbed_loss import PerturbedLoss
from dro_optax.losses.sinkhorn.estimators.effort import Effort
from dro_optax.losses.sinkhorn.estimators.estimator import Estimator
from dro_optax.losses.sinkhorn.estimators.importance import (
    DEFAULT_ESTIMATOR,
    Annealed,
    ImportanceSampling,
)
from dro_optax.losses.sinkhorn.rounding import is_lost_in_rounding

_COPIES, _ANNEALED_COPIES, _CHECKS = 8, 4, 4
_CHECK_EFFORT, _NO_EFFORT = Effort(2, 2, 8, 96), Effort(0, 0, 0, 0)
# Shares of the premium. They leave room for the checks' own bias and noise below a tenth.
_TOLERATED_BIAS, _TOLERATED_ERROR = 0.05, 0.075
# The premium of a linear loss at 0.05 nats, in its standard deviations. Smaller ones count as this.
_LEAST_PREMIUM = 0.3


class Doubt(enum.IntEnum):
    """Why a `WorstCase` is not reliable. Where several hold, it reports the first.

    Examples:
        >>> import dro_optax as dro
        >>> dro.Doubt(1).name
        'INFINITE'
    """

    NONE = 0
    INFINITE = 1
    NOT_A_NUMBER = 2
    ROUNDING = 3
    BIAS = 4
    NOISE = 5

    @property
    def advice(self) -> str:
        """The cause in words, with what to try."""
        return _ADVICE[self]


_ADVICE = {
    Doubt.NONE: "",
    Doubt.INFINITE: "The true risk is infinite: far from the data, the loss outgrows "
    "λ times the transport cost. Bound the kernel with a box, or raise a fixed λ.",
    Doubt.NOT_A_NUMBER: "The loss is NaN or infinite at some samples. Bound the kernel with a box, "
    "or write the loss so that it cannot overflow.",
    Doubt.ROUNDING: "Rounding hides the kernel's moves: they are too small for the precision of x "
    "or of the model. Centre the features, compute in a wider type, or raise epsilon.",
    Doubt.BIAS: "The estimate is biased: annealed chains reach another value, or do not agree on "
    "one. Use dro.Annealed(), with more steps if you already do.",
    Doubt.NOISE: "The estimate is noisy: other keys give another value. Use more samples.",
}


class Verdict(NamedTuple):
    doubt: Array
    standard_error: Array
    kernel_mean: Array
    finite: Array


class _Runs(NamedTuple):
    row_values: Array  # [rows, runs]
    temperatures: Array  # [runs]


def has_finite_dual(
    perturbed: PerturbedLoss, key: Array, dual: Dual, temperature: Array
) -> tuple[Array, Array]:
    """Whether the true dual is finite, and the temperature below which it is not."""
    batch = perturbed.batch
    critical = critical_temperature(perturbed, random_directions(key, batch.rows, batch.width))
    return is_finite(critical, temperature, is_solved=dual.temperature is None), critical


def audit(
    perturbed: PerturbedLoss,
    key: Array,
    dual: Dual,
    estimator: Estimator,
    estimate: Estimate | None = None,
) -> Verdict:
    """Judges the `estimator`, and its one `estimate` if that is given."""
    run_key, mean_key, growth_key, rounding_key = (substream(key, n) for n in range(3, 7))
    dual, rows, estimate = stop_gradient((dual, perturbed.batch.rows, estimate))
    copies, checks = _copies_and_checks(perturbed, run_key, dual, estimator)
    temperature = copies.temperatures.mean() if estimate is None else estimate.temperature
    finite, critical = has_finite_dual(perturbed, growth_key, dual, temperature)
    plain = perturbed.losses(perturbed.draw(mean_key, max(estimator.num_samples, 32))[0])
    kernel_mean = rows.mean(plain.mean(-1))

    mean, deviation = _summary(copies, rows)
    reference, reference_deviation = _summary(checks, rows)
    value = mean if estimate is None else estimate.value
    premium = jnp.maximum(reference, mean) - kernel_mean
    if dual.temperature is not None:
        premium -= budget_price(dual.budget, temperature)
    premium = jnp.fmax(premium, _LEAST_PREMIUM * rows.mean(_deviation(stop_gradient(plain))))

    noise = jnp.hypot(
        deviation / len(copies.temperatures) ** 0.5, reference_deviation / _CHECKS**0.5
    )
    offset = reference - mean
    offset -= jnp.clip(offset, -1.5 * noise, 1.5 * noise)
    bias = jnp.abs(offset) + _shortfall(checks, rows)
    if dual.temperature is None:
        # The true temperature cannot be below the critical one, whatever the samples say.
        bias += (
            jnp.where(finite & (critical > temperature), critical - temperature, 0) * dual.budget
        )
    # Plain draws are noisy by design, and their standard error says how much.
    error = jnp.abs(mean + offset - value) - (0 if estimator.is_adaptive else 4 * deviation)
    rounding = 100 * jnp.finfo(value.dtype).eps * jnp.abs(value)
    scale = jnp.sqrt(checks.temperatures.mean()) * jnp.sqrt(premium)
    moves = temperature < jnp.inf
    doubts = {
        Doubt.INFINITE: ~finite,
        Doubt.NOT_A_NUMBER: ~jnp.isfinite(value),
        Doubt.ROUNDING: moves & is_lost_in_rounding(perturbed, rounding_key, scale),
        Doubt.BIAS: moves & ~(bias <= _TOLERATED_BIAS * premium + rounding),
        Doubt.NOISE: moves & ~(error <= _TOLERATED_ERROR * premium + rounding),
    }
    doubt = jnp.select(list(doubts.values()), [jnp.int32(each.value) for each in doubts])
    return Verdict(doubt, deviation, kernel_mean, finite)


def _copies_and_checks(
    perturbed: PerturbedLoss, key: Array, dual: Dual, estimator: Estimator
) -> tuple[_Runs, _Runs]:
    """Runs of the estimator with other keys, and runs with the checks' effort."""
    rows = perturbed.batch.rows
    if isinstance(estimator, ImportanceSampling):
        # The two differ only in their effort, so one compiled loop serves both.
        def either(index: Array, key: Array) -> Estimate:
            choose = functools.partial(jnp.where, index < _COPIES)
            effort = jax.tree.map(choose, estimator.effort or _NO_EFFORT, _CHECK_EFFORT)
            return estimator.with_effort(perturbed, key, dual, effort)

        runs = _repeated(either, key, _COPIES + _CHECKS, rows)
        return (
            jax.tree.map(lambda each: each[..., :_COPIES], runs),
            jax.tree.map(lambda each: each[..., _COPIES:], runs),
        )

    def copy(_: Array, key: Array) -> Estimate:
        return Estimator.estimate(estimator, perturbed, key, dual)  # from its weighted samples

    def check(_: Array, key: Array) -> Estimate:
        return DEFAULT_ESTIMATOR.with_effort(perturbed, key, dual, _CHECK_EFFORT)

    copy_key, check_key = substream(key, 4), substream(key, 5)
    count = _ANNEALED_COPIES if isinstance(estimator, Annealed) else _COPIES
    return _repeated(copy, copy_key, count, rows), _repeated(check, check_key, _CHECKS, rows)


def _repeated(run: Callable[[Array, Array], Estimate], key: Array, count: int, rows: Rows) -> _Runs:
    def record(index: Array, runs: _Runs) -> _Runs:
        _, row_values, temperature = run(index, jax.random.fold_in(key, index))
        return _Runs(
            runs.row_values.at[:, index].set(row_values),
            runs.temperatures.at[index].set(temperature),
        )

    row_values = jnp.zeros_like(rows.weights, shape=(len(rows.weights), count))
    return repeat(record, count, _Runs(row_values, jnp.zeros(count, row_values.dtype)))


def _deviation(values: Array) -> Array:
    """Along the last axis, without overflow."""
    changes = values - values[..., :1]
    length = length_and_direction(changes - changes.mean(-1, keepdims=True))[0]
    return length / (values.shape[-1] - 1) ** 0.5


@jax.jit
def _summary(runs: _Runs, rows: Rows) -> tuple[Array, Array]:
    """The mean and the standard deviation of the runs' values."""
    first = runs.row_values[:, :1]
    changes = rows.mean(runs.row_values - first)
    return rows.mean(first[:, 0]) + changes.mean(), _deviation(changes)


@jax.jit
def _shortfall(runs: _Runs, rows: Rows) -> Array:
    """How far too low the runs may all be.

    A row's value is T times the log of a mean weight. If that log varies by s between runs, it is
    low by s²/2 if it is normal, and by about twice that where the weights have a heavy tail.
    """
    deviations, temperature = _deviation(runs.row_values), runs.temperatures.mean()
    nats = deviations / jnp.maximum(temperature, jnp.finfo(temperature.dtype).tiny)
    return rows.mean(deviations * jnp.minimum(nats, 2))
