"""What the three studies share: the six methods, their grids, and how results are shown."""

from typing import NamedTuple

import numpy as np

import dro_optax as dro


class Grid(NamedTuple):
    kernels: list
    radii: np.ndarray  # [kernels, r]


def grids(blurs, budgets, distances, nats, **box) -> dict[str, Grid]:
    """Candidates for each method. Both Sinkhorn kernels get noise of deviation `blurs`."""

    def sinkhorn(kernel, epsilons):
        return Grid([kernel(float(e), **box) for e in epsilons], np.outer(epsilons, budgets))

    return {
        "Sample average": Grid([dro.SampleAverage()], np.zeros((1, 1))),
        "KL": Grid([dro.KL()], np.array([nats])),
        "1-Wasserstein": Grid([dro.Wasserstein(1.0, **box)], np.array([distances])),
        "2-Wasserstein": Grid([dro.Wasserstein(2.0, **box)], np.array([distances])),
        "1-Sinkhorn": sinkhorn(dro.Laplace, np.array(blurs) / 2**0.5),
        "2-Sinkhorn": sinkhorn(dro.Gaussian, np.array(blurs) ** 2),
    }


def fit_by_cross_validation(loss_fn, start, key, x, grid: Grid, score=None, **options):
    problem, options = (loss_fn, start, key, x), options | {"progress": False}
    best = dro.cross_validate(*problem, **grid._asdict(), folds=3, score=score, **options)
    return dro.solve(*problem, kernel=best.kernel, radius=best.radius, **options).params


def mean_and_error(trials) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the first axis, and its standard error."""
    return np.mean(trials, 0), np.std(trials, 0, ddof=1) / len(trials) ** 0.5


def cell(trials) -> str:
    return "{:.1f} ± {:.1f}".format(*mean_and_error(trials))
