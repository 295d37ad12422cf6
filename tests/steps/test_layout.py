import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import dro_optax as dro
from tests.steps.helpers import EXACT, noise_like, normal, polar64, run

KEY = jax.random.key(0)


def matrices(params, layout=dro.Layout()):
    """The matrix column of `describe`, for the leaves that have one."""
    rows = [line.split("  ") for line in layout.describe(params).splitlines()[1:]]
    cells = [[cell.strip() for cell in row if cell] for row in rows]
    return {path: matrix for path, _, matrix, optimizer in cells if optimizer == "drosd"}


def linen_params(module, *shape):
    return jax.eval_shape(module.init, KEY, jnp.zeros(shape))["params"]


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = nn.MultiHeadDotProductAttention(2, qkv_features=6, name="attention")(nn.LayerNorm()(x))
        return nn.Dense(8)(x), None


@pytest.mark.quick
def test_linen_model():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, images):
            x = nn.Conv(8, (3, 3))(images).reshape(1, -1, 8)
            x += nn.Embed(99, 8)(jnp.arange(16))[None] + self.param("pos_emb", nn.zeros, x.shape)
            return nn.Dense(99, name="lm_head")(Block(name="block")(x)[0])

    assert matrices(linen_params(Model(), 1, 4, 4, 2)) == {
        "Conv_0/kernel": "18 × 8",
        "block/Dense_0/kernel": "8 × 8",
        "block/attention/out/kernel": "6 × 8",
        **{f"block/attention/{name}/kernel": "8 × 6" for name in ("query", "key", "value")},
    }


@pytest.mark.parametrize("axis", [0, 1])
def test_a_scanned_block(axis):
    scanned = nn.scan(Block, variable_axes={"params": axis}, split_rngs={"params": True}, length=5)
    assert matrices(linen_params(scanned(), 1, 4, 8)) == {
        "Dense_0/kernel": "5 × 8 × 8",
        "attention/out/kernel": "5 × 6 × 8",
        **{f"attention/{name}/kernel": "5 × 8 × 6" for name in ("query", "key", "value")},
    }


@pytest.mark.parametrize(
    "shapes",
    [
        {"mix": {"kernel": (3, 4, 8)}},
        {"conv": {"kernel": (5, 3, 3, 4, 8)}},
        {"mix": {"kernel": (4, 4, 8), "bias": (4, 8)}},
        {"mix": {"kernel": (4, 5, 4, 5), "bias": (4, 5)}},
        {"conv": {"kernel": (3, 4, 8), "bias": (5,)}},
        {"query": {"kernel": (5, 8, 8)}, "out": {"kernel": (5, 8, 4)}},
    ],
)
def test_ambiguous_kernels(shapes):
    params = jax.tree.map(np.zeros, shapes, is_leaf=lambda x: isinstance(x, tuple))
    with pytest.raises(ValueError, match=r'/kernel": MatrixAxes\('):
        dro.Layout().describe(params)


@pytest.mark.parametrize(
    ("name", "kernel", "bias", "matrix"),
    [
        ("conv", (3, 4, 8), (8,), "12 × 8"),
        ("conv", (3, 3, 3, 4, 8), (8,), "108 × 8"),
        ("conv", (5, 3, 4, 8), (5, 8), "5 × 12 × 8"),
        ("conv", (5, 3, 3, 4, 8), (5, 8), "5 × 36 × 8"),
        ("out", (5, 4, 8), (5, 8), "5 × 4 × 8"),
        ("dense", (2, 5, 4, 8), (2, 5, 8), "2 × 5 × 4 × 8"),
        ("qkv", (5, 4, 8), (4, 8), "5 × 32"),
    ],
)
def test_the_bias_settles_a_kernel(name, kernel, bias, matrix):
    params = {name: {"kernel": np.zeros(kernel), "bias": np.zeros(bias)}}
    assert matrices(params) == {f"{name}/kernel": matrix}


def test_position_tables_are_embeddings():
    names = ["pos", "positions", "PositionalEncoding_0", "position_wise_ffn", "compose"]
    assert list(matrices(dict.fromkeys(names, np.zeros((4, 8))))) == ["compose", names[3]]


def test_a_convolution_with_an_attention_name():
    assert matrices({"out": {"kernel": np.zeros((3, 3, 4, 8))}}) == {"out/kernel": "36 × 8"}


