"""How often `calibrate` bounds the true risk: `python -m benchmarks.studies.coverage`.

The data is simulated, so the true risk of each decision has a closed form.
"""

import jax
import numpy as np
from scipy import stats

import dro_optax as dro
from benchmarks.timing import print_table
from references.problems import newsvendor_loss, squared_loss

TRIALS, ROWS, THETA = 50, 60, np.array([1.0, -1.0, 0.5])


def regression(rng):
    x = rng.normal(size=(ROWS, 3))
    y = x @ THETA + rng.normal(size=ROWS)
    return (squared_loss, np.zeros(3)), (x, y), lambda theta: 1 + np.sum((theta - THETA) ** 2)


def newsvendor(rng):
    def true_risk(order):
        return 5 * order - 7 * stats.expon.cdf(order) if order > 0 else -2 * order

    return (newsvendor_loss, 1.0), (rng.exponential(size=ROWS),), true_risk


def trial(simulate, level, seed):
    """Whether the plain value and the calibrated one cover the true risk."""
    model, data, true_risk = simulate(np.random.default_rng(seed))
    problem = *model, jax.random.key(seed), *data
    plain = dro.solve(*problem, ambiguity=dro.SampleAverage())
    ball = dro.ChiSquare(radius=0.03)
    robust = dro.calibrate(*problem, ambiguity=ball, coverage=level, progress=False).solution
    return [true_risk(np.asarray(each.params)) <= each.value for each in (plain, robust)]


def row(simulate, level):
    plain, robust = np.sum([trial(simulate, level, seed) for seed in range(TRIALS)], 0)
    return simulate.__name__, level, f"{robust} of {TRIALS}", f"{plain} of {TRIALS}"


if __name__ == "__main__":
    rows = [(regression, 0.9), (newsvendor, 0.9), (regression, 0.7)]
    print_table(["Problem", "Level", "Covered", "By the sample average"], (row(*r) for r in rows))
