"""Constraints as one vector of bounded functions, and the search for a point that meets them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dro_optax.solving.numerics.bfgs import Point, Projection
from dro_optax.solving.numerics.metric import Metric, Sensitivity
from dro_optax.solving.numerics.minimize import Outcome, Search
from dro_optax.solving.numerics.problem import Problem
from dro_optax.solving.status import Status

TOLERANCE = 1e-6  # of a violation, relative to its constraint's size
_MOST_STEPS = 5000


class Limits(NamedTuple):
    """lower ≤ c(position) ≤ upper, entry by entry."""

    lower: np.ndarray
    upper: np.ndarray
    owners: np.ndarray  # numbers the constraint that each entry belongs to
    linearise: Callable[[np.ndarray], Sequence[np.ndarray]]  # c and its Jacobian
    # From a position, two bounds and a stiffness: c, and the gradient of ½·Σ stiffness·excess².
    penalise: Callable[..., Sequence[np.ndarray]]

    def excess(self, values: np.ndarray) -> np.ndarray:
        """Positive above the upper bound, and negative below the lower one."""
        return values - np.clip(values, self.lower, self.upper)

    def sides(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each finite bound: its entry, 1 if it is an upper one or else −1, and its value."""
        bounds = np.stack([self.lower, self.upper])
        is_upper, entries = np.nonzero(np.isfinite(bounds))
        return entries, 2 * is_upper - 1, bounds[is_upper, entries]

    def only(self, is_kept: np.ndarray) -> "Limits":
        lower, upper = np.where(is_kept, self.lower, -np.inf), np.where(is_kept, self.upper, np.inf)
        return self._replace(lower=lower, upper=upper)


class Units(NamedTuple):
    """The size of each constraint near one point."""

    slopes: np.ndarray  # its change along a move of length 1
    tolerances: np.ndarray
    jacobian: np.ndarray
    excess: np.ndarray

    @property
    def is_violated(self) -> np.ndarray:
        return ~(np.abs(self.excess) <= self.tolerances)


def measure_limits(
    limits: Limits, position: np.ndarray, metric: Metric, diagonal: Metric, reach: float
) -> Units:
    values, jacobian = limits.linearise(position)
    jacobian = np.nan_to_num(jacobian, posinf=0, neginf=0)
    nearest = np.where(values - limits.lower < limits.upper - values, limits.lower, limits.upper)
    nearest = np.nan_to_num(nearest, posinf=0, neginf=0)
    slopes = np.linalg.norm(metric.whiten_gradient(jacobian), axis=1)
    # At the bottom of a bowl such as ‖w‖² the slope is no guide, and the slack stands in for it.
    slopes = np.fmax(slopes, np.abs(values - nearest) / reach * (limits.excess(values) == 0))
    typical_change = reach * np.linalg.norm(diagonal.whiten_gradient(jacobian), axis=1)
    sizes = np.maximum(np.abs(nearest), np.minimum(typical_change, 1))
    tolerances = TOLERANCE * (sizes + 0.1 * np.abs(jacobian) @ np.abs(position))
    return Units(np.where(slopes > 0, slopes, 1), tolerances, jacobian, limits.excess(values))


def least_violation(
    limits: Limits, units: Units, start: np.ndarray, projection: Projection, gradients: np.ndarray
) -> Outcome:
    """Minimises the squared violations, by moves that are short in the metric of `gradients`.

    The last value in the history is zero if the limits are met.
    """
    stiffness = units.slopes**-2

    def evaluate(position: np.ndarray) -> Point:
        values, gradient = limits.penalise(position, limits.lower, limits.upper, stiffness)
        excess = limits.excess(values)
        if (np.abs(excess) <= 0.1 * units.tolerances).all():
            return Point(position, 0.0, np.zeros_like(position))
        return Point(position, stiffness @ excess**2 / 2, gradient)

    def sensitivity(position: np.ndarray) -> Sensitivity:
        return Sensitivity(np.sqrt(evaluate(position).value) * gradients, 0.0)

    problem = Problem(evaluate, sensitivity, projection, rounding=0.0, least=0.0)
    return Search(problem, start, _MOST_STEPS).run()


def find_conflict(
    limits: Limits, units: Units, start: np.ndarray, projection: Projection
) -> tuple[np.ndarray, np.ndarray]:
    """The point of least violation, and which entries conflict there: none, if it is feasible.

    Without any one of the conflicting constraints, the others could be met.
    """
    owners = limits.owners

    def violated_entries(is_kept: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        kept, gradients = limits.only(is_kept), (units.jacobian / units.slopes[:, None])[is_kept]
        outcome = least_violation(kept, units, start, projection, gradients / is_kept.sum() ** 0.5)
        excess = np.abs(kept.excess(limits.linearise(outcome.position)[0]))
        if outcome.status is not Status.CONVERGED or (excess <= units.tolerances).all():
            return outcome.position, np.zeros_like(is_kept)
        distances = excess / units.slopes
        return outcome.position, distances > 1e-4 * distances.max()

    position, conflict = violated_entries(np.ones(len(owners), bool), start)
    for owner in np.unique(owners[conflict]):
        others = np.isin(owners, owners[conflict]) & (owners != owner)
        if owner in owners[conflict] and others.any():
            smaller = violated_entries(others, position)[1]
            conflict = smaller if smaller.any() else conflict
    return position, conflict
