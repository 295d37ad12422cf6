"""How often `calibrate` bounds the true risk: `python -m benchmarks.studies.coverage`.

The data is simulated, so the true risk of each decision has a closed form.
"""

import jax
import numpy as np

import dro_optax as dro
from benchmarks.timing import print_table
from references.problems import squared_loss

TRIALS, ROWS, THETA = 50, 60, np.array([1.0, -1.0, 0.5])


def trial(level, seed):
    """Whether the calibrated value and the plain one cover the true risk."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROWS, 3))
    problem = squared_loss, np.zeros(3), jax.random.key(seed), x, x @ THETA + rng.normal(size=ROWS)
    plain = dro.solve(*problem, ambiguity=dro.SampleAverage())
    ball = dro.ChiSquare(radius=0.03)
    robust = dro.calibrate(*problem, ambiguity=ball, coverage=level, progress=False).solution
    return [1 + np.sum((fit.params - THETA) ** 2) <= fit.value for fit in (robust, plain)]


def row(level):
    return level, *np.sum([trial(level, seed) for seed in range(TRIALS)], 0)


if __name__ == "__main__":
    print_table(["Level", f"Covered, of {TRIALS}", "By the sample average"], map(row, [0.9, 0.7]))
