"""State that commit 9adeeab wrote with Orbax carries over, whatever is now read differently."""

import chex
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import dro_optax as dro
from tests.steps.helpers import polar64, run
from tests.steps.released_runs import FOLDER, STEPS, gradient, nnx_optimizer, runs

RUNS = runs()


def restore(name, target=None):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(FOLDER / name, target)


@pytest.fixture(scope="module")
def saved():
    return restore("changed")


def momentum(params, steps=STEPS):
    weights = 0.9 ** np.arange(steps)[::-1]
    history = [gradient(params, step) for step in range(steps)]
    return jax.tree.map(lambda *x: np.average(x, 0, weights), *history)


@pytest.mark.quick
def test_state_that_needs_no_migration_restores_as_it_is():
    fresh = {name: RUNS[name][0].init(RUNS[name][1]) for name in ("unchanged", "injected")}
    restored = restore("unchanged", jax.device_get(fresh))
    assert optax.tree.get(restored["injected"], "robust_count") == STEPS
    chex.assert_trees_all_equal(dro.migrate_state(restore("unchanged"), fresh), restored)


@pytest.mark.parametrize("name", ["drosd", "wrapped", "no momentum", "rule", "equinox"])
def test_every_run_migrates_to_the_fresh_structure(saved, name):
    tx, params = RUNS[name]
    state = dro.migrate_state(saved[name], tx.init(params))
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))
    assert optax.tree.get(state, "robust_count") == STEPS
    expected = dict(jax.tree.leaves_with_path(momentum(params)))
    for field, bias in (("gradient_average", 1), ("mu", 1 - 0.9**STEPS)):
        for path, x in jax.tree.leaves_with_path(optax.tree.get(state, field)):
            had_none = name == "no momentum" and path[0].key == "output"
            np.testing.assert_allclose(x, 0 if had_none else bias * expected[path], atol=1e-5)


@pytest.mark.quick
def test_the_next_step_is_that_of_an_unbroken_run(saved):
    tx, params = RUNS["drosd"]
    history = [gradient(params, step) for step in range(STEPS + 1)]
    state = dro.migrate_state(saved["drosd"], tx.init(params))
    (updates, _), (unbroken, _) = tx.update(history[-1], state), run(tx, *history)
    for layer, name in (("experts", "kernel"), ("conv2_d", "w"), ("pre_logits", "kernel")):
        ours, other = updates[layer][name], unbroken[layer][name]
        shape = (-1, 4, 6) if layer == "experts" else (-1, 6)
        factors = (polar64(x.reshape(shape))[0] for x in (ours, other))
        np.testing.assert_allclose(*factors, atol=2e-2)
        assert np.linalg.norm(ours) == pytest.approx(np.linalg.norm(other), rel=0.25)
    chex.assert_trees_all_close(updates["dense"], unbroken["dense"], atol=1e-3)


@pytest.mark.parametrize("name", ["drosd", "no momentum"])
def test_a_leaf_that_moves_to_adam_takes_steps_of_adams_size(saved, name):
    tx, params = RUNS[name]
    state = dro.migrate_state(saved[name], tx.init(params))
    update = jax.jit(tx.update)(gradient(params, STEPS), state)[0]["output"]["kernel"]
    assert 0.2 < -update.mean() / 0.02 < 1 or name == "no momentum"
    assert 0.1 < np.abs(update).max() / 0.02 < 1.5


def test_nnx_optimizer(saved):
    model, optimizer = nnx_optimizer()
    nnx.update(optimizer, dro.migrate_state(saved["nnx"], nnx.state(optimizer)))
    mu = optimizer.opt_state.inner_states["adam"].inner_state[0][0].mu["output"]["kernel"]
    expected = momentum(nnx.to_pure_dict(nnx.state(model)))["output"]["kernel"]
    np.testing.assert_allclose(mu[...], (1 - 0.9**STEPS) * expected, atol=1e-5)
    optimizer.update(model, gradient(nnx.state(model), STEPS))
    assert optimizer.step[...] == STEPS + 1


def test_the_result_has_the_sharding_and_types_of_the_fresh_state(saved):
    mesh = jax.make_mesh((2,), ("model",), axis_types=(AxisType.Auto,))
    params = jax.tree.map(
        lambda x: jax.device_put(x, NamedSharding(mesh, P(*[None] * (x.ndim - 1), "model"))),
        RUNS["drosd"][1],
    )
    tx = dro.drosd(0.02, momentum_dtype="bfloat16", norm=dro.Frobenius())
    state = dro.migrate_state(jax.device_put(saved["drosd"], jax.devices()[5]), tx.init(params))
    average = optax.tree.get(state, "gradient_average")["experts"]["kernel"]
    assert (average.sharding, average.dtype) == (params["experts"]["kernel"].sharding, "bfloat16")
    jax.jit(tx.update).lower(params, state)  # It raises if their devices disagree.


def test_a_new_split_asks_for_migration_and_then_runs():
    old, params = dro.drosd(0.02), RUNS["unchanged"][1]
    new = dro.drosd(0.02, layout=dro.Layout({"kernel": dro.MatrixAxes(0, 1, split=2)}))
    grads = gradient(params, 0)
    _, state = run(old, grads)
    with pytest.raises(ValueError, match=r"'kernel'.*migrate_state"):
        new.update(grads, state)
    updates, _ = new.update(grads, dro.migrate_state(state, new.init(params)))
    chex.assert_trees_all_close(updates, run(new, grads, grads)[0], atol=1e-6)


def test_whitening_can_be_switched_on_and_off(saved):
    plain, params = RUNS["drosd"]
    whitened = dro.drosd(0.02, whitening=dro.Kronecker())
    state = dro.migrate_state(saved["drosd"], whitened.init(params))
    expected = dro.migrate_state(saved["drosd"], plain.init(params))
    chex.assert_trees_all_equal(dro.migrate_state(state, plain.init(params)), expected)
    grads = gradient(params, STEPS)
    update = jax.jit(whitened.update)(grads, state)[0]["dense"]["kernel"]
    assert np.vdot(update, momentum(params, STEPS + 1)["dense"]["kernel"]) < 0
    assert 0.2 < np.linalg.norm(update) / (0.02 * np.sqrt(6)) < 1.1  # Of a full step.


def test_the_first_matrix_of_a_step_that_had_none():
    params = RUNS["unchanged"][1]
    _, state = run(dro.drosd(0.02, layout=dro.Layout({"kernel": None})), gradient(params, 0))
    state = dro.migrate_state(state, dro.drosd(0.02).init(params))
    average = optax.tree.get(state, "gradient_average")["kernel"]
    np.testing.assert_allclose(average, gradient(params, 0)["kernel"], rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p | {"extra": np.zeros((4, 4))}, "lacks .*extra"),
        (lambda p: p | {"output": {}}, "no place for .*output"),
        (lambda p: p | {"output": {"kernel": np.zeros((4, 5))}}, r"was \(4, 6\) and is \(4, 5\)"),
    ],
)
def test_another_models_state_is_refused(saved, change, message):
    tx, params = RUNS["drosd"]
    with pytest.raises(ValueError, match=message):
        dro.migrate_state(saved["drosd"], tx.init(change(params)))
