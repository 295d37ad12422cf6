"""Every transformation, through everything that Optax and Flax do to one."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import dro_optax as dro
from tests.steps.helpers import noise_like

# A factory and its options.
TRANSFORMATIONS = {
    "wasserstein": (dro.scale_by_wasserstein, {"p": 2, "kappa": 3.0}),
    "shrinkage": (
        dro.scale_by_shrinkage,
        {"radius": dro.MicrobatchNoise(0.5), "smoothness": 2.0, "momentum": 0.5, "joint": True},
    ),
    "running norm": (
        dro.scale_by_running_norm,
        {"radius": optax.linear_schedule(0.0, 0.5, 10), "momentum": 0.9, "nesterov": True},
    ),
    "moment set": (dro.scale_by_moment_set, {"gamma": 0.5}),
    "certified": (dro.certified_descent, {"radius": 0.1}),
    "drosd": (
        dro.drosd,
        {
            "learning_rate": optax.linear_schedule(0.02, 0.0, 10),
            "radius": dro.GradientNoise(),
            "weight_decay": 0.1,
        },
    ),
    "whitened": (dro.drosd, {"learning_rate": 0.02, "whitening": dro.Kronecker(every=2)}),
}

PARAMS = noise_like({"bias": jnp.zeros(4), "kernel": jnp.zeros((3, 4))})
close = functools.partial(chex.assert_trees_all_close, rtol=1e-4, atol=1e-5)


@pytest.fixture(params=TRANSFORMATIONS)
def name(request):
    return request.param


def build(name):
    factory, options = TRANSFORMATIONS[name]
    return factory(**options)


def problem(params, step):
    """The gradient of a quadratic that changes with the step, and all extra arguments."""

    def loss(params):
        leaves = [x.astype(float).ravel() for x in jax.tree.leaves(params)]
        return sum(jnp.sum((x - jnp.sin(step + jnp.arange(x.size) ** 2.0)) ** 2) for x in leaves)

    value, grads = jax.value_and_grad(loss)(params)
    samples = jax.tree.map(lambda g: jnp.stack([g + jnp.cos(g) / 4, g - jnp.cos(g) / 4]), grads)
    return grads, {"value": value, "value_fn": loss, "sample_grads": samples, "unknown": 1}


def stepper(tx):
    def step(carry, index):
        params, state = carry
        grads, extra = problem(params, index)
        updates, state = tx.update(grads, state, params, **extra)
        chex.assert_trees_all_equal_shapes_and_dtypes(updates, grads)
        return optax.apply_updates(params, updates), state

    return step


def train(tx, params=PARAMS, steps=range(3), state=None, step=None):
    carry = params, tx.init(params) if state is None else state
    step = step or jax.jit(stepper(tx))
    for index in steps:
        carry = step(carry, index)
    return carry


@functools.cache
def expected(name):
    params, _ = train(build(name))
    assert np.abs(params["kernel"] - PARAMS["kernel"]).max() > 1e-3
    return params


def test_chain_and_apply_if_finite(name):
    tx = optax.apply_if_finite(optax.chain(optax.scale(1.0), build(name), optax.scale(1.0)), 5)
    params, state = train(tx, steps=[0.0, 1.0, np.nan, 2.0])
    close(params, expected(name))
    assert state.total_notfinite == 1


@pytest.mark.parametrize("wrapper", ["masked", "partition"])
def test_hidden_leaves_take_no_part(name, wrapper):
    mask = {"bias": True, "kernel": True, "frozen": False}
    frozen = jax.tree.map(lambda chosen: not chosen, mask)
    if wrapper == "masked":
        tx = optax.chain(optax.masked(build(name), mask), optax.masked(optax.set_to_zero(), frozen))
    else:
        tx = optax.partition({True: build(name), False: optax.set_to_zero()}, mask)
    if name == "certified":  # Its loss sees only the leaves that it updates.
        tx = _with_value_of_visible_leaves(tx)
    params, _ = train(tx, PARAMS | {"frozen": jnp.ones((3, 4))})
    close(params, expected(name) | {"frozen": jnp.ones((3, 4))})


def _with_value_of_visible_leaves(tx):
    def update(grads, state, params, **extra):
        value = extra["value_fn"](params | {"frozen": None})
        return tx.update(grads, state, params, **extra | {"value": value})

    return optax.GradientTransformationExtraArgs(tx.init, update)


def test_multi_steps(name):
    tx = optax.MultiSteps(build(name), 2).gradient_transformation()
    close(train(tx, steps=[0, 0, 1, 1, 2, 2])[0], expected(name))


@pytest.mark.quick
def test_inject_hyperparams(name):
    factory, options = TRANSFORMATIONS[name]
    close(train(optax.inject_hyperparams(factory)(**options))[0], expected(name))


def test_map_params_sees_only_copies_of_parameters(name):
    tx = build(name)
    shapes = []

    def visit(leaf, param):
        if not isinstance(leaf, optax.MaskedNode):
            shapes.append((leaf.shape, param.shape))
        return leaf

    is_masked = lambda node: isinstance(node, optax.MaskedNode)  # noqa: E731
    state = optax.tree.map_params(tx, visit, tx.init(PARAMS), PARAMS, is_leaf=is_masked)
    chex.assert_trees_all_equal(state, tx.init(PARAMS))
    assert all(a == b for a, b in shapes)
    assert len(shapes) == {"shrinkage": 2, "running norm": 2, "drosd": 3, "whitened": 3}.get(
        name, 0
    )


def test_jit_traces_once_and_state_can_be_donated(name):
    chex.clear_trace_counter()
    tx = build(name)
    step = jax.jit(chex.assert_max_traces(stepper(tx), 1), donate_argnums=0)
    close(train(tx, jax.tree.map(jnp.copy, PARAMS), step=step)[0], expected(name))


def test_scan_under_vmap(name):
    tx = build(name)

    def scanned(params):
        step = stepper(tx)
        return jax.lax.scan(lambda *x: (step(*x), None), (params, tx.init(params)), jnp.arange(3))

    batch = jax.tree.map(lambda x: jnp.stack([2 * x, x]), PARAMS)
    (params, _), _ = jax.jit(jax.vmap(scanned))(batch)
    close(jax.tree.map(lambda x: x[1], params), expected(name))


@pytest.mark.parametrize("dtypes", ["bfloat16 bfloat16", "float32 float16"])
def test_types_are_stable(name, dtypes):
    tx = build(name)
    params = {k: PARAMS[k].astype(dtype) for k, dtype in zip(PARAMS, dtypes.split(), strict=True)}
    before = jax.eval_shape(lambda: (params, tx.init(params)))
    chex.assert_trees_all_equal_shapes_and_dtypes(before, jax.eval_shape(stepper(tx), before, 0))


def test_orbax_round_trip_in_bfloat16(name, tmp_path):
    tx, params = build(name), optax.tree.cast(PARAMS, jnp.bfloat16)
    step = jax.jit(stepper(tx))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", {"carry": train(tx, params, step=step)})
        checkpointer.wait_until_finished()
        saved = checkpointer.restore(tmp_path / "run", {"carry": (params, tx.init(params))})
    resumed = train(tx, saved["carry"][0], range(3, 6), saved["carry"][1], step)
    chex.assert_trees_all_equal(resumed, train(tx, params, range(6), step=step))


def test_linen_train_state(name):
    @jax.jit
    def step(state, index):
        grads, extra = problem(state.params, index)
        # `apply_gradients` passes nothing on to the optimizer.
        bound = state.tx._replace(update=functools.partial(state.tx.update, **extra))
        return state.replace(tx=bound).apply_gradients(grads=grads).replace(tx=state.tx)

    state = TrainState.create(apply_fn=None, params=PARAMS, tx=build(name))
    close(functools.reduce(step, range(3), state).params, expected(name))


@pytest.mark.quick
def test_nnx_optimizer(name):
    model = nnx.Linear(3, 4, rngs=nnx.Rngs(0))
    nnx.update(model, PARAMS)
    optimizer = nnx.Optimizer(model, build(name), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, index):
        grads, extra = problem(nnx.state(model, nnx.Param), index)
        optimizer.update(model, grads, **extra)

    for index in range(3):
        step(model, optimizer, index)
    close(nnx.to_pure_dict(nnx.state(model)), expected(name))
    if name != "moment set":
        assert dro.step_info(optimizer.opt_state).length["kernel"] > 0


def test_empty_tree(name):
    tx = build(name)
    assert tx.update({}, tx.init({}), {}, sample_grads={}, value=0.0, value_fn=len)[0] == {}