def test_rules_override_in_order():
    params = {"embed": np.zeros((9, 4)), "a": {"kernel": np.zeros((4, 4))}, "b": np.zeros((2, 3))}
    rules = {"embed": dro.MatrixAxes(1, 0), "kernel": None, "*": dro.MatrixAxes()}
    assert matrices(params, dro.Layout(rules)) == {"embed": "4 × 9", "b": "2 × 3"}
    for axes in (dro.MatrixAxes(0, 2), dro.MatrixAxes(1, -1)):
        with pytest.raises(ValueError, match="does not fit 'b'"):
            dro.Layout({"b": axes}).describe(params)


LAYERS = {
    "Dense_1": {"kernel": normal(4, 8), "bias": normal(8)},
    "Dense_10": {"kernel": normal(3, 4, 8), "bias": normal(3, 8)},
    "mix": {"kernel": normal(3, 4, 8), "bias": normal(8)},
}


def test_a_rule_takes_a_whole_layer_but_leaves_its_bias_a_vector():
    layout = dro.Layout({"Dense_1": None, "Dense_10": dro.MatrixAxes(-1, -2, split=(3, 1))})
    assert matrices(LAYERS, layout) == {
        "Dense_10/kernel": "3 × 8 × (3 + 1)",
        "mix/kernel": "12 × 8",
    }


@pytest.mark.parametrize("rule", ["fc.weight", "fc/weight", "mlp", "h.*.mlp.fc", "/h/0/*"])
def test_rules_match_flat_names_as_they_do_nested_ones(rule):
    params = {"h.0.mlp.fc.weight": normal(4, 4), "h.1.other.weight": normal(4, 4)}
    assert list(matrices(params, dro.Layout({rule: None}))) == ["h.1.other.weight"]


@pytest.mark.parametrize("rule", ["dense_1/kernel", "Dense_1/kernal", "Dense_2"])
def test_a_rule_that_matches_nothing_lists_near_paths(rule):
    tx = dro.drosd(0.02, layout=dro.Layout({rule: None}))
    for wrapped in (tx, optax.masked(tx, jax.tree.map(lambda x: x.ndim > 1, LAYERS))):
        with pytest.raises(ValueError, match=r"matches nothing.*'Dense_1/kernel'"):
            wrapped.init(LAYERS)


@pytest.mark.parametrize("hidden", [False, {"kernel": False, "bias": False}])
def test_a_rule_for_masked_leaves_is_no_error(hidden):
    tx = dro.drosd(0.02, layout=dro.Layout({"mix/kernel": None}))
    updates, _ = run(optax.masked(tx, dict.fromkeys(LAYERS, True) | {"mix": hidden}), LAYERS)
    filtered, _ = run(tx, LAYERS | {"mix": {"kernel": None, "bias": None}})
    chex.assert_trees_all_equal(updates, filtered | {"mix": LAYERS["mix"]})


@pytest.mark.parametrize(
    "options",
    [{"rules": ["Dense_1"]}, {"rules": "Dense_1"}, {"rules": {1: None}}, {"scan_axis": "1"}],
)
def test_options_of_the_wrong_kind_are_named(options):
    with pytest.raises(TypeError, match=f"{next(iter(options))} must"):
        dro.Layout(**options)


def test_a_partition_by_labels_steps_what_the_whole_tree_shows():
    layout = dro.Layout()
    rule = dro.scale_by_running_norm(norm=EXACT, layout=layout)
    matrices_only = jax.tree.map(lambda label: label == "matrix", dro.Layout().labels(LAYERS))
    with pytest.raises(ValueError, match=r"layout\.labels"):
        optax.masked(rule, matrices_only).init(LAYERS)
    tx = optax.partition({"matrix": rule, "adam": optax.set_to_zero()}, layout.labels)
    updates, _ = run(tx, LAYERS)
    for name, shape in (("Dense_1", (4, 8)), ("Dense_10", (3, 4, 8)), ("mix", (12, 8))):
        factor, _ = polar64(LAYERS[name]["kernel"].reshape(shape))
        np.testing.assert_allclose(updates[name]["kernel"].reshape(shape), factor, atol=1e-5)
        assert not updates[name]["bias"].any()


