"""The reweighting sets and their functions on arrays, against convex programs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import dro_optax as dro
from references import reweighting as exact
from tests.steps.helpers import float64_mode

RNG = np.random.default_rng(0)
LOSSES, WEIGHTS = RNG.normal(size=8).astype(np.float32), RNG.uniform(0.5, 2, 8).astype(np.float32)
IDS, ONES = np.array([0, 3, 0, 1, 3, 3, 1, 0]), np.ones(8, np.float32)  # groups 2 and 4 are absent


def kinked(size):
    """Half the expected worst of two draws, and half a CVaR."""
    return lambda u: (u**2 + (u - 1 + size + abs(u - 1 + size)) / (2 * size)) / 2


# name: the function of (losses, size, ids), the set of a size, and the reference
FAMILY = {
    "kl": (
        lambda losses, size, ids, **options: dro.kl_loss(losses, radius=size, **options),
        lambda size: dro.KL(radius=size),
        exact.kl,
    ),
    "chi_square": (
        lambda losses, size, ids, **options: dro.chi_square_loss(losses, radius=size, **options),
        lambda size: dro.ChiSquare(radius=size),
        exact.chi_square,
    ),
    "cvar": (
        lambda losses, size, ids, **options: dro.cvar_loss(losses, tail=size, **options),
        lambda size: dro.CVaR(tail=size),
        exact.cvar,
    ),
    "spectral": (
        lambda losses, size, ids, **options: dro.spectral_loss(
            losses, distortion=kinked(size), **options
        ),
        lambda size: dro.Spectral(kinked(size)),
        lambda losses, weights, size: exact.spectral(losses, weights, kinked(size)),
    ),
    "groups": (
        lambda losses, size, ids, **options: dro.group_loss(losses, ids, num_groups=5, **options),
        lambda size: dro.Groups(5),
        lambda losses, weights, size: exact.groups(losses, weights, IDS),
    ),
}
CASES = {
    "plain": (LOSSES, ONES),
    "weighted": (LOSSES, WEIGHTS),
    "negative": (-np.abs(LOSSES) - 3, WEIGHTS),
    "offset": (LOSSES + 1e4, WEIGHTS),
    "ties": (np.float32([1, 0, 1, 0, -1, 1, 0, 0]), ONES),
    "constant": (0 * ONES, WEIGHTS),
    "zero weights": (LOSSES, WEIGHTS * np.float32([1, 1, 0, 0, 1, 1, 0, 1])),
    "one row": (LOSSES, np.eye(8, dtype=np.float32)[3]),
}
each_set = pytest.mark.parametrize("name", FAMILY)


@functools.cache
def compiled(name):
    def value(losses, size, weights, ids=IDS):
        return FAMILY[name][0](losses, size, ids, weights=weights)

    return jax.jit(jax.value_and_grad(value, (0, 1, 2)))


def assert_solves_the_program(function, name, losses, weights, size):
    value, (gradient, *_) = function(losses, size, weights)
    expected, worst = FAMILY[name][2](losses, weights, size)
    assert_allclose(value, expected, rtol=2e-7, atol=3e-6)
    # The interior-point solver too shares weight among ties, but only roughly evenly.
    assert_allclose(gradient, worst, atol=2e-4 if len(set(losses)) == len(losses) else 0.1)
    assert_allclose([gradient.sum(), gradient @ (losses - expected)], [1, 0], atol=2e-5)


@each_set
@pytest.mark.parametrize("case", CASES)
def test_value_and_gradient_match_the_convex_program(name, case):
    for size in (0.05, 0.25, 1.0):
        assert_solves_the_program(compiled(name), name, *CASES[case], size)


@pytest.mark.parametrize("name", ["kl", "chi_square", "cvar"])
def test_the_accelerators_path_has_no_open_loop_and_the_same_results(name, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.clear_caches()
    try:
        function = compiled.__wrapped__(name)
        assert "while[" not in str(jax.make_jaxpr(function)(LOSSES, 0.25, ONES))
        for case in CASES.values():
            for size in (0.01, 1.0):
                assert_solves_the_program(function, name, *case, size)
        many = function(LOSSES.repeat(2000), 0.3, WEIGHTS.repeat(2000))[0]
        assert_allclose(many, FAMILY[name][2](LOSSES, WEIGHTS, 0.3)[0], rtol=1e-4)
    finally:
        jax.clear_caches()


@each_set
def test_derivatives_in_the_size_and_the_weights(name):
    _, (_, by_size, by_weights) = compiled(name)(LOSSES, 0.3, WEIGHTS)
    change, h = np.cos(np.arange(8)), 2e-3
    ends = [FAMILY[name][2](LOSSES, WEIGHTS + t * change, 0.3 + t)[0] for t in (h, -h)]
    assert_allclose(by_size + by_weights @ change, (ends[0] - ends[1]) / (2 * h), atol=1e-3)


@each_set
def test_masks_bad_numbers_and_extreme_scales(name):
    run = compiled(name)
    value, (gradient, *_) = run(LOSSES * np.nan, 0.3, 0 * ONES)
    assert value == 0
    assert not gradient.any()
    weights = CASES["zero weights"][1]
    clean, dirty = (
        run(np.where(weights > 0, LOSSES, np.float32(x)), 0.3, weights) for x in (0, np.nan)
    )
    assert clean[0] == dirty[0]
    assert (clean[1][0] == dirty[1][0]).all()
    for bad in (np.nan, np.inf):
        assert_allclose(run(np.where(IDS == 1, np.float32(bad), LOSSES), 0.3, ONES)[0], bad)
    assert np.isnan(run(LOSSES, 0.3, WEIGHTS - 1)[0])
    for scale in (1e-12, 1e30):
        assert_allclose(
            run(scale * LOSSES, 0.3, ONES)[0], scale * run(LOSSES, 0.3, ONES)[0], rtol=1e-5
        )


@each_set
@pytest.mark.quick
def test_tokens_with_a_mask_and_row_weights_under_vmap(name):
    tokens = np.stack([LOSSES, -LOSSES]).reshape(2, 4, 2)
    where, weights, ids = np.arange(8).reshape(4, 2) != 5, WEIGHTS[:4], IDS[:4]

    def value(losses):
        return FAMILY[name][0](losses, 0.3, ids, where=where, weights=weights)

    flat = (0.3, weights.repeat(2) * where.ravel(), ids.repeat(2))
    expected = [compiled(name)(each.ravel(), *flat)[0] for each in tokens]
    assert_allclose(jax.jit(jax.vmap(value))(tokens), expected, rtol=1e-5)


@each_set
def test_the_set_reports_the_weights_that_the_function_differentiates_to(name):
    ambiguity = FAMILY[name][1](0.3)
    value, info = jax.jit(
        lambda x: dro.risk(jnp.negative, x, ambiguity=ambiguity, groups=IDS, weights=WEIGHTS)
    )(-LOSSES)
    expected, (gradient, by_size, _) = compiled(name)(LOSSES, 0.3, WEIGHTS)
    assert_allclose([value, info.weights @ info.losses], expected, rtol=1e-5)
    assert_allclose(info.weights, gradient, atol=1e-6)
    if hasattr(ambiguity, "radius"):
        assert_allclose(info.multiplier, by_size, rtol=1e-5)


@each_set
def test_meshes_and_shard_map(name):
    expected = compiled(name)(LOSSES, 0.3, WEIGHTS)

    def run(losses, weights, ids, **options):
        return jax.value_and_grad(FAMILY[name][0])(losses, 0.3, ids, weights=weights, **options)

    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,), devices=jax.devices()[:4])
    data = jax.device_put((LOSSES, WEIGHTS, IDS), jax.NamedSharding(mesh, P("data")))
    split = jax.shard_map(
        functools.partial(run, axis_name="data"),
        mesh=mesh,
        in_specs=P("data"),
        out_specs=(P(), P("data")),
    )
    for value, gradient in (jax.jit(function)(*data) for function in (run, split)):
        assert_allclose(value, expected[0], rtol=1e-5)
        assert_allclose(gradient, expected[1][0], atol=1e-6)


@each_set
def test_precision_follows_the_losses_under_strict_promotion(name):
    function = jax.value_and_grad(lambda losses: FAMILY[name][0](losses, 0.3, IDS, weights=WEIGHTS))
    with float64_mode(), jax.numpy_dtype_promotion("strict"), jax.checking_leaks():
        for given, kept in [(jnp.bfloat16, np.float32), (np.float32, np.float32)]:
            assert jax.eval_shape(function, LOSSES.astype(given))[0].dtype == kept
        value = jax.jit(function)(LOSSES.astype(float) + 1e9)[0]
    assert_allclose(float(value) - 1e9, FAMILY[name][2](LOSSES, WEIGHTS, 0.3)[0], atol=2e-6)


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("name", ["chi_square", "cvar", "spectral", "groups"])
def test_many_losses_that_the_compiler_may_recompute(name):
    """So many that a row's weight is near float32's rounding of the total."""
    x = np.random.default_rng(0).normal(size=300_000).astype(np.float32)
    ids, losses = (x > 1).astype(int), x.astype(float) ** 2 + 0.1
    ranks = (losses.argsort().argsort() + 0.5) / len(x)
    ratios = {
        "chi_square": 1 + 0.5 * (losses - losses.mean()) / losses.std(),
        "cvar": 8.0 * (ranks > 0.875),
        "spectral": ranks + 4 * (ranks > 0.875),
        "groups": ids / ids.mean(),
    }[name]

    def value(shift, x, ids):
        return FAMILY[name][0](x * x + shift, 0.125, ids)

    found, gradient = jax.jit(jax.value_and_grad(value))(np.full_like(x, 0.1), x, ids)
    assert_allclose(found, np.mean(ratios * losses), rtol=2e-5)
    assert np.abs(len(x) * np.asarray(gradient) - ratios).mean() < 2e-4


@pytest.mark.parametrize("radius", [0.0, 0.1, 1.5, 50.0])
def test_chi_square_from_the_mean_to_the_maximum_and_at_its_own_multiplier(radius):
    value, (gradient, multiplier, _) = compiled("chi_square")(LOSSES, radius, ONES)
    assert_allclose(value, exact.chi_square(LOSSES, ONES, radius)[0], atol=1e-5)
    fixed = jax.value_and_grad(dro.chi_square_loss)(
        LOSSES, radius=radius, multiplier=multiplier if radius else np.inf
    )
    assert_allclose(fixed[0], value, atol=1e-6)
    assert_allclose(fixed[1], gradient, atol=1e-6)


def test_the_hessian_of_chi_square():
    change = np.cos(np.arange(8, dtype=np.float32))
    gradient = jax.grad(lambda losses: dro.chi_square_loss(losses, radius=1.0))
    ends = [compiled("chi_square")(LOSSES + t * change, 1.0, ONES)[1][0] for t in (1e-2, -1e-2)]
    found = jax.jit(lambda losses: jax.jvp(gradient, [losses], [change])[1])(LOSSES)
    assert_allclose(found, (ends[0] - ends[1]) / 2e-2, atol=1e-3)


def test_input_as_users_bring_it():
    assert dro.cvar_loss(3, tail=0.1) == 3
    losses, ids = pd.Series([1, 5, 4, 9], dtype="Int64"), pd.Series([0.0, 0.0, 1.0, -1.0])
    assert dro.group_loss(losses, ids, num_groups=2, where=ids >= 0) == 4
    assert dro.group_loss(losses, [True, True, False, True], num_groups=2) == 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dro.cvar_loss(LOSSES, tail=0), "tail must be greater than 0"),
        (lambda: dro.CVaR(tail=95), "tail must be at most 1"),
        (lambda: dro.Spectral(jnp.sqrt), "distortion must be convex"),
        (lambda: dro.Spectral(lambda u: u**0.99), "distortion must be convex"),
        (lambda: dro.Spectral(lambda u: 2 * u**2), r"distortion must run from \(0, 0\)"),
        (lambda: dro.Spectral(lambda u: 2 * u**2 - u), "distortion must never fall"),
        (lambda: jax.jit(lambda x: dro.spectral_loss(x, distortion=jnp.sqrt))(LOSSES), "convex"),
        (lambda: dro.group_loss(LOSSES, IDS, num_groups=3), "groups must hold .* got 3"),
        (lambda: dro.group_loss(LOSSES, IDS - 1, num_groups=5), "groups must hold .* got -1"),
        (lambda: dro.group_loss(LOSSES, IDS / 2, num_groups=5), "groups must hold .* got 1.5"),
        (lambda: jax.jit(lambda x: dro.group_loss(x, IDS, num_groups=3))(LOSSES), "got 3"),
        (lambda: dro.group_loss(LOSSES, IDS[:3], num_groups=5), r"groups must have shape \(8,\)"),
        (lambda: dro.risk(jnp.sin, LOSSES, ambiguity=dro.Groups(2)), "pass groups="),
        (lambda: dro.chi_square_loss(LOSSES), "radius or a multiplier"),
        (lambda: dro.kl_loss([], radius=1), "must not be empty"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_bad_traced_input_gives_nan():
    for name, size in [("cvar", 0.0), ("cvar", 1.5), ("chi_square", -1.0), ("spectral", -0.5)]:
        assert np.isnan(compiled(name)(LOSSES, size, ONES)[0])
    assert np.isnan(compiled("groups")(LOSSES, 0.3, ONES, IDS + 2)[0])
