"""Every tree is stepped as its true matrices, or refused with the option that makes it so."""

import functools
import math
import re
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx, traverse_util

import dro_optax as dro
from tests.steps import zoo
from tests.steps.helpers import EXACT, polar64

KEY = jax.random.key(0)


def by_path(tree):
    pairs = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in pairs}


def true_step(gradient, letters):
    """The first step at rate one: Muon's on each true matrix, or else Adam's."""
    if not letters:
        return -np.sign(gradient)
    groups = [[i for i, letter in enumerate(letters) if letter == role] for role in "sio"]
    order = [axis for group in groups for axis in group]
    stack, rows, columns = (math.prod(gradient.shape[i] for i in group) for group in groups)
    turned = gradient.transpose(order)
    factors, _ = polar64(turned.reshape(stack, rows, columns))
    step = -np.sqrt(max(1, columns / rows)) * factors
    return step.reshape(turned.shape).transpose(np.argsort(order))


def assert_steps(params, truth, layout=dro.Layout()):
    tx = dro.drosd(1.0, momentum=0, nesterov=False, adam_eps=1e-20, norm=EXACT, layout=layout)
    step = lambda params: tx.update(params, tx.init(params))[0]  # noqa: E731
    # Single layers share their compiled parts, and whole models are quicker in one piece.
    updates = by_path((jax.jit(step) if len(jax.tree.leaves(params)) > 2 else step)(params))
    assert set(truth) <= set(updates)
    for path, gradient in by_path(params).items():
        expected = true_step(gradient, truth.get(path))
        np.testing.assert_allclose(updates[path], expected, atol=2e-4, err_msg=path)


def refusal(params):
    with pytest.raises(ValueError, match="ambiguous") as error:
        dro.drosd(1.0).init(params)
    return str(error.value)


def assert_steps_with_the_printed_rules(params, truth):
    rules = {}
    for rule, printed in re.findall(r'^ +"(.*)": (.*),  #', refusal(params), re.MULTILINE):
        axes, letters = eval(printed, vars(dro).copy()), truth.get(rule.lstrip("/"), "")
        groups = (axes.reduction_axis, axes.output_axis) if axes else ((), ())
        if [np.ravel(x).tolist() for x in groups] == [
            [i for i, letter in enumerate(letters) if letter == role] for role in "io"
        ]:
            rules[rule] = axes
    assert_steps(params, truth, dro.Layout(rules))


@pytest.mark.parametrize("name", zoo.MODELS)
def test_models_that_need_no_option(name):
    params, truth = zoo.parse(zoo.MODELS[name])
    assert_steps(params, truth)
    parts = {tuple(re.split("[/.]", path)): x for path, x in params.items()}
    for tree in (parts, traverse_util.unflatten_dict(parts)):
        assert set(dro.Layout().views(tree)) == set(dro.Layout().views(params))


@pytest.mark.parametrize("name", zoo.MODELS_WITH_AN_OPTION)
def test_models_that_need_the_option_that_the_error_prints(name):
    table, option = zoo.MODELS_WITH_AN_OPTION[name]
    params, truth = zoo.parse(table)
    assert re.findall(r"Layout\((.*)\)", refusal(params)) == [option]
    assert_steps(params, truth, eval(f"dro.Layout({option})"))


@pytest.mark.parametrize("name", zoo.MODELS_WITH_RULES)
def test_models_that_need_a_rule_that_the_error_prints(name):
    assert_steps_with_the_printed_rules(*zoo.parse(zoo.MODELS_WITH_RULES[name]))


@pytest.mark.parametrize(
    ("name", "option"),
    [(name, {"convention": "torch"}) for name in ("gpt2", "llama", "vit", "t5")]
    + [(name, {"scan_axis": 0}) for name in ("big_vision's vit", "haiku", "levanter", "keras")]
    + [(name, {"scan_axis": 1}) for name in ("maxtext", "maxtext, fused, with experts")],
)
def test_an_option_that_is_true_but_not_needed_changes_nothing(name, option):
    def matrices(layout):
        return [(x.stack, x.fan_in, x.fan_out) for x in layout.views(params)]

    params, _ = zoo.parse(zoo.MODELS[name])
    assert matrices(dro.Layout(**option)) == matrices(dro.Layout())


