"""The mean-CVaR portfolio by sample size and dimension: `python -m benchmarks.studies.portfolio`.

Returns are normal, so a portfolio's true objective has a closed form. The score is its excess over
the best possible one, in percent of that one's size.
"""

import itertools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy import optimize, stats

import dro_optax as dro
from benchmarks import plots
from benchmarks.studies import study
from benchmarks.timing import print_table
from references.problems import asset_returns, mean_cvar_loss, onto_simplex

TRIALS = 8
ROWS, ASSETS = [20, 80], [5, 20]
GRIDS = study.grids(
    blurs=[0.03, 0.1],
    budgets=[0.1, 1.0],
    distances=[0.01, 0.04, 0.15],
    nats=[0.01, 0.08, 0.5],
    estimator=dro.ImportanceSampling(32),
)


def true_objective(weights):
    i = np.arange(1, len(weights) + 1)
    deviation = np.sqrt(0.02**2 + np.sum((0.025 * i * weights) ** 2))
    return -11 * 0.03 * i @ weights + 10 * deviation * stats.norm.pdf(stats.norm.ppf(0.8)) / 0.2


def score(params, returns):
    """Judges the weights alone, since a robust fit's threshold belongs to its worst case."""
    threshold = jnp.quantile(-returns @ params["weights"], 0.8)
    return mean_cvar_loss(params | {"threshold": threshold}, returns)


def excesses(rows, assets, grid):
    start = {"weights": np.full(assets, 1 / assets), "threshold": 0.0}
    simplex = {
        "bounds": [(0, 1)] * assets,
        "constraints": {"type": "eq", "fun": lambda w: sum(w) - 1},
    }
    best = optimize.minimize(true_objective, start["weights"], **simplex, tol=1e-10).fun
    options = {"score": score, "project": onto_simplex}
    for trial in range(TRIALS):
        returns, key = (
            asset_returns(np.random.default_rng(trial), rows, assets),
            jax.random.key(trial),
        )
        fitted = study.fit_by_cross_validation(mean_cvar_loss, start, key, returns, grid, **options)
        yield 100 * (true_objective(np.asarray(fitted["weights"], float)) - best) / abs(best)


def main():
    results = {}

    def row(shape):
        results[shape] = {method: list(excesses(*shape, grid)) for method, grid in GRIDS.items()}
        return [*shape, *map(study.cell, results[shape].values())]

    print_table(["Rows", "Assets", *GRIDS], map(row, itertools.product(ROWS, ASSETS)))

    figure, panels = plt.subplots(1, len(ASSETS), figsize=(10, 3.8), layout="constrained")
    for axes, assets in zip(panels, ASSETS, strict=True):
        for offset, method in enumerate(GRIDS):
            trials = np.transpose([results[rows, assets][method] for rows in ROWS])
            places = np.arange(len(ROWS)) + 0.1 * (offset - 2.5)
            axes.errorbar(places, *study.mean_and_error(trials), fmt="o", capsize=3, label=method)
        axes.set_xticks(range(len(ROWS)), [f"{rows} rows" for rows in ROWS])
        axes.set(title=f"{assets} assets", ylabel="Excess over the best objective, %", ylim=0)
    panels[0].legend()
    plots.save(figure, "study-portfolio")


if __name__ == "__main__":
    main()
