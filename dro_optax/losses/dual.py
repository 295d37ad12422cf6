"""The entropic dual T·η + mean T·log mean exp(loss/T), with temperature T and budget η."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from dro_optax.losses.batch.inputs import as_scalar
from dro_optax.losses.batch.rows import Rows
from dro_optax.losses.root_finding import by_grids, by_newton

# Up to this many samples, a grid's extra arithmetic costs an accelerator less than a loop's waits.
_MOST_SAMPLES_FOR_GRIDS = 2**20


class WeightedSamples(NamedTuple):
    """For each row, a discrete stand-in for its kernel. Fields are [rows, count]."""

    losses: Array
    log_ratio: Array | None = None  # log of kernel density over proposal density
    masses: Array | None = None  # each row sums to one; None means equal masses


class Tilt(NamedTuple):
    """Each row's samples, reweighted by exp(loss/T)."""

    value: Array  # T·log mean exp(loss/T)
    probabilities: Array
    divergence: Array  # from the kernel, in nats
    variance: Array  # of loss/T, which is −d divergence / d log T


class Dual(NamedTuple):
    """The budget η, and the temperature T, which is None where it is to be solved for."""

    budget: Array
    temperature: Array | None


class Estimate(NamedTuple):
    """The value of the dual, which is the mean of its rows' values, and its temperature."""

    value: Array
    row_values: Array
    temperature: Array


def make_dual(
    epsilon: ArrayLike, radius: ArrayLike | None, multiplier: ArrayLike | None, dtype: jnp.dtype
) -> Dual:
    epsilon = as_scalar("epsilon", epsilon, dtype, above=0, below=jnp.inf)
    radius = 0.0 if radius is None else radius
    budget = as_scalar("radius", radius, dtype, at_least=0, below=jnp.inf) / epsilon
    if multiplier is None:
        return Dual(budget, None)
    return Dual(budget, as_scalar("multiplier", multiplier, dtype, at_least=0) * epsilon)


def mixture_log_ratio(first: Array, second: Array) -> Array:
    """The `log_ratio` of an even mixture, from its parts' log densities over the kernel's."""
    # Unlike logaddexp − log 2, this is exactly zero where both parts are the kernel.
    return -jnp.maximum(first, second) - jnp.log1p(jnp.expm1(-jnp.abs(first - second)) / 2)


def _gaps(samples: WeightedSamples) -> tuple[Array, Array, Array]:
    """Writes the losses as top + spread·gaps, with gaps in [−1, 0]."""
    counts = None if samples.masses is None else samples.masses != 0
    fixed = stop_gradient(samples.losses)
    top = fixed.max(-1, keepdims=True, where=counts, initial=-jnp.inf)
    spread = top - fixed.min(-1, keepdims=True, where=counts, initial=jnp.inf)
    # The coldest temperature is spread·eps², which must not underflow, even in a derivative.
    least = float(jnp.finfo(spread.dtype).tiny / jnp.finfo(spread.dtype).eps ** 3)
    spread = jnp.where(spread > 0, jnp.maximum(spread, least), spread)
    gaps = samples.losses - top
    # XLA may compute a loss twice, with and without a fused multiply-add. A low temperature would
    # blow that rounding up, so the top's gap is set to exactly zero, with its gradient kept.
    candidates = fixed if counts is None else jnp.where(counts, fixed, -jnp.inf)
    is_top = jnp.arange(gaps.shape[-1])[None] == candidates.argmax(-1, keepdims=True)
    gaps -= stop_gradient(jnp.where(is_top | (gaps > 0), gaps, 0))
    if counts is not None:
        gaps = jnp.where(counts, gaps, 0)
    return top, spread, gaps / jnp.where(spread > 0, spread, 1)


@jax.jit
def tilt(samples: WeightedSamples, temperature: Array) -> Tilt:
    """Accurate at every temperature from zero (the maximum) to infinity (the mean)."""
    return _tilt(samples, *_gaps(samples), temperature)


def _tilt(
    samples: WeightedSamples, top: Array, spread: Array, gaps: Array, temperature: Array
) -> Tilt:
    masses = 1 / gaps.shape[-1] if samples.masses is None else samples.masses
    # A constant row has no scale of its own, but its log_ratio still counts in units of T.
    unit = jnp.where(spread > 0, spread, 1)
    extreme = jnp.finfo(gaps.dtype).eps ** 2
    is_extreme = (temperature < extreme * unit) | (extreme * temperature > unit)
    clamped = jnp.where(temperature < unit, extreme, 1 / extreme)
    relative = jnp.where(is_extreme, clamped, temperature / unit)

    scores = gaps / relative
    logits = scores if samples.log_ratio is None else scores + samples.log_ratio
    peak = 0 if samples.log_ratio is None else stop_gradient(logits.max(-1, keepdims=True))
    terms = masses * jnp.exp(logits - peak)
    total = terms.sum(-1, keepdims=True)
    # Near a total of one, log(total) would lose the digits that a large T then multiplies.
    deficit = (masses * jnp.expm1(logits - peak)).sum(-1, keepdims=True)
    log_mean = peak + jnp.where(total > 0.5, jnp.log1p(jnp.maximum(deficit, -0.75)), jnp.log(total))

    probabilities = terms / total
    mean_score = (terms * scores).sum(-1, keepdims=True) / total
    value = jnp.where(top == jnp.inf, top, top + unit * (relative * log_mean))
    variance = (probabilities * (scores - mean_score) ** 2).sum(-1)
    return Tilt(value[:, 0], probabilities, (mean_score - log_mean)[:, 0], variance)


