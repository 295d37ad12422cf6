"""Sinkhorn DRO against the sample average at equal epochs.

The data is synthetic, with the shape of the largest case in the Sinkhorn DRO talk.
"""

import functools

import jax
import numpy as np
import optax

import dro_optax as dro
from benchmarks.timing import describe_machine, print_table, seconds

ROWS, FEATURES, CLASSES, EPOCHS, BATCH = 90_000, 512, 200, 5, 256
SINKHORN = {"kernel": dro.Gaussian(0.1), "radius": 0.02}
METHODS = {
    "Sample average": {"ambiguity": dro.SampleAverage()},
    "Sinkhorn, `MonteCarlo(8)`": SINKHORN | {"estimator": dro.MonteCarlo(8)},
    "Sinkhorn, `MonteCarlo(16)`": SINKHORN | {"estimator": dro.MonteCarlo(16)},
    "Sinkhorn, `ImportanceSampling(8)`": SINKHORN | {"estimator": dro.ImportanceSampling(8)},
}


def loss(matrix, scores, labels):
    return optax.softmax_cross_entropy_with_integer_labels(scores, labels)


def main():
    rng = np.random.default_rng(0)
    labels, centres = rng.integers(CLASSES, size=ROWS), rng.normal(0, 0.15, (CLASSES, FEATURES))
    x = rng.standard_normal((ROWS, FEATURES), np.float32) + centres.astype(np.float32)[labels]
    problem = loss, np.zeros((FEATURES, CLASSES)), jax.random.key(0), x, labels
    options = {
        "optimizer": optax.adam(1e-3),
        "batch_size": BATCH,
        "steps": EPOCHS * (ROWS // BATCH),
    }
    fit = functools.partial(
        dro.solve, *problem, linear=lambda m: m, audit=False, progress=False, **options
    )

    # The first turn includes compilation.
    times = np.array([[seconds(lambda m=m: fit(**m)) for m in METHODS.values()] for _ in range(2)])
    first, later = times
    print_table(
        [f"{EPOCHS} epochs", "Seconds", "× sample average", "First call, s", "× sample average"],
        (
            [name, *(f"{n:.1f}" for n in (again, again / later[0], once, once / first[0]))]
            for name, once, again in zip(METHODS, first, later, strict=True)
        ),
    )


if __name__ == "__main__":
    print(describe_machine())
    main()