@pytest.mark.parametrize("name", zoo.MODELS)
def test_a_mask_never_changes_a_reading_in_silence(name):
    params, _ = zoo.parse(zoo.MODELS[name])
    whole = dict(zip(sorted(params), dro.Layout().views(params), strict=True))
    draws = np.random.default_rng(0).random((8, len(whole))) < 0.5
    masks = [{path: view.is_matrix for path, view in whole.items()}]
    masks += [dict(zip(whole, row, strict=True)) for row in [*np.eye(len(whole)), *draws]]
    for mask in masks:
        masked = {path: x if mask[path] else optax.MaskedNode() for path, x in params.items()}
        try:
            views = dro.Layout().views(masked)
        except ValueError as error:
            assert "layout.labels" in str(error)  # noqa: PT017
            continue
        for path, view in zip(filter(mask.get, whole), views, strict=True):
            sizes = [(x.stack, x.fan_in, x.fan_out) for x in (view, whole[path])]
            # Only its neighbours show that an array with a made-up name is a stacked vector.
            assert sizes[0] == sizes[1] or path == "layers/mix", path


class Stock(NamedTuple):
    """A layer, an input's shape, its kernels' letters, and when it needs a rule."""

    build: object
    example: tuple
    letters: str
    needs_a_rule: tuple = ()


def linen(kind, *arguments, **options):
    return lambda bias: kind(*arguments, **options, **({} if bias else {"use_bias": False}))


ALWAYS = ("plain", "scanned")
LINEN = {
    "Dense": Stock(linen(nn.Dense, 12), (1, 4), "io"),
    "DenseGeneral": Stock(linen(nn.DenseGeneral, (4, 3)), (1, 12), "ioo", ALWAYS),
    "DenseGeneral from heads": Stock(linen(nn.DenseGeneral, 12, (1, 2)), (1, 4, 3), "iio", ALWAYS),
    "Einsum": Stock(linen(nn.Einsum, (12, 4, 3), "ba,acd->bcd"), (1, 12), "ioo", ALWAYS),
    "Conv 1-D": Stock(linen(nn.Conv, 12, (4,)), (1, 5, 3), "iio"),
    "Conv 2-D": Stock(linen(nn.Conv, 12, (3, 3)), (1, 5, 5, 4), "iiio"),
    "Conv 3-D": Stock(linen(nn.Conv, 12, (3, 3, 3)), (1, 5, 5, 5, 4), "iiiio", ("plain",)),
    "ConvTranspose": Stock(linen(nn.ConvTranspose, 12, (3, 3)), (1, 5, 5, 4), "iiio"),
    "ConvLocal": Stock(linen(nn.ConvLocal, 20, (3,)), (1, 2, 4), "sio"),
    "MultiHeadAttention": Stock(linen(nn.MultiHeadAttention, 4), (1, 5, 12), "ioo"),
}
NNX = {
    "Linear": Stock(functools.partial(nnx.Linear, 4, 12), (), "io", ("scanned",)),
    "LinearGeneral": Stock(functools.partial(nnx.LinearGeneral, 12, (4, 3)), (), "ioo", ALWAYS),
    "Conv 1-D": Stock(functools.partial(nnx.Conv, 3, 12, 4), (), "iio", ALWAYS),
    "Conv 2-D": Stock(functools.partial(nnx.Conv, 4, 12, (3, 3)), (), "iiio", ("scanned",)),
    "ConvTranspose": Stock(
        functools.partial(nnx.ConvTranspose, 4, 12, (3, 3)), (), "iiio", ("scanned",)
    ),
    "MultiHeadAttention": Stock(functools.partial(nnx.MultiHeadAttention, 4, 12), (), "ioo"),
}
each_form = pytest.mark.parametrize("form", ["plain", "scanned"])
each_bias = pytest.mark.parametrize("bias", [True, False], ids=["bias", "no bias"])


def filled(shapes, form="plain"):
    rng, layers = np.random.default_rng(0), (2,) * (form == "scanned")
    return jax.tree.map(lambda x: rng.standard_normal(layers + x.shape, np.float32), shapes)


def kernels(params, letters, form):
    paths = [path for path in by_path(params) if re.search(r"(kernel|lora_[ab])$", path)]
    return {p: "s" * (form == "scanned") + ("iio" if "out/" in p else letters) for p in paths}


def assert_stock(stock, params, form, bias):
    is_refused = not bias and form in stock.needs_a_rule
    check = assert_steps_with_the_printed_rules if is_refused else assert_steps
    check(params, kernels(params, stock.letters, form))


def nnx_shapes(build):
    model = nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))
    return {"layer": nnx.to_pure_dict(nnx.state(model, nnx.Param))}


@each_form
@each_bias
@pytest.mark.parametrize("name", LINEN)
def test_linen_layers(name, bias, form):
    stock = LINEN[name]
    layer = stock.build(bias)
    shapes = jax.eval_shape(layer.init, KEY, np.zeros(stock.example))["params"]
    prefix = "Scan" * (form == "scanned")
    assert_stock(stock, {f"{prefix}{type(layer).__name__}_0": filled(shapes, form)}, form, bias)


