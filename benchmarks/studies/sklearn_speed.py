"""Five radii on five folds of 500 rows and 20 features, beside the peers' estimators.

`python -m benchmarks.studies.sklearn_speed`, with skwdro 1.1.1 and dro 0.4.3 installed. The excess
is that of the exact objective over the best that any contender reached, in the worst of the fits.
"""

import functools
import itertools
import time
import warnings

import numpy as np
from dro.linear_model.cvar_dro import CVaRDRO
from dro.linear_model.kl_dro import KLDRO, KLDROError
from dro.linear_model.wasserstein_dro import WassersteinDRO
from scipy import optimize, special
from sklearn.model_selection import KFold
from skwdro.linear_models import LinearRegression, LogisticRegression

import dro_optax as dro
from benchmarks.timing import describe_machine, print_table
from dro_optax.sklearn import RobustClassifier, RobustRegressor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(500, 20))
TARGETS = X @ RNG.normal(size=20) / 2 + RNG.normal(size=500)
LABELS = np.sign(TARGETS)
RADII = [0.01, 0.02, 0.05, 0.1, 0.2]
PATIENCE = 4.0  # seconds, after which a peer's time is extrapolated from the fits so far


def logistic(w, b, x, y):
    return np.logaddexp(0, -y * (x @ w + b))


def lipschitz_logistic(w, b, x, y, radius):
    return logistic(w, b, x, y).mean() + radius * np.linalg.norm(w)


def root_ridge(w, b, x, y, radius):
    return (np.sqrt(np.mean((x @ w + b - y) ** 2)) + radius * np.linalg.norm(w)) ** 2


def kl_logistic(w, b, x, y, radius):
    losses = logistic(w, b, x, y)

    def dual(price):
        return price * (radius + special.logsumexp(losses / price) - np.log(len(y)))

    return optimize.minimize_scalar(dual, bounds=(1e-9, 100), options={"xatol": 1e-9}).fun


def cvar_hinge(w, b, x, y, radius):
    losses = np.maximum(1 - y * (x @ w + b), 0)
    return np.sort(losses)[-round((1 - radius) * len(y)) :].mean()


def ours(model, make_set):
    def fit(x, y, radius):
        fitted = model(ambiguity=make_set(radius)).fit(x, y)
        return fitted.coef_.ravel(), fitted.intercept_

    return fit


def from_dro(kind, loss, configure):
    def fit(x, y, radius):
        model = kind(x.shape[1], loss)
        model.update(configure(radius))
        try:
            result = model.fit(x, y)
        except KLDROError:  # its conic solver gives up on some folds
            return np.full(x.shape[1], np.nan), np.nan
        return np.array(result["theta"]), result["b"]

    return fit


def from_skwdro(kind, **options):
    def fit(x, y, radius):
        fitted = kind(rho=radius, **options).fit(x, y)
        return np.ravel(fitted.coef_), np.ravel(fitted.intercept_)

    return fit


TASKS = {
    "Logistic, Wasserstein(1)": (
        LABELS,
        lipschitz_logistic,
        ours(RobustClassifier, lambda r: dro.Wasserstein(1, radius=r)),
        {
            "dro": from_dro(WassersteinDRO, "logistic", lambda r: {"eps": r, "p": 2}),
            "skwdro, dedicated": from_skwdro(LogisticRegression, solver="dedicated"),
            "skwdro, default": from_skwdro(LogisticRegression),
        },
    ),
    "Squared, Wasserstein(2)": (
        TARGETS,
        root_ridge,
        ours(RobustRegressor, lambda r: dro.Wasserstein(2, radius=r)),
        {
            "dro": from_dro(WassersteinDRO, "ols", lambda r: {"eps": r**2, "p": 2}),
            "skwdro, dedicated": from_skwdro(LinearRegression, solver="dedicated"),
        },
    ),
    "Logistic, KL": (
        LABELS,
        kl_logistic,
        ours(RobustClassifier, lambda r: dro.KL(radius=r)),
        {"dro": from_dro(KLDRO, "logistic", lambda r: {"eps": r})},
    ),
    "Hinge, CVaR": (
        LABELS,
        cvar_hinge,
        ours(functools.partial(RobustClassifier, "hinge"), lambda r: dro.CVaR(tail=1 - r)),
        {"dro": from_dro(CVaRDRO, "svm", lambda r: {"alpha": 1 - r})},
    ),
}


def run_grid(fit, y, objective, patience=np.inf):
    """The seconds for all 25 fits, and the objectives of those that were run."""
    elapsed, values = 0.0, []
    for (rows, _), radius in itertools.product(KFold(5).split(X), RADII):
        start = time.perf_counter()
        w, b = fit(X[rows], y[rows], radius)
        elapsed += time.perf_counter() - start
        values.append(objective(w, b, X[rows], y[rows], radius))
        if elapsed > patience:
            break
    return elapsed * 25 / len(values), np.pad(values, (0, 25 - len(values)), constant_values=np.nan)


def rows():
    for name, (y, objective, fit, peers) in TASKS.items():
        results = {"ours, first grid": run_grid(fit, y, objective)}
        results |= {peer: run_grid(other, y, objective, PATIENCE) for peer, other in peers.items()}
        results["ours, compiled"] = run_grid(fit, y, objective)
        best = np.nanmin([values for _, values in results.values()], 0)
        for contender, (elapsed, values) in results.items():
            fits = np.isfinite(values).sum()
            yield name, contender, f"{elapsed:.2f}", fits, f"{np.nanmax(values / best - 1):.0e}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(describe_machine())
    print_table(["Task", "Estimator", "Seconds", "Fits made", "Excess"], rows())
