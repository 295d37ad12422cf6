"""The default estimator against closed forms. Eager calls of one shape share their compilation."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import dro_optax as dro
from references import exact
from references.problems import EPSILON, newsvendor_loss, ridge_problems

pytestmark = pytest.mark.usefixtures("optimized")
KEYS = jax.random.split(jax.random.key(0), 8)
GAUSSIAN = dro.Gaussian(EPSILON)
BUDGETS = [0.1, 1.0, 5.0, 20.0]


def risk(loss, x, budget, kernel=GAUSSIAN, key=KEYS[0], **options):
    return dro.sinkhorn_risk(loss, key, x, kernel=kernel, radius=budget * kernel.epsilon, **options)


def assert_small_bias(loss, x, kernel, phi, coldest=0.0, budgets=BUDGETS, tolerance=0.05):
    for budget in budgets:
        expected = exact.minimize_dual(phi, budget, coldest)
        mean = np.mean([risk(loss, x, budget, kernel, key) for key in KEYS])
        assert abs(mean - expected.value) < tolerance * expected.premium, budget


@pytest.mark.parametrize("name", ridge_problems(1))
@pytest.mark.parametrize("width", [1, 512])
def test_bias_is_under_five_percent_of_the_premium(width, name):
    problem = ridge_problems(width)[name]
    assert_small_bias(problem.loss, problem.x, GAUSSIAN, problem.phi, problem.coldest)


@pytest.mark.parametrize("name", ["bowl", "cap", "uneven bowl", "cone"])
def test_bias_where_the_loss_curves_in_all_directions(name):
    x, tolerance = ridge_problems(512)["linear"].x / 20, 0.01
    curvatures = np.full(512, -1.0 if name == "cap" else 1.0)
    if name == "uneven bowl":  # one width cannot fit every direction
        curvatures, tolerance = np.random.default_rng(1).uniform(size=512), 0.1

    def loss(z):
        return jnp.linalg.norm(z, axis=1) if name == "cone" else z**2 @ curvatures / 2

    phi = exact.quadratic(x, curvatures, EPSILON)
    if name == "cone":
        x, lengths = 0 * x, np.linspace(1, 80, 4000)[None]
        phi = exact.by_quadrature(lengths / 2, 511 * np.log(lengths) - lengths**2 / 2)
    assert_small_bias(loss, x, GAUSSIAN, phi, EPSILON * (name != "cone"), [5, 20], tolerance)


def test_bias_for_a_newsvendor_with_512_products():
    demand = ridge_problems(512)["linear"].x
    phi = exact.newsvendor(-0.5, demand, 0.5)
    assert_small_bias(lambda z: newsvendor_loss(-0.5, z).sum(1), demand, GAUSSIAN, phi, 0, [1, 20])


@pytest.mark.parametrize("budget", [1e-6, 0.1, 20.0, 1e5])
def test_a_linear_loss_is_exact_in_value_gradient_and_multiplier(budget):
    _, x, theta, *_ = ridge_problems(512)["linear"]
    value, (gradient, temperature) = jax.value_and_grad(
        lambda theta, budget: risk(lambda z: z @ theta, x, budget), (0, 1)
    )(theta, budget)
    reach = np.sqrt(2 * budget * EPSILON)
    assert_allclose(value, x.mean(0) @ theta + 2 * reach, rtol=1e-5, atol=1e-6)
    assert_allclose(gradient, x.mean(0) + reach * theta / 2, atol=1e-5 * (10 + reach))
    assert_allclose(temperature, 1 / np.sqrt(2 * budget), rtol=1e-3)


def test_plain_sampling_falls_far_short_where_the_default_is_exact():
    problem = ridge_problems(512)["linear"]
    expected = problem.solution(20)
    plain = risk(problem.loss, problem.x, 20, estimator=dro.MonteCarlo(32))
    assert 0.6 < (expected.value - plain) / expected.premium < 0.75


@pytest.mark.parametrize("budget", [0.3, 5.0])
def test_least_squares_gradient_and_multiplier(budget):
    _, x, theta, *_ = ridge_problems(512)["linear"]

    def solution(theta):
        variance = EPSILON * theta @ theta
        return exact.minimize_dual(
            exact.least_squares(x @ theta - 1, variance), budget, 2 * variance
        )

    gradient, temperature = jax.grad(
        lambda theta, budget: risk(lambda z: (z @ theta - 1) ** 2, x, budget), (0, 1)
    )(theta, budget)
    assert_allclose(temperature, solution(theta).temperature, rtol=0.02)
    for direction in (theta, x[0], x[1]):
        step = 1e-5 * direction
        difference = (solution(theta + step).value - solution(theta - step).value) / 2e-5
        assert_allclose(gradient @ direction, difference, rtol=0.05)


def test_pinned_values():
    x, many = [0.5, 1.2, 2.0], dro.ImportanceSampling(4096)
    for loss, value, temperature in [
        (lambda z: newsvendor_loss(0.34297768, z), 0.70647606841, 2.19372833),
        (lambda z: (1.5 * z - 1) ** 2, 4.03290259701, 3.71370004),
    ]:
        result = jax.value_and_grad(risk, 2)(loss, x, 0.3, estimator=many)
        assert_allclose(result, [value, temperature], rtol=2e-3)


@pytest.mark.quick
def test_mean_cvar():
    _, x, theta, *_ = ridge_problems(512)["linear"]

    def loss(z):
        return -z @ theta + 10 * (1 + jnp.maximum(-z @ theta - 1, 0) / 0.2)

    assert_small_bias(loss, x, GAUSSIAN, exact.mean_cvar(-x @ theta, 1.0, threshold=1.0))


@pytest.mark.parametrize("width", [1, 512])
def test_laplace_and_power_cost_kernels(width):
    loss, x, a = (problem := ridge_problems(width)["linear"]).loss, problem.x, problem.theta
    mean = x.mean(0) @ a

    def laplace(t):
        return mean - t * np.log1p(-((0.1 * a / t) ** 2)).sum()

    def power_cost(t):
        return mean - t * (width + 1) / 2 * np.log1p(-((0.2 / t) ** 2))

    assert_small_bias(loss, x, dro.Laplace(0.1), laplace, 0.1 * np.abs(a).max())
    assert_small_bias(loss, x, dro.PowerCost(0.1, 1), power_cost, 0.2)


def test_a_newsvendor_with_non_negative_demand():
    demand, grid = np.linspace(0, 3, 16)[:, None], np.linspace(0, 10, 20_000)[None] + 2.5e-4
    phi = exact.by_quadrature(5 - 7 * np.minimum(1, grid), stats.norm.logpdf(grid, demand, 0.5))
    kernel = dro.Gaussian(EPSILON, lower=0.0)
    assert_small_bias(lambda z: newsvendor_loss(1, z), demand, kernel, phi)


def test_a_mahalanobis_kernel_is_exact_for_a_linear_loss():
    _, x, theta, *_ = ridge_problems(512)["linear"]
    covariance = x.T @ x / 16
    value = risk(lambda z: z @ theta, x, 5.0, dro.Gaussian(0.1, covariance=covariance))
    assert_allclose(value, x.mean(0) @ theta + np.sqrt(theta @ covariance @ theta), rtol=1e-4)


def test_a_kernel_of_ones_own():
    @dataclasses.dataclass(frozen=True)
    class LogNormal(dro.Kernel):
        epsilon: float

        def perturb(self, row, noise):
            return row * jnp.exp(self.epsilon**0.5 * noise)

    x = np.linspace(1, 2, 16)[:, None]
    assert_allclose(risk(jnp.log, x, 5.0, LogNormal(0.1)), np.log(x).mean() + 1, rtol=1e-4)


def test_a_loss_with_no_gradient_anywhere():
    x = np.linspace(-1.5, -0.5, 16)[:, None]
    phi = exact.ridge(lambda u: (u > 0) * 1.0, x[:, 0], 0.5)
    assert_small_bias(lambda z: z > 0, x, GAUSSIAN, phi, budgets=[1.0, 20.0])
    assert risk(lambda z: 0 * z + 3, x, 1.0) == pytest.approx(3)


def test_radius_zero_is_the_kernel_mean():
    problem = ridge_problems(512)["least squares"]
    mean = np.mean([risk(problem.loss, problem.x, 0.0, key=key) for key in KEYS])
    assert_allclose(mean, np.mean((problem.x @ problem.theta - 1) ** 2) + 1, rtol=0.01)


def test_a_small_epsilon_approaches_wasserstein_dro():
    problem = ridge_problems(512)["least squares"]
    limit = dro.wasserstein_risk(problem.loss, problem.x, p=2, radius=0.5)
    gaps = []
    for epsilon in (1e-3, 1e-5, 1e-8):
        kernel = dro.Gaussian(epsilon)
        radius = kernel.effective_radius(0.5**2 / 2, problem.x[:, :16])
        value = dro.sinkhorn_risk(problem.loss, KEYS[0], problem.x, kernel=kernel, radius=radius)
        gaps.append(abs(value / limit - 1))
    assert gaps[0] > gaps[1]
    assert max(gaps[1:]) < 0.005
