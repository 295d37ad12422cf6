"""Minimises under constraints: SLSQP first, then an augmented Lagrangian, which allows kinks."""

from collections import deque

import numpy as np

from dro_optax.solving.numerics.bfgs import NO_PROJECTION, Point
from dro_optax.solving.numerics.faces import Faces
from dro_optax.solving.numerics.limits import (
    Limits,
    Units,
    find_conflict,
    least_violation,
    measure_limits,
)
from dro_optax.solving.numerics.minimize import Search
from dro_optax.solving.numerics.optimality import Gap
from dro_optax.solving.numerics.problem import Problem, Scale
from dro_optax.solving.numerics.sqp import affordable_steps, run_sqp
from dro_optax.solving.status import Status

_ROUNDS = 16
_FIRST_PENALTY, _LAST_PENALTY = 30.0, 1e7  # in units of the losses' size


class ConstrainedSearch(Search):
    """Descends on the augmented Lagrangian.

    Its cuts are those of the plain Lagrangian, which lies below the objective at every feasible
    point whatever the prices. So the usual check applies, and its weights average the prices.
    """

    def __init__(self, problem: Problem, limits: Limits, start: np.ndarray, max_steps: int) -> None:
        super().__init__(problem, start, max_steps)
        self.limits = limits
        self.multipliers = np.full(len(limits.lower), np.nan)  # negative at lower bounds
        self.conflict = np.zeros(len(limits.lower), bool)
        self._prices = self._stiffness = np.zeros(len(limits.lower))
        self._cut_prices: deque[np.ndarray] = deque(maxlen=self.most_cuts)

    def search(self) -> tuple[np.ndarray, Status]:
        point = self.evaluate(self.start)
        self.history.append(point.value)
        scale = self.measure(point)
        if not point.is_finite:
            point = self.jitter(point, scale)
        units = self._units(point.position, scale._replace(metric=scale.diagonal))
        if units.is_violated.any():
            projection = self.problem.projection
            position, self.conflict = find_conflict(self.limits, units, point.position, projection)
            if self.conflict.any():
                is_flat = self._find_flat(position, self.conflict)
                return position, Status.FLAT_CONSTRAINT if is_flat else Status.INFEASIBLE
        if point.is_finite:
            self._start_by_sqp(point, scale)
        position, status = super().search()
        is_violated = self._units(position, self._scale).is_violated
        if status is Status.STALLED and self._find_flat(position, is_violated):
            status = Status.FLAT_CONSTRAINT
        return position, status

    def is_feasible(self, position: np.ndarray) -> bool:
        with np.errstate(all="ignore"):
            return not self._units(position, self._scale).is_violated.any()

    def _find_flat(self, position: np.ndarray, is_violated: np.ndarray) -> bool:
        """Whether a violated entry has no gradient. If so, those entries get the blame."""
        is_flat = is_violated & ~self.limits.linearise(position)[1].any(axis=1)
        self.conflict = is_flat if is_flat.any() else self.conflict
        return bool(is_flat.any())

    def _units(self, position: np.ndarray, scale: Scale) -> Units:
        return measure_limits(self.limits, position, scale.metric, scale.diagonal, scale.reach)

    def _start_by_sqp(self, point: Point, scale: Scale) -> None:
        steps = min(affordable_steps(len(point.position), len(self._prices)), self.max_steps)
        if steps and self.problem.projection is NO_PROJECTION:
            metric = self.trusted_metric(point, scale)
            slopes = self._units(point.position, scale._replace(metric=metric)).slopes
            self.start, self._prices = run_sqp(
                self.problem.evaluate,
                self.limits,
                point,
                metric,
                scale.reach,
                slopes,
                steps,
                self.problem.resolution,
                self.history.append,
            )

    def measure(self, point: Point) -> Scale:
        self._scale = super().measure(point)
        return self._scale

    def merit(self, position: np.ndarray) -> Point:
        point, limits, stiffness = self.problem.evaluate(position), self.limits, self._stiffness
        shift = np.where(stiffness > 0, self._prices / stiffness, 0)
        values, pull = limits.penalise(
            position, limits.lower - shift, limits.upper - shift, stiffness
        )
        excess = limits.excess(values + shift)
        prices, gradient = stiffness * excess, point.gradient + pull
        cut = Point(position, point.value + prices @ (excess - shift), gradient)
        if cut.is_finite:
            self.cuts.append(cut)
            self._cut_prices.append(prices)
        return Point(position, point.value + stiffness @ (excess**2 - shift**2) / 2, gradient)

    def improve(self, point: Point, scale: Scale, attempt: int) -> Point:
        """Alternates descents with updates of the prices, and ends at a feasible point."""
        inverse = self.first_inverse(point, scale, attempt, has_ridge=attempt % 2 == 0)
        slopes = self._units(point.position, scale._replace(metric=inverse.metric)).slopes
        finest, position = self.problem.resolution, point.position
        penalty, residual = _FIRST_PENALTY, 0.1
        for _ in range(_ROUNDS):
            self._stiffness = penalty / scale.reach / slopes**2
            resolution = max(1e-4 * residual, finest)
            point = self.descend(self.evaluate(position), inverse, attempt, resolution)
            if not point.is_finite or (point.has_run_off and penalty >= _LAST_PENALTY):
                break
            if point.has_run_off:  # either the problem is unbounded or the penalty is too weak
                penalty, inverse = 1e3 * penalty, type(inverse)(inverse.metric, scale.reach)
                continue
            position = self.evaluate(point.position).position
            change, self._prices = self._cut_prices[-1] - self._prices, self._cut_prices[-1]
            previous, residual = residual, np.abs(change * slopes).max() / penalty
            is_settled = resolution == finest and residual <= 100 * finest
            if is_settled or len(self.history) > self.max_steps:
                break
            if residual > previous / 10:
                penalty = min(5 * penalty, _LAST_PENALTY)
            inverse.loosen(min(residual, 1) * scale.reach)
        self._stiffness = 0 * self._stiffness
        return point if point.has_run_off else self.evaluate(self._restore(position, scale))

    def _restore(self, position: np.ndarray, scale: Scale) -> np.ndarray:
        units = self._units(position, scale)
        if (np.abs(units.excess) <= 0.1 * units.tolerances).all():
            return position
        projection = self.problem.projection
        return least_violation(self.limits, units, position, projection, scale.gradients).position

    def choose(self, best: Point, point: Point) -> tuple[float, Point]:
        if not self.is_feasible(best.position):
            return np.inf, point
        if not self.is_feasible(point.position):
            return 0.0, best
        return super().choose(best, point)

    def gap(self, point: Point, scale: Scale, enough: float, faces: Faces | None = None) -> Gap:
        values, jacobian = self.limits.linearise(point.position)
        entries, signs, bounds = self.limits.sides()
        faces = Faces(signs[:, None] * jacobian[entries], signs * (bounds - values[entries]))
        gap = super().gap(point, scale, enough, Faces(*map(np.nan_to_num, faces)))
        self.multipliers = gap.weights @ np.array(self._cut_prices)
        np.add.at(self.multipliers, entries, signs * gap.multipliers)
        return gap if self.is_feasible(point.position) else gap._replace(bound=np.inf)
