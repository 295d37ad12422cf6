"""`converged` means optimal: on raw columns, from kinks, in low precision and under projections."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import QuantileRegressor

import dro_optax as dro
from references import convex_problems
from references.problems import asset_returns, mean_cvar_loss, squared_loss

pytestmark = pytest.mark.usefixtures("optimized")
KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
YEARS, NOISE = RNG.integers(2000, 2021, 80), RNG.normal(size=(80, 2))
Y = 0.2 * (YEARS - 2010) + NOISE[:, 0] + 0.3 * NOISE[:, 1]
QUICK = [
    problem
    for problem in convex_problems.problems(8)
    if problem.ambiguity in ("SampleAverage", "KL", "CVaR")
]


def average(loss, start, *data, **options):
    return dro.solve(loss, start, KEY, *data, ambiguity=dro.SampleAverage(), **options)


def absolute_loss(theta, x, y):
    return jnp.abs(x @ theta - y)


@pytest.mark.parametrize("problem", QUICK, ids=lambda problem: "-".join(map(str, problem)))
def test_convex_problems_end_at_cvxpys_optimum(problem):
    solution = problem.solve()
    value, violation = problem.judge(solution.params)
    assert solution.status is dro.Status.CONVERGED
    assert_allclose([value, solution.value], problem.optimum(), rtol=1e-3)
    assert violation < 1e-5


@pytest.mark.parametrize(
    "column",
    [
        pytest.param(YEARS, id="years", marks=pytest.mark.quick),
        pytest.param(1_700_000_000 + YEARS, id="timestamps seconds apart"),
        pytest.param(48.85 + YEARS / 1e4, id="latitudes"),
    ],
)
def test_median_regression_on_a_raw_column(column):
    centred = np.c_[(column - column.mean()) / column.std(), NOISE[:, 0]]
    best = QuantileRegressor(alpha=0).fit(centred, Y)
    x = np.c_[column, NOISE[:, 0], np.ones(80, column.dtype)]
    solution = average(absolute_loss, np.zeros(3), x, Y)
    assert solution.converged
    reached = np.abs(x @ np.asarray(solution.params, float) - Y).mean()
    assert_allclose([reached, solution.value], np.abs(best.predict(centred) - Y).mean(), rtol=2e-4)
    assert_allclose(solution.params[0] * column.std(), best.coef_[0], rtol=1e-3)


@pytest.mark.parametrize("options", [{}, {"optimizer": optax.sgd(0.0), "steps": 1}])
def test_values_come_from_unrounded_products(options):
    def loss(theta, x, y):
        """Rounds as a TPU does, unless it is asked not to."""
        if jax.config.jax_default_matmul_precision != "highest":
            x = jax.lax.reduce_precision(x, 8, 7)
        return squared_loss(theta, x, y)

    x = np.c_[10 + NOISE, np.ones(80)]
    y = x @ [1, 2, 3] + 0.01 * np.cos(YEARS)
    best, (total,), *_ = np.linalg.lstsq(x, y)
    solution = average(loss, best if options else np.zeros(3), x, y, **options)
    assert_allclose(solution.value, total / 80, rtol=2e-3)


def test_a_loss_that_rounds_for_itself_is_optimal_or_says_otherwise():
    def loss(theta, x, y):
        return (x @ jax.lax.reduce_precision(theta, 8, 7) - y) ** 2

    x = np.c_[10 + NOISE, np.ones(80)]
    with pytest.warns(RuntimeWarning, match="remove rounding"):
        solution = average(loss, np.zeros(3), x, x @ [1.1, 2.3, 3.7] + 0.01 * np.cos(YEARS))
    assert solution.status is dro.Status.STALLED


def test_a_bfloat16_product_does_not_make_a_sinkhorn_risk_infinite():
    def value(dtype):
        def loss(matrix, x, labels):
            scores = (x.astype(dtype) @ matrix.astype(dtype)).astype(x.dtype)
            return optax.softmax_cross_entropy_with_integer_labels(scores, labels)

        ball = {"kernel": dro.Gaussian(0.01), "radius": 0.002, "estimator": dro.MonteCarlo(64)}
        labels = 1 * (NOISE[:, 0] > 0)
        return dro.solve(loss, np.eye(2), KEY, NOISE, labels, **ball, audit=False).value

    assert_allclose(value("bfloat16"), value("float32"), rtol=2e-3)


def test_an_svm_leaves_the_kink_at_zero_by_its_intercept():
    def hinge(params, x, y):
        return jnp.maximum(1 - y * (x @ params[0] + params[1]), 0)

    labels, ball = np.where(np.arange(78) % 3, 1, -1), dro.Wasserstein(1, radius=2.0)
    solution = dro.solve(
        hinge, (np.zeros(2), 0.0), KEY, NOISE[:78], labels, ambiguity=ball, audit=False
    )
    assert solution.converged
    assert_allclose([solution.value, solution.params[1]], [2 / 3, 1], rtol=1e-3)


@pytest.mark.parametrize("weight", [0.1, 100.0])
def test_a_norm_penalty_from_zeros_where_its_gradient_is_nan(weight):
    def loss(theta, x, y):
        return squared_loss(theta, x, y[0]) + y[1] * jnp.linalg.norm(theta)

    theta = cp.Variable(2)
    best = cp.Problem(cp.Minimize(cp.mean((NOISE @ theta - Y) ** 2) + weight * cp.norm(theta)))
    solution = average(loss, np.zeros(2), NOISE, (Y, np.full(80, weight)))
    assert solution.converged
    assert_allclose(solution.value, best.solve(), rtol=1e-5)


def test_a_zero_gradient_at_the_start_is_no_proof():
    solution = average(lambda pair, z: (pair[0] * pair[1] - z) ** 2, (0.0, 0.0), [1.0, 3.0])
    assert isinstance(solution.params, tuple)
    assert_allclose([solution.value, np.prod(solution.params)], [1, 2], rtol=1e-4)


def test_a_gradient_that_is_nan_everywhere_is_named():
    with pytest.warns(RuntimeWarning, match="gradient is NaN"):
        solution = average(lambda w, z: jnp.where(z > 0, w**2, jnp.sqrt(w - 1e9)), 1.0, [1.0])
    assert solution.status is dro.Status.UNDEFINED
    assert not solution.reliable


@pytest.mark.parametrize("loss", [squared_loss, absolute_loss])
def test_a_perfect_fit_converges(loss):
    x = np.c_[YEARS, NOISE[:, 0], np.ones(80)]
    solution = average(loss, np.zeros(3), x, x @ [0.3, -1.0, 7.0])
    assert solution.converged
    assert isinstance(solution.params, jax.Array)
    assert_allclose(solution.params, [0.3, -1, 7], rtol=1e-5)


@pytest.mark.parametrize("separable_rows", [5, 80])
def test_a_separable_class_converges_to_the_infimum(separable_rows):
    def loss(theta, x, y):
        return jax.nn.softplus(-y * (x @ theta))

    labels = np.where(np.arange(80) % 3, 1, -1)
    x = np.c_[np.ones(80), labels * (np.arange(80) < separable_rows)]
    solution = average(loss, np.zeros(2), x, labels)
    assert solution.converged
    assert_allclose(solution.value, (1 - separable_rows / 80) * np.log(3 / 2 ** (2 / 3)), atol=1e-6)


def test_losses_that_vanish_on_the_way_down_do_not_end_the_search():
    solution = average(lambda w, z: jnp.maximum(z * w, jnp.maximum(0.1 * w, -1)), 1.0, [1.0])
    assert_allclose(solution.value, -1)


def test_steps_that_run_out_are_not_convergence():
    solution = average(
        absolute_loss, np.zeros(3), np.c_[YEARS, NOISE[:, 0], np.ones(80)], Y, steps=2
    )
    assert solution.status is dro.Status.OUT_OF_STEPS
    assert len(solution.history) == 3


def test_a_loss_that_refuses_float64_runs_in_float32():
    def loss(theta, x, y):
        return (jax.lax.add(x @ theta, jnp.float32(0)) - y) ** 2

    solution = average(loss, np.zeros(2), NOISE, Y)
    assert solution.converged
    assert_allclose(solution.params, np.linalg.lstsq(NOISE, Y)[0], rtol=1e-3)


def test_many_parameters():
    centres = np.random.default_rng(1).normal(size=(4, 1500))
    options = {"project": optax.projections.projection_non_negative}
    solution = average(lambda w, z: ((w[None] - z) ** 2).sum(1), np.zeros(1500), centres, **options)
    assert solution.converged
    assert_allclose(solution.params, np.maximum(centres.mean(0), 0), atol=1e-3)


def capped_simplex(w):
    """Exact, by a bisection whose derivative JAX gets wrong."""

    def halve(_, ends):
        middle = ends.mean()
        return ends.at[(jnp.clip(w - middle, 0.05, 0.4).sum() < 1).astype(int)].set(middle)

    ends = jax.lax.fori_loop(0, 50, halve, jnp.array([w.min() - 1, w.max()]))
    return jnp.clip(w - ends.mean(), 0.05, 0.4)


def test_a_linear_loss_ends_in_a_corner_of_the_set():
    solution = average(lambda w, z: -z @ w, np.zeros(3), [[3.0, 2.0, 1.0]], project=capped_simplex)
    assert solution.converged
    assert_allclose(solution.params, [0.4, 0.4, 0.2], atol=1e-6)


def test_a_kinked_loss_under_a_bisection():
    returns, w, threshold = (
        asset_returns(np.random.default_rng(0), 40, 5),
        cp.Variable(5),
        cp.Variable(),
    )
    value = cp.mean(-returns @ w + 10 * (threshold + cp.pos(-returns @ w - threshold) / 0.2))
    best = cp.Problem(cp.Minimize(value), [cp.sum(w) == 1, w >= 0.05, w <= 0.4]).solve()

    def project(params):
        return params | {"weights": capped_simplex(params["weights"])}

    start = {"weights": np.zeros(5), "threshold": 0}
    solution = average(mean_cvar_loss, start, returns, project=project)
    assert solution.converged
    assert_allclose(solution.value, best, rtol=1e-4)


def test_the_loss_is_evaluated_only_inside_the_set():
    seen = []

    def loss(w, z):
        jax.debug.callback(seen.append, w)
        return jnp.abs(z @ w - 1)

    assert average(loss, [5, -3], NOISE, project=optax.projections.projection_simplex).converged
    assert np.min(seen) >= 0
    assert_allclose(np.sum(seen, 1), 1)


def clip_and_rescale(w):
    return jnp.maximum(w, 1e-9) / jnp.maximum(w, 1e-9).sum()


@pytest.mark.parametrize("options", [{}, {"optimizer": optax.sgd(0.1)}], ids=["full", "minibatch"])
@pytest.mark.parametrize(
    "project",
    [
        clip_and_rescale,
        lambda w: optax.projections.projection_simplex(jnp.clip(w, 0.05, 0.4)),
        lambda w: jnp.clip(optax.projections.projection_simplex(w), 0.05, 0.4),
        jax.nn.softmax,
        jnp.abs,
    ],
    ids=["rescale", "box then simplex", "simplex then box", "softmax", "abs"],
)
def test_what_is_no_projection_is_refused(project, options):
    with pytest.raises(ValueError, match=r"no Euclidean projection.*constraints="):
        average(lambda w, z: -z @ w, np.zeros(3), [[3.0, 2.0, 1.0]], project=project, **options)


def centre(x, optimizer, start=0.0, ambiguity=dro.SampleAverage(), **options):  # noqa: B008
    options |= {"ambiguity": ambiguity, "optimizer": optimizer}
    return dro.solve(lambda c, z: (z - c) ** 2, start, KEY, x, **options)


def test_minibatches_respect_a_row_with_half_the_weight():
    x = np.arange(2000) == 7
    solution = centre(x, optax.sgd(0.01), weights=np.where(x, 1999, 1))
    assert solution.converged
    assert_allclose(solution.params, 0.5, atol=0.02)


def test_minibatches_reach_the_whole_populations_cvar():
    x, tail = np.arange(2000) % 10 == 0, dro.CVaR(tail=0.2)
    optimizer = optax.sgd(optax.cosine_decay_schedule(0.01, 4000))
    solution = centre(x, optimizer, 0, tail, batch_size=4, steps=4000)
    assert_allclose(solution.value, 0.25, rtol=0.01)


@pytest.mark.parametrize("rates", [(0.0, 0.0, 0.05), (1e-12, 1e-12, 0.05), (0.001, 0.0, 0.05)])
def test_a_schedule_that_pauses_runs_on(rates):
    schedule = optax.join_schedules([optax.constant_schedule(r) for r in rates], [100, 800])
    solution = centre([1.0, 3.0], optax.sgd(schedule))
    assert solution.converged
    assert_allclose(solution.params, 2, rtol=1e-3)


def test_an_optimizer_that_levels_off_too_high_says_so():
    x, optimizer = np.c_[YEARS, NOISE[:, 0], np.ones(80)], optax.sgd(1e-7)
    with pytest.warns(RuntimeWarning, match="standardise the features"):
        solution = average(squared_loss, np.ones(3), x, Y, optimizer=optimizer)
    assert solution.status is dro.Status.LEVELLED_OFF
