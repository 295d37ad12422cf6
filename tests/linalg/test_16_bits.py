"""What a GPU and a TPU compute, run on a CPU with the same roundings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dro_optax as dro
from dro_optax.linalg import newton_schulz
from dro_optax.linalg.arrays import split_scale
from dro_optax.linalg.polar import scaled_polar
from dro_optax.steps.engine import leaves
from tests.linalg.spectra import assert_contract, hard_matrices
from tests.steps.helpers import normal, run

pytestmark = pytest.mark.usefixtures("optimized")
STRAY = {"gpu": 0.05, "tpu": 0.2}


def check(platform, shape, tolerance=0.05, scales=(1,), stray=None):
    matrices = hard_matrices(*shape)
    x = np.float32(list(matrices.values()))

    @jax.jit
    def decompose(x):
        scale, x = split_scale(x)
        factor, norm = scaled_polar.__wrapped__(x, tolerance, None, platform)
        return factor, scale * norm

    rounded = decompose.lower(x).compile({"xla_allow_excess_precision": False})
    for scale in np.float32(scales):
        factors, norms = rounded(scale * x)
        for name, matrix, factor in zip(matrices, x, factors, strict=True):
            assert_contract(matrix, factor, tolerance, stray=stray or STRAY[platform], name=name)
        np.testing.assert_allclose(norms / scale, np.sum(np.float64(x) * factors, (1, 2)), 1e-3)
    assert not np.any(rounded(0 * x)[0])
    assert np.isnan(rounded(x + np.inf)[0]).all()


@pytest.mark.parametrize("platform", STRAY)
@pytest.mark.parametrize("shape", [(5, 23), (33, 47), (333, 150)])
def test_contract_with_16_bit_operands(platform, shape, monkeypatch):
    monkeypatch.setattr(newton_schulz, "_BLOCKED_FROM", 128)
    check(platform, shape, scales=(1e-30, 1, 1e30))


@pytest.mark.parametrize("shape", [(530, 512), (512, 800)])
def test_contract_with_everything_in_float16(shape):
    check("gpu", shape)


def test_contract_with_float16_blocks(monkeypatch):
    """Blocks of 256 round a sixth worse than the narrowest real ones, which take too long here."""
    monkeypatch.setattr(newton_schulz, "_BLOCKED_FROM", 512)
    check("gpu", (512, 800), stray=0.06)


@pytest.mark.parametrize("shape", [(33, 47), (5, 23), (512, 800)])
def test_contract_with_steps_of_degree_nine(shape):
    check("gpu", shape, tolerance=0.2, stray=0.1)


def test_contract_with_six_steps_in_float16():
    check("gpu", (512, 800), tolerance=0.04)


@pytest.mark.parametrize("platform", STRAY)
def test_derivative_does_not_depend_on_the_cotangents_scale(platform):
    x, cotangent = normal(1, 12, 30) / 4, normal(1, 12, 30, seed=1)

    @jax.jit
    def pull_back(size):
        return jax.grad(lambda x: size * jnp.vdot(cotangent, factor(x)))(x) / size

    def factor(x):
        return scaled_polar(x, 0.05, None, platform).factor

    for size in (1e-20, 1e-5, 1e20):
        np.testing.assert_allclose(pull_back(size), pull_back(1.0), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("joint", [False, True])
def test_an_accelerators_batching_takes_the_same_steps(joint, monkeypatch):
    """Leaves on either side of "large", in groups of two that leave one over, and a long stack."""
    shapes = [(20, 9)] * 3 + [(20, 31)] * 3 + [(5, 20, 31)]
    first, second = ([normal(*s, seed=i + k) for i, s in enumerate(shapes)] for k in (0, 10))
    tx = dro.drosd(1.0, joint=joint, norm=dro.Nuclear(1e-3), radius=dro.GradientNoise())
    on_cpu = run(tx, first, second)
    monkeypatch.setattr(leaves, "by_platform", lambda function, *rest: function("gpu", *rest))
    monkeypatch.setattr(leaves, "_LARGE_LEAF", 500)
    monkeypatch.setattr(leaves, "batch_limit", lambda *_: 2)
    jax.clear_caches()
    on_gpu = run(tx, first, second)
    jax.clear_caches()
    for ours, theirs in zip(*map(jax.tree.leaves, (on_gpu, on_cpu)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=3e-3, atol=3e-3)
