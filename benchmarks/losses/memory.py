"""Peak memory of a gradient on 10,000 rows × 1,024 samples × 512 features.

Run `python -m benchmarks.losses.memory`. The samples alone would take 21 GB.
"""

import resource

import jax
import numpy as np

import dro_optax as dro
from benchmarks.timing import describe_machine, print_table, seconds


def measure(estimator):
    rng = np.random.default_rng(0)
    x, theta = rng.normal(size=(10_000, 512)), rng.normal(size=512) / 512**0.5

    @jax.jit
    @jax.grad
    def gradient(theta, key, x):
        def loss(z):
            return jax.nn.softplus(z @ theta)

        return dro.sinkhorn_risk(
            loss, key, x, kernel=dro.Gaussian(0.1), radius=0.1, estimator=estimator
        )

    time = seconds(lambda: gradient(theta, jax.random.key(0), x))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return type(estimator).__name__, f"{time:.0f}", f"{peak:.2f}"


if __name__ == "__main__":
    print(describe_machine())
    print_table(
        ["Estimator", "Seconds, with compilation", "Peak of the process so far, GB"],
        map(measure, [dro.MonteCarlo(1024), dro.ImportanceSampling(1024)]),
    )
