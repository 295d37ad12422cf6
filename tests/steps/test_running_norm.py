"""The running norm follows the gradients' scale down, and still lets an unused matrix stop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dro_optax as dro
from tests.steps.helpers import normal, stream

STEPS = np.arange(600)
NOISE = normal(len(STEPS), 8, 12)
RULES = {
    "drosd": dro.drosd(0.02),
    "joint": dro.drosd(0.02, joint=True),
    "no cap": dro.scale_by_running_norm(momentum=0.9, nesterov=True),
}
each_rule = pytest.mark.parametrize("name", RULES)


@functools.partial(jax.jit, static_argnums=0)
def lengths(name, scales):
    return stream(RULES[name], scales[:, None, None] * NOISE).length


@each_rule
@pytest.mark.parametrize(
    "scales",
    [
        pytest.param(np.where(STEPS == 0, 100, 1.0), id="first gradient 100"),
        pytest.param(np.where(STEPS == 0, 1e4, 1.0), id="first gradient 1e4"),
        pytest.param(np.where(STEPS < 30, 1e4, 1.0), id="thirty large gradients"),
        pytest.param(np.where(STEPS < 200, 1.0, 1e-6), id="fall in scale"),
        pytest.param(0.95**STEPS, id="steady convergence"),
    ],
)
def test_smaller_gradients_do_not_shorten_the_steps(name, scales):
    found = lengths(name, scales)
    assert found[10:].min() > 0.5
    assert found[-200:].mean() > 0.8


@each_rule
@pytest.mark.parametrize("before", [0.0, 1e4], ids=["frozen from the start", "frozen for a while"])
def test_an_unfrozen_matrix_takes_ordinary_steps_at_once(name, before):
    found = lengths(name, np.select([STEPS < 100, STEPS < 400], [before, 0.0], 1.0))[400:]
    assert 0.7 < found.min() <= found.max() < 2


@each_rule
def test_an_idle_expert_stops(name):
    found = lengths(name, 1.0 * (STEPS < 200))
    assert found[260:].max() < 0.006


def test_each_expert_of_a_stack_is_idle_or_not_by_itself():
    scales = np.where(STEPS[:, None] < 200, 1.0, [[0.0, 1e-6]]).astype(np.float32)
    idle, quiet = stream(RULES["drosd"], scales[..., None, None] * NOISE[:, None]).length[260]
    assert idle < 0.006
    assert quiet > 0.8


def test_with_no_cap_a_dip_does_not_lengthen_the_next_steps():
    """The norm of one number is often near zero."""
    found = stream(dro.scale_by_running_norm(), NOISE[:, 0, 0]).length
    assert found.max() < 6


@functools.partial(jax.jit, static_argnums=0)
def regression_losses(tx, offset, gain):
    """A ReLU network's final loss for three seeds."""
    sides = 12, 48, 48, 48, 1

    def loss(layers, x):
        y = jnp.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3] + offset
        for index, layer in enumerate(layers):
            x = (jax.nn.relu(x) if index else x) @ layer["kernel"] + layer["bias"][None]
        return jnp.mean((x - y) ** 2)

    def step(carry, x):
        updates, state = tx.update(jax.grad(loss)(carry[0], x), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    def train(problem):
        kernels, x = problem
        layers = [{"kernel": gain * k / len(k) ** 0.5, "bias": 0 * k[0]} for k in kernels]
        (layers, _), _ = jax.lax.scan(step, (layers, tx.init(layers)), x)
        return loss(layers, x[:8].reshape(-1, sides[0]))

    kernels = [normal(3, *sides[index : index + 2], seed=index) for index in range(4)]
    return jax.lax.map(train, (kernels, normal(3, 600, 128, sides[0], seed=4)))


RATE = optax.linear_schedule(0.02, 0.0, 600)
PEERS = dro.drosd(RATE), optax.contrib.muon(RATE, beta=0.9)


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize(("offset", "gain"), [(100.0, 1.0), (0.0, 3.0)], ids=["targets", "weights"])
def test_a_badly_scaled_regression_ends_as_low_as_with_muon(offset, gain):
    ours, muons = (regression_losses(tx, offset, gain) for tx in PEERS)
    assert ours.mean() <= muons.mean() + 2 * np.hypot(ours.std(ddof=1), muons.std(ddof=1)) / 3**0.5
