import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize

import dro_optax as dro
from tests.steps.helpers import EXACT, normal, polar64

X, TARGETS = normal(40, 5), normal(40, 3, seed=1)
LABELS = np.argmax(X[:, :3] + 2 * TARGETS, axis=1)
START = np.zeros((5, 3), np.float32)


def regression(w):
    return jnp.sum((X @ w - TARGETS - X[:, :3]) ** 2) / 80


def logistic(w):
    return optax.softmax_cross_entropy_with_integer_labels(X @ w, LABELS).mean()


# Both Hessians are at most (XᵀX/n) ⊗ I, and ‖A·D‖_nuclear ≤ ‖A‖_nuclear·‖D‖_operator.
SMOOTHNESS = np.trace(X.T @ X) / 40
each_loss = pytest.mark.parametrize("loss", [regression, logistic])


@functools.partial(jax.jit, static_argnames=("loss", "steps", "norm"))
def descend(loss, steps=60, scale=1.0, radius=0.0, errors=None, norm=dro.Nuclear()):
    """The iterates before each step and after the last, and the state after each."""
    tx = dro.certified_descent(radius, norm=norm)

    def scaled(w):
        return scale * loss(w)

    def step(carry, error):
        w, state = carry
        value, grad = jax.value_and_grad(scaled)(w)
        grad += 0 if error is None else error
        update, state = tx.update(grad, state, w, value=value, value_fn=scaled)
        return (w + update, state), (w + update, state)

    iterates, states = jax.lax.scan(step, (START, tx.init(START)), errors, steps)[1]
    return jnp.concatenate([START[None], iterates]), states


def least_value(loss):
    flat = jax.jit(jax.value_and_grad(lambda w: loss(w.reshape(5, 3))))
    return optimize.minimize(
        lambda w: jax.tree.map(np.float64, flat(w)), START.ravel(), jac=True
    ).fun


def gradient_norms(loss, iterates):
    gradients = jax.vmap(jax.grad(loss))(iterates.reshape(-1, 5, 3))
    return polar64(gradients)[1].reshape(iterates.shape[:-2])


@each_loss
def test_descends_monotonically_to_the_optimum(loss):
    iterates, states = descend(loss)
    values = jax.vmap(loss)(iterates)
    assert np.diff(values).max() <= 2e-7
    assert values[-1] == pytest.approx(least_value(loss), rel=1e-5)
    assert states.loss_evaluations[:15].mean() < 3


@each_loss
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_scale_of_the_loss_does_not_matter(loss, scale):
    np.testing.assert_allclose(descend(loss, scale=scale)[0], descend(loss)[0], atol=2e-3)
    np.testing.assert_allclose(descend(loss, scale=scale)[0][:6], descend(loss)[0][:6], atol=1e-4)


@each_loss
@pytest.mark.parametrize("radius", [0.0, 0.05])
def test_every_step_keeps_the_guarantee(loss, radius):
    iterates, states = descend(loss, radius=radius)
    moved = np.asarray(states.certified_decrease) > 0
    assert moved[:3].all()
    # The approximate factor gives between 0.95 and 1.05 of the true norm, at a length up to 1.05.
    slopes = np.maximum(0.95 / 1.05 * gradient_norms(loss, iterates[:-1]) - radius, 0)
    decreases = -np.diff(jax.vmap(loss)(iterates))
    assert np.all(decreases >= states.certified_decrease - 3e-7)
    assert np.all((decreases >= slopes**2 / (4 * states.found_smoothness) - 3e-7)[moved])
    # It rests only where the promised fall is within the loss's rounding.
    rounding = 8 * np.finfo(np.float32).eps * loss(iterates[-1])
    assert np.all(slopes[~moved] ** 2 / (8 * SMOOTHNESS) <= rounding)
    assert states.found_smoothness[moved].max() <= 2 * SMOOTHNESS


