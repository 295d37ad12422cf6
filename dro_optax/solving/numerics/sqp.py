"""SciPy's SLSQP, in whitened units. It needs few evaluations where the problem is smooth."""

import functools
from collections.abc import Callable

import numpy as np
from scipy import optimize

from dro_optax.solving.numerics.bfgs import Evaluate, Point
from dro_optax.solving.numerics.limits import Limits
from dro_optax.solving.numerics.metric import Metric

_MOST_STEPS = 200
_MOST_WORK = 2e10  # a step costs about n²·(n + constraints)


def affordable_steps(parameters: int, constraints: int) -> int:
    steps = int(min(_MOST_WORK / (parameters**2 * (parameters + constraints)), _MOST_STEPS))
    return steps if steps >= 10 else 0


def run_sqp(
    evaluate: Evaluate,
    limits: Limits,
    start: Point,
    metric: Metric,
    reach: float,
    slopes: np.ndarray,
    steps: int,
    resolution: float,
    on_step: Callable[[float], None],
) -> tuple[np.ndarray, np.ndarray]:
    """The position that SLSQP reaches, and its multipliers: positive at upper bounds."""
    entries, signs, bounds = limits.sides()
    factors, is_equality = -signs / slopes[entries], (limits.lower == limits.upper)[entries]
    parts = {"eq": np.flatnonzero(is_equality & (signs > 0)), "ineq": np.flatnonzero(~is_equality)}

    def position(whitened: np.ndarray) -> np.ndarray:
        return start.position + metric.move(reach * whitened)

    def objective(whitened: np.ndarray) -> tuple[float, np.ndarray]:
        point = evaluate(position(whitened))
        change = (point.value - start.value) / reach if point.is_finite else np.inf
        return change, metric.whiten_gradient(point.gradient)

    def slacks(part: np.ndarray, whitened: np.ndarray) -> np.ndarray:
        values = limits.penalise(position(whitened), limits.lower, limits.upper, 0 * slopes)[0]
        return (factors * (values[entries] - bounds) / reach)[part]

    def normals(part: np.ndarray, whitened: np.ndarray) -> np.ndarray:
        jacobian = limits.linearise(position(whitened))[1]
        return factors[part, None] * metric.whiten_gradient(jacobian[entries[part]])

    def callback(intermediate_result: optimize.OptimizeResult) -> None:
        on_step(start.value + reach * intermediate_result.fun)

    result = optimize.minimize(
        objective,
        np.zeros_like(start.position),
        method="SLSQP",
        jac=True,
        constraints=[
            {
                "type": kind,
                "fun": functools.partial(slacks, part),
                "jac": functools.partial(normals, part),
            }
            for kind, part in parts.items()
            if len(part)
        ],
        callback=callback,
        options={"maxiter": steps, "ftol": 1e-2 * resolution},
    )
    prices, order = np.zeros(len(slopes)), np.concatenate(list(parts.values()))
    np.add.at(prices, entries[order], -factors[order] * result.multipliers)
    # SLSQP can end anywhere when its subproblem is singular or its line search meets a kink.
    is_sane = np.abs(np.r_[result.x, result.fun]).max() < 1e6
    has_sane_prices = is_sane and np.abs(result.multipliers).max(initial=0) < 1e3
    return position(result.x) if is_sane else start.position, np.where(has_sane_prices, prices, 0)
