"""Picks a kernel and a radius by cross-validation, with one compilation for the whole grid."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree, take_rows
from dro_optax.losses.batch.batch import LossFn, make_batch
from dro_optax.losses.batch.inputs import as_key, check_count
from dro_optax.losses.kernels.kernel import Kernel
from dro_optax.losses.sinkhorn.estimators.sampling import Estimator
from dro_optax.solving import full_batch
from dro_optax.solving.balls import Ball
from dro_optax.solving.lbfgs import Point, Status
from dro_optax.solving.objective import (
    Ambiguity,
    Data,
    Objective,
    clean_ambiguity,
    clean_data,
    clean_params,
    has_finite_risk,
    jit,
    with_fingerprint,
)
from dro_optax.solving.progress import progress_line
from dro_optax.solving.solve import MAX_LBFGS_STEPS

_MOST_LANES = 8
_NUMBERS_IN_ALL_LANES = 2**18  # in x, before sampling


class CrossValidation(NamedTuple):
    """The result of `cross_validate`. Arrays are [kernels, radii].

    Attributes:
        kernel: that of the best candidate.
        radius: that of the best candidate.
        scores: the mean held-out score; inf where a fit diverged or its risk is infinite.
        standard_errors: of the scores, over the folds.
        converged: whether all folds did.
    """

    kernel: Ball
    radius: float
    scores: np.ndarray
    standard_errors: np.ndarray
    converged: np.ndarray


@jit
def _evaluate_lanes(
    objective: Objective, params: PyTree, key: Array, data: Data, balls: Ambiguity
) -> tuple[tuple[Array, Array], PyTree]:
    axes = None, 0, None, Data(None, None, 0), 0
    return jax.vmap(full_batch.value_and_gradient, axes)(objective, params, key, data, balls)


@jit
def _row_scores(scorer: Objective, params: PyTree, data: Data) -> Array:
    return scorer.losses(params, make_batch(data.x, data.y))


def _stack(balls: Sequence[Ambiguity]) -> Ambiguity:
    try:
        return jax.tree.map(lambda *leaves: np.stack(leaves), *balls)
    except ValueError as error:
        raise ValueError(
            "kernels must be of one kind, and differ only in their numbers."
        ) from error


def cross_validate(
    loss_fn: LossFn,
    params: PyTree,
    key: Array,
    x: PyTree,
    y: PyTree = None,
    *,
    kernels: Ball | Sequence[Ball],
    radii: ArrayLike,
    folds: int = 5,
    score: LossFn | None = None,
    project: Callable[[PyTree], PyTree] | None = None,
    estimator: Estimator | None = None,
    weights: ArrayLike | None = None,
    progress: bool = True,
) -> CrossValidation:
    """Fits every kernel, radius and fold as `solve` does, and picks the best held-out score.

    The arguments not listed here are those of `solve`.

    Args:
        kernels: candidates of one kind, such as `[Gaussian(e) for e in epsilons]` or just `KL()`.
        radii: candidates [r] for every kernel, or [kernels, r] for a row of its own for each.
        folds: how many parts the shuffled rows are split into.
        score: like `loss_fn`, which is the default, and lower is better.
    """
    key, params, data = as_key(key), clean_params(params), clean_data(x, y, weights)
    kernels = [kernels] if isinstance(kernels, Ball) else list(kernels)
    counted = np.flatnonzero(data.weights)
    check_count("folds", folds, 2, len(counted))
    grid = np.atleast_2d(np.asarray(radii, float))
    if not kernels or not grid.size or grid.ndim > 2 or len(grid) not in (1, len(kernels)):
        raise ValueError(f"radii of shape {grid.shape} do not fit {len(kernels)} kernels.")
    grid = np.broadcast_to(grid, (len(kernels), grid.shape[1]))
    candidates = [
        clean_ambiguity(kernel, radius, None, data.x)
        for kernel, row in zip(kernels, grid, strict=True)
        for radius in row
    ]
    stacked = _stack(candidates)

    estimator = estimator or full_batch.default_estimator(4 * data.size)
    objective = with_fingerprint(Objective(loss_fn, project, None, estimator, None), params, data)
    scorer = with_fingerprint(
        dataclasses.replace(objective, loss_fn=score or loss_fn), params, data
    )

    # A fold is a set of weights, so every fit has the same shapes.
    shuffler = np.random.default_rng(np.asarray(jax.random.key_data(key)).ravel())
    fold_of_row = np.full(data.size, -1)
    fold_of_row[shuffler.permutation(counted)] = np.arange(len(counted)) % folds
    held_out = (fold_of_row == np.arange(folds)[:, None]) * data.weights
    fits = np.array(list(itertools.product(range(len(candidates)), range(folds))))
    numbers_in_x = sum(leaf.size for leaf in jax.tree.leaves(data.x))
    lanes = min(max(1, _NUMBERS_IN_ALL_LANES // numbers_in_x), _MOST_LANES, len(fits))
    sample, on_device, multipliers = data.sample(), jax.device_put(data), np.zeros(len(fits))

    with progress_line("cross_validate, evaluation", progress) as show:

        def evaluate(numbers: Sequence[int], positions: np.ndarray) -> list[Point]:
            padded = np.resize(np.arange(len(numbers)), lanes)
            chosen = np.asarray(numbers)[padded]
            trials = full_batch.unflatten(params, positions[padded])
            training = on_device._replace(weights=data.weights - held_out[fits[chosen, 1]])
            balls = take_rows(stacked, fits[chosen, 0])
            results, gradients = _evaluate_lanes(objective, trials, key, training, balls)
            values, multipliers[chosen] = np.asarray(results, np.float64)
            show(values[0])
            flat = (full_batch.flatten(tree, (lanes,)) for tree in (trials, gradients))
            return list(map(Point, next(flat), values, next(flat)))

        descents = (
            full_batch.start_descent(objective, params, sample, candidates[index], MAX_LBFGS_STEPS)
            for index in fits[:, 0]
        )
        outcomes = full_batch.run_descents(descents, evaluate, lanes)

    every_row = data.sample(data.size)
    scores = np.full((len(candidates), folds), np.inf)
    for (index, fold), outcome, multiplier in zip(fits, outcomes, multipliers, strict=True):
        fitted, ball = full_batch.unflatten(params, outcome.position), candidates[index]
        if outcome.status in (Status.CONVERGED, Status.OUT_OF_STEPS) and (
            not isinstance(ball.kernel, Kernel)
            or has_finite_risk(objective, fitted, every_row, ball, multiplier)
        ):
            row_scores = np.asarray(_row_scores(scorer, fitted, on_device))
            scores[index, fold] = np.average(row_scores, weights=held_out[fold])
    scores = np.where(np.isnan(scores), np.inf, scores).reshape(*grid.shape, folds)
    means = scores.mean(-1)
    if np.isinf(means).all():
        raise ValueError(f"No candidate has a finite risk and score: {outcomes[0].status.value}.")
    converged = np.reshape([each.status is Status.CONVERGED for each in outcomes], scores.shape)
    errors = np.where(np.isinf(scores), np.nan, scores).std(-1, ddof=1) / folds**0.5
    row, column = np.unravel_index(means.argmin(), means.shape)
    return CrossValidation(
        kernels[row], float(grid[row, column]), means, errors, np.asarray(converged.all(-1))
    )
