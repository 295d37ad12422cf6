"""The multilevel estimator is unbiased for the level-L objective, at a cost linear in L."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import dro_optax as dro

KEYS = jax.random.split(jax.random.key(0), 2000)


def assert_unbiased(estimates, expected, other):
    """The mean is within 4 standard errors of `expected`, and far from another level's."""
    error = 4 * np.std(estimates) / len(estimates) ** 0.5
    assert abs(np.mean(estimates) - expected) < error < abs(other - expected) / 2


def test_value_and_gradient_are_unbiased_for_the_level_objective():
    x, weights = np.linspace(-1, 2, 21), np.arange(1, 22)

    def estimate(theta, key):
        options = {"kernel": dro.Gaussian(1.0), "multiplier": 1.0, "estimator": dro.Multilevel(3)}
        return dro.sinkhorn_risk(lambda z: jnp.abs(theta * z), key, x, weights=weights, **options)

    def plug_in(count):
        z = np.abs(x[:, None] + np.random.default_rng(0).normal(size=(20_000, 21, count)))
        value = logsumexp(2 * z, -1) - np.log(count)
        gradient = (softmax(2 * z, -1) * z).sum(-1)
        return [np.average(each.mean(0), weights=weights) for each in (value, gradient)]

    results = jax.jit(jax.vmap(jax.value_and_grad(estimate), (None, 0)))(2.0, KEYS)
    for estimates, expected, coarser in zip(results, plug_in(8), plug_in(4), strict=True):
        assert_unbiased(estimates, expected, coarser)


@pytest.mark.parametrize("max_level", [0, 3, 8])
def test_the_loss_is_called_once_on_a_batch_linear_in_the_level(max_level):
    sizes = []

    def loss(z):
        sizes.append(len(z))
        return z

    options = {
        "kernel": dro.Gaussian(1.0),
        "multiplier": 1.0,
        "estimator": dro.Multilevel(max_level),
    }
    jax.eval_shape(lambda: dro.sinkhorn_risk(loss, KEYS[0], np.zeros(256), **options))
    assert sizes == [256 * (max_level + 1)]


@pytest.mark.quick
def test_contextual_bilevel_problem():
    """y*(θ; ξ) = argmin_y E (y − θη)² with η ~ N(ξ, 1), and the upper loss is (y* − 1)².

    With m draws the objective is mean (θξ − 1)² + θ²/m.
    """
    contexts = np.linspace(0, 1, 64)

    def objective(theta, key):
        def sample(key, xi):
            return xi + jax.random.normal(key, xi.shape)

        def upper_loss(xi, eta):
            y = jnp.zeros_like(xi)
            y -= 0.5 * jax.grad(lambda y: ((y[:, None] - theta * eta) ** 2).mean(1).sum())(y)
            return (y - 1) ** 2

        return dro.nested_expectation(sample, upper_loss, key, contexts, max_level=4)

    def gradient(count):
        return np.mean(2 * contexts * (1.5 * contexts - 1)) + 3 / count

    estimates = jax.jit(jax.vmap(jax.grad(objective), (None, 0)))(1.5, KEYS)
    assert_unbiased(estimates, gradient(16), gradient(8))
