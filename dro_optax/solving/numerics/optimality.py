"""The check behind `converged`: a bound on how much a point can still gain.

Each evaluation of a convex objective gives a cut, a plane that lies below it. So does any mean
of cuts. If a mean is nearly level and nearly touches the point, nothing nearby is much lower.
A slope that only pushes against faces of the feasible set counts as level.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dro_optax.solving.numerics.bfgs import NO_PROJECTION, Point, Projection
from dro_optax.solving.numerics.faces import Faces, find_face, non_negative_weights, seen_from
from dro_optax.solving.numerics.metric import Metric

_MAX_ROUNDS, _ROUNDS_BEFORE_AXES = 30, 2
_PATIENCE = 5  # rounds that must take a tenth off the bound
_PROBE_LENGTHS = 1e-1, 1e-4  # of the reach


class Gap(NamedTuple):
    bound: float  # on the gain from any move within the reach
    weights: np.ndarray  # of the cuts in their best mean
    multipliers: np.ndarray  # of the faces that were given


def bound_gap(
    point: Point,
    cuts: Sequence[Point],
    metric: Metric,
    reach: float,
    faces: Faces | None = None,
    projection: Projection = NO_PROJECTION,
    enough: float = 0.0,
) -> Gap:
    """The cuts' bound for feasible moves no longer than `reach`, refined until it is `enough`."""

    def as_rows(slopes: np.ndarray, errors: np.ndarray, is_cut: bool) -> np.ndarray:
        # A cut that passes above the point, through noise or concavity, is as suspect as one below.
        shares = np.full(len(errors), is_cut)
        return np.c_[metric.whiten_gradient(slopes), np.abs(errors) / reach, shares]

    positions, values, gradients = map(np.array, zip(*cuts, strict=True))
    heights = values + np.sum(gradients * (point.position - positions), 1)
    rows = as_rows(gradients, point.value - heights, is_cut=True)
    if faces is not None:
        rows = np.vstack([rows, as_rows(*faces, is_cut=False)])
    given, bounds = len(rows), []

    for round_number in range(_MAX_ROUNDS):
        weights = non_negative_weights(rows)
        weights /= weights @ rows[:, -1]
        mean = weights @ rows[:, :-1]
        bound = reach * (np.linalg.norm(mean[:-1]) + mean[-1])
        if projection is NO_PROJECTION or not enough < bound < np.inf:
            break
        # Both the plain gradient and the way that is still open may leave the set.
        downhill = -metric.gradient(weights[:given] @ rows[:given, :-2]), -metric.move(mean[:-1])
        directions = [(each, length) for each in downhill for length in _PROBE_LENGTHS]
        if round_number == _ROUNDS_BEFORE_AXES and metric.axes is not None:
            # Boxes and simplices have too many faces to be found a few at a time.
            axes = np.vstack([np.eye(len(point.position)), np.ones_like(point.position)])
            directions += [(axis, _PROBE_LENGTHS[0]) for axis in np.vstack([axes, -axes])]
        probes = (
            point.position + each * length * reach / (np.linalg.norm(metric.whiten_move(each)) or 1)
            for each, length in directions
        )
        found = filter(None, (find_face(projection, probe) for probe in probes))
        new = as_rows(*seen_from(point.position, found), is_cut=False)
        bounds.append(bound)
        if len(bounds) > _PATIENCE and bound > 0.9 * bounds[-_PATIENCE - 1]:
            break
        rows = np.vstack([rows, new])
    return Gap(bound, weights[: len(cuts)], weights[len(cuts) : given])
