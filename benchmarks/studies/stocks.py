"""A rolling backtest on 20 stocks of the S&P 500: `python -m benchmarks.studies.stocks`.

Each January a long-only portfolio is fitted on three years of weekly returns, and its weights are
held for a year. The radius is chosen by fitting on the first two years and scoring on the third.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import dro_optax as dro
from benchmarks.studies import study
from benchmarks.timing import print_table
from references.problems import onto_simplex

YEARS, TRAINING_WEEKS, VALIDATION_WEEKS = range(2003, 2023), 156, 52
SLOPE = 1 + 10 / 0.2  # of the loss in the portfolio's return
METHODS = {
    "Equal weights": None,
    "Sample average": [dro.SampleAverage()],
    "KL": [dro.KL(radius=radius) for radius in (0.003, 0.03, 0.3)],
    "1-Wasserstein": [
        dro.Wasserstein(1, radius=radius).for_linear_model(SLOPE) for radius in (0.03, 0.15, 0.75)
    ],
    "2-Sinkhorn": [dro.Sinkhorn(dro.Gaussian(blur**2), 0.1 * blur**2) for blur in (0.3, 1.0, 3.0)],
}


def loss(params, gains):
    return -gains + 10 * (params["threshold"] + jnp.maximum(-gains - params["threshold"], 0) / 0.2)


def objective(gains):
    """The mean loss plus 10 times the mean of the worst fifth."""
    losses = np.sort(-np.asarray(gains))
    return losses.mean() + 10 * losses[-len(losses) // 5 :].mean()


def weights_of(params):
    return params["weights"]


def hold(returns, candidates, year):
    """The portfolio's weekly returns in that year, in percent."""
    weights = np.full(returns.shape[1], 1 / returns.shape[1])
    if candidates:
        past = returns[: str(year - 1)].tail(TRAINING_WEEKS)
        is_early = np.arange(TRAINING_WEEKS) < TRAINING_WEEKS - VALIDATION_WEEKS
        weights = study.fit_by_cross_validation(
            loss,
            {"weights": weights, "threshold": 0.0},
            jax.random.key(year),
            past,
            candidates,
            score=lambda _, gains: objective(gains),
            folds=[(is_early, ~is_early)],
            project=onto_simplex,
            linear=weights_of,
        )["weights"]
    return returns.loc[str(year)].to_numpy() @ np.asarray(weights)


def row(name, years, baseline):
    gains, scores = np.concatenate(years), np.array(list(map(objective, years)))
    changes = scores - list(map(objective, baseline))
    return (
        name,
        f"{scores.mean():.2f}",
        "{:+.2f} ± {:.2f}".format(*study.mean_and_error(changes)),
        f"{np.sum(changes < 0)} of {len(years)}",
        f"{52 * gains.mean():.1f}",
        f"{52**0.5 * gains.std():.1f}",
    )


if __name__ == "__main__":
    path = study.shipped_file("skfolio", "sp500_dataset.csv.gz")
    prices = pd.read_csv(path, index_col=0, parse_dates=True).resample("W").last()
    returns = 100 * prices.pct_change().dropna()
    held = {name: [hold(returns, sets, year) for year in YEARS] for name, sets in METHODS.items()}
    print_table(
        ["Method", "Objective", "Change", "Years won", "Return, %", "Volatility, %"],
        (row(name, years, held["Sample average"]) for name, years in held.items()),
    )
