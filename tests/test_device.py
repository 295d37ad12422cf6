"""Both halves on JAX's default device, in that device's own arithmetic.

The suite pins itself to the CPU. `python -m benchmarks.accelerator` runs this file on a GPU or TPU.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dro_optax as dro
from tests.linalg.spectra import assert_contract, hard_matrices
from tests.steps.helpers import normal, polar64, run

pytestmark = pytest.mark.usefixtures("optimized")
STRAY = {"cpu": 0.01, "gpu": 0.05, "tpu": 0.2}
# From 1,400 on, an accelerator's symmetric products are cut into blocks.
SHAPES = [(300, 77)] if jax.default_backend() == "cpu" else [(300, 77), (600, 520), (1450, 2300)]


@pytest.mark.quick
@pytest.mark.parametrize("shape", SHAPES)
def test_default_method_keeps_the_contract(shape):
    matrices = hard_matrices(*shape)
    scales = np.resize([1e-30, 1, 1e30], (len(matrices), 1, 1))
    x = np.float32(scales * list(matrices.values()))
    for name, *pair in zip(matrices, x, dro.polar(x, tolerance=0.05).factor, strict=True):
        assert_contract(*pair, 0.05, stray=STRAY[jax.default_backend()], name=name)


def test_exact_factor_keeps_full_precision():
    x = normal(96, 200)
    np.testing.assert_allclose(dro.polar(x).factor, polar64(x)[0], atol=2e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_drosd_on_plain_zero_and_broken_gradients(dtype):
    stack = normal(4, 64, 256)
    stack[2], stack[3, 0, 0] = 0, np.nan
    gradients = list(jnp.asarray(stack, dtype))
    updates = np.float32(jax.jit(lambda x: run(dro.drosd(0.5), x, x)[0])(gradients))
    errors = -updates[:2] - polar64(stack[:2])[0]
    assert np.linalg.norm(errors, 2, (1, 2)).max() < 0.07
    assert not updates[2].any()
    assert np.isnan(updates[3]).all()


@pytest.mark.quick
def test_sinkhorn_risk_and_gradient_of_a_linear_loss():
    x, slope, radius = normal(32, 512), normal(512, seed=1), 2.0

    def risk(slope):
        def loss(x):
            return jnp.sum(x * slope[None], -1)

        return dro.sinkhorn_risk(
            loss, jax.random.key(0), x, kernel=dro.Gaussian(0.1), radius=radius
        )

    value, gradient = jax.jit(jax.value_and_grad(risk))(slope)
    shift = np.sqrt(2 * radius) * slope / np.linalg.norm(slope)
    assert value == pytest.approx(slope @ (x.mean(0) + shift), rel=1e-3)
    assert np.linalg.norm(gradient - x.mean(0) - shift) < 0.05 * np.linalg.norm(shift)


def test_dual_at_extreme_temperatures():
    losses = 100 + normal(8, 16)
    hot, cold = (dro.sinkhorn_loss(losses, epsilon=1.0, multiplier=each) for each in (1e8, 1e-8))
    assert hot == pytest.approx(losses.mean(), rel=1e-6)
    assert cold == pytest.approx(losses.max(1).mean(), rel=1e-6)
