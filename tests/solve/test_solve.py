"""solve at its defaults, against closed forms and convex solvers."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from sklearn.datasets import load_diabetes

import dro_optax as dro
from dro_optax.solving import progress
from references import exact
from references.problems import (
    asset_returns,
    mean_cvar_loss,
    newsvendor_loss,
    onto_simplex,
    squared_loss,
)

pytestmark = pytest.mark.usefixtures("optimized")
KEY = jax.random.key(0)
FEATURES, TARGETS = load_diabetes(return_X_y=True, scaled=False)
X = np.c_[(FEATURES - FEATURES.mean(0)) / FEATURES.std(0), np.ones(len(TARGETS))]
Y, ZEROS = TARGETS / 10, np.zeros(11)
RETURNS = asset_returns(np.random.default_rng(0), 30, 4)
PORTFOLIO = {"weights": [0, 0, 0, 1], "threshold": 3}


def regress(start=ZEROS, x=X, y=Y, **options):
    return dro.solve(squared_loss, start, KEY, x, y, audit=False, **options)


@pytest.mark.parametrize("start", [ZEROS, ZEROS + 100], ids=["zero", "infinite risk"])
def test_the_authors_regression_study(start):
    solution = regress(start, kernel=dro.Gaussian(0.1), multiplier=1000)
    optimum = exact.regression_optimum(X, Y, 0.1, 1000)
    assert solution.converged
    assert_allclose(exact.regression_objective(solution.params, X, Y, 0.1, 1000), optimum, 1e-4)
    assert abs(solution.value - optimum) < min(1e-3 * optimum, 5 * solution.standard_error + 0.01)
    assert_allclose(solution.multiplier, 1000)
    assert solution.history[-1] < solution.history[0]


@pytest.mark.parametrize("start", [0, 100, -100])
@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_the_newsvendor_at_any_scale_from_anywhere(unit, start):
    demand, epsilon = unit * np.array([0.5, 1.2, 2.0]), (0.5 * unit) ** 2
    ball = {"kernel": dro.Gaussian(epsilon), "radius": 0.3 * epsilon}
    solution = dro.solve(newsvendor_loss, start * unit, KEY, demand, audit=False, **ball)
    found = solution.params, solution.value, solution.multiplier * epsilon
    assert solution.converged
    assert_allclose(np.array(found) / unit, [0.34297768, 0.70647607, 2.19372833], rtol=0.01)


@pytest.mark.parametrize("unit", [1e-4, 1.0, 1e4])
def test_mean_cvar_on_the_simplex(unit):
    def truth(point):
        weights, threshold = point[:-1], point[-1]
        phi = exact.mean_cvar(-RETURNS @ weights, 0.02**2 * weights @ weights, threshold)
        return exact.minimize_dual(phi, 2.0).value

    best = optimize.minimize(
        truth,
        [0.25] * 4 + [0],
        bounds=[(0, 1)] * 4 + [(-1, 1)],
        constraints={"type": "eq", "fun": lambda point: point[:-1].sum() - 1},
        tol=1e-10,
    )
    epsilon = (0.02 * unit) ** 2
    ball = {"kernel": dro.Gaussian(epsilon), "radius": 2 * epsilon, "project": onto_simplex}
    solution = dro.solve(mean_cvar_loss, PORTFOLIO, KEY, unit * RETURNS, audit=False, **ball)
    assert solution.converged
    assert_allclose(solution.value / unit, best.fun, rtol=0.01)
    assert_allclose(solution.params["weights"], best.x[:-1], atol=0.005)
    assert_allclose(solution.params["threshold"] / unit, best.x[-1], rtol=0.02)


@pytest.mark.parametrize("radius", [None, 0.02])
def test_piecewise_linear_baselines_match_a_convex_solver(radius):
    weights, threshold = cp.Variable(4, nonneg=True), cp.Variable()
    loss = -RETURNS @ weights
    value = cp.mean(loss + 10 * (threshold + cp.pos(loss - threshold) / 0.2))
    value += (radius or 0) * 51 * cp.norm(weights)
    best = cp.Problem(cp.Minimize(value), [cp.sum(weights) == 1]).solve()
    ball = {"ambiguity": dro.Wasserstein(1, radius=radius) if radius else dro.SampleAverage()}
    solution = dro.solve(mean_cvar_loss, PORTFOLIO, KEY, RETURNS, project=onto_simplex, **ball)
    assert solution.converged
    assert solution.reliable
    assert_allclose(solution.value, best, rtol=2e-3)


def test_a_value_that_samples_cannot_reach_is_right_or_not_reliable():
    ball = {"kernel": dro.Laplace(1e-5), "radius": 1e-3}
    returns = asset_returns(np.random.default_rng(0), 30, 10)
    start = {"weights": np.full(10, 0.1), "threshold": 0}
    solution = dro.solve(mean_cvar_loss, start, KEY, returns, project=onto_simplex, **ball)
    # The budget buys a shift of 30 radii in the largest holding on the worst day, of slope 51.
    params = solution.params
    bound = mean_cvar_loss(params, returns).mean() + 51 * 1e-3 * params["weights"].max()
    assert not solution.reliable or solution.value > bound - 4 * solution.standard_error


def test_wasserstein_regression_is_a_square_root_ridge():
    theta = cp.Variable(11)
    root = cp.norm(X @ theta - Y) / len(Y) ** 0.5 + 0.2 * cp.norm(theta)
    best = cp.Problem(cp.Minimize(root)).solve() ** 2
    solution = regress(ambiguity=dro.Wasserstein(2, radius=0.2))
    assert_allclose(solution.value, best, rtol=1e-4)
    assert_allclose(solution.params, theta.value, atol=0.03)

    with pytest.warns(RuntimeWarning, match="risk is infinite"):
        solution = regress(ambiguity=dro.Wasserstein(1, radius=0.2))
    assert solution.value == np.inf


def test_data_frames_are_arrays():
    frame, options = pd.DataFrame(X), {"radius": 0.01, "estimator": dro.MonteCarlo(4)}
    expected = regress(kernel=dro.Gaussian(0.1, scale=X.std(0)), **options)
    kernel = dro.Gaussian(0.1, scale=frame.std(ddof=0))
    found = regress(pd.Series(ZEROS), frame, pd.Series(Y), kernel=kernel, **options)
    assert_allclose(found.params, expected.params, atol=1e-3)


def test_kl_regression():
    def truth(theta):
        losses = (X @ theta - Y)[None] ** 2
        return exact.minimize_dual(exact.by_quadrature(losses, 0 * losses), 0.5).value

    solution = regress(ambiguity=dro.KL(radius=0.5))
    assert_allclose(
        solution.value, optimize.minimize(truth, np.array(solution.params, float)).fun, 1e-4
    )


def test_features_of_wildly_different_units_with_row_weights():
    x, weights = X * np.logspace(-6, 6, 11), np.arange(len(Y)) % 3
    root = weights**0.5
    best = np.linalg.lstsq(root[:, None] * X, root * Y)[1][0] / weights.sum()
    solution = regress(x=x, ambiguity=dro.SampleAverage(), weights=weights)
    assert solution.converged
    assert_allclose(solution.value, best, rtol=1e-4)


@pytest.mark.parametrize(
    ("project", "constraint"),
    [
        (
            lambda t: optax.projections.projection_box(t, -1.0, 2.0),
            lambda t: cp.abs(t - 0.5) <= 1.5,
        ),
        (optax.projections.projection_non_negative, lambda t: t >= 0),
        (optax.projections.projection_l2_ball, lambda t: cp.norm(t) <= 1),
    ],
)
def test_constraints(project, constraint):
    theta = cp.Variable(11)
    best = cp.Problem(cp.Minimize(cp.mean((X @ theta - Y) ** 2)), [constraint(theta)]).solve()
    solution = regress(ZEROS - 5, ambiguity=dro.SampleAverage(), project=project)
    assert_allclose(solution.value, best, rtol=1e-4)
    assert_allclose(project(solution.params), solution.params, atol=1e-6)


def test_minibatches_with_drosd_and_the_linear_path():
    def loss(params, outputs, y):
        return (outputs[:, 0] - y) ** 2

    solution = dro.solve(
        loss,
        {"hidden": {"kernel": ZEROS[:, None]}},
        KEY,
        X,
        Y,
        kernel=dro.Gaussian(0.1),
        multiplier=1e4,
        estimator=dro.Multilevel(2),
        linear=lambda params: params["hidden"]["kernel"],
        optimizer=dro.drosd(optax.cosine_decay_schedule(0.1, 1000), adam_learning_rate=0.03),
        batch_size=64,
        audit=False,
    )
    reached = exact.regression_objective(solution.params["hidden"]["kernel"][:, 0], X, Y, 0.1, 1e4)
    assert solution.converged
    assert_allclose(reached, exact.regression_optimum(X, Y, 0.1, 1e4), rtol=0.01)


def test_many_rows_are_all_counted_in_the_value():
    x = np.arange(10_000) % 2
    options = {"kernel": dro.Gaussian(0.01), "estimator": dro.MonteCarlo(4), "multiplier": 1e6}
    solution = dro.solve(
        lambda centre, z: (z - centre) ** 2,
        0,
        KEY,
        x,
        optimizer=optax.sgd(0.01),
        audit=False,
        **options,
    )
    assert solution.converged
    assert abs(solution.value - 0.26) < 4 * solution.standard_error < 0.01


@pytest.mark.parametrize(("rate", "steps", "message"), [(10, None, "ran off"), (0.26, 20, "above")])
def test_too_large_a_learning_rate_is_reported(rate, steps, message):
    with pytest.warns(RuntimeWarning, match=message):
        solution = regress(
            ambiguity=dro.SampleAverage(), optimizer=optax.sgd(4 * rate), steps=steps
        )
    assert not solution.converged


def test_too_small_a_learning_rate_is_not_convergence():
    with pytest.warns(RuntimeWarning, match="still falling"):
        assert not regress(ambiguity=dro.SampleAverage(), optimizer=optax.sgd(1e-6)).converged


def test_an_unbounded_problem_gives_nan():
    with pytest.warns(RuntimeWarning, match="ran off"):
        solution = dro.solve(jnp.multiply, 0.0, KEY, [1.0, 2.0], ambiguity=dro.SampleAverage())
    assert np.isnan(solution.value)
    assert not solution.converged


def test_an_infinite_sinkhorn_risk_gives_inf():
    with pytest.warns(RuntimeWarning, match="risk is infinite"):
        solution = regress(kernel=dro.Laplace(0.01), radius=1e-3, estimator=dro.MonteCarlo(8))
    assert solution.value == np.inf
    assert not solution.converged


def test_one_row_with_an_infinite_risk_is_found_among_many():
    def loss(centre, z, is_steep):
        return jnp.abs(z - centre) + is_steep * z**2

    options = {"kernel": dro.Laplace(0.01), "radius": 1e-3, "estimator": dro.MonteCarlo(2)}
    with pytest.warns(RuntimeWarning, match="risk is infinite"):
        dro.solve(loss, 0.0, KEY, np.zeros(5000), np.arange(5000) == 7, audit=False, **options)


def test_a_changed_closure_is_noticed_and_an_unchanged_one_is_not_compiled_again():
    offset, traces = np.zeros(1), []

    def loss(centre, x):
        traces.append(len(x))
        return (centre - x - offset) ** 2

    def centre():
        return dro.solve(
            loss, 0, jax.random.PRNGKey(0), [1, 3], ambiguity=dro.SampleAverage()
        ).params

    assert_allclose(centre(), 2, rtol=1e-4)
    traces.clear()
    centre()
    assert len(traces) == 1
    offset = np.ones(1)
    assert_allclose(centre(), 3, rtol=1e-4)


def test_only_long_runs_show_progress(capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1e9)
    regress(ambiguity=dro.SampleAverage())
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    regress(ambiguity=dro.SampleAverage())
    assert "evaluations" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": np.where(np.arange(442)[:, None] == 7, np.nan, X)}, r"x has NaN .* at \[7, 0\]"),
        ({"y": Y[1:]}, "batch size"),
        ({"y": Y[:, None]}, "broadcast"),
        ({"start": ZEROS + np.inf}, "params has NaN or infinity"),
        ({"radius": -1}, "radius must be at least 0"),
        ({"weights": 0 * Y}, "sum of the weights"),
        ({"project": lambda theta: theta[1:]}, r"project must return params of shape \(11,\)"),
        ({"project": lambda theta: np.maximum(theta, 0)}, "write them with jax.numpy"),
        ({"kernel": "kl"}, "kernel must be such as"),
        ({"ambiguity": dro.SampleAverage()}, "kernel and radius cannot go with ambiguity"),
        ({"kernel": dro.Gaussian(1.0, lower=0)}, "outside"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        regress(**{"kernel": dro.Gaussian(0.1), "radius": 0.1} | options)
