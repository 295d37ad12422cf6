"""On eight simulated devices."""

import contextlib
import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import dro_optax as dro
from tests.steps.helpers import noise_like, normal, polar64, run
from tests.steps.test_contracts import build

SHAPES = {"a": (8, 16), "b": (8, 16), "c": (8, 16), "bias": (16,), "kernel": (1, 2, 4, 16)}
PARAMS = noise_like({key: jnp.zeros(shape) for key, shape in SHAPES.items()})
LAYOUTS = {
    "data parallel": dict.fromkeys(SHAPES, P()),
    "fsdp and tensor parallel": {
        "a": P("data", "model"),
        "b": P("model", "data"),
        "c": P(("data", "model")),
        "bias": P("model"),
        "kernel": P(None, None, "data", "model"),
    },
}
COLLECTIVE = re.compile(r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)")
each_kind = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


def make_mesh(kind):
    return jax.make_mesh((4, 2), ("data", "model"), axis_types=(kind, kind))


def two_steps(tx, params):
    def loss(params):
        return sum(jnp.sum(jnp.cos(x) + x**2) for x in jax.tree.leaves(params))

    @jax.jit
    def step(params, state):
        value, grads = jax.value_and_grad(loss)(params)
        samples = jax.tree.map(lambda g, x: jnp.stack([g + x / 4, g - x / 4]), grads, params)
        return tx.update(grads, state, params, value=value, value_fn=loss, sample_grads=samples)

    return step(params, step(params, tx.init(params))[1])


@functools.cache
def on_one_device(name):
    return two_steps(build(name), PARAMS)


@each_kind
@pytest.mark.parametrize(
    ("name", "layout"),
    # The rules share all of their sharding code with drosd.
    [("drosd", "data parallel")]
    + [
        (name, "fsdp and tensor parallel")
        for name in ("drosd", "whitened", "shrinkage", "moment set", "certified")
    ],
)
def test_single_device_result_in_the_parameters_sharding(kind, name, layout):
    mesh, tx = make_mesh(kind), build(name)
    shardings = {key: NamedSharding(mesh, spec) for key, spec in LAYOUTS[layout].items()}
    with jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
        updates, state = two_steps(tx, jax.device_put(PARAMS, shardings))
    chex.assert_trees_all_close(
        *jax.device_get([(updates, state), on_one_device(name)]), rtol=1e-3, atol=1e-4
    )
    for path, x in jax.tree.leaves_with_path((updates, state)):
        key = getattr(path[-1], "key", None)
        if key in SHAPES and x.shape == SHAPES[key]:
            assert x.sharding.is_equivalent_to(shardings[key], x.ndim), path


@each_kind
def test_each_matrix_is_factored_once_with_no_collective_in_a_loop(kind):
    tx = dro.drosd(0.02)

    def compiled(sharding):
        params = [jax.device_put(np.zeros((40, 64), np.float32), sharding)] * 48
        return jax.jit(tx.update).lower(params, tx.init(params)).compile()

    sharded = compiled(NamedSharding(make_mesh(kind), P("data", "model")))
    assert sharded.cost_analysis()["flops"] <= compiled(None).cost_analysis()["flops"] / 6
    loops, entry = sharded.as_text().split("\nENTRY")
    assert COLLECTIVE.search(entry)
    assert not COLLECTIVE.search(loops)


@each_kind
@pytest.mark.quick
def test_polar(kind):
    x = normal(3, 8, 16)
    sharding = NamedSharding(make_mesh(kind), P(None, "data", "model"))
    result = dro.polar(jax.device_put(x, sharding))
    chex.assert_trees_all_close(tuple(jax.device_get(result)), polar64(x), atol=1e-5)
    assert result.factor.sharding.is_equivalent_to(sharding, 3)


@pytest.mark.quick
def test_nnx_sharding_annotations():
    start = nnx.with_partitioning(nnx.initializers.normal(1.0), ("data", "model"))
    with jax.set_mesh(make_mesh(AxisType.Auto)):
        model = nnx.Linear(8, 16, use_bias=False, kernel_init=start, rngs=nnx.Rngs(0))
        before = np.asarray(model.kernel[...])
        optimizer = nnx.Optimizer(model, dro.drosd(0.02), wrt=nnx.Param)
        nnx.jit(lambda m, o: o.update(m, nnx.state(m, nnx.Param)))(model, optimizer)
        specs = jax.tree.leaves(nnx.get_partition_spec(nnx.state(optimizer)))
    assert specs.count(P("data", "model")) == 1
    expected = before + run(dro.drosd(0.02), before)[0]
    np.testing.assert_allclose(jax.tree.leaves(nnx.state(model))[0], expected, atol=1e-5)


@pytest.mark.quick
def test_shard_map_takes_whole_matrices_and_refuses_slices():
    mesh, tx, parts = make_mesh(AxisType.Auto), dro.drosd(0.02), normal(4, 8, 16)

    def mapped(function):
        return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("data"), out_specs=P()))

    update = mapped(lambda x: run(tx, jax.lax.pmean(x[0], "data"))[0])(parts)
    np.testing.assert_allclose(update, run(tx, parts.mean(0))[0], atol=1e-5)
    for tx in (dro.drosd(0.02), dro.scale_by_moment_set(0.5)):
        with pytest.raises(ValueError, match="slice"):
            mapped(lambda x, tx=tx: run(tx, x, sample_grads=jnp.stack([x, x]))[0])(parts[0])


def test_a_nan_does_not_stay_in_the_state_of_an_auto_mesh():
    x, tx = normal(8, 16), dro.scale_by_wasserstein(norm=dro.Frobenius())
    sharded = jax.device_put(x, NamedSharding(make_mesh(AxisType.Auto), P("data")))
    state = tx.update(sharded * jnp.nan, tx.init(sharded))[1]
    update, state = tx.update(sharded, state)
    np.testing.assert_allclose(update, x, rtol=1e-5)
    assert dro.step_info(state).length == pytest.approx(np.linalg.norm(x))
