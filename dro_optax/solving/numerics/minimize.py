"""Descends, checks the result, and tries again in another way until the check passes."""

import functools
import itertools
from collections import deque
from typing import NamedTuple

import numpy as np

from dro_optax.solving.numerics.bfgs import (
    NO_PROJECTION,
    DenseInverse,
    Inverse,
    LimitedInverse,
    Point,
    Projection,
    bfgs_steps,
)
from dro_optax.solving.numerics.faces import Faces, WhitenedProjection
from dro_optax.solving.numerics.metric import Metric, dense_metric
from dro_optax.solving.numerics.optimality import Gap, bound_gap
from dro_optax.solving.numerics.problem import MOST_DENSE, Gauge, Problem, Scale
from dro_optax.solving.status import Status

_ATTEMPTS = 8
# Bounds on the gap, relative to the value: to aim for, to accept once an attempt gains nothing,
# and to accept once three in a row gain nothing.
_AIM, _ACCEPTED, _ACCEPTED_AT_LAST = 3e-5, 3e-3, 8e-3
_MANY_STEPS = 2000  # after which another attempt is not worth a tighter bound
_PATIENCE = 10
_MOST_FOR_WHITENED_PROJECTION = 100  # parameters; each call solves a problem in all the faces
_MILD_DISTORTION = 300  # up to which the Euclidean projection serves as the whitened one
_JITTER = 1e-3  # of the reach
_SAFE_STRETCH = 0.03  # a metric with no smaller one is trusted without a probe
_NUMBERS_IN_CUTS = 2**23


class Outcome(NamedTuple):
    position: np.ndarray
    history: list[float]
    status: Status


class _InfiniteEverywhereError(Exception):
    pass


