"""The adversarial risk against convex programs, closed forms, enumeration and attacks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import special

import dro_optax as dro
from references import transport_problems as problems
from references.transport_problems import BOX, MINIMUM, OPEN, PROBLEMS, WIDTH, X

pytestmark = pytest.mark.usefixtures("optimized")
KEY = jax.random.key(0)
each_order = pytest.mark.parametrize("order", [2, np.inf])


@functools.partial(jax.jit, static_argnames="order")
def _attack(pieces, x, **ball):
    return dro.adversarial_risk(pieces.loss, KEY, x, temperature=0.0, **ball)


def attack(pieces, x=X, *, radius, p=np.inf, **ball):
    return _attack(pieces, x, radius=radius * np.ones(WIDTH), **ball)


@pytest.mark.parametrize("name", PROBLEMS)
@each_order
def test_piecewise_linear_losses_with_and_without_a_box(order, name):
    pieces = PROBLEMS[name]
    tolerance = 0.02 if pieces.kind == MINIMUM else 5e-3
    for ball in problems.balls(name, np.inf, order, radii=(0.1, 1.5)):
        assert -1e-3 < pieces.shortfall(attack(pieces, **ball), **ball) < tolerance, ball


@pytest.mark.parametrize(("order", "dual_order"), [(2, 2), (np.inf, 1)])
def test_a_radius_for_each_feature(order, dual_order):
    pieces, radius = PROBLEMS["maximum of six"], np.linspace(0, 1, WIDTH)
    reach = np.linalg.norm(pieces.slopes * radius, dual_order, 1)
    expected = np.max(X @ pieces.slopes.T + pieces.offsets + reach, 1).mean()
    assert_allclose(attack(pieces, radius=radius, order=order, **OPEN), expected, rtol=1e-5)


def test_a_traced_row_outside_the_box_gives_nan():
    assert np.isnan(attack(PROBLEMS["linear"], 1.1 * X, radius=0.1, order=2, **BOX))


@pytest.mark.quick
def test_a_saturated_softmax_does_not_hide_the_other_class():
    matrix = np.random.default_rng(0).normal(size=(40, 2))
    difference = matrix[:, 0] - matrix[:, 1]

    @jax.jit
    def risk(margin):
        def loss(z, y):
            logits = (z @ matrix + jnp.array([[np.abs(difference).sum() / 2, 0]])) * margin * 2
            return optax.softmax_cross_entropy_with_integer_labels(
                logits / np.abs(difference).sum(), y
            )

        ball = {"radius": 1.0, "order": np.inf, "temperature": 0.0, "lower": -1, "upper": 1}
        return dro.adversarial_risk(loss, KEY, np.zeros((1, 40)), [0], **ball)

    assert_allclose([risk(30.0), risk(300.0)], [30, 300], rtol=1e-5)


def test_the_worst_case_follows_a_peak_inside_the_ball_as_it_cools():
    @jax.jit
    def examine(temperature):
        ball = {"radius": 1.0, "order": np.inf, "temperature": temperature}
        return dro.adversarial_worst_case(lambda z: -jnp.sum(z**2, 1), KEY, X / 2, **ball)

    def exact(temperature):
        moves = np.linspace(-1, 1, 20_001)
        weights = np.exp(-((X[..., None] / 2 + moves) ** 2) / temperature)
        return temperature * np.log(weights.mean(-1)).sum(1).mean()

    base = -np.sum(X**2, 1).mean() / 4
    for temperature in (1e-6, 1e-4, 1e-2, 0.1, 10.0):
        worst, truth = examine(temperature), exact(temperature)
        assert_allclose(worst.weights.sum(1), 1 / len(X), rtol=1e-5)
        assert np.abs(worst.samples - X[:, None] / 2).max() <= 1 + 1e-6
        assert worst.reliable == (temperature not in (1e-2, 0.1)), temperature
        assert abs(worst.value - truth) < 0.05 * abs(truth - base) or not worst.reliable


def test_a_loss_of_one_score_at_any_temperature_in_a_box_that_binds():
    slope, moves = np.geomspace(2, 0.1, WIDTH), np.linspace(-0.8, 0.8, 40_001)

    @jax.jit
    def risk(temperature, waves):
        def loss(z):
            score = z @ slope
            return jnp.where(waves, jnp.sin(3 * score) - (score / 4) ** 2, score)

        ball = {"radius": 0.8, "order": np.inf, "temperature": temperature, **BOX}
        return dro.adversarial_risk(loss, KEY, X, **ball)

    terms = slope[:, None] * np.clip(X[..., None] + moves, -1, 1)
    for temperature in (1e-3, 0.03, 0.3):
        exact = temperature * special.logsumexp(terms / temperature, -1, b=1 / len(moves))
        premium = exact.sum(1).mean() - np.mean(X @ slope)
        assert_allclose(risk(temperature, False) - np.mean(X @ slope), premium, rtol=0.01)
    scores = np.linspace(terms[..., 0].sum(1), terms[..., -1].sum(1), 4001)
    highest = np.max(np.sin(3 * scores) - (scores / 4) ** 2, 0).mean()
    assert_allclose(risk(0.0, True), highest, rtol=0.1)


def test_boosted_stumps_behind_a_callback():
    stumps = problems.stumps()
    ball = {"radius": 0.5, "order": np.inf, "temperature": 0.0}
    value = jax.jit(lambda x: dro.adversarial_risk(stumps.loss, KEY, x, **ball))(stumps.x)
    premium = value - stumps.model.predict(stumps.x).mean()
    assert_allclose(premium, stumps.premium(np.inf, 0.5), rtol=0.01)


@pytest.mark.parametrize(("order", "radii"), [(2, (0.3, 1.0)), (np.inf, (0.05, 0.2))])
def test_a_network_is_hurt_as_much_as_by_targeted_attacks(order, radii):
    layers, images, labels = problems.digits_network(32)
    loss, box = functools.partial(problems.digits_loss, layers), {"lower": 0.0, "upper": 1.0}
    ball = {"order": order, "temperature": 0.0, **box}
    risk = jax.jit(lambda r: dro.adversarial_risk(loss, KEY, images, labels, radius=r, **ball))
    for radius in radii:
        attacked = problems.digits_attack(layers, images, labels, radius, order, **box).mean()
        assert risk(radius) >= 0.999 * attacked
