"""A mesh changes no result, even if it has one device or a gradient was a NaN."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import dro_optax as dro
from tests.steps.helpers import normal, run


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.quick
def test_a_mesh_of_one_device(kind):
    params = {"conv": {"kernel": normal(3, 4, 8)}, "qkv": normal(4, 8)}
    tx = dro.drosd(0.02, layout=dro.Layout({"qkv": dro.MatrixAxes(split=2)}))
    with jax.set_mesh(jax.make_mesh((1, 1), ("data", "model"), axis_types=(kind, kind))):
        specs = {"conv": {"kernel": P(None, "data", "model")}, "qkv": P("data", "model")}
        placed = jax.tree.map(jax.device_put, params, specs)
        updates, _ = jax.jit(tx.update)(placed, tx.init(placed))
    chex.assert_trees_all_close(jax.device_get(updates), run(tx, params)[0], atol=1e-5)


def test_certified_descent_moves_again_after_a_nan_gradient():
    tx = dro.certified_descent(norm=dro.Frobenius())

    def loss(w):
        return jnp.sum((w - 1) ** 2)

    @jax.jit
    def step(w, state, error):
        return tx.update(jax.grad(loss)(w) + error, state, w, value=loss(w), value_fn=loss)

    def after_a_nan(w):
        _, state = step(w, tx.init(w), np.nan)
        assert state.status == dro.DescentStatus.NOT_FINITE
        return jax.device_get(step(w, state, 0.0)[0])

    start, mesh = normal(4, 8), jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto,))
    update = after_a_nan(jax.device_put(start, NamedSharding(mesh, P("data"))))
    np.testing.assert_allclose(update, after_a_nan(start), atol=1e-5)
    assert loss(start + update) < loss(start) / 2
