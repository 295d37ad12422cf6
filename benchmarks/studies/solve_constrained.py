"""500 variables under 1,000 linear limits, beside cvxpy with Clarabel.

`python -m benchmarks.studies.solve_constrained [names]`. Times include compilation.
"""

import sys
import time

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np

import dro_optax as dro
from benchmarks.timing import describe_machine, print_table

VARIABLES, LIMITS, ROWS = 500, 1000, 1000
# Each loss of a score and a target, in JAX and in cvxpy.
LOSSES = {
    "linear": (lambda score, y: -y * score, lambda score, y: -cp.multiply(y, score)),
    "squared": (lambda score, y: (score - y) ** 2, lambda score, y: cp.square(score - y)),
    "absolute": (lambda score, y: jnp.abs(score - y), lambda score, y: cp.abs(score - y)),
}


def row(name):
    rng, (ours, theirs) = np.random.default_rng(0), LOSSES[name]
    x, matrix = rng.normal(size=(ROWS, VARIABLES)), rng.normal(size=(LIMITS // 2, VARIABLES))
    y = x @ rng.normal(size=VARIABLES) / VARIABLES**0.5 + 0.3 * rng.normal(size=ROWS)
    matrix, upper = np.r_[matrix, -np.eye(VARIABLES)], rng.uniform(0.02, 0.5, LIMITS)

    start = time.perf_counter()
    solution = dro.solve(
        lambda w, x, y: ours(x @ w, y),
        np.zeros(VARIABLES),
        jax.random.key(0),
        x,
        y,
        ambiguity=dro.SampleAverage(),
        constraints=[dro.Constraint(lambda w: matrix @ w, upper=upper)],
        progress=False,
    )
    middle, w = time.perf_counter(), cp.Variable(VARIABLES)
    limit = matrix @ w <= upper
    optimum = cp.Problem(cp.Minimize(cp.mean(theirs(x @ w, y))), [limit]).solve(cp.CLARABEL)
    error = np.abs(solution.shadow_prices[0] - limit.dual_value).max() / limit.dual_value.max()
    return [
        name,
        solution.status.name,
        *(
            f"{n:.0e}"
            for n in (abs(float(solution.value) / optimum - 1), solution.violation, error)
        ),
        f"{middle - start:.1f}",
        f"{time.perf_counter() - middle:.1f}",
    ]


if __name__ == "__main__":
    print(describe_machine())
    header = ["Loss", "Status", "Relative gap", "Violation", "Error of prices", "s", "cvxpy, s"]
    print_table(header, map(row, sys.argv[1:] or LOSSES))
