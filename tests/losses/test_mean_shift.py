"""The mean shift, against the best shifted kernel in closed form."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dro_optax as dro
from references import exact

pytestmark = pytest.mark.usefixtures("optimized")
KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, THETA = RNG.normal(size=(64, 6)), RNG.normal(size=6)
NORM = np.linalg.norm(THETA)


def risk(loss, x=X, y=None, epsilon=1e-6, steps=2, **options):
    ball = {"kernel": dro.Gaussian(epsilon), "estimator": dro.MeanShift(steps)}
    return dro.sinkhorn_risk(loss, KEY, x, y, **ball, **options)


@pytest.mark.quick
def test_value_and_gradients_for_a_linear_loss():
    value, (by_theta, by_radius) = jax.value_and_grad(
        lambda theta, radius: risk(lambda z: z @ theta, radius=radius), (0, 1)
    )(THETA, 2.0)
    assert_allclose(value, X.mean(0) @ THETA + 2 * NORM, atol=2e-3)
    assert_allclose(by_theta, X.mean(0) + 2 * THETA / NORM, atol=2e-3)
    assert_allclose(by_radius, NORM / 2, rtol=1e-4)


def test_a_fixed_multiplier_and_its_gradient():
    value, slope = jax.value_and_grad(
        lambda multiplier: risk(lambda z: z @ THETA, multiplier=multiplier, radius=0.1)
    )(2.0)
    assert_allclose(value, X.mean(0) @ THETA + 0.2 + NORM**2 / 4, atol=2e-3)
    assert_allclose(slope, 0.1 - NORM**2 / 8, rtol=1e-3)


def test_rows_share_the_budget_and_masked_tokens_take_none():
    tokens = np.arange(6) < RNG.integers(1, 7, size=(64, 1))
    value = risk(lambda z, tokens: z.sum(1, where=tokens), y=tokens, radius=0.5)
    assert_allclose(value, np.sum(X * tokens) / 64 + np.sqrt(tokens.sum(1).mean()), atol=2e-3)


def test_it_is_a_close_lower_bound_for_least_squares():
    variance = 0.01 * NORM**2
    truth = exact.minimize_dual(exact.least_squares(X @ THETA, variance), 20.0, 2 * variance)
    value = risk(lambda z: (z @ THETA) ** 2, np.tile(X, (64, 1)), epsilon=0.01, radius=0.2)
    assert -0.05 < (value - truth.value) / truth.premium < 0.01


def test_a_flat_loss_and_a_radius_of_zero():
    assert risk(lambda z: 0 * z @ THETA + 3, radius=1.0) == pytest.approx(3)
    assert_allclose(risk(lambda z: z @ THETA, radius=0.0), X.mean(0) @ THETA, atol=2e-3)
