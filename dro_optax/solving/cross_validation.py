"""Picks an ambiguity set by its held-out score."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree
from dro_optax.losses.ambiguity import AmbiguitySet, check_ambiguity
from dro_optax.losses.batch.batch import LossFn
from dro_optax.losses.kernels.kernel import Kernel
from dro_optax.losses.sinkhorn.estimators.estimator import Estimator
from dro_optax.solving.constraints import Constraint
from dro_optax.solving.folds import Folds, Splits, held_out_score
from dro_optax.solving.inputs import around_kernel, refuse_beside
from dro_optax.solving.progress import progress_line
from dro_optax.solving.status import Status
from dro_optax.solving.task import Task


class CrossValidation(NamedTuple):
    """The result of `cross_validate`. Arrays are [candidates], or [kernels, radii].

    Attributes:
        kernel: that of the best candidate, or None if it has none.
        radius: that of the best candidate, or None if it has none.
        scores: the mean held-out score; inf where a fit diverged, was infeasible or had an
            infinite risk.
        standard_errors: of the scores, over the folds; NaN for a single fold.
        converged: whether all folds did.
        ambiguity: the best candidate, ready for `solve`.
        fold_scores: the scores, with a last axis for the folds.
    """

    kernel: Kernel | None
    radius: float | None
    scores: np.ndarray
    standard_errors: np.ndarray
    converged: np.ndarray
    ambiguity: AmbiguitySet
    fold_scores: np.ndarray


def _as_list(items: Any) -> list[Any]:
    return list(items) if hasattr(items, "__iter__") else [items]


def _sinkhorn_grid(
    kernels: list[Kernel], radii: Any, multiplier: Any, estimator: Estimator | None
) -> tuple[list[AmbiguitySet], tuple[int, ...]]:
    grid = np.atleast_2d(np.asarray(0.0 if radii is None else radii, float))
    if not kernels or not grid.size or grid.ndim > 2 or len(grid) not in (1, len(kernels)):
        raise ValueError(f"radii of shape {grid.shape} do not fit {len(kernels)} kernels.")
    grid = np.broadcast_to(grid, (len(kernels), grid.shape[1]))
    spelling = "cross_validate(..., candidates=[{}, ...])"
    return [
        around_kernel(kernel, None if radii is None else radius, multiplier, estimator, spelling)
        for kernel, row in zip(kernels, grid.tolist(), strict=True)
        for radius in row
    ], grid.shape


def cross_validate(
    loss_fn: LossFn,
    params: PyTree,
    key: Array,
    x: PyTree,
    y: PyTree = None,
    *,
    candidates: Sequence[AmbiguitySet] | None = None,
    kernels: Kernel | Sequence[Kernel] | None = None,
    radii: ArrayLike | None = None,
    multiplier: ArrayLike | None = None,
    estimator: Estimator | None = None,
    folds: Folds = 5,
    score: LossFn | None = None,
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
) -> CrossValidation:
    """Fits each candidate on each fold as `solve` does, and picks the best held-out score.

    Candidates that differ only in their numbers share one compilation, and so do all folds.

    Args:
        loss_fn: `loss_fn(params, x, y)`, or `loss_fn(params, x)`, with one loss per row.
        params: the starting point of every fit.
        key: a random key, for the samples and for shuffling the rows.
        x: what may move: arrays [n, ...] in any pytree, or a data frame.
        y: what stays fixed, such as labels.
        candidates: ambiguity sets, of any kinds.
        kernels: in place of `candidates`, the kernels of a grid of Sinkhorn sets.
        radii: the grid's radii: [r] for every kernel, or [kernels, r] for a row of its own each.
        multiplier: a fixed λ for the whole grid.
        estimator: the estimator for the whole grid.
        folds: how many parts the shuffled rows are split into; or a scikit-learn splitter; or
            pairs (training rows, held-out rows), each as indices or as a mask.
        score: called like `loss_fn`, which is the default, on the held-out rows alone. It returns
            one number, or one a row to be averaged with the weights. Lower is better.
        groups: [n], each row's group, for `Groups` and for splitters such as `GroupKFold`.
        weights: [n], relative weights of the rows.
        constraints: limits that every fit must meet.
        project: the Euclidean projection of `params` onto a convex set.
        linear: maps `params` to a matrix. `loss_fn` and `score` then receive `x @ matrix`.
        optimizer: an Optax optimizer, to fit on minibatches.
        batch_size: rows in a minibatch, if there is an `optimizer`.
        steps: the most quasi-Newton steps of a fit, or the exact number for an `optimizer`.
        chunk_size: the most points that `loss_fn` sees at once, but at least one row's samples.
        progress: whether a run of more than five seconds reports to stderr.

    Returns:
        A `CrossValidation`, with the best candidate and all the scores.

    Examples:
        >>> import jax, dro_optax as dro
        >>> loss = lambda guess, z: (z - guess) ** 2
        >>> sets = [dro.SampleAverage(), dro.KL(radius=1.0)]
        >>> x, shifted = [0.0, 0.0, 0.0, 2.0, 1.0], [([0, 1, 2, 3], [4])]
        >>> best = dro.cross_validate(loss, 0, jax.random.key(0), x, candidates=sets, folds=shifted)
        >>> print(best.radius, best.scores.round(2))
        1.0 [0.25 0.  ]
    """
    if candidates is not None:
        refuse_beside(
            "candidates", kernels=kernels, radii=radii, multiplier=multiplier, estimator=estimator
        )
        candidates = _as_list(candidates)
        shape: tuple[int, ...] = (len(candidates),)
    elif kernels is not None:
        candidates, shape = _sinkhorn_grid(_as_list(kernels), radii, multiplier, estimator)
    if not candidates:
        raise TypeError("Give candidates, such as [dro.KL(radius=r) for r in radii], or kernels.")
    for candidate in candidates:
        check_ambiguity(candidate)
    task = Task(
        loss_fn, params, key, x, y, groups=groups, weights=weights, constraints=constraints,
        project=project, linear=linear, optimizer=optimizer, batch_size=batch_size, steps=steps,
        chunk_size=chunk_size,
    )  # fmt: skip
    splits = Splits(task, folds)
    # The folds average out the samples' noise, so a fit needs fewer than in `solve`.
    prepared = [task.prepare(candidate, 4 * task.data.size) for candidate in candidates]

    scores = np.full((len(candidates), len(splits)), np.inf)
    statuses = np.empty(scores.shape, object)
    with progress_line("cross_validate", "evaluations", progress) as show:
        for fold, (training, held_out) in enumerate(splits):
            for index, ambiguity in enumerate(prepared):
                fit = task.fit(ambiguity, training, show)
                estimate = task.estimate(fit, is_audited=False, copies=1)
                statuses[index, fold] = estimate.status
                if np.isfinite(estimate.value) and fit.is_feasible:
                    scores[index, fold] = held_out_score(task, fit, held_out, score)
    task.check_projection_near(fit)

    scores = np.where(np.isnan(scores), np.inf, scores)
    means = scores.mean(1)
    if np.isinf(means).all():
        failures = [status.value for status in statuses.flat if status is not Status.CONVERGED]
        cause = failures[0] if failures else "the score is NaN or infinite"
        raise ValueError(f"No candidate has a finite risk and score: {cause}.")
    errors = np.full(len(candidates), np.nan)
    if len(splits) > 1:
        errors = np.where(np.isinf(scores), np.nan, scores).std(1, ddof=1) / len(splits) ** 0.5
    best = candidates[means.argmin()]
    return CrossValidation(
        kernel=getattr(best, "kernel", None),
        radius=getattr(best, "radius", None),
        scores=means.reshape(shape),
        standard_errors=errors.reshape(shape),
        converged=(statuses == Status.CONVERGED).all(1).reshape(shape),
        ambiguity=best,
        fold_scores=scores.reshape(*shape, -1),
    )
