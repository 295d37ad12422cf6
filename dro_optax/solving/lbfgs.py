"""L-BFGS over a convex set, for objectives with kinks and a little noise.

It runs on the host and asks for evaluations by yielding. So only the objective is compiled, and
many problems can share one vectorised call. `optax.lbfgs` has no place for a projection.
"""

import dataclasses
import enum
import itertools
from collections import deque
from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np
from scipy.optimize import LbfgsInvHessProduct

_MEMORY = 30
_MAX_TRIALS = 40
_PATIENCE = 10
_HUGE = 1e25


class Status(enum.Enum):
    CONVERGED = "converged"
    OUT_OF_STEPS = "the value was still falling when the steps ran out"
    DIVERGED = "the parameters or the value ran off to infinity or NaN"
    WORSE = "the value ended above where it began; lower the learning rate"
    INFINITE = (
        "the risk is infinite, because the loss outgrows the transport cost; raise the multiplier, "
        "use a cost of higher order, or bound the data"
    )


class Point(NamedTuple):
    position: np.ndarray
    value: float
    gradient: np.ndarray

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.value) and np.isfinite(self.gradient).all())


class Outcome(NamedTuple):
    position: np.ndarray
    history: list[float]
    status: Status


# Yields a position and receives the point there.
Descent = Generator[np.ndarray, Point, Outcome]


def _unchanged(*arguments: np.ndarray) -> np.ndarray:
    return arguments[-1]


@dataclasses.dataclass(frozen=True)
class Terrain:
    """What is known of a problem besides its values and gradients."""

    scales: np.ndarray  # for each coordinate, a move that changes the loss as much as the others
    noise: float  # the relative error of the values
    is_infinity_everywhere: bool  # whether one infinite value shows that nearly all are
    project: Callable[[np.ndarray], np.ndarray] = _unchanged
    tangent: Callable[[np.ndarray, np.ndarray], np.ndarray] = _unchanged  # project's derivative


def _line_search(
    start: Point, direction: np.ndarray, terrain: Terrain
) -> Generator[np.ndarray, Point, tuple[Point | None, bool]]:
    """A weak Wolfe point on the projected ray, if any, and whether infinity blocks the way."""
    best, refused, noise = None, start, terrain.noise
    low, high, length, growth = 0.0, np.inf, 1.0, 4.0
    for _ in range(_MAX_TRIALS):
        position = terrain.project(start.position + length * direction)
        if np.array_equal(position, (best or start).position):
            break
        point = yield position
        if point.value == np.inf and terrain.is_infinity_everywhere:
            return None, True
        step = point.position - start.position
        with np.errstate(all="ignore"):
            promised, slope = start.gradient @ step, point.gradient @ step
        change = point.value - start.value
        # Where noise hides the change in value, the slopes at both ends still tell it.
        if abs(change) <= noise * abs(start.value):
            change = (promised + slope) / 2
        is_lost_in_rounding = not step.any() and high == np.inf
        if point.is_finite and change <= 1e-4 * promised < 0:
            best, low = point, length
            if slope >= 0.9 * promised or np.abs(position).max() > _HUGE:
                break
        elif not is_lost_in_rounding:
            refused, high = point, length
        if high == np.inf:
            length, growth = length * growth, min(2 * growth, 1e3)
        elif low > 0:
            if high < 1.01 * low:
                break
            length = (low * high) ** 0.5
        elif not step.any() or 0 < -promised < 1e-3 * noise * abs(start.value):
            break
        else:  # the minimum of a parabola, within reason
            fraction = promised / (promised - change) / 2 if change > promised else 0.1
            length *= min(max(fraction, 0.02), 0.5) if point.is_finite else 0.1
    return best, best is None and refused.value == np.inf


def minimize(position: np.ndarray, terrain: Terrain, max_steps: int) -> Descent:
    """Descends, and starts afresh at each of the terrain's scales, until none of them gains."""
    point = yield terrain.project(position)
    history = [point.value]
    if not point.is_finite:
        return Outcome(position, history, Status.INFINITE if point.value > 0 else Status.DIVERGED)
    finest, coarsest = terrain.scales.min(), terrain.scales.max()
    count = 1 if terrain.project is _unchanged else 1 + int(np.log10(coarsest / finest) + 0.5)
    probe_scales = itertools.cycle(np.geomspace(finest, coarsest, count))
    idle = 0
    while idle < count:
        before = point.value
        point, status = yield from _descend(point, terrain, next(probe_scales), history, max_steps)
        if status is not Status.CONVERGED:
            break
        idle = 0 if before - point.value > 10 * terrain.noise * _size(history) else idle + 1
    return Outcome(point.position, history, status)


def _size(history: list[float]) -> float:
    """What a gain is measured against, whatever the loss's units and offset."""
    size = min(abs(history[-1]), abs(history[0] - history[-1]))
    return max(size, 1e-18 * abs(history[0]))


def _descend(
    point: Point, terrain: Terrain, probe_scale: float, history: list[float], max_steps: int
) -> Generator[np.ndarray, Point, tuple[Point, Status]]:
    """Takes quasi-Newton steps until they gain nothing, and appends their values to `history`."""
    scales = terrain.scales
    steps: deque[np.ndarray] = deque(maxlen=_MEMORY)
    changes: deque[np.ndarray] = deque(maxlen=_MEMORY)
    gains: list[float] = []
    pace = (abs(point.value) or 1.0) / (np.sum((scales * point.gradient) ** 2) or 1.0)

    while len(history) <= max_steps:
        # A short gradient step shows which constraints bind. Quasi-Newton moves along them.
        beyond = point.position - pace * probe_scale**2 * point.gradient
        onto = terrain.project(beyond) - point.position
        downhill = -scales * terrain.tangent(beyond, point.gradient)
        if steps:
            inverse = LbfgsInvHessProduct(np.array(steps), pace * np.array(changes))
            downhill = inverse.matvec(downhill)
        direction = onto + terrain.tangent(beyond, pace * scales * downhill - onto)

        following, is_walled_in = yield from _line_search(point, direction, terrain)
        if is_walled_in or following is None:
            return point, Status.INFINITE if is_walled_in else Status.CONVERGED
        step = following.position - point.position
        change = terrain.tangent(beyond, following.gradient - point.gradient)
        if step @ change > 0:
            steps.append(step / scales)
            changes.append(change * scales)
            pace = step @ change / np.sum(changes[-1] ** 2)
        gains.append(-point.gradient @ step)
        point = following
        history.append(point.value)

        if point.value < -_HUGE or np.abs(point.position).max() > _HUGE:
            return point, Status.DIVERGED
        least = 1e-6 * _size(history)
        is_flat = len(gains) >= 3 and sum(gains[-3:]) <= least
        is_stuck = len(gains) > _PATIENCE and min(history[:-_PATIENCE]) <= min(history) + least
        if is_flat or is_stuck:
            return point, Status.CONVERGED
    return point, Status.OUT_OF_STEPS
