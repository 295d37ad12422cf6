"""Daily orders of seven ingredients at a restaurant: `python -m benchmarks.studies.restaurant`.

A shortage costs three times as much as a surplus, so the best order is a 75% quantile. It is a
linear function of the calendar and the weather. The last year is the test, and the days before it
are for training, with radii chosen by splits in time.
"""

import numpy as np
import pandas as pd
from sklearn.dummy import DummyRegressor
from sklearn.metrics import make_scorer, mean_pinball_loss
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dro_optax as dro
from benchmarks.studies import study
from benchmarks.timing import print_table
from dro_optax.sklearn import RobustRegressor

LEVEL, TEST_DAYS, TRAINING_DAYS = 0.75, 365, (60, 365)
METHODS = {
    "Sample average": [dro.SampleAverage()],
    "No features": None,
    "KL": [dro.KL(radius=radius) for radius in (0.003, 0.03, 0.3)],
    "CVaR": [dro.CVaR(tail=tail) for tail in (0.9, 0.7, 0.4)],
    "1-Wasserstein": [dro.Wasserstein(1, radius=radius) for radius in (0.03, 0.1, 0.3)],
}


def costs(x, demand, candidates, days):
    """The mean cost on the test days, for each ingredient."""
    model = DummyRegressor(strategy="quantile", quantile=LEVEL)
    if candidates:
        model = GridSearchCV(
            make_pipeline(StandardScaler(), RobustRegressor("quantile", quantile=LEVEL)),
            {"robustregressor__ambiguity": candidates},
            scoring=make_scorer(mean_pinball_loss, alpha=LEVEL, greater_is_better=False),
            cv=TimeSeriesSplit(2, test_size=days // 5),
        )
    training, test = slice(-TEST_DAYS - days, -TEST_DAYS), slice(-TEST_DAYS, None)
    for _, y in demand.items():
        orders = np.maximum(model.fit(x[training], y[training]).predict(x[test]), 0)
        yield mean_pinball_loss(y[test], orders, alpha=LEVEL)


def main():
    days, demand = (
        pd.read_csv(study.shipped_file("ddop", f"yaz_{part}.csv")) for part in ("data", "target")
    )
    is_open = days.is_closed == 0
    columns = ["weekday", "is_holiday", "wind", "clouds", "rain", "sunshine", "temperature"]
    x, demand = pd.get_dummies(days[is_open][columns], drop_first=True), demand[is_open]
    results = {
        name: np.array([list(costs(x, demand, sets, days)) for days in TRAINING_DAYS])
        for name, sets in METHODS.items()
    }

    def cells(name):
        for change in 100 * (results[name] / results["Sample average"] - 1):
            yield from (study.cell(change), f"{np.sum(change < 0)} of {len(change)}")

    header = [f"{days} days: {part}" for days in TRAINING_DAYS for part in ("change, %", "won")]
    print_table(["Method", *header], ([name, *cells(name)] for name in list(METHODS)[1:]))


if __name__ == "__main__":
    main()
