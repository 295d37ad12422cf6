"""Every loss gives its single-device value and gradient, however the batch is split."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import dro_optax as dro

KEY = jax.random.key(0)
ROWS, WIDTH = 192, 24  # 24 rows a device, which neither the noise's sets nor the chunks divide
RNG = np.random.default_rng(0)
PARAMS = [RNG.normal(size=shape).astype(np.float32) / 4 for shape in [(WIDTH, 8), (8, 8)]]
X = (RNG.normal(size=(ROWS, WIDTH)) * np.linspace(0.2, 2, ROWS)[:, None]).astype(np.float32)
Y = RNG.normal(size=(ROWS, 8)).astype(np.float32)
# The first device has no row that counts, and the others differ in weight.
WEIGHTS = np.maximum(np.arange(ROWS, dtype=np.float32) - 30, 0)
DATA = np.where(WEIGHTS[:, None] > 0, X, np.nan), Y, WEIGHTS
BALL = {"kernel": dro.Gaussian(0.01), "radius": 0.02}
LAYOUTS = {
    "replicated": ((8, 1), [P(), P()]),
    "fsdp": ((8, 1), [P("data"), P("data")]),
    "tensor": ((4, 2), [P(None, "model"), P("model")]),
}


def head(params, hidden, y):
    # On an Explicit mesh, a product over a sharded axis must say how its result is sharded.
    sharding = jax.typeof(y).sharding
    options = {"out_sharding": sharding} if any(sharding.spec) else {}
    return jnp.sum(jax.nn.softplus(jnp.dot(jnp.tanh(hidden), params[1], **options) - y), 1)


def model(params):
    return lambda x, y: head(params, x @ params[0], y)


def sinkhorn(params, x, y, **options):
    return dro.sinkhorn_risk(model(params), KEY, x, y, **BALL, **options)


def linear(params, x, y, **options):
    rest = functools.partial(head, params)
    return dro.sinkhorn_risk(rest, KEY, x, y, linear=params[0], **BALL, **options)


def arrays(params, x, y, **options):
    losses = model(params)(jnp.nan_to_num(x), y)
    blurred = dro.sinkhorn_loss(losses[:, None] * y, epsilon=0.1, radius=0.05, **options)
    return blurred + dro.kl_loss(losses, radius=0.3, **options)


def wasserstein(params, x, y, **options):
    return dro.wasserstein_risk(model(params), x, y, radius=0.3, rounds=2, **options)


def adversarial(params, x, y, **options):
    ball = {"radius": 0.1, "order": math.inf, "temperature": 0.1, "chunk_size": 1400}
    return dro.adversarial_risk(model(params), KEY, x, y, **ball, **options)


LOSSES = {
    "importance": sinkhorn,
    "chunked": functools.partial(sinkhorn, estimator=dro.MonteCarlo(32), chunk_size=3100),
    "linear": linear,
    "multilevel": functools.partial(sinkhorn, estimator=dro.Multilevel(3), multiplier=30.0),
    "arrays": arrays,
    "wasserstein": wasserstein,
    "adversarial": adversarial,
}


def with_gradient(name, **options):
    return jax.value_and_grad(lambda p, x, y, w: LOSSES[name](p, x, y, weights=w, **options))


def flops(compiled):
    return compiled.cost_analysis()["flops"]


@functools.cache
def on_one_device(name):
    compiled = jax.jit(with_gradient(name)).lower(PARAMS, *DATA).compile()
    return compiled(PARAMS, *DATA), flops(compiled)


def make_mesh(kind, shape=(8, 1)):
    return jax.make_mesh(shape, ("data", "model"), axis_types=(kind, kind))


def place(kind, layout="replicated"):
    shape, specs = LAYOUTS[layout]
    mesh = make_mesh(kind, shape)
    params = jax.device_put(PARAMS, [NamedSharding(mesh, spec) for spec in specs])
    return mesh, params, jax.device_put(DATA, NamedSharding(mesh, P("data")))


def assert_same(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, float), np.asarray(b, float)
        assert_allclose(a, b, atol=5e-4 * np.abs(b).max(), equal_nan=False)


def most_numbers_sent(compiled):
    """The size of the largest array that any collective produces."""
    names = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    results = " ".join(re.findall(rf"= (.*?) (?:{names})(?:-start)?\(", compiled.as_text()))
    shapes = re.findall(r"\[([\d,]+)\]", results)
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=1)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_each_device_works_on_its_own_rows(kind, name):
    _, params, data = place(kind)
    compiled = jax.jit(with_gradient(name)).lower(params, *data).compile()
    expected, whole_work = on_one_device(name)
    assert_same(compiled(params, *data), expected)
    assert flops(compiled) < whole_work / 4
    assert most_numbers_sent(compiled) < X.size / 4


@pytest.mark.parametrize(
    ("kind", "layout", "name"),
    [
        (AxisType.Auto, "fsdp", "chunked"),
        (AxisType.Auto, "tensor", "linear"),
        (AxisType.Explicit, "fsdp", "importance"),
        (AxisType.Explicit, "tensor", "linear"),
        pytest.param(AxisType.Explicit, "tensor", "chunked", marks=pytest.mark.quick),
    ],
)
def test_sharded_parameters(kind, layout, name):
    mesh, params, data = place(kind, layout)
    with jax.set_mesh(mesh):
        found = jax.jit(with_gradient(name))(params, *data)
    assert_same(found, on_one_device(name)[0])


def in_shard_map(function, out_specs=P(), **options):  # noqa: B008
    specs = {"in_specs": (P(), *[P("data")] * 3), "out_specs": out_specs}
    return jax.jit(jax.shard_map(function, mesh=make_mesh(AxisType.Auto), **specs, **options))


@pytest.mark.parametrize("name", [name for name in LOSSES if name != "multilevel"])
def test_shard_map_with_an_axis_name(name):
    found = in_shard_map(with_gradient(name, axis_name="data"))(PARAMS, *DATA)
    assert_same(found, on_one_device(name)[0])


def test_shard_map_follows_the_gradient_of_rows_that_have_no_weights():
    def risk(params, x, y, _, **options):
        return sinkhorn(params, x, y, estimator=dro.ImportanceSampling(refine=False), **options)

    found = in_shard_map(functools.partial(risk, axis_name="data"))(PARAMS, X, Y, WEIGHTS)
    assert_same(found, jax.jit(risk)(PARAMS, X, Y, None))


@pytest.mark.quick
def test_pmap_needs_the_usual_mean_of_the_gradients():
    def step(*arguments):
        value, gradient = with_gradient("chunked", axis_name="data")(*arguments)
        return value, jax.lax.pmean(gradient, "data")

    parts = [leaf.reshape(8, -1, *leaf.shape[1:]) for leaf in DATA]
    found = jax.pmap(step, "data", in_axes=(None, 0, 0, 0))(PARAMS, *parts)
    assert_same(jax.tree.map(lambda leaf: np.asarray(leaf)[5], found), on_one_device("chunked")[0])


def test_shard_map_without_an_axis_name_keeps_each_device_to_itself():
    def risk(params, x, y, _):
        return sinkhorn(params, x, y)[None]

    found = np.asarray(in_shard_map(risk, P("data"))(PARAMS, X, Y, WEIGHTS))
    assert_same(found[-1:], jax.jit(risk)(PARAMS, X[-24:], Y[-24:], None))


def test_nested_expectation_on_a_mesh_and_under_an_axis_name():
    def estimate(scale, means, weights, **options):
        def sample(key, means):
            return means + jax.random.normal(key, means.shape)

        def statistic(_, draws):
            return scale * draws.mean(1) ** 2

        options |= {"max_level": 2, "weights": weights}
        return dro.nested_expectation(sample, statistic, KEY, means, **options)

    means = np.linspace(0, 1, 80_000, dtype=np.float32)
    expected = jax.jit(estimate)(1.0, means, means)
    mesh = make_mesh(AxisType.Explicit)
    sharded = jax.device_put(means, NamedSharding(mesh, P("data")))
    assert_same(jax.jit(estimate)(1.0, sharded, sharded), expected)

    def split(scale, means, weights, _):
        return jax.value_and_grad(estimate)(scale, means, weights, axis_name="data")

    assert_allclose(in_shard_map(split)(1.0, means, means, means), 1 / 2 + 1 / 4, atol=0.03)


def test_worst_cases_keep_their_samples_with_their_rows():
    def examine(params, x, y, weights, **options):
        options["weights"] = weights
        blurred = dro.worst_case(model(params), KEY, x, y, **BALL, **options)
        moved = dro.wasserstein_worst_case(model(params), x, y, radius=0.3, rounds=1, **options)
        # Rounding decides how a row is split between two nearly equal places, but not its mean.
        centres = jnp.sum(moved.weights[..., None] * moved.samples, 1)
        return blurred, moved._replace(samples=centres, weights=moved.weights.sum(1))

    def check(blurred, moved):
        # At a smooth maximum, a move and its λ are fixed only to the root of the rounding error.
        multiplier, centres = expected[1].multiplier, expected[1].samples
        assert_allclose(moved.multiplier, multiplier, rtol=2e-3)
        assert_allclose(moved.samples, centres, atol=2e-3 * np.abs(centres).max())
        assert_same((blurred, moved._replace(multiplier=multiplier, samples=centres)), expected)

    expected = jax.jit(examine)(PARAMS, *DATA)
    _, params, data = place(AxisType.Explicit)
    found = jax.jit(examine)(params, *data)
    check(*found)
    assert all(jax.typeof(each.samples).sharding.spec[0] == "data" for each in found)
    points, rows = found[0].draw(KEY, 12)
    assert np.abs(np.asarray(points) - X[np.asarray(rows)]).max() < 1

    specs = jax.tree.map(lambda leaf: P("data") if leaf.ndim else P(), expected)
    split = in_shard_map(functools.partial(examine, axis_name="data"), specs)
    check(*split(PARAMS, *DATA))


def test_eager_calls_on_an_explicit_mesh():
    mesh, _, (_, y, weights) = place(AxisType.Explicit)
    expected = dro.kl_loss(Y[:, 0], radius=0.3, weights=WEIGHTS)
    assert_same(dro.kl_loss(y[:, 0], radius=0.3, weights=weights), expected)
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="radius must be at least 0"):
        dro.kl_loss(y[:, 0], radius=-1)
