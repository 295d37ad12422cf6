"""Every transformation under the strict settings that users debug with."""

import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dro_optax as dro
from tests.steps.helpers import float64_mode, noise_like, normal, polar64, run
from tests.steps.test_contracts import PARAMS, TRANSFORMATIONS, build

each_transformation = pytest.mark.parametrize("name", TRANSFORMATIONS)


def update(tx, params, state):
    def loss(params):
        return sum(jnp.sum(x.astype("float32") ** 2) for x in jax.tree.leaves(params))

    value, grads = jax.value_and_grad(loss)(params)
    samples = jax.tree.map(lambda g: jnp.stack([g + g**2 / 9, g - g**2 / 9]), grads)
    return tx.update(grads, state, params, value=value, value_fn=loss, sample_grads=samples)


@each_transformation
@pytest.mark.parametrize("is_x64", [False, True])
@pytest.mark.parametrize("dtypes", ["float32 float32", "bfloat16 float32", "float float16"])
def test_strict_promotion_and_no_leaks(name, dtypes, is_x64):
    with float64_mode() if is_x64 else contextlib.nullcontext():
        types = [float if dtype == "float" else dtype for dtype in dtypes.split()]
        params = {key: PARAMS[key].astype(dtype) for key, dtype in zip(PARAMS, types, strict=True)}
        with jax.numpy_dtype_promotion("strict"), jax.checking_leaks():
            tx = build(name)
            state = jax.eval_shape(tx.init, params)
            after = jax.eval_shape(lambda *x: update(tx, *x), params, state)
        chex.assert_trees_all_equal_shapes_and_dtypes(after, (params, state))


@each_transformation
def test_debug_nans_is_silent_on_zero_and_plain_gradients(name):
    tx = build(name)
    state = tx.init(PARAMS)
    with jax.debug_nans(True):
        for params in (optax.tree.zeros_like(PARAMS), PARAMS):
            updates, state = update(tx, params, state)
    assert np.abs(updates["kernel"]).max() > 0


def test_float64_steps_are_exact_to_float64():
    history = [normal(6, 9, seed=seed).astype(float) / 3 for seed in range(2)]
    with float64_mode():
        step, state = run(dro.drosd(0.3, momentum=0.7, norm=dro.Nuclear(1e-12)), *history)
        assert {x.dtype.name for x in jax.tree.leaves(state)} == {"float64", "int32"}
    factor, norm = polar64(np.average(history, 0, [0.7**2, 1.7]))
    length = min(1, norm / np.average([polar64(history[0])[1], norm], weights=[0.99, 1]))
    np.testing.assert_allclose(step, -0.3 * np.sqrt(1.5) * length * factor, atol=1e-11)


def test_float32_parameters_in_float64_mode_take_the_same_steps():
    history = [noise_like(PARAMS, seed) for seed in range(2)]
    with float64_mode():
        updates = jax.device_get(run(build("drosd"), *history)[0])
    chex.assert_trees_all_close(updates, run(build("drosd"), *history)[0], atol=1e-6)
