"""The worst-case distribution behind a Sinkhorn risk, and whether to believe it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dro_optax.losses.batch import LossFn, PyTree, length_and_direction, make_batch
from dro_optax.losses.dual import Atoms, Dual, budget_price, dual_value, make_dual, tilt
from dro_optax.losses.estimators import Estimator, ImportanceSampling, MonteCarlo, Multilevel
from dro_optax.losses.kernels import Kernel
from dro_optax.losses.landscape import Landscape, make_landscape, repeat
from dro_optax.losses.risk import DEFAULT_ESTIMATOR, check_estimator

_COPIES = 8
_MOST_NUMBERS = 2**30
_FAR = 1e4  # standard deviations
_GROWTH_STEPS = 12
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


def critical_temperature(landscape: Landscape, key: Array) -> Array:
    """The loss's greatest curvature far out in the noise. Below it, the true dual is infinite.

    It is itself infinite if the loss grows faster than a quadratic there.
    """
    batch = landscape.batch

    def steps(*fractions: float) -> Array:
        return jnp.tile(_FAR * jnp.array([fractions], batch.dtype), (batch.size, 1))

    def turn(_: Array, direction: Array) -> Array:
        ends = landscape.along(direction, steps(1, -1))
        slope, heading = length_and_direction(landscape.slopes(ends, steps(1, -1)[0]))
        return jnp.where(slope[:, None] > 0, heading, direction)

    direction = repeat(turn, _GROWTH_STEPS, landscape.random_direction(key))
    fractions = [sense * size for size in (1, 1 / 2, 1 / 4, 3 / _FAR, 0) for sense in (1, -1)]
    losses = landscape.losses(landscape.along(direction, steps(*fractions)))
    return _far_curvature(jax.lax.stop_gradient(losses), batch.weights)


@jax.jit
def _far_curvature(losses: Array, weights: Array) -> Array:
    losses = jnp.where((weights > 0)[:, None], losses, 0)
    far, half, quarter, near, centre = jnp.split(losses, 5, axis=1)
    # Second differences, less what rounding could explain.
    outer = far - 2 * half + centre - 1e-4 * jnp.abs(far)
    inner = half - 2 * quarter + centre
    is_unbounded = far - centre > 1e3 * jnp.nanmax(jnp.abs(near - centre))
    steepens = is_unbounded & (inner > 0) & (outer > 4.1 * inner)
    curvature = jnp.where(is_unbounded & (outer > 0), 4 * outer / _FAR**2, 0)
    return jnp.where(steepens | (far == jnp.inf), jnp.inf, curvature).max()


@jax.jit
def _standard_error(copies: Atoms, weights: Array, temperature: Array) -> Array:
    separate = jax.tree.map(lambda array: array.reshape(len(weights) * _COPIES, -1), copies)
    values = weights[:, None] * tilt(separate, temperature).value.reshape(-1, _COPIES)
    totals = (values - values[:, :1]).sum(0)
    return length_and_direction(totals - totals.mean())[0] / (_COPIES - 1) ** 0.5


def _audit(
    landscape: Landscape,
    key: Array,
    dual: Dual,
    sampler: MonteCarlo | ImportanceSampling,
    temperature: Array,
) -> tuple[Array, Array]:
    """The sampler's standard error, and a second opinion from more and better placed samples."""
    weights = landscape.batch.weights
    copies = reference = sampler.sample(landscape, key, dual, _COPIES)
    if isinstance(sampler, MonteCarlo):
        reference = DEFAULT_ESTIMATOR.sample(landscape, key, dual, _COPIES)
    else:
        temperature = copies.temperature
    return (
        _standard_error(copies.atoms, weights, temperature),
        dual_value(reference.atoms, weights, dual.budget, reference.temperature),
    )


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
    standard_error, reference = _audit(landscape, audit_key, dual, sampler, temperature)
    plain = landscape.losses(landscape.draw(mean_key, sampler.num_samples)[0])
    kernel_mean = jnp.sum(batch.weights * plain.mean(-1))
    critical = critical_temperature(landscape, growth_key)
    premium, gap = reference - kernel_mean, jnp.abs(value - reference)
    if dual.temperature is None:
        finite = jnp.isinf(temperature) | (critical < jnp.inf)
        # The true temperature cannot be below the critical one, whatever the samples say.
        gap += jnp.where(finite & (critical > temperature), critical - temperature, 0) * dual.budget
    else:
        finite = critical <= temperature
        premium -= budget_price(dual.budget, temperature)
    rounding = 100 * jnp.finfo(batch.dtype).eps * jnp.abs(value)
    tolerance = _TOLERATED_GAP * jnp.maximum(premium, 0) + 3 * standard_error + rounding
    is_unbiased = jnp.isinf(temperature) | (gap <= tolerance)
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
