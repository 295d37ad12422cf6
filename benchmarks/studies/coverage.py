"""How often `calibrate` bounds the true risk: `python -m benchmarks.studies.coverage`.

The data is simulated, so the true risk of each decision has a closed form.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import dro_optax as dro
from benchmarks.timing import print_table
from references.problems import squared_loss

TRIALS, ROWS, THETA = 50, 60, np.array([1.0, -1.0, 0.5])


def regression(rng):
    x = rng.normal(size=(ROWS, 3))
    y = x @ THETA + rng.normal(size=ROWS)
    return squared_loss, (x, y), lambda theta: 1 + np.sum((theta - THETA) ** 2)


def exponential_loss(theta, x, y):
    return jnp.exp(y - x @ theta) + x @ theta - y


def skewed(rng):
    """The loss has a heavy tail, which most samples understate."""

    def true_risk(theta):
        return np.exp((1 + np.sum((theta - THETA) ** 2)) / 2)

    return exponential_loss, regression(rng)[1], true_risk


def trial(simulate, level, seed):
    """Whether the plain value and the calibrated one cover the true risk."""
    loss, data, true_risk = simulate(np.random.default_rng(seed))
    problem = loss, np.zeros(3), jax.random.key(seed), *data
    plain = dro.solve(*problem, ambiguity=dro.SampleAverage())
    ball = dro.ChiSquare(radius=0.03)
    try:
        robust = dro.calibrate(*problem, ambiguity=ball, coverage=level, progress=False).solution
    except ValueError:  # no radius reaches the level
        robust = None
    covers = [
        bool(fit and true_risk(np.asarray(fit.params)) <= fit.value) for fit in (robust, plain)
    ]
    return *covers, robust is None


def row(simulate, level):
    counts = np.sum([trial(simulate, level, seed) for seed in range(TRIALS)], 0)
    return simulate.__name__, level, *(f"{count} of {TRIALS}" for count in counts)


if __name__ == "__main__":
    header = ["Problem", "Level", "Covered", "By the sample average", "No radius found"]
    print_table(
        header, itertools.starmap(row, [(regression, 0.9), (regression, 0.7), (skewed, 0.9)])
    )