class Search:
    """One minimisation: what it has seen, and how many steps it has left."""

    def __init__(self, problem: Problem, start: np.ndarray, max_steps: int) -> None:
        self.problem, self.max_steps = problem, max_steps
        self.start = problem.projection.apply(start)
        self.is_dense = len(start) <= MOST_DENSE
        # A kink in n dimensions takes n + 1 gradients to pin down, and line searches add more.
        self.most_cuts = min(3 * len(start) + 100, max(_NUMBERS_IN_CUTS // len(start), 8))
        self.cuts: deque[Point] = deque(maxlen=self.most_cuts)
        self.history: list[float] = []
        self._latest_values: deque[float] = deque(maxlen=20)
        # The last digits cost most where there are many parameters.
        self._aim = max(_AIM * np.clip(len(start) / 10, 1, 15), problem.resolution**0.5)
        self._gauge = Gauge(problem)
        self._random = np.random.default_rng(0)

    def run(self) -> Outcome:
        try:
            with np.errstate(all="ignore"):
                position, status = self.search()
        except _InfiniteEverywhereError:
            position, status = self.start, Status.INFINITE
        return Outcome(position, self.history or [np.inf], status)

    def search(self) -> tuple[np.ndarray, Status]:
        best, status = self._attempt_until_optimal()
        return best.position, status

    def _attempt_until_optimal(self) -> tuple[Point, Status]:
        best = self.evaluate(self.start)
        self.history.append(best.value)
        if best.value <= self.problem.least:
            return best, Status.CONVERGED
        scale, idle = self.measure(best), 0
        for attempt in range(_ATTEMPTS):
            origin = self.jitter(best, scale) if attempt else best
            point = self.improve(origin, scale, attempt) if origin.is_finite else origin
            if point.has_run_off:
                return point, Status.DIVERGED
            gain, best = self.choose(best, point)
            if best.value <= self.problem.least:
                return best, Status.CONVERGED
            # At a kink, JAX's gradient can be NaN or even wrong, so the start proves nothing.
            if attempt == 0 and len(self.history) == 1:
                continue
            if not self.cuts:
                break
            scale = self.measure(best)
            size = max(abs(best.value), 0.01 * scale.reach)
            excess = self.gap(best, scale, self._aim * size).bound / size
            idle = 0 if gain > max(0.1 * self._aim, 1e-4) * size else idle + 1
            is_out_of_steps = len(self.history) > self.max_steps
            is_last = is_out_of_steps or idle == 3 or attempt == _ATTEMPTS - 1
            is_costly = len(self.history) > _MANY_STEPS
            limit = _ACCEPTED if idle or is_last or is_costly else self._aim
            if excess <= (_ACCEPTED_AT_LAST if idle == 3 else limit):
                return best, Status.CONVERGED
            if is_out_of_steps:
                return best, Status.OUT_OF_STEPS
            if is_last:
                break
        if np.inf in self._latest_values:
            return best, Status.INFINITE
        return best, Status.STALLED if self.cuts else Status.UNDEFINED

    def evaluate(self, position: np.ndarray) -> Point:
        point = self.merit(position)
        if point.value == np.inf and self.problem.is_infinity_everywhere:
            raise _InfiniteEverywhereError
        self._latest_values.append(point.value)
        return point

    def merit(self, position: np.ndarray) -> Point:
        """The function to descend on. It records a cut."""
        point = self.problem.evaluate(position)
        if point.is_finite:
            self.cuts.append(point)
        return point

    def choose(self, best: Point, point: Point) -> tuple[float, Point]:
        """The gain from `best` to `point`, and the better one."""
        if np.isnan(best.value):
            return np.inf, point
        return (best.value - point.value, point) if point.value < best.value else (0.0, best)

    def gap(self, point: Point, scale: Scale, enough: float, faces: Faces | None = None) -> Gap:
        projection = self.problem.projection
        return bound_gap(point, self.cuts, scale.metric, scale.reach, faces, projection, enough)

    def measure(self, point: Point) -> Scale:
        return self._gauge.measure(point, self.history[0])

    def improve(self, point: Point, scale: Scale, attempt: int) -> Point:
        inverse = self.first_inverse(point, scale, attempt, has_ridge=attempt % 2 == 1)
        return self.descend(point, inverse, attempt, self.problem.resolution)

    def _follows_faces(self, attempt: int) -> bool:
        """Following a set's faces is quick, but can stall on kinks, where a penalty does not."""
        is_turn = attempt == 0 or (not self.is_dense and attempt % 2 == 0)
        return self.problem.projection is not NO_PROJECTION and is_turn

    def first_inverse(self, point: Point, scale: Scale, attempt: int, has_ridge: bool) -> Inverse:
        if self._follows_faces(attempt) or not self.is_dense:
            slope = np.linalg.norm(scale.diagonal.whiten_gradient(point.gradient))
            return LimitedInverse(scale.diagonal, scale.reach / (slope**2 or 1))
        extent = np.abs(point.position).max()
        if has_ridge and extent:
            # A parameter that hardly moves the losses may yet be hemmed in by its limits.
            ridge = scale.reach / extent * np.eye(len(point.position))
            metric = dense_metric(np.vstack([scale.gradients, ridge]), self.problem.data_rounding)
            return DenseInverse(metric, scale.reach)
        return DenseInverse(self.trusted_metric(point, scale), scale.reach)

    def trusted_metric(self, point: Point, scale: Scale) -> Metric:
        """Shortens the boldest moves if the objective is steeper there than the rows' gradients."""
        metric = scale.metric
        while np.min(metric.stretches) < _SAFE_STRETCH:
            if abs(self._probe(point, metric, 0.1 * scale.reach).value - point.value) < scale.reach:
                break
            metric = metric.damped(np.min(metric.stretches) / _SAFE_STRETCH)
        return metric

    def jitter(self, point: Point, scale: Scale) -> Point:
        """A small random move, which leaves a kink or a saddle."""
        return self._probe(point, scale.metric.damped(_JITTER), _JITTER * scale.reach)

    def _probe(self, point: Point, metric: Metric, length: float) -> Point:
        position = point.position + self._random_move(metric, length)
        return self.evaluate(self._projection_for(metric).apply(position))

    def _random_move(self, metric: Metric, length: float) -> np.ndarray:
        direction = self._random.standard_normal(len(metric.spreads))
        return metric.move(length * direction / np.linalg.norm(direction))

    def _projection_for(self, metric: Metric) -> Projection:
        """Onto the point of the set that is nearest in this metric, where that is affordable."""
        projection = self.problem.projection
        if projection is NO_PROJECTION or len(metric.spreads) > _MOST_FOR_WHITENED_PROJECTION:
            return projection
        whitened = WhitenedProjection(projection, metric)
        return Projection(whitened.apply, whitened.tangent)

    def descend(self, point: Point, inverse: Inverse, attempt: int, resolution: float) -> Point:
        """Takes steps until they gain under `resolution` of the value, or of all gains so far.

        Within a set, the first attempt follows its faces and later ones use an exact penalty.
        """
        projection, metric = self.problem.projection, inverse.metric
        is_euclidean = self._follows_faces(attempt)
        if projection is NO_PROJECTION or is_euclidean:
            steps = bfgs_steps(self.evaluate, point, inverse, projection)
        else:
            is_euclidean = attempt == 1 and metric.distortion < _MILD_DISTORTION
            projection = projection if is_euclidean else self._projection_for(metric)
            penalised = functools.partial(self._penalised, projection, metric)
            # On the boundary the penalty has a kink, where no direction need lead downhill.
            offset = self._random_move(metric, resolution**0.5 * inverse.scale)
            point = penalised(point.position + offset)
            steps = bfgs_steps(penalised, point, inverse)
        if is_euclidean and self.is_dense:  # Euclidean projections are cheap, but can crawl
            steps = itertools.islice(steps, 100 + (40 if attempt else 2) * len(point.position))
        count = len(point.position) if isinstance(inverse, DenseInverse) else 0
        patience, lowest = _PATIENCE + count // 4, [point.value]
        promises: deque[float] = deque(maxlen=3 + count // 4)
        zero = self.problem.zero(self.history[0])
        while len(self.history) <= self.max_steps and (following := next(steps, None)):
            promises.append(point.gradient @ (point.position - following.position))
            point = following
            self.history.append(point.value)
            lowest.append(min(lowest[-1], point.value))
            least = resolution * np.fmin(abs(point.value), abs(self.history[0] - point.value))
            is_flat = len(promises) == promises.maxlen and sum(promises) <= least
            is_stuck = len(lowest) > patience and lowest[-patience - 1] <= lowest[-1] + least
            is_least = point.value <= self.problem.least or 0 <= point.value < zero
            if is_flat or is_stuck or is_least or point.has_run_off:
                break
        if projection is NO_PROJECTION:
            return point
        return self.evaluate(projection.apply(point.position))

    def _penalised(self, projection: Projection, metric: Metric, position: np.ndarray) -> Point:
        """The value at the nearest point of the set, plus the way there: the same minima."""
        inside = self.evaluate(projection.apply(position))
        outside = metric.whiten_move(position - inside.position)
        distance = np.linalg.norm(outside)
        outwards = metric.gradient(outside / (distance or 1))
        gradient = outwards + projection.tangent(position, inside.gradient - outwards)
        return Point(position, inside.value + distance, gradient)
