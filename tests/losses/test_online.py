"""The online form: small batches reach the whole population's optimum."""

import functools
import json
from pathlib import Path

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import dro_optax as dro
from references import reweighting as exact
from tests.steps.helpers import float64_mode
from tests.steps.test_checkpoints import by_path, restore

RNG = np.random.default_rng(0)
ROWS, ONES = 128, np.ones(128)
IDS = RNG.choice(3, ROWS, p=[0.7, 0.2, 0.1])
X = np.float32(np.c_[RNG.normal(size=(ROWS, 2)), ONES])
SLOPES = np.array([[1, 1, 0], [1, -1, 1], [-1, 0, -1]])
Y = np.float32((X * SLOPES[IDS]).sum(1) + 0.5 * RNG.normal(size=ROWS))
LOSSES = np.float32(RNG.exponential(size=ROWS))
SETS = {
    "kl": dro.KL(radius=0.5),
    "chi_square": dro.ChiSquare(radius=1.0),
    "cvar": dro.CVaR(tail=0.1),
    "groups": dro.Groups(4),  # the last is never seen
    "spectral": dro.Spectral(lambda u: u**3),
}
each_set = pytest.mark.parametrize("name", SETS)


def population_risk(name, losses, weights=ONES):
    if name == "spectral":
        order = np.argsort(losses)
        return np.diff((weights[order].cumsum() / weights.sum()) ** 3, prepend=0) @ losses[order]
    size = {"kl": 0.5, "chi_square": 1.0, "cvar": 0.1, "groups": IDS}[name]
    return getattr(exact, name)(losses, weights, size)[0]


@functools.cache
def least_risk(name):
    """The full-batch optimum of least squares, from each set's dual."""
    losses, level, scale = cp.square(X @ cp.Variable(3) - Y), cp.Variable(), cp.Variable()
    excess, terms = cp.pos(losses - level), cp.Variable(ROWS)
    constraints = []
    if name == "kl":
        bound = cp.Variable(ROWS)
        cone = cp.ExpCone(bound - level, scale * ONES, terms)
        risk, constraints = level + 0.5 * scale, [bound >= losses, cone, cp.mean(terms) <= scale]
    elif name == "chi_square":
        risk = level + (3 / ROWS) ** 0.5 * cp.norm(excess)
    elif name == "cvar":
        risk = level + cp.mean(excess) / 0.1
    else:
        risk = cp.max((np.eye(3)[IDS] / np.bincount(IDS)).T @ losses)
    return cp.Problem(cp.Minimize(risk), constraints).solve(cp.CLARABEL)


def epochs(count, batch_size):
    order = np.random.default_rng(1).permuted(np.tile(np.arange(ROWS), (count, 1)), axis=1)
    return order.reshape(-1, batch_size)


