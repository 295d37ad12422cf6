"""Every loss under JAX's strict settings: float64, strict promotion, NaN and leak checks."""

import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dro_optax as dro
from tests.steps.helpers import float64_mode

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, THETA = RNG.normal(size=(5, 8)), RNG.normal(size=8)
WEIGHTS = np.array([0, 1, 2, 1, 1])
MEAN, NORM = np.average(X @ THETA, weights=WEIGHTS), np.linalg.norm(THETA)


def sinkhorn(function=dro.sinkhorn_risk, kernel=dro.Gaussian(0.5), **options):  # noqa: B008
    def risk(theta, x, radius):
        return function(
            lambda z: z @ theta, KEY, x, kernel=kernel, radius=radius, weights=WEIGHTS, **options
        )

    return risk


def adversarial(order):
    def risk(theta, x, radius):
        options = {"radius": radius, "order": order, "temperature": 0.0, "weights": WEIGHTS}
        return dro.adversarial_risk(lambda z: z @ theta, KEY, x, **options)

    return risk


def wasserstein(theta, x, radius):
    return dro.wasserstein_risk(lambda z: z @ theta, x, radius=radius, weights=WEIGHTS, rounds=2)


def linear(theta, x, radius):
    options = {"kernel": dro.Gaussian(0.5), "radius": radius, "weights": WEIGHTS}
    return dro.sinkhorn_risk(lambda scores: scores, KEY, x, linear=theta, **options)


def on_arrays(theta, x, radius):
    rows = dro.kl_loss(x @ theta, radius=radius, weights=WEIGHTS)
    return rows + dro.sinkhorn_loss(x * theta[None], epsilon=0.5, radius=radius, where=WEIGHTS > 0)


def worst(*arguments, **options):
    result = dro.worst_case(*arguments, **options)
    return jnp.where(result.reliable, result.value, result.standard_error)


# name: the risk, and its value at radius 2 where that has a closed form
RISKS = {
    "arrays": (on_arrays, None),
    "importance": (sinkhorn(), MEAN + 2 * NORM),
    "linear": (linear, MEAN + 2 * NORM),
    "box": (
        sinkhorn(kernel=dro.Laplace(0.5, lower=-9, upper=9), estimator=dro.MonteCarlo(8)),
        None,
    ),
    "power": (
        sinkhorn(kernel=dro.PowerCost(0.5, 1.5), estimator=dro.MonteCarlo(8), chunk_size=16),
        None,
    ),
    "annealed": (sinkhorn(estimator=dro.Annealed(2, 3)), None),
    "mean_shift": (sinkhorn(estimator=dro.MeanShift()), None),
    "multilevel": (sinkhorn(estimator=dro.Multilevel(2), multiplier=3), None),
    "worst_case": (sinkhorn(worst), MEAN + 2 * NORM),
    "wasserstein": (wasserstein, MEAN + 2 * NORM),
    "ball": (adversarial(2), None),
    "cube": (adversarial(math.inf), MEAN + 2 * np.abs(THETA).sum()),
}


@pytest.mark.parametrize("name", RISKS)
def test_float64_is_used_in_full_and_eager_gradients_meet_no_nan(name):
    risk, expected = RISKS[name]
    with float64_mode(), jax.numpy_dtype_promotion("strict"), jax.debug_nans(True):
        for radius in (0.0, 2.0):
            value, gradient = jax.value_and_grad(risk)(jnp.asarray(THETA), jnp.asarray(X), radius)
            assert value.dtype == gradient.dtype == np.float64
            assert np.isfinite(gradient).all()
        if expected is not None:
            assert_allclose(value, expected, rtol=1e-9)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, float64_mode], ids=["32", "64"])
@pytest.mark.parametrize("name", RISKS)
def test_float32_stays_float32_with_no_promotion_or_leak(name, mode):
    with mode(), jax.numpy_dtype_promotion("strict"), jax.checking_leaks():
        gradient = jax.value_and_grad(RISKS[name][0])
        results = jax.eval_shape(gradient, THETA.astype(np.float32), X.astype(np.float32), 2.0)
    assert {result.dtype for result in results} == {np.dtype(np.float32)}