@each_loss
def test_convergence_bound_over_noisy_runs(loss):
    """mean ‖∇f‖² ≤ 8LΔ/T + 8C² at every T, with errors of norm C and the largest L found."""
    radius, errors = 0.03, normal(100, 60, 5, 3)
    errors *= (radius / polar64(errors)[1][..., None, None]).astype(np.float32)
    iterates, states = jax.vmap(lambda e: descend(loss, radius=radius, errors=e, norm=EXACT))(
        errors
    )
    steps = np.arange(1, 61)
    means = np.cumsum(gradient_norms(loss, iterates[:, :-1]) ** 2, 1) / steps
    found = np.maximum.accumulate(np.asarray(states.found_smoothness), 1)
    assert found.max() <= 2 * SMOOTHNESS
    assert np.all(
        means <= 8 * found * float(loss(START) - least_value(loss)) / steps + 8 * radius**2
    )


@each_loss
def test_stops_where_the_gradient_reaches_the_radius(loss):
    iterates, states = descend(loss, radius=0.2, norm=EXACT)
    assert 0.15 < gradient_norms(loss, iterates[-1:])[0] < 0.2 + 2e-3
    np.testing.assert_array_equal(iterates[-1], iterates[-10])
    assert dro.step_info(states).length[-1] == states.certified_decrease[-1] == 0


def test_an_uphill_gradient_is_refused_and_forgotten():
    errors = np.zeros((60, 5, 3), np.float32)
    errors[1] = -100 * jax.grad(regression)(descend(regression)[0][1])
    iterates, _ = descend(regression, errors=errors)
    np.testing.assert_array_equal(iterates[2], iterates[1])
    np.testing.assert_allclose(iterates[2:6], descend(regression)[0][1:5], atol=1e-5)


def test_keywords_reach_the_loss_and_a_nan_shows():
    def loss(w, target):
        return jnp.sum((w - target) ** 2)

    tx, w = dro.certified_descent(), jnp.zeros(2)
    call = functools.partial(tx.update, -2 * jnp.ones(2), tx.init(w), w, value_fn=loss, grad=w)
    assert loss(call(value=2.0, target=1.0)[0], 1.0) < 1.5
    assert np.isnan(call(value=np.nan, target=1.0)[0]).all()
    with pytest.raises(ValueError, match="value_fn"):
        tx.update(w, tx.init(w), w)


def lasso(w):
    return regression(w) + 0.3 * jnp.abs(w).sum()


def absolute_error(w):
    return jnp.abs(X @ w - TARGETS).mean()


def exact_fit(w):
    return jnp.sum((X @ w - X[:, :3] * 100) ** 2)


@pytest.mark.parametrize("scale", [1.0, 1e4])
@pytest.mark.parametrize("loss", [lasso, absolute_error])
def test_a_kink_is_told_from_convergence(loss, scale):
    _, states = descend(loss, 300, scale=scale)
    assert np.all(states.status[-20:] == dro.DescentStatus.STUCK)
    np.testing.assert_array_equal(
        states.status == dro.DescentStatus.DESCENDING, states.certified_decrease > 0
    )


@pytest.mark.parametrize("scale", [1.0, 1e4])
@pytest.mark.parametrize("loss", [regression, logistic, exact_fit])
def test_a_smooth_loss_is_never_stuck(loss, scale):
    status = descend(loss, 300, scale=scale)[1].status
    assert dro.DescentStatus.STUCK not in status
    assert status[-1] in (dro.DescentStatus.AT_ROUNDING, dro.DescentStatus.WITHIN_RADIUS)


def test_each_status_from_a_wrapped_state():
    def status(gradient, value=2.0, radius=0.0):
        tx, w = optax.chain(optax.identity(), dro.certified_descent(radius)), jnp.zeros(2)
        extra = {"value": value, "value_fn": lambda w: jnp.sum((w - 1) ** 2)}
        _, state = tx.update(jnp.full(2, gradient), tx.init(w), w, **extra)
        return optax.tree.get(state, "CertifiedState").status.name

    assert status(-2.0) == "DESCENDING"
    assert status(-2.0, radius=5.0) == status(0.0) == "WITHIN_RADIUS"
    assert status(2.0) == "STUCK"
    assert status(np.nan) == status(-2.0, value=np.inf) == "NOT_FINITE"
