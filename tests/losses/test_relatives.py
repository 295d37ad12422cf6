"""wasserstein_risk and adversarial_risk against their closed forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import dro_optax as dro
from references.problems import newsvendor_loss

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, THETA, CURVATURES = RNG.normal(size=(12, 8)), RNG.normal(size=8), RNG.uniform(-1, 1, size=8)
NORM, SCORES = np.linalg.norm(THETA), X @ THETA
LOSSES = {
    "linear": lambda theta, z: z @ theta,
    "squared": lambda theta, z: (z @ theta - 1) ** 2,
    "logistic": lambda theta, z: jax.nn.softplus(z @ theta),
    "flat hinge": lambda theta, z: jax.nn.relu(z @ theta - 20),
    "absolute": lambda theta, z: jnp.abs(z @ theta),
    "saddle": lambda theta, z: z**2 @ CURVATURES / 2,
}


def compiled(risk, *static):
    """(value, gradient in θ) for a loss by name, with one compilation for all of them."""

    @functools.partial(jax.jit, static_argnames=static)
    def run(index, theta, **options):
        def value(theta):
            return risk(lambda z: jax.lax.switch(index, [*LOSSES.values()], theta, z), **options)

        return jax.value_and_grad(value)(theta)

    return lambda name, **options: run([*LOSSES].index(name), THETA, **options)


wasserstein = compiled(lambda loss, **options: dro.wasserstein_risk(loss, X, **options))
adversarial = compiled(
    lambda loss, **options: dro.adversarial_risk(loss, KEY, X, **options), "order"
)


@pytest.mark.parametrize("radius", [0.0, 1e-3, 0.3, 100.0])
def test_wasserstein_closed_forms(radius):
    for p in (1.0, 2.0):
        value, gradient = wasserstein("linear", p=p, radius=radius)
        assert_allclose(value, SCORES.mean() + radius * NORM, rtol=1e-4)
        assert_allclose(gradient, X.mean(0) + radius * THETA / NORM, rtol=1e-3, atol=1e-4)

    root = np.sqrt(np.mean((SCORES - 1) ** 2))
    value, gradient = wasserstein("squared", p=2.0, radius=radius)
    assert_allclose(value, (root + radius * NORM) ** 2, rtol=1e-4)
    slope = (SCORES - 1) @ X / 12 / root + radius * THETA / NORM
    assert_allclose(gradient, 2 * (root + radius * NORM) * slope, rtol=0.01, atol=0.01)

    for name in ("logistic", "flat hinge"):
        expected = LOSSES[name](THETA, X).mean() + radius * NORM
        assert_allclose(wasserstein(name, p=1.0, radius=radius)[0], expected, rtol=1e-3)


@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e4])
def test_wasserstein_near_the_bottom_of_a_square(scale):
    """The farthest probes then gain nearly as much for their cost as the best ones."""
    x = np.array([0.0072, 0, 0, 0, 0, 0])
    value = jax.jit(lambda s: dro.wasserstein_risk(lambda z: s * z**2, x, radius=1.0))(scale)
    assert_allclose(value / scale, (1 + np.sqrt(np.mean(x**2))) ** 2, rtol=2e-4)


def test_wasserstein_turns_with_the_gradient():
    def dual(multiplier):
        gains = (CURVATURES * X) ** 2 / (2 * multiplier - CURVATURES)
        return multiplier + np.mean(X**2 @ CURVATURES + gains.sum(1)) / 2

    best = optimize.minimize_scalar(dual, bounds=(CURVATURES.max() / 2, 10))
    assert_allclose(wasserstein("saddle", p=2.0, radius=1.0)[0], best.fun, rtol=2e-3)
    assert_allclose(wasserstein("saddle", p=2.0, radius=1.0, multiplier=1.0)[0], dual(1), rtol=2e-3)


def test_wasserstein_at_a_fixed_multiplier():
    mse = np.mean((SCORES - 1) ** 2)
    for ratio in (1.1, 2.0, 1e3):
        value = wasserstein("squared", p=2.0, radius=0.0, multiplier=ratio * NORM**2)[0]
        assert_allclose(value, mse * ratio / (ratio - 1), rtol=1e-3)
    value = wasserstein("linear", p=1.0, radius=1.0, multiplier=2 * NORM)[0]
    assert_allclose(value, SCORES.mean() + 2 * NORM, rtol=1e-5)


@pytest.mark.quick
def test_wasserstein_is_infinite_where_the_loss_outgrows_the_cost():
    assert wasserstein("squared", p=1.0, radius=0.1)[0] == np.inf
    assert wasserstein("squared", p=2.0, radius=0.1, multiplier=0.9 * NORM**2)[0] == np.inf
    assert wasserstein("linear", p=1.0, radius=0.1, multiplier=0.9 * NORM)[0] == np.inf


def test_wasserstein_in_a_box_cannot_do_worse_than_no_demand():
    def examine(radius):
        loss = functools.partial(newsvendor_loss, 1.0)
        return dro.wasserstein_worst_case(loss, [0.5, 2.0], p=1, radius=radius, lower=0.0)

    # First 0.5 falls to zero at 7 a unit, then 2 falls to zero at 3.5 a unit.
    worst = jax.jit(jax.vmap(examine))(jnp.array([0.1, 0.75, 10]))
    assert_allclose(worst.value, [-0.25 + 0.7, 1.5 + 1.75, 5], rtol=5e-3)
    assert_allclose((worst.weights * worst.samples).sum((1, 2)), [1.15, 0.5, 0], atol=0.01)


@pytest.mark.parametrize("temperature", [1e-3, 0.1, 1.0, 100.0])
def test_adversarial_linear_closed_forms(temperature):
    k = 0.5 * np.abs(THETA) / temperature
    cube = temperature * np.sum(k + np.log(-np.expm1(-2 * k) / (2 * k)))
    value, gradient = adversarial("linear", radius=0.5, order=np.inf, temperature=temperature)
    assert_allclose(value - SCORES.mean(), cube, rtol=1e-3)
    assert_allclose(
        gradient - X.mean(0), 0.5 * np.sign(THETA) * (1 / np.tanh(k) - 1 / k), atol=0.02
    )

    k = np.linalg.norm(k)
    ball = temperature * (np.log(special.ive(4, k) * 24 / (k / 2) ** 4) + k)
    value, _ = adversarial("linear", radius=0.5, order=2, temperature=temperature)
    assert_allclose(value - SCORES.mean(), ball, rtol=0.03)


@pytest.mark.parametrize(("order", "dual_norm"), [(2, NORM), (np.inf, np.abs(THETA).sum())])
def test_adversarial_limits(order, dual_norm):
    value, _ = adversarial("absolute", radius=0.5, order=order, temperature=0.0)
    assert_allclose(value, np.abs(SCORES).mean() + 0.5 * dual_norm, rtol=1e-3)
    value, _ = adversarial("squared", radius=0.5, order=order, temperature=1e8)
    variance = 0.25 * NORM**2 / (10 if order == 2 else 3)
    assert_allclose(value - np.mean((SCORES - 1) ** 2), variance, rtol=0.25)


@pytest.mark.quick
def test_adversarial_samples_stay_in_the_box():
    ball = {"radius": 5.0, "order": np.inf, "temperature": 0.0, "lower": 0, "upper": 1}
    value = jax.jit(lambda x: dro.adversarial_risk(lambda z: z.sum(1), KEY, x, **ball))
    assert_allclose(value(np.full((2, 3), 0.5)), 3, rtol=1e-5)


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="p must be at most 2"):
        dro.wasserstein_risk(jnp.sin, [1.0], p=3)
    with pytest.raises(ValueError, match="order must be"):
        dro.adversarial_risk(jnp.sin, KEY, [1.0], radius=1, order=1, temperature=1)
