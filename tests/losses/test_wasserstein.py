"""The Wasserstein risk against convex programs, closed forms, enumeration and attacks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import dro_optax as dro
from references import transport
from references import transport_problems as problems
from references.transport_problems import BOX, MINIMUM, OPEN, PROBLEMS, WIDTH, X
from tests.steps.helpers import float64_mode

pytestmark = pytest.mark.usefixtures("optimized")
RNG = np.random.default_rng(0)


@functools.partial(jax.jit, static_argnames="order")
def _with_gradients(pieces, x, radius, **ball):
    def value(slopes, x, radius):
        return dro.wasserstein_risk(pieces._replace(slopes=slopes).loss, x, radius=radius, **ball)

    return jax.value_and_grad(value, (0, 1, 2))(pieces.slopes, x, radius)


def with_gradients(pieces, x=X, *, p, radius, scale=1.0, **ball):
    numbers = {"p": float(p), "radius": float(radius), "scale": scale * np.ones(WIDTH)}
    return _with_gradients(pieces, x, **numbers, **ball)


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("order", [1, 2, np.inf])
def test_piecewise_linear_losses_with_and_without_a_box(order, p, name):
    pieces = PROBLEMS[name]
    tolerance = {problems.MAXIMUM: 1e-3, MINIMUM: 0.02, problems.SEPARABLE: 5e-3}[pieces.kind]
    for ball in problems.balls(name, p, order, radii=(0.05, 0.7)):
        assert -1e-3 < pieces.shortfall(with_gradients(pieces, **ball)[0], **ball) < tolerance, ball


@pytest.mark.parametrize(("p", "order"), [(1, 1), (2, 2), (2, np.inf)])
def test_gradients_in_the_loss_the_rows_and_the_radius_when_the_box_binds(p, order):
    pieces, ball = PROBLEMS["maximum of six"], {"p": p, "order": order, **BOX}
    _, gradients = with_gradients(pieces, radius=0.8, **ball)
    changes = RNG.normal(size=pieces.slopes.shape), RNG.normal(size=X.shape) * (1 - X**2), 1.0
    if order == np.inf:  # where a move ends just on a face, the gradient in x is approximate
        changes = changes[0], 0 * X, 1.0

    def exact(step):
        slopes, x, radius = (a + step * b for a, b in zip((pieces.slopes, X, 0.8), changes))  # noqa: B905
        return transport.max_affine(slopes, pieces.offsets, x, radius=radius, **ball)

    found = sum(np.sum(a * b) for a, b in zip(gradients, changes, strict=True))
    assert_allclose(found, (exact(1e-3) - exact(-1e-3)) / 2e-3, rtol=0.01)


@pytest.mark.parametrize("order", [1, 2, np.inf])
def test_a_scale_is_a_change_of_units_and_zero_freezes(order):
    pieces, scale = PROBLEMS["maximum of six"], np.append([0, 0], np.geomspace(0.1, 10, WIDTH - 2))
    value, _ = with_gradients(pieces, p=2, radius=0.5, order=order, scale=scale, **BOX)
    # In units of the scale, a frozen feature is one whose box is a point.
    units = np.where(scale > 0, scale, 1e-4)
    box = {name: bound / units for name, bound in BOX.items()}
    expected = transport.max_affine(
        pieces.slopes * units, pieces.offsets, X / units, p=2, radius=0.5, order=order, **box
    )
    assert_allclose(value, expected, rtol=5e-4)


def test_zero_parameters_give_the_plain_loss_and_a_finite_gradient():
    pieces = PROBLEMS["maximum of six"]._replace(slopes=np.zeros((problems.PIECES, WIDTH)))
    value, gradients = with_gradients(pieces, p=1, radius=2, order=2, **OPEN)
    assert_allclose(value, pieces.offsets.max(), rtol=1e-6)
    assert_allclose(gradients[0].sum(0), X.mean(0), atol=1e-6)


def test_a_traced_row_outside_the_box_or_a_negative_scale_gives_nan():
    ball = {"p": 2, "radius": 0.1, "order": 2, **BOX}
    for value, gradients in (
        with_gradients(PROBLEMS["linear"], 1.1 * X, **ball),
        with_gradients(PROBLEMS["linear"], scale=-1.0, **ball),
    ):
        assert np.isnan(value)
        assert np.isnan(gradients[0]).any()
    with pytest.raises(ValueError, match="lies outside"):
        dro.wasserstein_risk(PROBLEMS["linear"].loss, 1.1 * X, **ball)


@pytest.mark.quick
def test_the_worst_case_of_a_linear_loss_in_a_box_and_when_not_to_believe_it():
    slope = np.geomspace(1, 0.01, 20)

    @jax.jit
    def examine(origin, radius):
        x, loss = jnp.full((1, 20), origin), lambda z: (z - origin) @ slope
        return dro.wasserstein_worst_case(loss, x, radius=radius, upper=origin + 1)

    factor = optimize.brentq(lambda f: np.linalg.norm(np.minimum(f * slope, 1)) - 4, 0, 100)
    worst = examine(0.0, 4.0)
    assert_allclose(worst.value, np.minimum(factor * slope, 1) @ slope, rtol=1e-4)
    assert_allclose(np.sum(worst.weights * (worst.samples @ slope)), worst.value, rtol=1e-4)
    assert_allclose(np.sum(worst.weights * np.sum(worst.samples**2, -1)), 16, rtol=1e-4)
    assert worst.reliable
    assert not examine(1e7, 0.01).reliable


def test_a_newsvendor_with_thirty_products():
    x = RNG.normal(size=(50, 30))

    def dual(price):
        terms = np.maximum(4 * (x - 0.84) + 4 / price, 0.84 - x + 0.25 / price)
        return 25 * price + terms.sum(1).mean()

    def loss(z):
        return jnp.maximum(4 * (z - 0.84), 0.84 - z).sum(1)

    exact = optimize.minimize_scalar(dual, bounds=(0.1, 10)).fun
    value = jax.jit(lambda x: dro.wasserstein_risk(loss, x, radius=5.0))(x)
    assert_allclose(value - loss(x).mean(), exact - loss(x).mean(), rtol=5e-3)


@pytest.mark.parametrize("order", [1, np.inf])
def test_a_one_column_linear_map_is_priced_by_the_dual_norm(order):
    theta, scale = RNG.normal(size=(WIDTH, 1)), np.linspace(0, 2, WIDTH)

    def found(theta):
        ball = {"radius": 0.3, "order": order, "scale": scale}
        return dro.wasserstein_risk(lambda scores: (scores - 1) ** 2, X, linear=theta, **ball)

    def exact(theta):
        slope = jnp.linalg.norm(scale * theta[:, 0], 1 if order == np.inf else np.inf)
        return (jnp.sqrt(jnp.mean((X @ theta - 1) ** 2)) + 0.3 * slope) ** 2

    for a, b in zip(*(jax.jit(jax.value_and_grad(f))(theta) for f in (found, exact)), strict=True):
        assert_allclose(a, b, atol=2e-3 * np.abs(b).max())


def test_a_linear_map_to_a_few_scores_is_searched_in_their_space():
    pieces, scale = PROBLEMS["maximum of six"], np.append(0, np.geomspace(0.3, 3, WIDTH - 1))
    pieces = pieces._replace(slopes=pieces.slopes[[0, 1, 2] * 2], offsets=np.tile([0, 1, -1], 2))

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1, 2))
    def found(slopes, x, radius, scale):
        def loss(scores):
            return jnp.max(scores + pieces.offsets[None, :3], 1)

        return dro.wasserstein_risk(loss, x, radius=radius, scale=scale, linear=slopes.T)

    value, (slopes, *others) = found(pieces.slopes[:3], X, 0.7, scale)
    ball = {"p": 2, "radius": 0.7, "order": 2, "scale": scale, **OPEN}
    expected, gradients = with_gradients(pieces, **ball)
    assert_allclose(value, expected, rtol=1e-4)
    assert_allclose(slopes, gradients[0][:3] + gradients[0][3:], atol=5e-3)
    for ours, theirs in zip(others, gradients[1:], strict=True):
        assert_allclose(ours, theirs, atol=5e-3)
    at_zero = found(np.zeros((3, WIDTH)), X, 0.7, scale)
    assert at_zero[0] == pytest.approx(1)
    assert np.isfinite(at_zero[1][0]).all()
    assert np.isnan(found(pieces.slopes[:3], X, 0.7, -scale)[0])


@jax.jit
def _event_probability(normal, p):
    loss, x = lambda z: z @ normal > 1, np.zeros((1, 20))
    return dro.wasserstein_risk(loss, x, p=p, radius=0.1, scale=1.0 * (normal != 0))


@pytest.mark.parametrize("p", [1.0, 2.0])
@pytest.mark.parametrize("normal", [np.arange(20) < 7, RNG.normal(size=20), 0.8 ** np.arange(20)])
def test_an_event_which_has_no_gradient(normal, p):
    assert_allclose(_event_probability(normal / np.linalg.norm(normal), p), 0.1**p, rtol=0.02)


def test_boosted_stumps_behind_a_callback():
    stumps = problems.stumps()
    examine = jax.jit(lambda r: dro.wasserstein_worst_case(stumps.loss, stumps.x, radius=r))
    for radius in (0.05, 1.0):
        worst = examine(radius)
        premium = worst.value - stumps.model.predict(stumps.x).mean()
        assert_allclose(premium, stumps.premium(2, radius), rtol=0.02)
        assert worst.reliable


def test_a_network_is_hurt_as_much_as_by_a_plan_of_targeted_attacks():
    layers, images, labels = problems.digits_network(32)
    loss, box = functools.partial(problems.digits_loss, layers), {"lower": 0.0, "upper": 1.0}
    attacked = problems.digits_transport(layers, images, labels, **box)
    risk = jax.jit(lambda p, r: dro.wasserstein_risk(loss, images, labels, p=p, radius=r, **box))
    for p, radius in [(1.0, 0.2), (2.0, 0.2), (2.0, 1.0)]:
        assert risk(p, radius) >= attacked(p, radius)


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="order must be"):
        dro.Wasserstein(radius=1, order=3)
    with pytest.raises(ValueError, match="scale must be at least 0"):
        dro.Wasserstein(radius=1, scale={"a": [1, -1]})
    with pytest.raises(ValueError, match="scale does not fit"):
        dro.wasserstein_risk(PROBLEMS["linear"].loss, X, radius=1, scale=[1, 2])


@pytest.mark.parametrize(
    "loss", [lambda z: jnp.sin(z).sum(1), lambda z: z.sum(1) > 1], ids=["smooth", "event"]
)
def test_restarts_keep_float32_with_no_promotion_or_leak(loss):
    def examine(x):
        ball = {"radius": 0.1, "order": np.inf, "temperature": 0.1, "chunk_size": 400, **BOX}
        attacked = dro.adversarial_worst_case(loss, jax.random.key(0), x, **ball)
        return attacked[:-1], dro.wasserstein_worst_case(loss, x, multiplier=1, order=1, **BOX)[:-1]

    with float64_mode(), jax.numpy_dtype_promotion("strict"), jax.checking_leaks():
        results = jax.eval_shape(examine, np.float32(X))
    assert {leaf.dtype for leaf in jax.tree.leaves(results)} == {np.dtype(np.float32)}
