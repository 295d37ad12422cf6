"""The scikit-learn estimators, against scikit-learn's own checks and its own fits."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model, svm
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import dro_optax as dro
from dro_optax.sklearn import RobustClassifier, RobustRegressor

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
Y = X @ [1.0, -2.0, 0.5] + 3 + RNG.normal(size=60)
PLAIN = {"ambiguity": dro.SampleAverage()}


def expected_failures(_):
    reason = "It asks two fits to agree to 1e-7. Their optimum is a kink, where they agree to 1e-4."
    return {"check_sample_weight_equivalence_on_dense_data": reason}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@parametrize_with_checks(
    [RobustClassifier(), RobustRegressor()], expected_failed_checks=expected_failures
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (RobustRegressor(**PLAIN), linear_model.LinearRegression()),
        (
            RobustRegressor("quantile", quantile=0.7, **PLAIN),
            linear_model.QuantileRegressor(quantile=0.7, alpha=0),
        ),
        (RobustRegressor("absolute", **PLAIN), linear_model.QuantileRegressor(alpha=0)),
        (
            RobustRegressor("huber", delta=100, fit_intercept=False, **PLAIN),
            linear_model.LinearRegression(fit_intercept=False),
        ),
    ],
    ids=["squared", "quantile", "absolute", "huber"],
)
def test_without_ambiguity_it_is_the_usual_regression(ours, theirs):
    weights = 1 + np.arange(60) % 3
    for model in (ours, theirs):
        model.fit(X, Y, sample_weight=weights)
    assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-4)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.filterwarnings("ignore:'C' was deprecated")  # older versions have no other spelling
def test_without_ambiguity_it_is_the_usual_classifier(classes):
    labels = np.array(list("abc"))[Y.argsort().argsort() * classes // 60]
    theirs = linear_model.LogisticRegression(C=np.inf, tol=1e-10).fit(X, labels)
    ours = RobustClassifier(**PLAIN).fit(X, labels)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-4)

    hinge = RobustClassifier("hinge", **PLAIN).fit(X, labels)
    assert not hasattr(hinge, "predict_proba")
    assert hinge.score(X, labels) >= svm.SVC(kernel="linear").fit(X, labels).score(X, labels) - 0.05


def test_a_grid_over_a_pipeline_compiles_once():
    traces = []

    class Counted(dro.ChiSquare):
        def evaluate(self, loss, key):
            traces.append(len(loss.weights))
            return super().evaluate(loss, key)

    pipeline = make_pipeline(StandardScaler(), RobustRegressor(ambiguity=Counted(radius=1.0)))
    search = GridSearchCV(pipeline, {"robustregressor__radius": [0, 0.1, 5.0]}, cv=7).fit(X, Y)
    assert traces == [64]
    assert len(set(search.cv_results_["mean_test_score"])) == 3
    assert search.best_score_ > 0.6


def test_wasserstein_on_a_frame_with_scales_by_name():
    frame = pd.DataFrame(X, columns=list("abc"))
    ball = dro.Wasserstein(2, radius=0.3, scale=pd.Series({"c": 1.0, "b": 0.0, "a": 2.0}))
    model = RobustRegressor(ambiguity=ball).fit(frame, Y)
    root = np.sqrt(np.mean((model.predict(frame) - Y) ** 2))
    assert_allclose(model.risk_, (root + 0.3 * np.linalg.norm(model.coef_ * [2, 0, 1])) ** 2, 1e-4)
    assert not jax.config.read("jax_enable_x64")


@pytest.mark.parametrize(
    ("model", "y", "slope"),
    [
        (RobustRegressor("quantile", quantile=0.2), Y, 0.8),
        (RobustRegressor("huber", delta=0.5), Y, 0.5),
        (RobustClassifier("hinge"), Y > 3, 1),
        (RobustClassifier(), np.digitize(Y, [2, 4]), 1),
    ],
    ids=["quantile", "huber", "hinge", "softmax"],
)
def test_the_wasserstein_multiplier_is_the_losss_steepest_slope_in_x(model, y, slope):
    model.set_params(ambiguity=dro.Wasserstein(1, radius=0.05, order=1)).fit(X, y)
    rows = np.atleast_2d(model.coef_)
    gains = rows if len(rows) == 1 else rows[:, None] - rows[None]
    assert_allclose(model.solution_.multiplier, slope * np.abs(gains).max(), rtol=1e-9)


def test_groups_reach_the_set():
    groups = np.where(np.arange(60) < 6, "rare", "common")
    y = Y + 4 * (groups == "rare")
    model = RobustRegressor(ambiguity=dro.Groups(2)).fit(X, y, groups=groups)
    errors = (model.predict(X) - y) ** 2
    assert_allclose([errors[:6].mean(), errors[6:].mean()], model.risk_, rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (RobustRegressor("logistic"), "loss must be one of"),
        (RobustRegressor(ambiguity="kl"), "ambiguity must be a set"),
        (RobustRegressor(radius=0.1, **PLAIN), "SampleAverage has no radius"),
        (RobustRegressor("quantile", quantile=50), "quantile must be less than 1"),
    ],
)
def test_bad_options_are_named(model, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit(X, Y)