@pytest.mark.parametrize("batch_size", [1, 32])
@pytest.mark.parametrize("name", ["kl", "chi_square", "cvar", "groups"])
def test_microbatches_reach_the_full_batch_optimum(name, batch_size):
    batches, tracker = epochs(400, batch_size), dro.online(SETS[name])
    # Microbatches of one are accumulated eight at a time.
    every = 8 if batch_size == 1 else 1
    tx = optax.MultiSteps(optax.adam(optax.linear_schedule(0.02, 0, len(batches) // every)), every)

    def step(carry, batch):
        (params, tx_state, state), (x, y, ids) = carry, batch
        objective = lambda params: tracker.loss(state, (x @ params - y) ** 2, groups=ids)  # noqa: E731
        gradient, state = jax.grad(objective, has_aux=True)(params)
        updates, tx_state = tx.update(gradient, tx_state)
        return (params + updates, tx_state, state), None

    start = jnp.zeros(3), tx.init(jnp.zeros(3)), tracker.init()
    params = jax.lax.scan(step, start, (X[batches], Y[batches], IDS[batches]))[0][0]
    assert population_risk(name, (X @ params - Y) ** 2) < 1.01 * least_risk(name)


@functools.cache
def runner(name):
    def run(losses, ids, weights):
        def step(state, batch):
            return tracker.loss(state, batch[0], batch[1], weights=batch[2])[::-1]

        tracker = dro.online(SETS[name])
        return jax.lax.scan(step, tracker.init(), (losses, ids, weights))

    return jax.jit(run)


ONE_BY_ONE = epochs(200, 1)


def follow(name, losses, weights=ONES):
    """The state, and the mean value of the last epochs, for losses [ROWS] or [steps, 1]."""
    losses = losses[ONE_BY_ONE] if losses.ndim == 1 else losses
    state, values = runner(name)(losses, IDS[ONE_BY_ONE], np.float32(weights)[ONE_BY_ONE])
    return state, np.mean(np.asarray(values, float)[-20 * ROWS :])


@each_set
def test_single_losses_settle_at_the_populations_value_in_any_units(name):
    expected = population_risk(name, LOSSES)
    for shift, scale in [(0, 1), (1e4, 1), (-5, 1e-3), (0, 1e-12), (0, 1e12)]:
        found = follow(name, shift + scale * LOSSES)[1]
        assert_allclose((found - shift) / scale, expected, rtol=0.01)


@each_set
def test_weights_count_across_microbatches(name):
    weights = np.where(LOSSES < 1, 50.0, 10.0) * (np.arange(ROWS) % 7 > 0)
    assert_allclose(
        follow(name, LOSSES, weights)[1], population_risk(name, LOSSES, weights), rtol=0.015
    )


@each_set
def test_it_follows_losses_that_start_equal_or_fall_far(name):
    is_early = np.arange(len(ONE_BY_ONE))[:, None] < 300
    for early in (np.float32(0.7), 100 + LOSSES[ONE_BY_ONE]):
        found = follow(name, np.where(is_early, early, LOSSES[ONE_BY_ONE]))[1]
        assert_allclose(found, population_risk(name, LOSSES), rtol=0.02)


@functools.cache
def one_call(name):
    def value(losses, state, ids, where):
        return dro.online(SETS[name]).loss(state, losses, ids, where=where)

    return jax.jit(jax.value_and_grad(value, has_aux=True))


@each_set
def test_given_the_state_the_loss_is_a_mean_over_rows(name):
    for state in (dro.online(SETS[name]).init(), follow(name, LOSSES)[0]):
        (whole, _), gradient = one_call(name)(LOSSES, state, IDS, ONES > 0)
        parts = [one_call(name)(LOSSES, state, IDS, np.arange(ROWS) % 4 == k) for k in range(4)]
        assert_allclose(np.mean([part[0][0] for part in parts]), whole, rtol=1e-5)
        assert_allclose(np.mean([part[1] for part in parts], 0), gradient, atol=1e-6)


@each_set
def test_an_empty_or_spoiled_batch_leaves_no_trace(name):
    state, spoiled = follow(name, LOSSES)[0], np.where(IDS == 1, np.float32(np.nan), LOSSES)
    for where, expected in [(ONES < 0, 0), (ONES > 0, np.nan)]:
        (value, following), _ = one_call(name)(spoiled, state, IDS, where)
        assert_allclose(value, expected)
        assert jax.tree.all(jax.tree.map(np.array_equal, following, state))


@pytest.mark.parametrize("name", ["kl", "groups"])
def test_a_sharded_batch_keeps_one_replicated_state(name):
    state, tracker = follow(name, LOSSES)[0], dro.online(SETS[name])
    expected = one_call(name)(LOSSES, state, IDS, ONES > 0)[0]
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,), devices=jax.devices()[:4])
    batch = jax.device_put((LOSSES, IDS), jax.NamedSharding(mesh, P("data")))
    state = jax.device_put(state, jax.NamedSharding(mesh, P()))
    split = jax.shard_map(
        functools.partial(tracker.loss, axis_name="data"),
        mesh=mesh,
        in_specs=(P(), P("data"), P("data")),
        out_specs=P(),
    )
    for function in (tracker.loss, split):
        for found, leaf in zip(
            *map(jax.tree.leaves, (jax.jit(function)(state, *batch), expected)), strict=True
        ):
            assert found.sharding.is_fully_replicated
            assert_allclose(found, leaf, rtol=1e-4, atol=1e-5)


@each_set
def test_the_state_keeps_its_types(name):
    with float64_mode(), jax.numpy_dtype_promotion("strict"):
        tracker = dro.online(SETS[name], rate=optax.constant_schedule(0.1))
        value, state = jax.eval_shape(
            tracker.loss, tracker.init(), LOSSES.astype(jnp.bfloat16), IDS
        )
        assert value.dtype == np.float32
        assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype, state, tracker.init()))


def four_batches(name, state):
    values = []
    for k in range(4):
        (value, state), _ = one_call(name)(
            np.sin(np.arange(ROWS, dtype=np.float32)),
            state,
            np.arange(ROWS) % 3,
            np.arange(ROWS) % 4 == k,
        )
        values.append(float(value))
    return values, by_path(state)


@each_set
@pytest.mark.quick
def test_saved_state_restores_and_continues(name):
    """Never rewrite an entry of the file: a new format needs a migration and a new entry."""
    saved = json.loads(Path(__file__).with_name("online_checkpoints.json").read_text())[name]
    state = restore(dro.online(SETS[name]).init(), saved["state"])
    assert_allclose(four_batches(name, state)[0], saved["later values"], rtol=1e-3, atol=1e-4)


def test_bad_options_are_named():
    with pytest.raises(TypeError, match="set that reweights rows"):
        dro.online(dro.Wasserstein(radius=0.1))
    with pytest.raises(ValueError, match="rate must be at most 1"):
        dro.online(SETS["kl"], rate=10)
    tracker = dro.online(SETS["groups"])
    with pytest.raises(ValueError, match="got 7"):
        tracker.loss(tracker.init(), [1.0], [7])
