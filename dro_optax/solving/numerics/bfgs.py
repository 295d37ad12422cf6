"""BFGS for objectives with kinks and a little noise.

With a weak Wolfe line search it converges on kinks too. SciPy's asks for the strong condition,
which no point near a kink meets.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas
from scipy.optimize import LbfgsInvHessProduct

from dro_optax.solving.numerics.metric import Metric

HUGE = 1e25  # a position or a value beyond this has run off to infinity
_MEMORY = 30
_MAX_TRIALS = 40
_ARMIJO, _WOLFE = 1e-4, 0.9
_MOST_NOISE = 1e-3  # relative to the value; a larger change is taken as real
_ROUNDING = 1e-15


class Point(NamedTuple):
    position: np.ndarray
    value: float
    gradient: np.ndarray

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.value) and np.isfinite(self.gradient).all())

    @property
    def has_run_off(self) -> bool:
        return bool(self.value < -HUGE or np.abs(self.position).max() > HUGE)


Evaluate = Callable[[np.ndarray], Point]


class Projection(NamedTuple):
    """The Euclidean projection onto a convex set, and its derivative at a point along a vector."""

    apply: Callable[[np.ndarray], np.ndarray]
    tangent: Callable[[np.ndarray, np.ndarray], np.ndarray]


NO_PROJECTION = Projection(lambda position: position, lambda _, vector: vector)


class DenseInverse:
    """The inverse Hessian as a matrix, in whitened units."""

    def __init__(self, metric: Metric, scale: float) -> None:
        self.metric, self.scale = metric, scale
        self._upper = np.asfortranarray(scale * np.eye(len(metric.spreads)))

    def times(self, gradient: np.ndarray) -> np.ndarray:
        return blas.dsymv(1.0, self._upper, gradient)

    def update(self, step: np.ndarray, change: np.ndarray) -> None:
        curvature, image = step @ change, self.times(change)
        partner = (1 + change @ image / curvature) / 2 * step - image
        blas.dsyr2(1 / curvature, step, partner, a=self._upper, overwrite_a=True)

    def loosen(self, amount: float) -> None:
        """Lets steps cross the kinks that it has learned, for an objective that has shifted."""
        self._upper[np.diag_indices_from(self._upper)] += amount


class LimitedInverse:
    """The inverse Hessian as the latest steps and their changes of gradient."""

    def __init__(self, metric: Metric, scale: float) -> None:
        self.metric, self.scale = metric, scale
        self._steps: deque[np.ndarray] = deque(maxlen=_MEMORY)
        self._changes: deque[np.ndarray] = deque(maxlen=_MEMORY)

    def times(self, gradient: np.ndarray) -> np.ndarray:
        if self._steps:
            changes = self.scale * np.array(self._changes)
            gradient = LbfgsInvHessProduct(np.array(self._steps), changes).matvec(gradient)
        return self.scale * gradient

    def update(self, step: np.ndarray, change: np.ndarray) -> None:
        self._steps.append(step)
        self._changes.append(change)
        self.scale = step @ change / (change @ change)

    def loosen(self, amount: float) -> None:
        self.scale += amount


Inverse = DenseInverse | LimitedInverse


def line_search(
    evaluate: Evaluate, start: Point, direction: np.ndarray, projection: Projection = NO_PROJECTION
) -> Point | None:
    """A weak Wolfe point on the projected ray, or else the best that gains, or else None."""
    best = None
    low, high, length, growth = 0.0, np.inf, 1.0, 4.0
    for _ in range(_MAX_TRIALS):
        position = projection.apply(start.position + length * direction)
        step = position - start.position
        # The ray has run into a corner of the set. Projecting from farther only adds error.
        if not step.any() or (best and np.allclose(step, best.position - start.position, 1e-4, 0)):
            break
        point = evaluate(position)
        promised, slope = start.gradient @ step, point.gradient @ step
        change = point.value - start.value
        # A change that the slopes at both ends cannot explain is noise, and they know better.
        is_explained = min(promised, slope) <= change <= max(promised, slope)
        if not is_explained and abs(change) <= _MOST_NOISE * abs(start.value):
            change = (promised + slope) / 2
        if point.is_finite and change <= _ARMIJO * promised < 0:
            best, low = point, length
            if slope >= _WOLFE * promised or point.has_run_off:
                break
        else:
            high = length
        if high == np.inf:
            length, growth = length * growth, min(2 * growth, 1e3)
        elif low > 0:
            if high < 1.001 * low:
                break
            length = (low * high) ** 0.5
        elif abs(promised) < _ROUNDING * abs(start.value):
            break
        else:  # the minimum of a parabola, within reason
            fraction = promised / (promised - change) / 2 if change > promised else 0.1
            length *= min(max(fraction, 0.02), 0.5) if point.is_finite else 0.1
    return best


def bfgs_steps(
    evaluate: Evaluate, point: Point, inverse: Inverse, projection: Projection = NO_PROJECTION
) -> Iterator[Point]:
    """Yields each new point until a line search fails, and keeps `inverse` up to date."""
    metric = inverse.metric
    while True:
        # A short gradient step shows which faces of the set bind, and the step follows them.
        beyond = point.position - inverse.scale / metric.spreads.max() ** 2 * point.gradient
        along = metric.whiten_gradient(projection.tangent(beyond, point.gradient))
        onto = 0 if projection is NO_PROJECTION else projection.apply(beyond) - point.position
        direction = -metric.move(inverse.times(along))
        direction = onto + projection.tangent(beyond, direction - onto)

        following = line_search(evaluate, point, direction, projection)
        if following is None:
            return
        step = metric.whiten_move(following.position - point.position)
        change = projection.tangent(beyond, following.gradient - point.gradient)
        change = metric.whiten_gradient(change)
        if step @ change > _ROUNDING * np.linalg.norm(step) * np.linalg.norm(change):
            inverse.update(step, change)
        point = following
        yield point
