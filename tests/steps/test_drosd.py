import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dro_optax as dro
from tests.steps.helpers import EXACT, noise_like, normal, polar64, run, stream

pytestmark = pytest.mark.usefixtures("optimized")
PARAMS = {
    "wide": {"kernel": normal(3, 12), "bias": normal(12)},
    "tall": {"kernel": normal(12, 3)},
    "head": {"kernel": normal(3, 5)},
}


@pytest.mark.quick
def test_matches_a_float64_reference_and_adamw():
    rate, adam_rate = (optax.linear_schedule(start, 0.0, 10) for start in (0.02, 0.005))
    options = {"momentum": 0.8, "decay": 0.9, "radius": 0.5, "max_length": None, "joint": False}
    tx = dro.drosd(
        rate,
        weight_decay=0.1,
        weight_decay_mask={"wide": True, "tall": False, "head": False},
        adam_learning_rate=adam_rate,
        adam_weight_decay=0.3,
        norm=EXACT,
        **options,
    )
    history = [noise_like(PARAMS, seed) for seed in range(3)]
    updates, state = run(tx, *history, params=PARAMS)

    def average(terms, decay):
        return np.average(terms, axis=0, weights=decay ** np.arange(len(terms))[::-1])

    for name, shape_factor, decay in (("wide", 2, 0.1), ("tall", 1, 0)):
        seen = [np.asarray(grads[name]["kernel"], float) for grads in history]
        factors, norms = polar64([average([*seen[: t + 1], seen[t]], 0.8) for t in range(3)])
        length = (norms[-1] - 0.5) / average(norms, 0.9)
        step = shape_factor * length * factors[-1] + decay * PARAMS[name]["kernel"]
        np.testing.assert_allclose(updates[name]["kernel"], -rate(2) * step, atol=1e-6)
        assert dro.step_info(state).length[name]["kernel"] == pytest.approx(length, rel=1e-5)

    for layer, name, decay in (("wide", "bias", 0.3), ("head", "kernel", 0.0)):
        adamw = optax.adamw(adam_rate, weight_decay=decay, nesterov=True)
        reference, _ = run(adamw, *(g[layer][name] for g in history), params=PARAMS[layer][name])
        np.testing.assert_allclose(updates[layer][name], reference, atol=1e-7)
        assert dro.step_info(state).length[layer][name] is None


def test_first_step_is_muons_but_closer_to_the_polar_factor():
    gradient = normal(16, 32)
    exact = -0.02 * np.sqrt(2) * polar64(gradient)[0]
    ours, muon = (run(tx(0.02), gradient)[0] for tx in (dro.drosd, optax.contrib.muon))
    assert np.linalg.norm(ours - exact, 2) < 0.05 * 0.02 * np.sqrt(2)
    assert np.linalg.norm(ours - exact) < np.linalg.norm(muon - exact) / 3


