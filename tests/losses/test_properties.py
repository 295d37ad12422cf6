"""What holds for every risk, on inputs that Hypothesis picks. Each risk is compiled once."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import dro_optax as dro

pytestmark = pytest.mark.usefixtures("optimized")
KEY = jax.random.key(0)
ROWS, WIDTH = 6, 3
THETA = np.array([0.6, -0.8, 0.0], np.float32)
FEW = dro.ImportanceSampling(256)
# All convex, so that noise and balls can only raise their mean.
LINKS = [lambda u: u, jnp.square, jax.nn.softplus, jnp.abs]
RISKS = {
    "sinkhorn_loss": lambda loss, x, **options: dro.sinkhorn_loss(
        jnp.stack([loss(x), loss(x + x[:, :1]), loss(x - x[:, :1])], 1), epsilon=1.0, **options
    ),
    "kl_loss": lambda loss, x, **options: dro.kl_loss(loss(x), **options),
    "sinkhorn_risk": lambda loss, x, **options: dro.sinkhorn_risk(
        loss, KEY, x, kernel=dro.Gaussian(0.25), **{"estimator": FEW} | options
    ),
    "wasserstein_risk": lambda loss, x, radius, **options: dro.wasserstein_risk(
        loss, x, radius=radius**0.5, **options
    ),
    "adversarial_risk": lambda loss, x, scale, **options: dro.adversarial_risk(
        loss, KEY, x, order=math.inf, temperature=0.01 * scale, **options
    ),
}
# Repeated rows draw other samples than weighted ones, so there even one row must be accurate.
PRECISE = {
    "sinkhorn_risk": {"estimator": dro.ImportanceSampling(4096)},
    "adversarial_risk": {"num_samples": 4096},
}
# Of the value's excess over the mean loss: what sampling or a finite search may miss.
ERRORS = {"sinkhorn_risk": 0.01, "wasserstein_risk": 0.002, "adversarial_risk": 0.01}

each_risk = pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.quick] * (name == "kl_loss")) for name in RISKS],
)
links = st.integers(0, len(LINKS) - 1)
data = arrays(np.float32, (ROWS, WIDTH), elements=st.floats(-8, 8, width=32, allow_subnormal=False))
radii = st.floats(-2, 1.5).map(lambda exponent: 10**exponent)


@functools.partial(jax.jit, static_argnames=("name", "is_precise"))
def _evaluate(name, is_precise, link, x, radius, shift, scale, weights):
    def loss(z):
        return shift + scale * jax.lax.switch(link, LINKS, z @ THETA)

    options = {"scale": scale} if name == "adversarial_risk" else {}
    options |= PRECISE[name] if is_precise else {}
    return RISKS[name](loss, x, radius=radius, weights=weights, **options)


def risk(name, link, x, radius, shift=0.0, scale=1.0, weights=(1,) * ROWS, is_precise=False):
    numbers = map(np.float32, (radius, shift, scale, weights))
    return float(_evaluate(name, is_precise, link, x, *numbers))


def mean_loss(link, x, weights=None):
    u = x.astype(float) @ THETA.astype(float)
    return np.average([u, u**2, np.logaddexp(0, u), np.abs(u)][link], weights=weights)


def slack(name, link, x, value, weights=None):
    premium = abs(value - mean_loss(link, x, weights))
    return ERRORS.get(name, 0) * premium + 1e-5 * (1 + abs(value) + np.abs(x).max())


@each_risk
@given(links, data, radii)
def test_at_least_the_mean(name, link, x, radius):
    value = risk(name, link, x, radius)
    assert mean_loss(link, x) - slack(name, link, x, value) <= value < np.inf


@each_risk
@given(links, data, radii, st.floats(1.01, 10))
def test_monotone_and_concave_in_the_radius(name, link, x, radius, ratio):
    low, middle, high = (risk(name, link, x, radius * r) for r in (1, (1 + ratio) / 2, ratio))
    tolerance = slack(name, link, x, high)
    assert low - tolerance <= middle <= high + tolerance
    if name != "adversarial_risk":  # its radius is not a budget that rows share
        assert middle >= (low + high) / 2 - tolerance


@each_risk
@given(links, data, radii, st.floats(-100, 100), st.floats(-12, 12))
def test_shift_and_scale_equivariance(name, link, x, radius, shift, exponent):
    value, scale = risk(name, link, x, radius), 10**exponent
    moved = risk(name, link, x, radius, shift * scale, scale) / scale - shift
    assert abs(moved - value) <= slack(name, link, x, value) + 1e-6 * abs(shift)


@each_risk
@given(links, data, radii, arrays(int, ROWS, elements=st.integers(0, ROWS - 1)))
def test_weights_equal_repeats(name, link, x, radius, picks):
    counts = np.bincount(picks, minlength=ROWS)
    weighted = risk(name, link, x, radius, weights=counts, is_precise=name in PRECISE)
    repeated = risk(name, link, x[picks], radius, is_precise=name in PRECISE)
    assert abs(weighted - repeated) <= slack(name, link, x, repeated, counts)
