"""A robust decision from one call."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree
from dro_optax.losses.batch.batch import LossFn
from dro_optax.losses.batch.inputs import as_key, check_count
from dro_optax.losses.kernels.kernel import Kernel
from dro_optax.losses.sinkhorn.estimators.sampling import Estimator
from dro_optax.losses.sinkhorn.risk import DEFAULT_ESTIMATOR
from dro_optax.solving import full_batch
from dro_optax.solving.balls import Ball
from dro_optax.solving.lbfgs import Point, Status
from dro_optax.solving.minibatch import MONITORED_ROWS, descend_on_minibatches, evaluate_risk
from dro_optax.solving.objective import (
    Ambiguity,
    Data,
    Objective,
    clean_ambiguity,
    clean_data,
    clean_params,
    has_finite_risk,
    row_sharding,
    with_fingerprint,
)
from dro_optax.solving.progress import progress_line

MAX_LBFGS_STEPS = 1000
_COPIES = 8
_MAX_EPOCHS, _MAX_MINIBATCH_STEPS = 100, 20_000  # whichever is more


class Solution(NamedTuple):
    """The result of `solve`.

    Attributes:
        params: the decision, with the structure of the starting point.
        value: its risk on fresh samples; inf if the risk is infinite, NaN if the fit diverged.
        multiplier: λ.
        converged: whether the value levelled off.
        standard_error: of the value, from the kernel's noise. The data is taken as given.
        history: the value at the start, and after each L-BFGS step or round of minibatches.
        message: why the run stopped.
    """

    params: PyTree
    value: Array
    multiplier: Array
    converged: bool
    standard_error: Array
    history: np.ndarray
    message: str


def _fresh_estimate(
    risk: Callable[[Array], tuple[Array, Array]], key: Array, copies: int
) -> tuple[float, float, float]:
    """The value, its standard error and λ, on keys that the fit has not seen."""
    seed = np.asarray(jax.random.key_data(key))
    seeds = np.random.default_rng(seed.ravel()).integers(2**32, size=(copies, *seed.shape))
    keys = [
        jax.random.wrap_key_data(s.astype(seed.dtype), impl=jax.random.key_impl(key)) for s in seeds
    ]
    values, multipliers = np.array([risk(each) for each in keys], np.float64).T
    error = values.std(ddof=1) / copies**0.5 if copies > 1 and np.isfinite(values).all() else 0.0
    return values.mean(), error, np.median(multipliers)


def _fit_full_batch(
    objective: Objective,
    params: PyTree,
    key: Array,
    data: Data,
    ball: Ambiguity,
    max_steps: int,
    show: Callable[[float], None],
) -> tuple[PyTree, list[float], Status]:
    def evaluate(_: Sequence[int], positions: np.ndarray) -> list[Point]:
        trial = full_batch.unflatten(params, positions[0])
        (value, _multiplier), gradient = full_batch.evaluate(objective, trial, key, data, ball)
        show(float(value))
        return [Point(full_batch.flatten(trial), float(value), full_batch.flatten(gradient))]

    descent = full_batch.start_descent(objective, params, data.sample(), ball, max_steps)
    position, history, status = full_batch.run_descents([descent], evaluate, lanes=1)[0]
    return full_batch.unflatten(params, position), history, status


def solve(
    loss_fn: LossFn,
    params: PyTree,
    key: Array,
    x: PyTree,
    y: PyTree = None,
    *,
    kernel: Ball,
    radius: ArrayLike = 0.0,
    multiplier: ArrayLike | None = None,
    project: Callable[[PyTree], PyTree] | None = None,
    estimator: Estimator | None = None,
    weights: ArrayLike | None = None,
    linear: Callable[[PyTree], ArrayLike] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int = 256,
    steps: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Solution:
    """Minimises a robust risk over `params` and λ. It compiles for itself; do not `jit` it.

    The arguments not listed here are those of `sinkhorn_risk`.

    Args:
        loss_fn: `loss_fn(params, x, y)`, or `loss_fn(params, x)`, with one loss per row.
        params: the starting point, any pytree of numbers.
        kernel: a kernel for Sinkhorn DRO; or `SampleAverage()`, `KL()` or `Wasserstein(p)`.
        project: the Euclidean projection of `params` onto a convex set, such as those in
            `optax.projections`.
        estimator: by default `ImportanceSampling`, with more samples if there are few rows.
        linear: maps `params` to the matrix of the model's first, linear map. `loss_fn` then
            receives `x @ matrix` in place of x.
        optimizer: None runs L-BFGS on all rows with fixed samples, and needs no tuning. An Optax
            optimizer runs on minibatches with fresh samples.
        batch_size: rows in a minibatch, if there is an `optimizer`.
        steps: the most steps for L-BFGS, or the exact number for an `optimizer`. By default
            either runs until the value levels off.
        progress: whether a run of more than five seconds reports to stderr.

    Examples:
        >>> import jax, dro_optax as dro
        >>> regret = lambda order, demand: 5 * order - 7 * jax.numpy.minimum(order, demand)
        >>> ball = dict(kernel=dro.Gaussian(0.25), radius=0.075)
        >>> solution = dro.solve(regret, 0.0, jax.random.key(0), [0.5, 1.2, 2.0], **ball)
        >>> print(f"{solution.params:.2f} {solution.value:.2f} {solution.converged}")
        0.34 0.71 True
    """
    check_count("batch_size", batch_size, 1, 2**31)
    check_count("steps", 1 if steps is None else steps, 1, 2**31)
    sharding = row_sharding(x) if optimizer is None else None
    key, params, data = as_key(key), clean_params(params), clean_data(x, y, weights)
    ball = clean_ambiguity(kernel, radius, multiplier, data.x)
    if estimator is None:
        estimator = DEFAULT_ESTIMATOR if optimizer else full_batch.default_estimator(data.size)
    objective = Objective(loss_fn, project, linear, estimator, chunk_size)
    objective, data = with_fingerprint(objective, params, data), jax.device_put(data, sharding)

    with progress_line("solve, round" if optimizer else "solve, evaluation", progress) as show:
        if optimizer is None:
            most = steps or MAX_LBFGS_STEPS
            fitted, history, status = _fit_full_batch(
                objective, params, key, data, ball, most, show
            )
        else:
            params = params if project is None else project(params)
            batch_size = min(batch_size, data.size)
            most = steps or max(_MAX_MINIBATCH_STEPS, _MAX_EPOCHS * (data.size // batch_size))
            fitted, history, status = descend_on_minibatches(
                objective, optimizer, params, key, data, ball, batch_size, most, not steps, show
            )

    def fresh_estimate(data: Data, copies: int) -> tuple[float, float, float]:
        def risk(key: Array) -> tuple[Array, Array]:
            if optimizer is None:  # the gradient is wasted, but its program is compiled already
                return full_batch.evaluate(objective, fitted, key, data, ball)[0]
            return evaluate_risk(objective, fitted, key, data, ball)

        return _fresh_estimate(risk, key, copies if isinstance(kernel, Kernel) else 1)

    if optimizer is None or data.size <= MONITORED_ROWS:
        value, error, price = fresh_estimate(data, _COPIES)
    else:  # one pass costs about an epoch, so the error is bounded by that of fewer rows
        value, _, price = fresh_estimate(data, 1)
        error = fresh_estimate(data.sample(MONITORED_ROWS), _COPIES)[1] * _COPIES**0.5
    inspected = data.size if optimizer is None else MONITORED_ROWS
    if np.isnan(value) or value == -np.inf or status is Status.DIVERGED:
        value, status = np.nan, Status.DIVERGED
    elif (
        value == np.inf
        or status is Status.INFINITE
        or (
            isinstance(kernel, Kernel)
            and not has_finite_risk(objective, fitted, data.sample(inspected), ball, price)
        )
    ):
        value, status = np.inf, Status.INFINITE
    if status is not Status.CONVERGED and not (steps and status is Status.OUT_OF_STEPS):
        warnings.warn(f"solve did not converge: {status.value}.", RuntimeWarning, stacklevel=2)
    fitted, value, price, error = jax.device_put((fitted, *np.array([value, price, error])))
    converged = status is Status.CONVERGED
    return Solution(fitted, value, price, converged, error, np.array(history), status.value)
