"""The whitened step against float64 references, and on gradients that could break it.

The tests of Optax's wrappers, of checkpoints and of sharding run it as well.
"""

import functools
import re

import chex
import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy.linalg import block_diag

import dro_optax as dro
from dro_optax.linalg.inverse_root import inverse_root
from dro_optax.steps.engine import leaves
from tests.steps.helpers import EXACT, normal, polar64, run

STEPS = 260
DROSD = dro.drosd(1.0, whitening=dro.Kronecker())


def correlated(rows, columns, steps=STEPS):
    """Gradients whose second moment is a Kronecker product, far from the identity."""
    left, right = (
        polar64(normal(side, side, seed=side))[0] * np.geomspace(1, 0.1, side)
        for side in (rows, columns)
    )
    return (left @ normal(steps, rows, columns) @ right.T).astype(np.float32)


GRADIENTS = correlated(8, 20)


@functools.partial(jax.jit, static_argnums=0)
def history(tx, gradients):
    """The last state, and every update."""
    start = tx.init(jax.tree.map(lambda x: x[0], gradients))
    return jax.lax.scan(lambda state, x: tx.update(x, state)[::-1], start, gradients)


def distance(a, b):
    a, b = np.asarray(a), np.asarray(b)
    return np.linalg.norm(a - b, axis=(-2, -1)) / np.linalg.norm(b, axis=(-2, -1))


def power(x, exponent):
    values, vectors = np.linalg.eigh(x)
    return vectors * values**exponent @ vectors.conj().T


