"""The newsvendor on three kinds of demand: `python -m benchmarks.studies.newsvendor`.

The score is the profit lost against the best order for the true demand, in percent.
"""

import functools

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import dro_optax as dro
from benchmarks import plots
from benchmarks.studies import study
from benchmarks.timing import print_table
from references.problems import newsvendor_loss

ROWS, TRIALS = 20, 30
DEMANDS = {
    "Exponential": lambda rng, n: rng.exponential(1.0, n),
    "Gamma": lambda rng, n: rng.gamma(2.0, 0.75, n),
    "Two humps": lambda rng, n: np.abs(rng.normal(rng.choice([0.8, 2.5], n), 0.3)),
}
GRIDS = study.grids(
    blurs=[0.1, 0.3],
    budgets=[0.0, 0.01, 0.1],
    distances=[0.003, 0.01, 0.03, 0.1, 0.2, 0.4],
    nats=[0.001, 0.003, 0.01, 0.03, 0.1, 0.2],
    estimator=dro.ImportanceSampling(64),
    lower=0.0,
)
OPTIONS = {"project": optax.projections.projection_non_negative}


def lost_profits(draw, grid):
    future = draw(np.random.default_rng(10**6), 200_000)

    def cost(order):
        return 5 * order - 7 * np.minimum(order, future).mean()

    best = cost(np.quantile(future, 2 / 7))
    for trial in range(TRIALS):
        demand, key = draw(np.random.default_rng(trial), ROWS), jax.random.key(trial)
        order = study.fit_by_cross_validation(newsvendor_loss, 1.0, key, demand, grid, **OPTIONS)
        yield 100 * (1 - cost(float(order)) / best)


@jax.jit
def worst_cases(demand):
    """Points and weights of each method's worst case, for the sample average's order."""
    loss = functools.partial(newsvendor_loss, jax.numpy.quantile(demand, 2 / 7))
    cases = {"KL": (demand, jax.grad(dro.kl_loss)(loss(demand), radius=0.1))}
    for p, kernel in enumerate([dro.Laplace(0.14, lower=0.0), dro.Gaussian(0.04, lower=0.0)], 1):
        moved = dro.wasserstein_worst_case(loss, demand, p=p, radius=0.1, lower=0.0)
        ball = {"kernel": kernel, "radius": 0.1 * kernel.epsilon}
        many = dro.ImportanceSampling(4096)
        blurred = dro.worst_case(loss, jax.random.key(0), demand, **ball, estimator=many)
        cases[f"{p}-Wasserstein"] = moved.samples, moved.weights
        cases[f"{p}-Sinkhorn"] = blurred.samples, blurred.weights
    return cases


def plot_worst_cases():
    figure, grid = plt.subplots(3, 5, figsize=(12, 5.5), sharex=True, layout="constrained")
    bins = np.linspace(0, 4, 81)
    for row, (name, draw) in zip(grid, DEMANDS.items(), strict=True):
        cases = worst_cases(draw(np.random.default_rng(0), ROWS))
        for axes, method in zip(row, list(GRIDS)[1:], strict=True):
            points, weights = map(np.ravel, cases[method])
            axes.hist(draw(np.random.default_rng(1), 10**6), bins, density=True, color="0.85")
            axes.hist(points, bins, weights=weights / bins[1], histtype="step", linewidth=1.3)
            axes.set(title=method if row[0] is grid[0, 0] else "", yticks=[])
        row[0].set_ylabel(name)
    figure.supxlabel("Demand. Grey: the true density. Blue: the worst case around 20 observations.")
    plots.save(figure, "study-newsvendor")


if __name__ == "__main__":
    plot_worst_cases()
    print_table(
        ["Profit lost, %", *DEMANDS],
        (
            [method, *(study.cell(list(lost_profits(draw, grid))) for draw in DEMANDS.values())]
            for method, grid in GRIDS.items()
        ),
    )