@pytest.mark.parametrize("scale", [1e-30, 1e-10, 1e30])
@pytest.mark.parametrize("radius", [0.0, dro.GradientNoise()])
def test_the_scale_of_the_loss_does_not_matter(scale, radius):
    history = [normal(16, 32, seed=seed) for seed in range(3)]
    tx = dro.drosd(0.02, radius=radius)
    (plain, state), (scaled, scaled_state) = (
        run(tx, *history),
        run(tx, *(scale * np.array(history))),
    )
    np.testing.assert_allclose(scaled, plain, atol=1e-6)
    np.testing.assert_allclose(
        dro.step_info(scaled_state).norm / scale, dro.step_info(state).norm, 1e-5
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_zero_gradient_gives_exactly_zero(dtype):
    zeros = {"kernel": jnp.zeros((16, 32), dtype), "bias": jnp.zeros(32, dtype)}
    updates, state = run(dro.drosd(0.02), zeros, zeros)
    chex.assert_trees_all_equal(updates, zeros, strict=True)
    chex.assert_tree_all_finite(state)


NORMS = [dro.Nuclear(), EXACT, dro.Frobenius(), dro.Schatten(3), dro.Schatten(np.inf), dro.L1()]


@pytest.mark.parametrize("norm", NORMS, ids=str)
def test_zero_and_non_finite_slices_stay_apart(norm):
    stack = normal(5, 4, 6)
    tx = dro.scale_by_shrinkage(0.1, 1.0, norm=norm)
    clean, _ = run(tx, stack)
    stack[0], stack[1, 0, 0], stack[2, 0, 0] = 0, np.nan, np.inf
    update, _ = run(tx, stack)
    assert not np.any(update[0])
    np.testing.assert_array_equal(update[3:], clean[3:])
    # No radius may turn them into a quiet zero.
    update, _ = run(dro.scale_by_shrinkage(1e30, 1.0, norm=norm), stack)
    assert np.isfinite(update).all((1, 2)).tolist() == [True, False, False, True, True]


@pytest.mark.parametrize("disturbance", [[1e6], [0.0] * 500], ids=["spike", "zeros"])
def test_steps_recover_from_a_disturbance(disturbance):
    scales = np.float32([1.0] * 200 + disturbance + [1.0] * 250)
    lengths = stream(dro.drosd(0.02), scales[:, None, None] * normal(len(scales), 4, 6)).length
    assert lengths.max() <= 1
    assert lengths[-250:].min() > 0.15
    assert lengths[-30:].mean() > 0.5


def test_rank_one_invents_nothing():
    gradient = np.outer(normal(16), normal(32, seed=1))
    values = np.linalg.svd(run(dro.scale_by_running_norm(), gradient)[0], compute_uv=False)
    assert values[0] == pytest.approx(1, abs=0.05)
    assert values[1] < 1e-3


def test_complex_gradients():
    gradient = (normal(4, 6) + 1j * normal(4, 6, seed=1)).astype(np.complex64)
    update, state = run(dro.scale_by_running_norm(momentum=0.9, norm=EXACT), gradient, gradient)
    np.testing.assert_allclose(update @ update.conj().T, np.eye(4), atol=1e-5)
    assert dro.step_info(state).norm.dtype == np.float32
    assert dro.step_info(state).norm == pytest.approx(polar64(gradient)[1], rel=1e-5)


def test_built_in_one_jit_and_used_in_another():
    built = []
    with jax.checking_leaks():
        state = jax.jit(lambda p: built.append(dro.drosd(0.02)) or built[0].init(p))(PARAMS)
        updates, _ = jax.jit(built[0].update)(PARAMS, state)
    chex.assert_trees_all_close(updates, run(dro.drosd(0.02), PARAMS)[0], atol=1e-7)


def test_multi_steps_in_bfloat16_equals_one_step_on_the_mean():
    # Small integers have exact running means in bfloat16.
    mean = jax.tree.map(lambda x: jnp.round(4 * x).astype(jnp.bfloat16), PARAMS)
    parts = [jax.tree.map(lambda x, shift=shift: x + shift, mean) for shift in (-2, 2, 3, -3)]
    inner = dro.drosd(optax.linear_schedule(0.02, 0.0, 10))
    tx = optax.MultiSteps(inner, 4)
    updates, state = run(tx, *parts)
    chex.assert_trees_all_equal_dtypes(state, tx.init(mean))
    chex.assert_trees_all_equal(updates, run(inner, mean)[0], strict=True)


def test_injection_with_bfloat16_parameters():
    params = optax.tree.cast(jax.tree.map(jnp.asarray, PARAMS), jnp.bfloat16)
    injected, _ = run(optax.inject_hyperparams(dro.drosd)(0.02), params, params)
    plain, _ = run(dro.drosd(0.02), params, params)
    chex.assert_trees_all_close(
        *optax.tree.cast([injected, plain], jnp.float32), rtol=0.02, atol=1e-4
    )


def test_lower_precision_momentum():
    history = [normal(16, 32, seed=seed) for seed in range(3)]
    update, state = run(dro.drosd(0.02, momentum_dtype="bfloat16"), *history)
    assert optax.tree.get(state, "gradient_average").dtype == jnp.bfloat16
    np.testing.assert_allclose(update, run(dro.drosd(0.02), *history)[0], atol=2e-4)


def test_step_info_merges_the_parts_of_a_partition():
    rules = {"a": dro.scale_by_wasserstein(), "b": dro.scale_by_running_norm(), "c": optax.sgd(1)}
    tx = optax.partition(rules, {name: name for name in rules})
    _, state = run(tx, {name: np.array([3.0, 4.0]) for name in rules})
    assert dro.step_info(state).length == {"a": pytest.approx(5), "b": pytest.approx(1), "c": None}
    with pytest.raises(ValueError, match="Two robust steps"):
        dro.step_info(optax.chain(rules["a"], rules["b"]).init(np.ones(2)))


def test_gradient_through_the_optimizer():
    def loss(momentum):
        # The norm's gradient is defined as the factor, which a rough factor only approximates.
        tx = dro.drosd(1.0, momentum=momentum, norm=dro.Nuclear(1e-4))
        return jnp.sum(run(tx, normal(3, 4), normal(3, 4, seed=1))[0] * normal(3, 4, seed=2))

    def reference(momentum):
        first, second = normal(3, 4).astype(float), normal(3, 4, seed=1)
        factor, norm = polar64(np.average([first, second], 0, [momentum**2, momentum + 1]))
        length = min(1, norm / np.average([polar64(first)[1], norm], weights=[0.99, 1]))
        return -np.sqrt(4 / 3) * length * np.sum(factor * normal(3, 4, seed=2))

    expected = (reference(0.5001) - reference(0.4999)) / 0.0002
    assert float(jax.grad(loss)(0.5)) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("joint", [False, True])
def test_many_alike_leaves_equal_their_stack(joint):
    """These are too large for one batch, so both forms run as loops."""
    stack = normal(5, 4, 24_000)
    tx = dro.scale_by_shrinkage(1.0, 100.0, momentum=0.5, joint=joint, norm=EXACT)
    factors, norms = polar64((stack + 2 * stack[::-1]) / 3)
    lengths = (np.full(5, norms.sum()) if joint else norms) / 200 - 1 / 200
    for form in (list, np.array):
        updates, _ = run(tx, form(stack), form(stack[::-1]))
        np.testing.assert_allclose(updates, lengths[:, None, None] * factors, atol=1e-5)


def test_program_and_workspace_do_not_grow_with_depth():
    def measure(layers):
        params = [jax.ShapeDtypeStruct((32, 8192), jnp.float32)] * layers
        tx = dro.drosd(0.02)
        state = jax.eval_shape(tx.init, params)
        assert sum(leaf.size for leaf in jax.tree.leaves(state)) <= layers * (32 * 8192 + 6) + 4
        compiled = jax.jit(tx.update).lower(params, state).compile()
        return compiled.as_text().count(" dot("), compiled.memory_analysis().temp_size_in_bytes

    (products, workspace), (deep_products, deep_workspace) = measure(2), measure(48)
    assert deep_products == products
    assert deep_workspace < 1.5 * workspace


@pytest.mark.parametrize("norm", [EXACT, dro.Nuclear(), dro.Nuclear(method="newton_schulz")])
@pytest.mark.quick
def test_wide_trees_of_stacks_finish(norm):
    """Batched LAPACK calls on independent leaves have hung XLA; the suite's timeout would fire."""
    shapes = [(8, 24, 48 + index) for index in range(12 if norm == EXACT else 3)]
    gradients = [normal(2, *shape) for shape in shapes]
    tx = dro.scale_by_running_norm(norm=norm)
    step = jax.jit(jax.vmap(lambda gradients: run(tx, gradients)[0]))
    for _ in range(10):
        updates = jax.block_until_ready(step(gradients))
    for update, gradient in zip(updates, gradients, strict=True):
        np.testing.assert_allclose(update, polar64(gradient)[0], atol=0.05)


def test_weight_decay_can_be_switched_on_in_a_resumed_run():
    rate = optax.linear_schedule(0.02, 0.0, 4)
    decayed = dro.drosd(rate, weight_decay=0.1)
    resumed, _ = decayed.update(PARAMS, run(dro.drosd(rate), PARAMS)[1], PARAMS)
    chex.assert_trees_all_equal(resumed, run(decayed, PARAMS, PARAMS)[0])


@pytest.mark.parametrize("gradients", [[np.ones((3, 2))], [np.ones((2, 3))] * 2])
def test_the_state_of_another_model_is_refused(gradients):
    tx = dro.scale_by_running_norm(momentum=0.9)
    with pytest.raises(ValueError, match="that this state was made for"):
        tx.update(gradients, tx.init([np.ones((2, 3))]))


@pytest.mark.quick
def test_a_decay_mask_made_from_nnx_state():
    ones = nnx.initializers.ones
    model = nnx.Linear(2, 3, kernel_init=ones, bias_init=ones, rngs=nnx.Rngs(0))
    params = nnx.state(model, nnx.Param)
    mask = jax.tree.map(lambda x: x.ndim > 1, params)
    tx = dro.drosd(0.5, weight_decay=0.2, adam_weight_decay=0.2, weight_decay_mask=mask)
    nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, optax.tree.zeros_like(params))
    np.testing.assert_allclose(model.kernel[...], 0.9)
    np.testing.assert_allclose(model.bias[...], 1.0)
