"""Properties of the steps, on matrices whose spectrum and scale Hypothesis chooses."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dro_optax as dro
from tests.linalg.spectra import assert_contract, orthonormal
from tests.steps.helpers import run

pytestmark = pytest.mark.usefixtures("optimized")
# One shape, so that one compilation serves all the examples.
ROWS, COLUMNS = 9, 14
NORMS = {
    "zolotarev": dro.Nuclear(),
    "newton_schulz": dro.Nuclear(method="newton_schulz"),
    "svd": dro.Nuclear(tolerance=0.0),
    "frobenius": dro.Frobenius(),
    "schatten": dro.Schatten(3),
}
each_norm = pytest.mark.parametrize("norm", NORMS)
generators = st.integers(0, 2**32).map(np.random.default_rng)
scales = st.floats(-25, 25).map(lambda exponent: 10**exponent)


@st.composite
def matrices(draw, decades=2.0, least_rank=ROWS):
    """Singular values between one and 10^−decades, often repeated."""
    exponents = draw(st.lists(st.floats(0, decades), min_size=least_rank - 1, max_size=ROWS - 1))
    values, rng = 10 ** -np.array([0, *exponents]), draw(generators)
    u, v = (orthonormal(rng, size, len(values)) for size in (ROWS, COLUMNS))
    return u * values @ v.T


@functools.cache
def compiled_step(norm):
    tx = dro.scale_by_shrinkage(0.0, 0.5, norm=NORMS[norm])
    return jax.jit(lambda gradient: run(tx, gradient)[0])


def step(norm, gradient):
    """‖G‖ times the direction of G."""
    return np.asarray(compiled_step(norm)(np.float32(gradient)), float)


def assert_close(actual, expected):
    assert np.linalg.norm(actual - expected) <= 2e-3 * np.linalg.norm(expected)


@each_norm
@given(matrices(), generators)
def test_rotating_the_gradient_rotates_the_step(norm, gradient, rng):
    left, right = (orthonormal(rng, size, size) for size in gradient.shape)
    assert_close(step(norm, left @ gradient @ right), left @ step(norm, gradient) @ right)


@each_norm
@given(matrices())
def test_transposing_the_gradient_transposes_the_step(norm, gradient):
    assert_close(step(norm, gradient.T), step(norm, gradient).T)


@each_norm
@given(matrices(), scales, st.sampled_from([1, -1]))
def test_scaling_the_gradient_scales_the_step(norm, gradient, scale, sign):
    assert_close(step(norm, sign * scale * gradient), sign * scale * step(norm, gradient))


@each_norm
@given(st.lists(st.tuples(matrices(), scales), min_size=3, max_size=3))
def test_a_stack_steps_like_its_matrices(norm, parts):
    stack = np.array([scale * gradient for gradient, scale in parts])
    for together, gradient in zip(step(norm, stack), stack, strict=True):
        assert_close(together, step(norm, gradient))


@pytest.mark.quick
@pytest.mark.parametrize("method", ["zolotarev", "newton_schulz"])
@given(matrices(decades=7, least_rank=1), scales, st.sampled_from([0.05, 0.2]))
def test_accuracy_contract(method, x, scale, tolerance):
    x = np.float32(scale * x)
    factor = dro.polar(x, tolerance=tolerance, method=method).factor
    assert_contract(x, factor, tolerance, rounding=1e-5, stray=0.02)


@each_norm
@given(matrices(decades=7, least_rank=1), matrices(), st.floats(0, 0.9), generators)
def test_descent_by_the_guaranteed_amount(norm, gradient, error, share, rng):
    """On a quadratic, from a gradient whose error is at the edge of the radius (Lemma 3)."""

    def size(x):
        order = {"frobenius": 2, "schatten": 3}.get(norm, 1)
        return np.linalg.norm(np.linalg.svd(x, compute_uv=False), order)

    radius, bound = share * size(gradient), NORMS[norm].dual_bound
    truth = gradient + radius * error / size(error)
    # The Hessian is curvatures ≤ 1, and no step's squared entries exceed ROWS·‖step‖∗².
    curvatures, smoothness = rng.uniform(0, 1, gradient.shape), ROWS
    tx = dro.scale_by_shrinkage(radius * bound, smoothness * bound**2, norm=NORMS[norm])
    update, state = run(tx, np.float32(gradient))
    move = -np.asarray(update, float)
    change = np.sum(truth * move + curvatures * move**2 / 2)
    sure = max(0, float(dro.step_info(state).norm) / bound - radius)
    assert change <= -(sure**2) / (4 * smoothness) + 1e-6
