"""Finds the radius that makes the value a promise which is kept, or that just meets a target."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree
from dro_optax._common.checks import check_scalar
from dro_optax.losses.ambiguity import AmbiguitySet, check_ambiguity
from dro_optax.losses.batch.batch import LossFn
from dro_optax.solving.constraints import Constraint
from dro_optax.solving.folds import Folds, Splits, held_out_score
from dro_optax.solving.inputs import host_random, with_radius
from dro_optax.solving.progress import Show, progress_line
from dro_optax.solving.solve import Solution, report
from dro_optax.solving.task import Task

_LEAST_RESAMPLES, _EXPECTED_MISSES = 40, 3
_WIDENINGS, _FACTOR = 12, 4.0  # the search reaches a factor of 4¹² to either side of its guess
# How closely the radius is found. Coverage is too noisy to deserve more.
_COVERAGE_RATIO, _TARGET_RATIO = 1.05, 1.0005


class Calibration(NamedTuple):
    """The result of `calibrate`.

    Attributes:
        radius: the radius that was found.
        ambiguity: the set with that radius.
        solution: the fit on all rows under that set.
        coverage: the share of splits on which the value covered the held-out loss; None for a
            target.
    """

    radius: float
    ambiguity: AmbiguitySet
    solution: Solution
    coverage: float | None


def _find_switch(
    is_past: Callable[[float], bool], guess: float, ratio: float
) -> tuple[float, float]:
    """Radii on either side of where a test turns true: 0 or inf, if that is out of reach."""
    low, high, radius = 0.0, math.inf, guess
    while high > ratio * low and _FACTOR**-_WIDENINGS <= radius / guess <= _FACTOR**_WIDENINGS:
        low, high = (low, radius) if is_past(radius) else (radius, high)
        if low == 0:
            radius = high / _FACTOR
        else:
            radius = low * _FACTOR if high == math.inf else math.sqrt(low * high)
    return low, high


def _bootstrap(task: Task, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Resamples of the full size, so that the radius suits it, each with the rows it missed."""
    rows, random = np.flatnonzero(task.data.weights), host_random(task.key)
    if len(rows) < 2:
        raise ValueError("A coverage needs at least two rows.")
    pairs: list[tuple[np.ndarray, np.ndarray]] = []
    while len(pairs) < count:
        drawn = random.choice(rows, len(rows))
        if len(missed := np.setdiff1d(rows, drawn)):
            pairs.append((drawn, missed))
    return pairs


def _radius_for_coverage(
    task: Task, ambiguity: AmbiguitySet, guess: float, splits: Splits, level: float, show: Show
) -> tuple[float, float]:
    # With k splits, a new one beats the j-th smallest of them with probability j / (k + 1).
    allowed = len(splits) - min(math.ceil(level * (len(splits) + 1) - 1e-9), len(splits))

    # A split that is covered stays so at larger radii, which spares most of the fits.
    missed_up_to, covered_from = np.full(len(splits), -np.inf), np.full(len(splits), np.inf)

    def count_misses(radius: float) -> int:
        for fold in np.flatnonzero((missed_up_to < radius) & (radius < covered_from)):
            if np.sum(radius <= missed_up_to) > allowed:
                break
            training, held_out = splits[int(fold)]
            fit = task.fit(with_radius(ambiguity, radius), training, show)
            estimate = task.estimate(fit, is_audited=False, copies=1)
            if not np.isfinite(estimate.value):
                raise ValueError(f"No value at radius {radius:g}: {estimate.status.value}.")
            loss = held_out_score(task, fit, held_out, None)
            is_covered = loss <= estimate.value + 1e-9 * abs(loss)
            (covered_from if is_covered else missed_up_to)[fold] = radius
        return int(np.sum(radius <= missed_up_to))

    def covers(radius: float) -> bool:
        return count_misses(radius) <= allowed

    radius = 0.0 if covers(0.0) else _find_switch(covers, guess, _COVERAGE_RATIO)[1]
    if radius == math.inf:
        raise ValueError(
            f"No radius of {type(ambiguity).__name__} reaches a coverage of {level}. A set that "
            "only reweights cannot exceed the worst training row; try one that moves rows."
        )
    return radius, 1 - count_misses(radius) / len(splits)