@jax.jit
def solve_temperature(
    parts: Sequence[WeightedSamples],
    rows: Rows,
    budget: Array,
    start: Array,
    bounds: tuple[ArrayLike, ArrayLike] = (0.0, jnp.inf),
) -> Array:
    """The T within `bounds` at which the divergences of independent `parts` sum to the budget."""
    parts, rows, budget, start, bounds = stop_gradient((parts, rows, budget, start, bounds))
    eps = jnp.finfo(rows.weights.dtype).eps
    prepared = [(part, *_gaps(part)) for part in parts]
    spread = sum(rows.max(jnp.where(rows.weights > 0, each[2][:, 0], 0)) for each in prepared)
    unit = jnp.where(spread > 0, spread, 1)
    coldest = 2 * jnp.log(eps)
    low, high = (jnp.clip(jnp.log(bound / unit), coldest, -coldest) for bound in bounds)

    def divergence(log_t: Array) -> tuple[Array, Array]:
        tilts = [_tilt(*each, unit * jnp.exp(log_t)) for each in prepared]
        total = rows.mean(reduce(jnp.add, (each.divergence for each in tilts)))
        return total, rows.mean(reduce(jnp.add, (each.variance for each in tilts)))

    log_start = jnp.clip(jnp.log(jnp.where(start > 0, start, unit) / unit), low, high)
    is_small = sum(part.losses.size for part in parts) <= _MOST_SAMPLES_FOR_GRIDS
    find_root = by_grids if is_small and jax.default_backend() != "cpu" else by_newton
    log_t = find_root(divergence, budget, log_start, low, high)
    temperature = jnp.where(log_t < coldest + 1, 0, unit * jnp.exp(log_t))
    return jnp.where(budget == 0, jnp.inf, temperature)


def gaussian_temperature(deviations: Array, rows: Rows, budget: Array) -> Array:
    """The solution if each row's loss were normal with this standard deviation."""
    largest = jnp.maximum(rows.max(deviations), jnp.finfo(deviations.dtype).tiny)
    typical = largest * jnp.sqrt(rows.mean((deviations / largest) ** 2))
    return jnp.where(budget > 0, typical / jnp.sqrt(2 * budget), jnp.inf)


@jax.jit
def find_temperature(samples: WeightedSamples, rows: Rows, dual: Dual) -> Array:
    """The dual's temperature if it has one, or else the best one for plain samples."""
    if dual.temperature is not None:
        return dual.temperature
    samples, rows, budget = stop_gradient((samples, rows, dual.budget))
    _, spread, gaps = _gaps(samples)
    masses = 1 / gaps.shape[-1] if samples.masses is None else samples.masses
    centred = gaps - (masses * gaps).sum(-1, keepdims=True)
    deviations = spread[:, 0] * jnp.sqrt((masses * centred**2).sum(-1))
    start = gaussian_temperature(deviations, rows, budget)
    return solve_temperature([samples], rows, budget, start)


def budget_price(budget: Array, temperature: Array) -> Array:
    """T·η, where an infinite T buys an empty budget for nothing."""
    return jnp.where((budget == 0) & jnp.isinf(temperature), 0, temperature) * budget


def no_lower_than(mean: Array, value: Array) -> Array:
    """Rounding must not put a worst case below the average case."""
    return value + stop_gradient(jnp.where(value < mean, mean - value, 0))


@jax.jit
def dual_value(samples: WeightedSamples, rows: Rows, budget: Array, temperature: Array) -> Array:
    return budget_price(budget, temperature) + rows.mean(tilt(samples, temperature).value)


@jax.jit
def estimate_at(samples: WeightedSamples, rows: Rows, dual: Dual, temperature: Array) -> Estimate:
    """The dual, with the right derivatives whether `temperature` is fixed or was solved for."""
    arguments = samples, rows, dual.budget, temperature
    if dual.temperature is None:
        value, temperature = _least_value(*arguments), _root(*arguments)
    else:
        value = dual_value(*arguments)
    row_values = budget_price(dual.budget, temperature) + tilt(samples, temperature).value
    return Estimate(value, row_values, temperature)


@jax.custom_jvp
def _least_value(samples: WeightedSamples, rows: Rows, budget: Array, temperature: Array) -> Array:
    return dual_value(samples, rows, budget, temperature)


@_least_value.defjvp
def _least_value_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """At a minimum over T the gradient needs no derivative of T, but the Hessian does."""
    temperature = _root(*primals)
    return jax.jvp(lambda *rest: dual_value(*rest, temperature), primals[:3], tangents[:3])


@jax.custom_jvp
def _root(samples: WeightedSamples, rows: Rows, budget: Array, temperature: Array) -> Array:
    """`temperature`, moving with the other arguments so that the divergence stays the budget."""
    return temperature


@_root.defjvp
def _root_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    temperature = _root(*primals)

    def excess(samples: WeightedSamples, rows: Rows, budget: Array) -> tuple[Array, Array]:
        tilted = tilt(samples, temperature)
        return rows.mean(tilted.divergence) - budget, rows.mean(tilted.variance)

    _, change, variance = jax.jvp(excess, primals[:3], tangents[:3], has_aux=True)
    is_regular = (variance > 0) & (temperature < jnp.inf)
    rate = jnp.where(is_regular, temperature, 0) / jnp.where(is_regular, variance, 1)
    return temperature, rate * change
