"""A risk is infinite where the loss outgrows the cost, and never for overflow or rounding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dro_optax as dro

pytestmark = pytest.mark.usefixtures("optimized")
KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, THETA = RNG.normal(size=(24, 5)).astype(np.float32), RNG.normal(size=5).astype(np.float32)
NORM = np.linalg.norm(THETA)


def half(link):
    return lambda score: link(score.astype(jnp.float16))


# name: a loss of the score, and the power of the score that it grows as
LINKS = {
    "softplus": (jax.nn.softplus, 1),
    "log(1 + exp)": (lambda score: jnp.log(1 + jnp.exp(score)), 1),
    "log(sigmoid)": (lambda score: -jnp.log(jax.nn.sigmoid(-score)), 1),
    "log(1 - sigmoid)": (lambda score: -jnp.log(1 - jax.nn.sigmoid(score)), 1),
    "log(cosh)": (lambda score: jnp.log(jnp.cosh(score)), 1),
    "float16 log(1 + exp)": (half(lambda score: jnp.log(1 + jnp.exp(score))), 1),
    "float16 softplus": (half(jax.nn.softplus), 1),
    "float16 root of a square": (half(lambda score: jnp.sqrt(1 + score**2)), 1),
    "late hinge": (lambda score: jax.nn.relu(score - 0.45e4 * NORM), 1),
    "sine": (jnp.sin, 0),
    "square": (lambda score: (score - 3) ** 2, 2),
    "float16 square": (half(lambda score: (score - 15) ** 2), 2),
    "power 1.5": (lambda score: jnp.abs(score) ** 1.5, 1.5),
    "power 2.3": (lambda score: jnp.abs(score) ** 2.3, 2.3),
    "cube": (lambda score: score**3, 3),
    "power 8": (lambda score: score**8, 8),
    "exp": (jnp.exp, np.inf),
    "float16 exp": (half(jnp.exp), np.inf),
    "barrier": (lambda score: jnp.where(score > 30, jnp.inf, 0 * score), np.inf),
}
MANTISSAS = {"float32": 23, "tf32": 10, "bfloat16": 7}


def loss(index, rounding, z):
    """The link by its index, of a product whose operands and result are rounded."""
    roundings = [
        functools.partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=bits)
        for bits in MANTISSAS.values()
    ]
    rounded = functools.partial(jax.lax.switch, rounding, roundings)
    links = [lambda score, f=f: f(score).astype(score.dtype) for f, _ in LINKS.values()]
    return jax.lax.switch(index, links, rounded(rounded(z) @ rounded(THETA)))


@jax.jit
def _sinkhorn_is_finite(index, rounding, kernel, multiplier=None):
    ball = {"kernel": kernel, "radius": 0.1, "multiplier": multiplier}
    ball["estimator"] = dro.MonteCarlo(2)
    return dro.worst_case(functools.partial(loss, index, rounding), KEY, X, **ball).finite


@jax.jit
def _wasserstein(index, rounding, p, radius=0.1, shift=0.0):
    def risk(shift):
        shifted = lambda z: loss(index, rounding, z + shift * THETA[None])  # noqa: E731
        return dro.wasserstein_risk(shifted, X, p=p, radius=radius, restarts=0)

    return jax.value_and_grad(risk)(shift)


def by_name(function):
    def call(name, rounding, *numbers, **options):
        return function([*LINKS].index(name), [*MANTISSAS].index(rounding), *numbers, **options)

    return call


sinkhorn_is_finite, wasserstein = by_name(_sinkhorn_is_finite), by_name(_wasserstein)
each_rounding = pytest.mark.parametrize("rounding", MANTISSAS)


@each_rounding
@pytest.mark.parametrize("name", LINKS)
def test_a_sinkhorn_risk_is_finite_up_to_the_power_of_its_cost(name, rounding):
    for epsilon in (1e-6, 1.0):
        assert sinkhorn_is_finite(name, rounding, dro.Gaussian(epsilon)) == (LINKS[name][1] <= 2)
    assert sinkhorn_is_finite(name, rounding, dro.Laplace(0.1)) == (LINKS[name][1] <= 1)


@each_rounding
@pytest.mark.parametrize("name", ["square", "float16 square"])
def test_a_fixed_sinkhorn_multiplier_must_beat_the_curvature(name, rounding):
    assert sinkhorn_is_finite(name, rounding, dro.Gaussian(0.1), 1.05 * 2 * NORM**2)
    assert not sinkhorn_is_finite(name, rounding, dro.Gaussian(0.1), 0.95 * 2 * NORM**2)


def test_growth_is_found_beside_a_steeper_fall():
    def is_finite(multiplier):
        ball = {"kernel": dro.Gaussian(0.1), "multiplier": multiplier}
        saddle = lambda z: z**2 @ jnp.array([1.0, -5, -5, 0, -2])  # noqa: E731
        return dro.worst_case(saddle, KEY, X, estimator=dro.MonteCarlo(2), **ball).finite

    assert jax.jit(jax.vmap(is_finite))(jnp.array([1.8, 2.2])).tolist() == [False, True]


@each_rounding
@pytest.mark.parametrize("name", LINKS)
def test_a_wasserstein_risk_is_finite_up_to_the_power_of_its_cost(name, rounding):
    for p in (1.0, 1.5, 2.0):
        value = wasserstein(name, rounding, p, 0.1, 0.0)[0]
        assert np.isfinite(value) if LINKS[name][1] <= p else value == np.inf, p


@pytest.mark.parametrize("shift", [0.0, -3.0], ids=["both classes", "wide margins"])
@pytest.mark.parametrize("name", ["log(1 + exp)", "log(sigmoid)"])
def test_a_logistic_loss_that_overflows_has_the_risk_and_gradient_of_softplus(name, shift):
    for p in (1.0, 2.0):
        found, expected = (
            wasserstein(each, "float32", p, 0.3, shift) for each in (name, "softplus")
        )
        assert_allclose(found, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("rounding", ["tf32", "bfloat16"])
@pytest.mark.parametrize(("name", "p"), [("softplus", 1.0), ("softplus", 2.0), ("square", 2.0)])
def test_rounded_products_leave_the_wasserstein_risk_as_it_is(name, p, rounding):
    found, expected = (wasserstein(name, each, p, 0.5, 0.0)[0] for each in (rounding, "float32"))
    assert_allclose(found, expected, rtol=0.015)


def test_a_pole_on_the_box_makes_the_wasserstein_risk_infinite():
    def risk(lower):
        return dro.wasserstein_risk(lambda z: -jnp.log(z), [1.0, 2.0], radius=0.1, lower=lower)

    assert np.isinf(jax.jit(jax.vmap(risk))(jnp.array([0.0, 0.1]))).tolist() == [True, False]
