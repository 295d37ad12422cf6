"""Each kernel draws from its law, and knows its normalising constant."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import dro_optax as dro

SCORES = np.linspace(-5, 5, 41)
COVARIANCE = np.array([[2.0, 0.6, 0.0], [0.6, 0.5, 0.0], [0.0, 0.0, 0.0]])


def perturb(kernel, row, noise):
    return np.asarray(jax.jit(jax.vmap(kernel.perturb, (None, 0)))(jnp.asarray(row), noise))


@pytest.mark.parametrize("box", [(None, None), (0.0, None), (0.0, 1.0), (0.3, 0.4)])
@pytest.mark.parametrize(
    ("kernel", "law"),
    [(dro.Gaussian, stats.norm(0.3, 1.0)), (dro.Laplace, stats.laplace(0.3, 0.5))],
)
def test_separable_kernels_give_exact_quantiles(kernel, law, box):
    kernel = kernel(0.25, scale=2.0, lower=box[0], upper=box[1])
    low, high = law.cdf(-np.inf if box[0] is None else box[0]), law.cdf(box[1] or np.inf)
    expected = law.ppf(low + (high - low) * special.ndtr(SCORES))
    assert_allclose(perturb(kernel, 0.3, SCORES), expected, atol=2e-5)
    log_normalizer = np.log((high - low) / law.pdf(0.3))
    assert_allclose(kernel.effective_radius(1.0, [0.3]), 1 + 0.25 * log_normalizer, rtol=1e-5)


def test_far_noise_stays_finite_and_inside_the_box():
    far = np.array([-1e4, -30, 30, 1e4])
    assert_allclose(
        perturb(dro.Gaussian(1.0, lower=0.0), 0.5, far), [0, 0, 30.5, 1e4 + 0.5], atol=0.1
    )
    assert_allclose(perturb(dro.Clipped(dro.Laplace(1.0), 0, 1), 0.5, far), [0, 0, 1, 1])


@pytest.mark.parametrize(("width", "p"), [(1, 1), (3, 1.5), (3, 2), (512, 1), (512, 4)])
def test_power_cost_gives_exact_lengths(width, p):
    levels = special.ndtr(SCORES)
    direction = np.ones(width) / width**0.5
    noise = stats.chi(width).ppf(levels)[:, None] * direction
    lengths = (0.3 * stats.gamma(width / p).ppf(levels)) ** (1 / p)
    moves = perturb(dro.PowerCost(0.3, p), np.zeros(width), noise)
    assert_allclose(moves, lengths[:, None] * direction, rtol=2e-5)


def test_power_cost_normalizer_matches_quadrature():
    radii = np.linspace(0, 30, 100_001)
    integral = np.trapezoid(4 * np.pi * radii**2 * np.exp(-(radii**1.5) / 0.3), radii)
    radius = dro.PowerCost(0.3, 1.5).effective_radius(1.0, np.zeros((2, 3)))
    assert_allclose(radius, 1 + 0.3 * np.log(integral), rtol=1e-5)


def test_a_singular_covariance_is_kept_and_fixes_a_feature():
    kernel = dro.Gaussian(0.1, covariance=COVARIANCE)
    factor = perturb(kernel, np.zeros(3), np.eye(3))
    assert_allclose(factor.T @ factor, 0.1 * COVARIANCE, atol=1e-6)
    assert np.all(factor[:, 2] == 0)
    log_normalizer = np.linalg.slogdet(2 * np.pi * 0.1 * COVARIANCE[:2, :2])[1] / 2
    assert_allclose(kernel.effective_radius(1.0, np.zeros((1, 3))), 1 + 0.1 * log_normalizer, 1e-5)


def test_scales_may_be_a_pytree_and_zero_fixes_a_feature():
    row = {"age": jnp.array(30.0), "image": jnp.zeros((2, 2))}
    kernel = dro.Gaussian(4.0, scale={"age": 0, "image": [1, 3]})
    moved = kernel.perturb(row, jax.tree.map(jnp.ones_like, row))
    assert moved["age"] == 30
    assert_allclose(moved["image"], [[2, 6], [2, 6]])


def test_an_empty_ambiguity_set_gives_the_least_feasible_rho():
    with pytest.raises(ValueError, match=r"least feasible rho is 29\.64"):
        dro.PowerCost(0.1, 2).effective_radius(1.0, np.zeros((1, 512)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: dro.Gaussian(0.0), "epsilon must be greater than 0"),
        (lambda: dro.Laplace(np.ones(3)), "per-feature widths as `scale`"),
        (lambda: dro.Gaussian(1.0, scale=[1, -1]), "scale must be at least 0"),
        (lambda: dro.Gaussian(1.0, covariance=[[1, 2], [2, 1]]), "positive semi-definite"),
        (lambda: dro.Gaussian(1.0, covariance=COVARIANCE, lower=0), "dro.Clipped"),
        (lambda: dro.PowerCost(1.0, 0.5), "p must be at least 1"),
        (
            lambda: dro.Gaussian(1.0, lower=0).check(jnp.array([1.0, -1.0])),
            "Row 1 of x lies outside",
        ),
        (
            lambda: perturb(dro.Gaussian(1.0, scale=[1, 2]), np.ones(3), np.eye(3)),
            "scale does not fit",
        ),
    ],
)
def test_bad_options_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_truncated_gaussian_has_the_derivative_of_its_quantiles():
    normal = np.array([-4.0, -1.0, 0.0, 0.5, 3.0, 9.0])
    kernel, law = dro.Gaussian(1.0, lower=-0.5), stats.truncnorm(-0.5, np.inf)
    moves = -special.ndtri(special.ndtr(0.5) * special.ndtr(-normal))
    slopes = jax.jit(jax.grad(lambda noise: kernel.perturb(jnp.zeros(6), noise).sum()))(normal)
    assert_allclose(slopes, stats.norm.pdf(normal) / law.pdf(moves), rtol=1e-4)


@pytest.mark.parametrize("rank", [3, 2])
@pytest.mark.parametrize("is_leaf", [False, True])
def test_the_gradient_in_the_covariance(is_leaf, rank):
    # Repeated eigenvalues leave the eigenvectors without a derivative.
    covariance, a = np.diag([4.0, 4.0, rank - 2.0]), np.array([1.0, -2.0, rank - 2.0])

    def risk(kernel):
        x, key = np.zeros((2, 3)), jax.random.key(0)
        return dro.sinkhorn_risk(lambda z: z @ a, key, x, kernel=kernel, radius=0.5)

    if is_leaf:
        gradient = jax.grad(risk)(dro.Gaussian(0.1, covariance=covariance)).covariance
    else:
        gradient = jax.grad(lambda c: risk(dro.Gaussian(0.1, covariance=c)))(covariance)
    assert_allclose(gradient, np.outer(a, a) / 2 / np.sqrt(a @ covariance @ a), atol=1e-4)


def test_a_kernel_follows_a_covariance_that_an_optimizer_changed():
    kernel = dro.Clipped(dro.Gaussian(0.1, covariance=np.eye(3)))
    kernel = jax.tree.map(lambda leaf: jnp.asarray(leaf) + 1, kernel)
    a, x = np.array([1.0, 2.0, 3.0]), np.zeros((2, 3))
    value = dro.sinkhorn_risk(lambda z: z @ a, jax.random.key(0), x, kernel=kernel, radius=0.5)
    assert_allclose(value, 2 * np.sqrt(a @ (np.eye(3) + 1) @ a), rtol=1e-4)