def test_any_axes_can_form_the_matrix():
    gradient = normal(3, 2, 4, 5)
    layout = dro.Layout({"*": dro.MatrixAxes([3, 0], 2)})
    update, _ = run(dro.scale_by_running_norm(norm=EXACT, layout=layout), gradient)
    factor, _ = polar64(gradient.transpose(1, 0, 3, 2).reshape(2, 15, 4))
    np.testing.assert_allclose(update, factor.reshape(2, 3, 5, 4).transpose(1, 0, 3, 2), atol=1e-5)


def test_convolution_equals_its_reshape():
    gradient = normal(3, 3, 4, 64)
    updates, _ = run(dro.drosd(0.02), {"kernel": gradient})
    flat, _ = run(dro.drosd(0.02), {"kernel": gradient.reshape(36, 64)})
    np.testing.assert_array_equal(updates["kernel"].reshape(36, 64), flat["kernel"])


@pytest.mark.quick
def test_equinox_layers_are_known_by_type():
    def model():
        return {
            "table": eqx.nn.Embedding(99, 8, key=KEY),
            "conv": eqx.nn.Conv1d(4, 8, 3, key=KEY),
            "stack": eqx.filter_vmap(lambda key: eqx.nn.Linear(4, 8, key=key))(KEY[None]),
            "cell": eqx.nn.GRUCell(4, 8, key=KEY),
            "head": eqx.nn.Linear(8, 99, key=KEY),
            "final": eqx.nn.LayerNorm((4, 8)),
        }

    assert matrices(jax.eval_shape(model)) == {
        "conv/weight": "12 × 8",
        "stack/weight": "1 × 4 × 8",
        "cell/weight_ih": "4 × 24",
        "cell/weight_hh": "8 × 24",
    }


def test_equinox_convention_on_plain_trees():
    params = {"a": {"weight": np.zeros((8, 4))}, "b": {"weight": np.zeros((8, 4, 3, 3))}}
    layout = dro.Layout(convention="equinox")
    assert matrices(params, layout) == {"a/weight": "4 × 8", "b/weight": "36 × 8"}


@pytest.mark.parametrize("convention", ["flax", "equinox"])
def test_equinox_update_is_the_transpose_of_its_flax_twin(convention):
    grads = noise_like(eqx.filter(eqx.nn.MLP(3, 2, 8, 1, key=KEY), eqx.is_array))
    twin = [{"kernel": layer.weight.T, "bias": layer.bias} for layer in grads.layers]
    updates, _ = run(dro.drosd(0.02, layout=dro.Layout(convention=convention)), grads)
    assert updates.activation is None
    for layer, other in zip(updates.layers, run(dro.drosd(0.02), twin)[0], strict=True):
        np.testing.assert_allclose(layer.weight.T, other["kernel"], atol=1e-6)
        np.testing.assert_allclose(layer.bias, other["bias"], atol=1e-6)


@pytest.mark.parametrize(
    "build",
    [
        lambda rngs: nnx.RMSNorm(4, rngs=rngs),
        lambda rngs: nnx.Linear(3, 4, use_bias=False, rngs=rngs),
        lambda rngs: nnx.MultiHeadAttention(2, 4, rngs=rngs),
    ],
    ids=["vector", "matrix", "attention"],
)
@pytest.mark.quick
def test_nnx_equals_plain_dicts(build):
    model = build(nnx.Rngs(0))
    grads = noise_like(nnx.state(model, nnx.Param))
    plain = nnx.to_pure_dict(nnx.state(model, nnx.Param))
    updates, _ = run(dro.drosd(0.02), nnx.to_pure_dict(grads), params=plain)
    assert dro.Layout().describe(grads) == dro.Layout().describe(plain)
    nnx.Optimizer(model, dro.drosd(0.02), wrt=nnx.Param).update(model, grads)
    result = nnx.to_pure_dict(nnx.state(model, nnx.Param))
    chex.assert_trees_all_close(result, optax.apply_updates(plain, updates), atol=1e-6)


def test_partitioned_linen_parameters():
    plain = {"kernel": jnp.asarray(normal(3, 4)), "bias": jnp.asarray(normal(4))}
    boxed = {name: nn.Partitioned(x, (None,) * x.ndim) for name, x in plain.items()}
    updates, _ = run(dro.drosd(0.02), boxed)
    chex.assert_trees_all_equal(nn.unbox(updates), run(dro.drosd(0.02), plain)[0])
