"""The options that Muon's users bring, and the trees that they pass."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dro_optax as dro
from tests.steps.helpers import EXACT, noise_like, normal, polar64, run

PARAMS = {"kernel": normal(3, 12), "bias": normal(12)}
WARM_UP = optax.linear_schedule(0.5, 0.95, 3)


@pytest.mark.parametrize("shape", [(3, 12), (12, 3)])
def test_consistent_rms_is_the_root_mean_square_of_a_full_step(shape):
    gradient = normal(*shape)
    tx = optax.inject_hyperparams(dro.drosd)(0.5, consistent_rms=0.2, norm=EXACT)
    update, _ = run(tx, gradient)
    np.testing.assert_allclose(update, -0.1 * np.sqrt(12) * polar64(gradient)[0], atol=1e-6)
    assert np.sqrt(np.mean(update**2)) == pytest.approx(0.1, rel=1e-5)


def test_adam_eps():
    bias = {"bias": PARAMS["bias"]}
    expected, _ = run(optax.adamw(0.02, eps=0.5, weight_decay=0, nesterov=True), bias)
    chex.assert_trees_all_close(run(dro.drosd(0.02, adam_eps=0.5), bias)[0], expected)


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize(
    "schedule",
    [WARM_UP, optax.linear_schedule(0.0, 0.9, 2), optax.linear_schedule(0.9, 0.0, 2)],
    ids=["warm-up", "from zero", "to zero"],
)
def test_a_momentum_schedule_is_debiased(schedule, nesterov):
    tx = dro.scale_by_wasserstein(momentum=schedule, nesterov=nesterov, norm=dro.Frobenius())
    state, total, mass = tx.init(np.zeros((3, 4))), 0.0, 0.0
    for count, gradient in enumerate(normal(5, 3, 4)):
        beta = float(schedule(count))
        total, mass = beta * total + (1 - beta) * gradient, beta * mass + 1 - beta
        ahead = (beta * total + (1 - beta) * gradient) / (beta * mass + 1 - beta)
        update, state = tx.update(gradient, state)
        np.testing.assert_allclose(update, ahead if nesterov else total / mass, atol=2e-6)


@pytest.mark.parametrize("count", [0, 50, 5000, 10**6])
def test_a_run_can_change_to_a_momentum_schedule_at_any_step(count):
    steady, scheduled = (dro.drosd(0.02, momentum=x) for x in (0.9999, lambda _: 0.9999))
    state = optax.tree.set(run(steady, PARAMS)[1], robust_count=jnp.int32(count))
    gradient = noise_like(PARAMS, 1)
    chex.assert_trees_all_close(
        scheduled.update(gradient, state), steady.update(gradient, state), rtol=1e-3, atol=1e-6
    )


@pytest.mark.parametrize(
    "option",
    [
        {"learning_rate": np.full(12, 0.02)},
        {"learning_rate": lambda count: jnp.full(2, 0.02)},
        {"learning_rate": "0.02"},
        {"learning_rate": None},
        {"adam_learning_rate": [0.1, 0.2]},
        {"momentum": (0.9, 0.99)},
        {"momentum": lambda count: (0.9, 0.99)},
        {"radius": np.ones(3)},
        {"weight_decay": {"kernel": 0.1}},
        {"adam_weight_decay": np.ones(12)},
        {"consistent_rms": np.ones(2)},
        {"consistent_rms": 0.0},
        {"adam_eps": (1e-8, 0.0)},
        {"adam_betas": 0.9},
        {"adam_betas": (0.9,)},
        {"adam_betas": (0.9, 0.999, 1e-8)},
        {"nesterov": "False"},
        {"joint": [True]},
        {"weight_decay_mask": {"kernel": True}},
        {"weight_decay_mask": PARAMS},
        {"weight_decay_mask": "kernel"},
        {"layout": {"kernel": None}},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_of_the_wrong_shape_names_itself(option):
    with pytest.raises((TypeError, ValueError), match=rf"\b{next(iter(option))} must"):
        run(dro.drosd(**{"learning_rate": 0.02} | option), PARAMS)


def test_a_traced_option_of_the_wrong_shape_names_itself():
    with pytest.raises(ValueError, match="radius must be one number"):
        optax.inject_hyperparams(dro.drosd)(0.02, radius=jnp.ones(3)).init(PARAMS)
    with pytest.raises(ValueError, match="momentum must be one number"):
        jax.eval_shape(lambda x: dro.drosd(0.02, momentum=x).init(PARAMS), jnp.ones(3))


@pytest.mark.parametrize(
    "tx",
    [
        dro.drosd(0.02),
        dro.drosd(0.02, weight_decay=0.1, adam_weight_decay=0.1),
        dro.drosd(0.02, weight_decay=0.1, weight_decay_mask=lambda x: jax.tree.map(jnp.ndim, x)),
        dro.scale_by_running_norm(),
        dro.certified_descent(),
    ],
)
def test_update_takes_a_whole_equinox_model(tx):
    model = eqx.nn.MLP(3, 3, 3, 1, key=jax.random.key(0))
    arrays, rest = eqx.partition(model, eqx.is_array)

    def loss(model):
        return jnp.sum(model(jnp.ones(3)) ** 2)

    value, grads = eqx.filter_value_and_grad(loss)(model)
    state = tx.init(arrays)
    whole = tx.update(grads, state, model, value=value, value_fn=loss)
    part = tx.update(
        grads, state, arrays, value=value, value_fn=lambda x: loss(eqx.combine(x, rest))
    )
    chex.assert_trees_all_equal(whole, part)


@pytest.mark.parametrize("tx", [dro.drosd(0.02), dro.scale_by_running_norm()])
def test_init_names_a_leaf_that_is_no_parameter(tx):
    for model, leaf in (
        (eqx.nn.MLP(3, 3, 3, 1, key=jax.random.key(0)), "activation"),
        ([PARAMS, eqx.nn.Dropout()], "1/inference"),
        (nnx.state(nnx.Dropout(0.5, rngs=nnx.Rngs(0))), "key"),
    ):
        with pytest.raises(TypeError, match=f"{leaf}' is not an array"):
            tx.init(model)


@pytest.mark.parametrize(
    "labels",
    [
        {"a": "x", "b": "y", "c": "z"},
        {"a": "y", "b": "x", "c": "z"},
        {"a": {"kernel": "x", "bias": "z"}, "b": "y", "c": "x"},
    ],
)
def test_step_info_merges_two_drosds_under_prefix_labels(labels):
    params = {"a": PARAMS, "b": noise_like(PARAMS, 1), "c": {"bias": PARAMS["bias"]}}
    tx = optax.multi_transform({label: dro.drosd(0.02, norm=EXACT) for label in "xyz"}, labels)
    norms = dro.step_info(run(tx, params)[1]).norm
    for name in "ab":
        expected = pytest.approx(polar64(params[name]["kernel"])[1], rel=1e-5)
        assert norms[name] == {"kernel": expected, "bias": None}
    assert not jax.tree.leaves(norms["c"])


def test_step_info_without_matrices():
    assert not jax.tree.leaves(dro.step_info(dro.drosd(0.02).init({"bias": np.ones(2)})))