@each_form
@each_bias
@pytest.mark.parametrize("name", NNX)
def test_nnx_layers(name, bias, form):
    shapes = nnx_shapes(functools.partial(NNX[name].build, use_bias=bias))
    assert_stock(NNX[name], filled(shapes, form), form, bias)


@each_form
def test_a_transposed_kernel_is_known_by_its_bias(form):
    build = functools.partial(nnx.ConvTranspose, 4, 12, (3, 3), transpose_kernel=True)
    params = filled(nnx_shapes(build), form)
    assert_steps(params, kernels(params, "iioi", form))


@each_form
def test_the_other_flax_layers(form):
    x, carry = np.zeros((1, 4)), np.zeros((1, 4))
    calls = [(cell(4), carry, x) for cell in (nn.GRUCell, nn.MGUCell, nn.SimpleCell)]
    calls += [(cell(4), (carry, carry), x) for cell in (nn.LSTMCell, nn.OptimizedLSTMCell)]
    calls += [(norm(), x) for norm in (nn.LayerNorm, nn.RMSNorm, nn.PReLU)]
    calls += [(nn.GroupNorm(2), x), (nn.InstanceNorm(), x[None]), (nn.BatchNorm(False), x)]
    calls += [(nn.Embed(30, 4), np.zeros(1, int)), (nn.WeightNorm(nn.Dense(4)), x)]
    calls += [(nn.LayerNorm(feature_axes=(0, 1)), np.zeros((3, 4)))]
    trees = [jax.eval_shape(layer.init, KEY, *inputs)["params"] for layer, *inputs in calls]
    cells = nnx.GRUCell, nnx.LSTMCell, nnx.OptimizedLSTMCell, nnx.SimpleCell, nnx.Embed
    trees += [nnx_shapes(functools.partial(cell, 4, 4)) for cell in cells]
    trees += [nnx_shapes(functools.partial(nnx.LoRALinear, 4, 4, lora_rank=4))]
    params = {f"part_{index}": tree for index, tree in enumerate(filled(trees, form))}
    assert_steps(params, kernels(params, "io", form))
    for tree in params.values():  # None leans on the others.
        assert set(dro.Layout().views(tree)) <= set(dro.Layout().views(params))


class Table(eqx.nn.Embedding):
    pass


@each_form
@each_bias
@pytest.mark.quick
def test_equinox_layers(bias, form):
    def model():
        options = {"use_bias": bias, "key": KEY}
        return {
            "a": eqx.nn.Linear(4, 12, **options),
            "b": eqx.nn.Conv1d(4, 12, 3, **options),
            "c": eqx.nn.ConvTranspose2d(4, 12, (1, 3), **options),
            "d": eqx.nn.GRUCell(4, 4, **options),
            "e": eqx.nn.LSTMCell(3, 3, **options),
            "f": eqx.nn.MultiheadAttention(4, 12, use_output_bias=bias, key=KEY),
            "g": eqx.nn.WeightNorm(eqx.nn.Conv1d(4, 12, 3, **options)),
            "h": eqx.nn.SpectralNorm(eqx.nn.Linear(4, 12, **options), "weight", key=KEY),
            "i": Table(30, 12, key=KEY),
            "j": eqx.nn.LayerNorm((4, 12), use_bias=bias),
            "k": eqx.nn.PReLU(jnp.ones((4, 12))),
        }

    params = filled(jax.eval_shape(lambda: eqx.filter(model(), eqx.is_inexact_array)), form)
    weights = {p: x for p, x in by_path(params).items() if re.match(r"[a-h]/.*weight", p)}
    stack = "s" * (form == "scanned")
    assert_steps(params, {p: f"{stack}o".ljust(x.ndim, "i") for p, x in weights.items()})


def test_haliax_layers_are_known_by_their_named_axes():
    class Axis(NamedTuple):
        name: str

    class NamedArray(eqx.Module):
        array: jax.Array
        axes: tuple = eqx.field(static=True)

    class Linear(eqx.Module):
        __module__ = "haliax.nn.linear"
        weight: NamedArray
        In: object = eqx.field(static=True)
        Out: object = eqx.field(static=True)

    layers, heads, size, embed = map(Axis, ("layers", "heads", "size", "embed"))
    weight = NamedArray(filled(np.zeros((2, 4, 3, 12))), (layers, heads, size, embed))
    params = {"a": Linear(weight, embed, (heads, size)), "b": Linear(weight, (heads, size), embed)}
    assert_steps(params, {"a/weight/array": "sooi", "b/weight/array": "siio"})
