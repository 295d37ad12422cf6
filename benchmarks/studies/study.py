"""What the studies share: the six methods, their grids, and how results are shown."""

from importlib import metadata

import numpy as np

import dro_optax as dro


def grids(
    blurs, budgets, distances, nats, estimator=None, **box
) -> dict[str, list[dro.AmbiguitySet]]:
    """Candidates for each method. Both Sinkhorn kernels get noise of deviation `blurs`."""

    def sinkhorn(kernel, epsilons):
        return [
            dro.Sinkhorn(kernel(e, **box), e * b, estimator=estimator)
            for e in epsilons
            for b in budgets
        ]

    return {
        "Sample average": [dro.SampleAverage()],
        "KL": [dro.KL(radius=radius) for radius in nats],
        "1-Wasserstein": [dro.Wasserstein(1.0, radius, **box) for radius in distances],
        "2-Wasserstein": [dro.Wasserstein(2.0, radius, **box) for radius in distances],
        "1-Sinkhorn": sinkhorn(dro.Laplace, np.array(blurs) / 2**0.5),
        "2-Sinkhorn": sinkhorn(dro.Gaussian, np.array(blurs) ** 2),
    }


def fit_by_cross_validation(loss_fn, start, key, x, candidates, score=None, folds=3, **options):
    problem, options = (loss_fn, start, key, x), options | {"progress": False}
    best = dro.cross_validate(*problem, candidates=candidates, folds=folds, score=score, **options)
    return dro.solve(*problem, ambiguity=best.ambiguity, audit=False, **options).params


def mean_and_error(trials) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the first axis, and its standard error."""
    return np.mean(trials, 0), np.std(trials, 0, ddof=1) / len(trials) ** 0.5


def cell(trials) -> str:
    return "{:.1f} ± {:.1f}".format(*mean_and_error(trials))


def shipped_file(package: str, name: str):
    """A data file of an installed package, which is not imported and so needs no dependencies."""
    return metadata.distribution(package).locate_file(f"{package}/datasets/data/{name}")
