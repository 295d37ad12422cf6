"""A fused kernel takes the steps that its separate matrices would."""

import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import dro_optax as dro
from tests.steps.helpers import EXACT, normal, polar64, run


def fused(axes, **options):
    return dro.drosd(1.0, layout=dro.Layout({"qkv": axes}), **options)


@pytest.mark.parametrize(
    ("shape", "axes", "axis", "edges"),
    [
        ((4, 12), dro.MatrixAxes(0, 1, split=(8, 2, 2)), 1, [8, 10]),
        ((4, 12), dro.MatrixAxes(0, 1, split=3), 1, [4, 8]),
        ((4, 6, 2), dro.MatrixAxes(0, (1, 2), split=(8, 2, 2)), 1, [4, 5]),
        ((4, 6, 2), dro.MatrixAxes(0, (1, 2), split=np.array([4, 1, 1])), 1, [4, 5]),
        ((4, 2, 6), dro.MatrixAxes(0, (1, 2), split=[4, 1, 1]), 2, [4, 5]),
    ],
)
def test_each_piece_has_its_own_polar_factor_and_shape_factor(shape, axes, axis, edges):
    gradient = normal(*shape)
    updates, state = run(fused(axes, norm=EXACT), {"qkv": gradient})
    pieces = zip(*(np.split(x, edges, axis) for x in (gradient, updates["qkv"])), strict=True)
    for (piece, update), found in zip(pieces, dro.step_info(state).norm["qkv"], strict=True):
        factor, norm = polar64(piece.reshape(4, -1))
        expected = -np.sqrt(max(1, factor.shape[1] / 4)) * factor
        np.testing.assert_allclose(update.reshape(4, -1), expected, atol=1e-5)
        assert found == pytest.approx(norm, rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"radius": dro.GradientNoise(), "consistent_rms": 0.2},
        {"radius": dro.MicrobatchNoise(0.5, 0.1), "joint": True, "momentum": 0},
    ],
)
def test_a_split_stack_runs_as_separate_leaves(options):
    def cut(x):
        return jnp.split(x, [6], -2)

    def steps(tx, form):
        state, update = tx.init(form(jnp.zeros((2, 8, 4)))), jax.jit(tx.update)
        for samples in normal(3, 2, 2, 8, 4):
            updates, state = update(form(samples.mean(0)), state, sample_grads=form(samples))
        return updates

    together = steps(fused(dro.MatrixAxes(-1, -2, (6, 2)), **options), lambda x: {"qkv": x})
    apart = steps(dro.drosd(1.0, layout=dro.Layout(convention="equinox"), **options), cut)
    chex.assert_trees_all_close(cut(together["qkv"]), apart, atol=1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.quick
def test_pieces_need_not_divide_the_mesh(kind):
    mesh = jax.make_mesh((2, 4), ("data", "model"), axis_types=(kind, kind))
    sharding, params = NamedSharding(mesh, P("data", "model")), {"qkv": normal(4, 12)}
    tx = fused(dro.MatrixAxes(0, 1, split=(6, 3, 3)), norm=dro.Frobenius())
    with jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
        placed = jax.device_put(params, sharding)
        result = jax.jit(tx.update)(placed, tx.init(placed))
    chex.assert_trees_all_close(jax.device_get(result), run(tx, params), atol=1e-5)
    large = [x for x in jax.tree.leaves(result) if x.shape == (4, 12)]
    assert [x.sharding.is_equivalent_to(sharding, 2) for x in large] == [True, True]


@pytest.mark.parametrize("split", [(8, 8), 5, (7, 2, 3), (), (12, 0), 0, (6.0, 6.0), "qkv"])
def test_a_split_that_does_not_fit_is_refused(split):
    with pytest.raises((TypeError, ValueError), match="split must"):
        fused(dro.MatrixAxes(0, (1, 2), split)).init({"qkv": normal(4, 6, 2)})
