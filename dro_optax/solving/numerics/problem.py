"""A function to minimise, and its units near a point."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dro_optax.solving.numerics.bfgs import NO_PROJECTION, Evaluate, Point, Projection
from dro_optax.solving.numerics.metric import Metric, Sensitivity, dense_metric, diagonal_metric

MOST_DENSE = 1000  # parameters; beyond, a matrix of them costs more than it saves
_ZERO = 1e-13  # a cross-entropy below this is mostly rounding
_ABOVE_NOISE = 1e4  # how far a length must exceed rounding for a tolerance on it to mean anything
_MEMORY_OF_START = 0.01


@dataclasses.dataclass(frozen=True)
class Problem:
    evaluate: Evaluate
    sensitivity: Callable[[np.ndarray], Sensitivity]
    projection: Projection = NO_PROJECTION
    resolution: float = 1e-9  # the least relative gain that is worth a step
    rounding: float = 1e-15  # the relative error of the arithmetic
    data_rounding: float = 1e-12  # and of the data
    least: float = -np.inf  # a value that is known to be optimal
    is_infinity_everywhere: bool = False  # whether one infinite value shows that nearly all are

    def zero(self, first_value: float) -> float:
        """A value that ends the chase after an optimum of exactly zero."""
        if self.least > -np.inf:
            return 0.0
        return max(_ZERO, 0.1 * self.rounding) * np.fmin(abs(first_value), 1)


class Scale(NamedTuple):
    """A problem's units near one point."""

    metric: Metric
    diagonal: Metric
    gradients: np.ndarray  # of the rows, from which both come
    reach: float  # the size of the losses, and so the length of a long move


class Gauge:
    """Measures a problem's units along one search."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._first: Sensitivity | None = None

    def measure(self, point: Point, first_value: float) -> Scale:
        problem = self._problem
        gradients, size = problem.sensitivity(point.position)
        gradients = np.nan_to_num(gradients, posinf=0, neginf=0)
        reach = np.nan_to_num([abs(point.value), size], posinf=0).max()
        # Losses that have vanished, as in a perfect fit, have no size of their own.
        noise = problem.rounding * np.linalg.norm(gradients, axis=0) @ np.abs(point.position)
        floor = max(problem.zero(first_value), min(_ABOVE_NOISE * noise, 1e-6 * abs(first_value)))
        has_vanished = reach <= floor
        reach = (_ABOVE_NOISE * floor if has_vanished else reach) or 1.0
        if self._first is None:
            self._first = Sensitivity(gradients, reach)
        else:
            # Rows that are fitted for good, as in a separable class, no longer show any scale.
            share = _MEMORY_OF_START * (1 if has_vanished else min(reach / self._first.size, 1))
            gradients = np.vstack([gradients, share * self._first.gradients])
        metric = diagonal = diagonal_metric(gradients)
        if len(point.position) <= MOST_DENSE:
            metric = dense_metric(gradients, problem.data_rounding)
        return Scale(metric, diagonal, gradients, reach)