def _radius_for_target(
    task: Task, ambiguity: AmbiguitySet, guess: float, target: float, show: Show
) -> float:
    @functools.cache
    def value(radius: float) -> float:
        fit = task.fit(with_radius(ambiguity, radius), task.data, show)
        estimate = task.estimate(fit, is_audited=False)
        if np.isnan(estimate.value):
            raise ValueError(f"No value at radius {radius:g}: {estimate.status.value}.")
        return estimate.value

    if value(0.0) > target:
        raise ValueError(f"No radius meets the target {target}: radius 0 gives {value(0.0):g}.")
    low, high = _find_switch(lambda radius: value(radius) > target, guess, _TARGET_RATIO)
    if high == math.inf:
        raise ValueError(f"Every radius meets the target {target}: {low:g} gives {value(low):g}.")
    return low


def calibrate(
    loss_fn: LossFn,
    params: PyTree,
    key: Array,
    x: PyTree,
    y: PyTree = None,
    *,
    ambiguity: AmbiguitySet,
    coverage: float | None = None,
    target: float | None = None,
    folds: Folds | None = None,
    groups: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    constraints: Sequence[Constraint] = (),
    project: Callable[[PyTree], PyTree] | None = None,
    linear: Callable[[PyTree], ArrayLike] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int = 256,
    steps: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Calibration:
    """The least radius that reaches a `coverage`, or the largest whose value meets a `target`.

    A fit covers its held-out rows if their mean loss is at most the fit's robust value.

    Args:
        loss_fn: `loss_fn(params, x, y)`, or `loss_fn(params, x)`, with one loss per row.
        params: the starting point of every fit.
        key: a random key, for the samples and for resampling the rows.
        x: what may move: arrays [n, ...] in any pytree, or a data frame.
        y: what stays fixed, such as labels.
        ambiguity: a set with a radius, which serves as the first guess.
        coverage: how often the value should cover the held-out loss, such as 0.9.
        target: in place of `coverage`, the highest robust value that is acceptable.
        folds: the splits on which coverage is counted: a number of parts, a scikit-learn splitter
            or pairs of indices. By default, 40 or more bootstrap resamples, each held against the
            rows that it missed.
        groups: [n], each row's group, for splitters such as `GroupKFold`.
        weights: [n], relative weights of the rows.
        constraints: limits that every fit must meet.
        project: the Euclidean projection of `params` onto a convex set.
        linear: maps `params` to a matrix. `loss_fn` then receives `x @ matrix`.
        optimizer: an Optax optimizer, to fit on minibatches.
        batch_size: rows in a minibatch, if there is an `optimizer`.
        steps: the most quasi-Newton steps of a fit, or the exact number for an `optimizer`.
        chunk_size: the most points that `loss_fn` sees at once, but at least one row's samples.
        progress: whether a run of more than five seconds reports to stderr.

    Returns:
        A `Calibration`, with the radius and the fit on all rows at that radius.

    Examples:
        >>> import jax, dro_optax as dro
        >>> loss, ball = lambda guess, z: abs(z - guess), dro.Wasserstein(1, radius=0.1)
        >>> found = dro.calibrate(loss, 0, jax.random.key(0), [0, 1, 2], ambiguity=ball, target=1)
        >>> print(f"{found.radius:.2f} {found.solution.value:.2f}")
        0.33 1.00
    """
    check_ambiguity(ambiguity)
    if (coverage is None) == (target is None) or (target is not None and folds is not None):
        raise TypeError("Give either a coverage, such as 0.9, or a target, which takes no folds.")
    guess = float(getattr(ambiguity, "radius", None) or 1.0)
    if getattr(ambiguity, "multiplier", None) is not None:
        raise ValueError("Under a fixed multiplier the radius changes no decision; leave it out.")
    task = Task(
        loss_fn, params, key, x, y, groups=groups, weights=weights, constraints=constraints,
        project=project, linear=linear, optimizer=optimizer, batch_size=batch_size, steps=steps,
        chunk_size=chunk_size,
    )  # fmt: skip
    prepared = task.prepare(with_radius(ambiguity, guess))
    with progress_line("calibrate", "evaluations", progress) as show:
        if coverage is not None:
            check_scalar("coverage", coverage, above=0, at_most=0.999)
            if folds is None:
                count = max(_LEAST_RESAMPLES, round(_EXPECTED_MISSES / (1 - coverage)))
                folds = _bootstrap(task, count)
            splits = Splits(task, folds)
            radius, coverage = _radius_for_coverage(task, prepared, guess, splits, coverage, show)
        else:
            assert target is not None
            check_scalar("target", target, above=-math.inf, below=math.inf)
            radius = _radius_for_target(task, prepared, guess, target, show)
        fit = task.fit(with_radius(prepared, radius), task.data, show)
    return Calibration(radius, with_radius(ambiguity, radius), report(task, fit), coverage)