def fourth_root(gradients, width, damping=0.002):
    """L^(−¼) for the rows, when every gradient is taken in."""
    width = min(width, gradients.shape[1])
    weights = 0.98 ** np.arange(len(gradients))[::-1] / np.linalg.norm(gradients, axis=(1, 2)) ** 2
    gram = np.einsum("t,tik,tjk->ij", weights, gradients, gradients.conj())
    gram *= width * -(-len(gram) // width) / np.trace(gram)
    blocks = [gram[at : at + width, at : at + width] for at in range(0, len(gram), width)]
    damped = (x + (damping + 1e-4 * np.linalg.norm(x)) * np.eye(len(x)) for x in blocks)
    return block_diag(*(power(x, -0.25) for x in damped))


def fourth_roots(gradients, width):
    _, inputs, outputs = gradients.shape
    left = fourth_root(gradients, width, 0.1 if inputs > outputs else 0.002)
    return left, fourth_root(gradients.conj().swapaxes(1, 2), width)


@pytest.mark.parametrize("spectrum", [np.geomspace(1, 2e-4, 24), [1] + [1e-4] * 23, [1] * 24])
@pytest.mark.parametrize("digits", [23, 10], ids=["float32", "TF32"])
def test_inverse_root(spectrum, digits, monkeypatch):
    def rounding_matmul(*operands):
        return jnp.matmul(*(jax.lax.reduce_precision(x, 8, digits) for x in operands))

    monkeypatch.setattr("dro_optax.linalg.inverse_root.quick_matmul", rounding_matmul)
    basis = polar64(normal(24, 24))[0]
    x = 50 * basis * spectrum @ basis.T
    ratios = np.linalg.eigvals(inverse_root(jnp.float32(x[None]), 1e-4)[0] @ power(x, 0.5))
    np.testing.assert_allclose(ratios, 1, atol=0.05)


@pytest.mark.quick
def test_with_an_exact_norm_it_solves_the_whitened_subproblem():
    gradients = correlated(4, 4, steps=12)
    tx = dro.scale_by_wasserstein(kappa=3.0, norm=EXACT, whitening=dro.Kronecker(every=1))
    a, b = fourth_roots(gradients, 4)
    a *= 2 / np.linalg.norm(a @ polar64(a @ gradients[-1] @ b)[0] @ b)
    step = cp.Variable((4, 4))
    size = cp.sigma_max(np.linalg.inv(a) @ step @ np.linalg.inv(b))
    slope = cp.sum(cp.multiply(step, gradients[-1]))
    cp.Problem(cp.Minimize(slope + 3.0 / 2 * size**2)).solve("CLARABEL")
    assert distance(-history(tx, gradients)[1][-1], step.value) < 0.04
    assert distance(-np.multiply(*polar64(gradients[-1])) / 3, step.value) > 0.3


@pytest.mark.parametrize(
    ("shape", "block_size", "ratio", "unit"),
    [((8, 20), 1024, 1, 1), ((8, 20), 1024, 4, 1), ((11, 6), 4, 1, 1), ((6, 6), 1024, 1, 1j)],
)
def test_the_default_is_one_quintic_between_fourth_roots(shape, block_size, ratio, unit):
    gradients = correlated(*shape, steps=12)
    gradients = gradients + unit * gradients[::-1] / 2
    tx = dro.scale_by_wasserstein(whitening=dro.Kronecker(1, block_size, block_ratio=ratio))
    a, b = fourth_roots(gradients, min(block_size, ratio * min(shape)))
    u, values, vh = np.linalg.svd(a @ gradients[-1] @ b, full_matrices=False)
    values /= np.linalg.norm(values, 8)
    direction = a @ u * (values * np.polyval([10.491, -15.067, 5.967], values**2)) @ vh @ b
    update = history(tx, gradients)[1][-1]
    assert distance(update / np.linalg.norm(update), direction / np.linalg.norm(direction)) < 0.05


def test_a_full_step_is_as_large_as_muons_and_descends():
    tx = dro.scale_by_running_norm(p=1.0001, whitening=dro.Kronecker())
    updates = history(tx, GRADIENTS)[1]
    sizes = np.linalg.norm(updates, axis=(1, 2))
    np.testing.assert_allclose(np.quantile(sizes, [0.1, 1]), 8**0.5, rtol=0.01)
    assert np.all(np.sum(updates * GRADIENTS, (1, 2)) > 0)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_scale_of_the_loss_does_not_matter(scale):
    scaled, plain = (history(DROSD, x)[1] for x in (np.float32(scale) * GRADIENTS, GRADIENTS))
    assert distance(scaled, plain).max() < 2e-3


def test_zero_gradients_move_nothing_and_keep_the_statistics():
    is_frozen = np.arange(STEPS)[:, None, None] < 103
    updates = history(DROSD, np.where(is_frozen, 0, GRADIENTS))[1]
    assert not np.any(updates[:103])
    assert distance(updates, history(DROSD, GRADIENTS)[1])[-20:].max() < 0.05

    state, updates = history(DROSD, np.where(is_frozen, GRADIENTS, 0))
    assert np.abs(updates[165:]).max() < 0.005
    chex.assert_tree_all_finite(state)


@pytest.mark.parametrize("entries", [normal, lambda size, seed: np.ones(size, np.float32)])
def test_rank_one_invents_nothing(entries):
    gradient = np.outer(entries(8, seed=0), entries(20, seed=1))
    updates = history(DROSD, np.broadcast_to(gradient, GRADIENTS.shape))[1]
    values = np.linalg.svd(updates, compute_uv=False) / (20 / 8) ** 0.5
    np.testing.assert_allclose(values[:, 0], 1, atol=0.01)
    assert values[:, 1].max() < 0.005
    assert np.all(np.sum(updates * gradient[None], (1, 2)) < 0)


def test_a_low_rank_step_is_no_larger_than_its_rank_asks():
    gradients = normal(8, 3) @ normal(STEPS, 3, 20)
    sizes = np.linalg.norm(history(DROSD, gradients)[1], axis=(1, 2)) / (20 / 8) ** 0.5
    assert np.median(sizes) == pytest.approx(3**0.5, rel=0.2)


def test_dead_rows_and_columns_stay_still():
    gradients = GRADIENTS.copy()
    gradients[:, 2], gradients[:, :, 8:16] = 0, 0  # The columns are a whole block.
    updates = history(DROSD, gradients)[1]
    assert not np.any(updates[:, 2])
    assert not np.any(updates[:, :, 8:16])
    assert np.linalg.norm(updates, axis=(1, 2)).min() > 1


@pytest.mark.parametrize("spike", [1e6, 1e25, np.nan])
def test_a_spike_is_soon_forgotten(spike):
    """At step 100, when the statistics take a gradient in. There is no momentum to hold it."""
    tx, spiked = without_momentum(), GRADIENTS.copy()
    spiked[99] = spike * np.outer(normal(8), normal(20))
    ours, clean = (history(tx, x)[1] for x in (spiked, GRADIENTS))
    assert distance(ours[100:], clean[100:]).max() < 0.6
    assert distance(ours[180:], clean[180:]).max() < 0.2
    assert distance(ours[250:], clean[250:]).max() < 0.08


@functools.cache
def without_momentum():
    return dro.scale_by_wasserstein(whitening=dro.Kronecker())


@pytest.mark.parametrize("shape", [(8, 20), (20, 8), (8, 8)])
def test_an_out_in_twin_takes_the_transposed_step(shape):
    gradients = correlated(*shape, steps=45)
    layout = dro.Layout({"twin": dro.MatrixAxes(1, 0)})
    tx = dro.drosd(1.0, whitening=dro.Kronecker(), layout=layout)
    updates = history(tx, {"kernel": gradients, "twin": gradients.swapaxes(1, 2)})[1]
    assert distance(updates["twin"].swapaxes(1, 2), updates["kernel"]).max() < 2e-3


def test_stacked_and_fused_matrices_step_as_they_would_alone():
    parts = GRADIENTS, GRADIENTS[::-1]
    layout = dro.Layout({"fused": dro.MatrixAxes(0, 1, split=2), "stack": dro.MatrixAxes(1, 2)})
    tx = dro.drosd(1.0, whitening=dro.Kronecker(), layout=layout)
    tree = {"fused": np.concatenate(parts, 2), "stack": np.stack(parts, 1)}
    updates = history(tx, tree)[1]
    alone = np.stack([history(DROSD, part)[1] for part in parts], 1)
    assert distance(updates["stack"], alone).max() < 2e-3
    assert distance(np.stack(np.split(updates["fused"], 2, 2), 1), alone).max() < 2e-3


def test_sixteen_bit_gradients_keep_full_precision_inside():
    gradients = GRADIENTS.astype(jnp.bfloat16)
    updates = history(DROSD, gradients)[1]
    assert updates.dtype == jnp.bfloat16
    assert distance(np.float32(updates), history(DROSD, np.float32(gradients))[1]).max() < 0.01


@pytest.mark.parametrize("damping", [1e-6, 0.002, 1e6])
def test_a_gpus_float16_products_neither_overflow_nor_vanish(damping, monkeypatch):
    """The gradient also turns to rows and columns that were dead, where the roots are largest."""
    dense, turning = correlated(96, 192, steps=30), correlated(96, 192, steps=30)
    turning[:27, 48:], turning[:27, :, 96:] = 0, 0
    ones = np.where(np.arange(30)[:, None, None] < 27, dense - dense.mean(1, keepdims=True), 1)
    ones -= (np.arange(30)[:, None, None] < 27) * ones.mean(2, keepdims=True)
    gradients = np.stack([dense, turning, ones], 1)

    def updates():
        jax.clear_caches()
        return history(dro.drosd(1.0, whitening=dro.Kronecker(damping=damping)), gradients)[1]

    on_cpu = updates()
    monkeypatch.setattr(leaves, "by_platform", lambda function, *rest: function("gpu", *rest))
    on_gpu = updates()
    jax.clear_caches()
    assert 1e-4 < distance(on_gpu, on_cpu).max() < 0.05


def test_the_roots_take_turns():
    """Of the four blocks here, at most one is refreshed at a step, and each once in 20."""
    tx = without_momentum()

    def step(state, gradient):
        new = tx.update(gradient, state)[1]
        pairs = zip(*(jax.tree.leaves(x.second_moments) for x in (state, new)), strict=True)
        return new, jnp.concatenate([jnp.triu(a != b, 1).any((1, 2)) for a, b in pairs])

    is_refreshed = jax.lax.scan(step, tx.init(GRADIENTS[0]), GRADIENTS[:60])[1]
    assert is_refreshed[:5].all()
    assert is_refreshed[5:].sum(1).max() == 1
    assert is_refreshed[20:].sum(0).tolist() == [2] * 4


def state_over_parameters(shapes, **options):
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    tx = dro.scale_by_running_norm(momentum=0.9, whitening=dro.Kronecker(**options))
    state = jax.tree.leaves(jax.eval_shape(tx.init, params))
    return sum(x.size * x.dtype.itemsize for x in state) / sum(4 * x.size for x in params)


def test_the_state_is_bounded():
    for width in 64, 768, 1000, 4096:
        layer = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
        assert state_over_parameters(layer) < 2.53
    assert state_over_parameters([(50_257, 768)]) < 2.05
    assert state_over_parameters([(50_257, 768)], block_size=64) < 1.1


def test_the_step_is_products_only():
    text = jax.jit(DROSD.update).lower(GRADIENTS[0], DROSD.init(GRADIENTS[0])).as_text()
    assert not re.search("lapack|eigh|cholesky|qr_|svd", text)


def test_vectors_are_not_whitened():
    tree = {"bias": normal(5), "column": normal(5, 1), "number": 2.0}
    txs = (dro.scale_by_wasserstein(whitening=option) for option in (dro.Kronecker(), None))
    chex.assert_trees_all_equal(*(run(tx, tree)[0] for tx in txs))


def test_a_radius_is_measured_in_the_whitened_norm():
    """The two microbatches are G ± G, so the error that they show is G itself."""
    tx = dro.scale_by_shrinkage(dro.MicrobatchNoise(0.5), 1.0, whitening=dro.Kronecker())
    samples = np.stack([2 * GRADIENTS[2], 0 * GRADIENTS[2]])
    info = dro.step_info(run(tx, *GRADIENTS[:3], sample_grads=samples)[1])
    assert info.radius == pytest.approx(float(info.norm), rel=1e-3)
    assert info.norm < 0.95 * polar64(GRADIENTS[2])[1]


def test_derivatives_pass_through_the_step():
    def loss(gradient):
        return jnp.sum(run(without_momentum(), gradient)[0] * GRADIENTS[1])

    slope = jax.jit(jax.grad(loss))(GRADIENTS[0])
    # The step is proportional to the gradient, and the roots do not depend on its scale.
    assert np.sum(slope * GRADIENTS[0]) == pytest.approx(float(loss(GRADIENTS[0])), rel=1e-2)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh_the_statistics_are_neither_copied_nor_computed_twice(kind):
    mesh = jax.make_mesh((4, 2), ("data", "model"), axis_types=(kind, kind))

    def compiled(sharding):
        params = [jax.device_put(np.zeros((32, 64), np.float32), sharding)] * 8
        return jax.jit(DROSD.update).lower(params, DROSD.init(params)).compile()

    sharded, single = compiled(NamedSharding(mesh, P("data", "model"))), compiled(None)
    assert sharded.cost_analysis()["flops"] <= single.cost_analysis()["flops"] / 6
    for size in "argument_size_in_bytes", "output_size_in_bytes":
        part, whole = (getattr(x.memory_analysis(), size) for x in (sharded, single))
        assert part < whole / 6
    assert not re.search(" all-| collective-permute", sharded.as_text().split("\nENTRY")[0])


@pytest.mark.parametrize(
    "other", [None, dro.Kronecker(block_size=4)], ids=["no whitening", "other blocks"]
)
def test_the_state_of_other_options_is_refused(other):
    txs = DROSD, dro.drosd(1.0, whitening=other)
    for made, used in txs, txs[::-1]:
        with pytest.raises(ValueError, match="whitening"):
            used.update(GRADIENTS[0], made.init(GRADIENTS[0]))


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: dro.Kronecker(every=0), "every"),
        (lambda: dro.Kronecker(every=2.5), "every"),
        (lambda: dro.Kronecker(block_size=None), "block_size"),
        (lambda: dro.Kronecker(decay=1.0), "decay"),
        (lambda: dro.Kronecker(damping=0.0), "damping"),
        (lambda: dro.Kronecker(long_input_damping=-1), "long_input_damping"),
        (lambda: dro.drosd(0.02, whitening=dro.Kronecker), "whitening"),
        (lambda: dro.scale_by_wasserstein(whitening=True), "whitening"),
    ],
)
def test_bad_options_are_named(build, name):
    with pytest.raises((TypeError, ValueError), match=name):
        build()
