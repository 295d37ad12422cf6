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
from dro_optax.losses.ambiguity import AmbiguitySet
from dro_optax.losses.batch.batch import LossFn
from dro_optax.losses.kernels.kernel import Kernel
from dro_optax.losses.sinkhorn.estimators.estimator import Estimator
from dro_optax.solving.constraints import Constraint
from dro_optax.solving.inputs import choose_set
from dro_optax.solving.programs import arithmetic, flatten
from dro_optax.solving.progress import progress_line
from dro_optax.solving.status import Status
from dro_optax.solving.task import Fit, Task


class Solution(NamedTuple):
    """The result of `solve`.

    Attributes:
        params: the decision, with the structure of the starting point. Its leaves are JAX arrays,
            or NumPy float64 arrays if rounding them to float32 would spoil the fit.
        value: its risk on fresh samples; inf if that is infinite, NaN if there is no decision.
        multiplier: λ.
        converged: whether the decision is feasible and passed the optimality check.
        standard_error: of the value, from the kernel's noise. The data is taken as given.
        history: the value at the start, and after each step or round, with any penalties.
        message: why the run stopped, what to try, and which constraints conflict.
        status: the same, as a `Status`.
        reliable: False if the set's own diagnostics find the value biased, or it is not finite.
            None if `audit` was off.
        violation: the most by which any constraint is missed, in its own units.
        shadow_prices: for each constraint, an array like its result: how fast the value falls as
            the bound that binds is loosened or, for an equality, raised.
        conflicts: the places of the constraints that cannot hold together, if there are any.
    """

    params: PyTree
    value: Array
    multiplier: Array
    converged: bool
    standard_error: Array
    history: np.ndarray
    message: str
    status: Status
    reliable: bool | None
    violation: float
    shadow_prices: tuple[np.ndarray, ...]
    conflicts: tuple[int, ...]


def report(task: Task, fit: Fit, is_audited: bool = True) -> Solution:
    """Evaluates a fit afresh, and warns the caller's caller if it did not converge."""
    task.check_projection_near(fit)
    value, error, multiplier, status, is_reliable = task.estimate(fit, is_audited=is_audited)
    params = (task.shape.unflatten if fit.needs_double else task.to_params)(fit.position)
    message, violation = str(status.value), 0.0
    prices: tuple[np.ndarray, ...] = ()
    conflicts: tuple[int, ...] = ()
    if constraints := task.constraints:
        with arithmetic(task.dtype):
            limits = constraints.limits()
            violation = np.abs(limits.excess(limits.linearise(flatten(params))[0])).max()
        prices = constraints.shadow_prices(fit.multipliers)
        conflicts = tuple(np.unique(constraints.owners[fit.conflict]).tolist())
        if conflicts:
            message += f". At fault: {constraints.describe(fit.conflict)}"
            message += "; within the set of project" if task.project else ""
    if status is not Status.CONVERGED and not (task.steps and status is Status.OUT_OF_STEPS):
        warnings.warn(f"solve did not converge: {message}.", RuntimeWarning, stacklevel=3)
    value, multiplier, error = jax.device_put(list(np.array([value, multiplier, error])))
    return Solution(
        params=params,
        value=value,
        multiplier=multiplier,
        converged=status is Status.CONVERGED,
        standard_error=error,
        history=np.array(fit.history),
        message=message,
        status=status,
        reliable=is_reliable if is_audited else None,
        violation=float(violation),
        shadow_prices=prices,
        conflicts=conflicts,
    )


def solve(
    loss_fn: LossFn,
    params: PyTree,
    key: Array,
    x: PyTree,
    y: PyTree = None,
    *,
    ambiguity: AmbiguitySet | None = None,
    kernel: Kernel | None = None,
    radius: ArrayLike | None = None,
    multiplier: ArrayLike | None = None,
    estimator: Estimator | None = None,
    groups: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    constraints: Sequence[Constraint] = (),
    project: Callable[[PyTree], PyTree] | None = None,
    linear: Callable[[PyTree], ArrayLike] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int = 256,
    steps: int | None = None,
    chunk_size: int | None = None,
    audit: bool = True,
    progress: bool = True,
) -> Solution:
    """Minimises sup over Q in an ambiguity set of E_Q loss(params), subject to constraints.

    It compiles for itself; do not `jit` it.

    Args:
        loss_fn: `loss_fn(params, x, y)`, or `loss_fn(params, x)`, with one loss per row.
        params: the starting point, any pytree of numbers. It need not be feasible.
        key: a random key.
        x: what may move: arrays [n, ...] in any pytree, or a data frame.
        y: what stays fixed, such as labels.
        ambiguity: the set, such as `KL(radius=0.1)` or `Wasserstein(1, radius=0.1)`.
        kernel: in place of `ambiguity`, stands for `Sinkhorn(kernel, ...)` with the next three.
        radius: the Sinkhorn radius, ε times a number of nats.
        multiplier: a fixed λ for the Sinkhorn set.
        estimator: by default `ImportanceSampling`, with more samples if there are few rows.
        groups: [n], each row's group, for `Groups`. Names are numbered in sorted order.
        weights: [n], relative weights of the rows.
        constraints: limits on functions of the parameters, each a `Constraint`.
        project: the Euclidean projection of `params` onto a convex set, such as those in
            `optax.projections`. The loss is evaluated only inside that set.
        linear: maps `params` to the matrix of the model's first, linear map. `loss_fn` then
            receives `x @ matrix` in place of x.
        optimizer: None runs a quasi-Newton method on all rows with fixed samples, and needs no
            tuning. An Optax optimizer runs on minibatches with fresh samples.
        batch_size: rows in a minibatch, if there is an `optimizer`.
        steps: the most quasi-Newton steps, or the exact number for an `optimizer`. By default
            either runs until it has converged.
        chunk_size: the most points that `loss_fn` sees at once, but at least one row's samples.
        audit: whether to run the diagnostics behind `reliable`. For a set that moves rows, they
            take about as long to compile as the fit does.
        progress: whether a run of more than five seconds reports to stderr.

    Returns:
        A `Solution`. If it has not converged, a `RuntimeWarning` says why.

    Examples:
        >>> import jax, dro_optax as dro
        >>> regret = lambda order, demand: 5 * order - 7 * jax.numpy.minimum(order, demand)
        >>> ball = dict(kernel=dro.Gaussian(0.25), radius=0.075)
        >>> solution = dro.solve(regret, 0.0, jax.random.key(0), [0.5, 1.2, 2.0], **ball)
        >>> print(f"{solution.params:.2f} {solution.value:.2f} {solution.converged}")
        0.34 0.71 True
    """
    ambiguity = choose_set(ambiguity, kernel, radius, multiplier, estimator)
    task = Task(
        loss_fn, params, key, x, y, groups=groups, weights=weights, constraints=constraints,
        project=project, linear=linear, optimizer=optimizer, batch_size=batch_size, steps=steps,
        chunk_size=chunk_size,
    )  # fmt: skip
    with progress_line("solve", "evaluations", progress) as show:
        fit = task.fit(task.prepare(ambiguity), task.data, show)
    return report(task, fit, audit)
