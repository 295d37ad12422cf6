"""The check behind `converged`: a bound on how much a point can still gain.

Each evaluation of a convex objective gives a cut, a plane that lies below it. So does any mean
of cuts. If a mean is nearly level and nearly touches the point, nothing nearby is much lower.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize

from dro_optax.solving.numerics.bfgs import NO_PROJECTION, Point, Projection
from dro_optax.solving.numerics.metric import Metric

_MAX_FACES = 60
_PROBE_LENGTHS = 1e-2, 1e-5  # of the reach


class Gap(NamedTuple):
    bound: float  # on the gain from any move within the reach
    weights: np.ndarray  # of the cuts in their best mean


def bound_gap(
    point: Point,
    cuts: Sequence[Point],
    metric: Metric,
    reach: float,
    projection: Projection = NO_PROJECTION,
    enough: float = 0.0,
) -> Gap:
    """The cuts' bound for moves no longer than `reach`. It stops refining at `enough`."""
    positions, values, gradients = map(np.array, zip(*cuts, strict=True))
    heights = values + np.sum(gradients * (point.position - positions), 1)
    # A cut that passes above the point, through noise or concavity, is as suspect as one below.
    errors = np.abs(point.value - heights) / reach
    columns = np.c_[metric.whiten_gradient(gradients), errors, np.ones(len(cuts))]

    for _ in range(_MAX_FACES):
        weights = _shortest_mean(columns)
        mean = weights @ columns
        gap = Gap(reach * (np.linalg.norm(mean[:-2]) + mean[-2]), weights[: len(cuts)])
        if projection is NO_PROJECTION or not gap.bound > enough:
            break
        # Where a move downhill leaves the set, projecting it shows a face that blocks the way.
        moves = -gap.weights @ gradients, -metric.move(mean[:-2])
        faces = [
            _face(point.position, length * reach * _unit(move, metric), projection, metric, reach)
            for move in moves
            for length in _PROBE_LENGTHS
        ]
        if not np.any(faces):
            break
        columns = np.vstack([columns, *faces])
    return gap


def _unit(move: np.ndarray, metric: Metric) -> np.ndarray:
    return move / (np.linalg.norm(metric.whiten_move(move)) or 1)


def _face(
    position: np.ndarray, move: np.ndarray, projection: Projection, metric: Metric, reach: float
) -> np.ndarray:
    """A plane that bounds the set: its whitened normal, its distance, and no weight."""
    onto = projection.apply(position + move)
    normal = position + move - onto
    # Where the projection moved a coordinate by mere rounding, that says nothing of the set.
    if not (np.abs(normal) > 1e-11 * np.abs(onto)).any():
        return np.zeros(len(move) + 2)
    whitened = metric.whiten_gradient(normal)
    return np.r_[whitened, abs(normal @ (onto - position)) / reach, 0] / np.linalg.norm(whitened)


def _shortest_mean(columns: np.ndarray) -> np.ndarray:
    """Non-negative weights that make the last entry of the sum 1, and the others least."""
    lengths = np.linalg.norm(columns, axis=1)
    lengths = np.where(lengths > 0, lengths, 1)
    scaled = np.nan_to_num(columns / lengths[:, None])
    target = np.r_[np.zeros(columns.shape[1] - 1), 1]
    weights = optimize.nnls(scaled.T, target, maxiter=30 * len(columns))[0] / lengths
    return weights / (weights @ columns[:, -1])
