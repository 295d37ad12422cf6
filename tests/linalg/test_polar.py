import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dro_optax as dro
from dro_optax.linalg import zolotarev
from dro_optax.linalg.batches import map_list, map_stack
from dro_optax.linalg.coefficients import FLOOR, minimax_polynomials, zolotarev_rational
from tests.linalg.spectra import assert_contract, hard_matrices
from tests.steps.helpers import float64_mode

pytestmark = pytest.mark.usefixtures("optimized")
METHODS = [("svd", 0.0), ("zolotarev", 0.05), ("newton_schulz", 0.05)]
SCALES = np.array([1e-30, 1e-10, 1.0, 1e30])
each_method = pytest.mark.parametrize(("method", "tolerance"), METHODS)


def check_hard_matrices(shape, method, tolerance, dtype=np.float32, rounding=1e-5, scales=SCALES):
    matrices = hard_matrices(*shape, complex_=np.dtype(dtype).kind == "c")
    x = (scales[:, None, None, None] * np.stack(list(matrices.values()))).astype(dtype)
    factors, norms = map(np.asarray, dro.polar(x, tolerance=tolerance, method=method))
    assert factors.dtype == dtype
    for scale in range(len(scales)):
        for name, matrix, factor in zip(matrices, x[scale], factors[scale], strict=True):
            assert_contract(matrix, factor, tolerance, rounding=rounding, name=name)
    pairing = np.sum(x.astype(np.complex128).conj() * factors, (-2, -1)).real
    np.testing.assert_allclose(norms, pairing, rtol=max(rounding, 1e-4))


@each_method
@pytest.mark.parametrize("shape", [(5, 7), (131, 67)])
def test_contract(method, tolerance, shape):
    check_hard_matrices(shape, method, tolerance)


def test_contract_with_blocks_of_several_panels(monkeypatch):
    monkeypatch.setattr(zolotarev, "_BLOCKS_A_SIDE", 2)
    check_hard_matrices((331, 340), "zolotarev", 0.05, scales=np.ones(1))


def test_contract_with_four_blocks_a_side():
    check_hard_matrices((260, 229), "zolotarev", 0.05, scales=np.ones(1))


@each_method
def test_complex_contract(method, tolerance):
    check_hard_matrices((91, 67), method, tolerance, np.complex64)


@pytest.mark.parametrize("method", ["zolotarev", "newton_schulz"])
@pytest.mark.parametrize("tolerance", [0.6, 0.2, 0.01, 1e-4])
def test_contract_at_other_tolerances(method, tolerance):
    check_hard_matrices((19, 41), method, tolerance)


@each_method
def test_float64_contract(method, tolerance):
    with float64_mode():
        check_hard_matrices((19, 41), method, tolerance * 1e-8, np.float64, 1e-12)


@pytest.mark.parametrize("shape", [(4, 50_001), (64, 2048)])
@pytest.mark.parametrize("is_tall", [False, True])
def test_rank_one_with_entries_of_one_size(shape, is_tall):
    """The rounding of these matrices' long sums does not cancel."""
    rng = np.random.default_rng(0)
    heights = rng.uniform(0.3, 1, (30, 2, 1)).repeat(shape[0] // 2, 1)
    x = heights * rng.choice([-1.0, 1.0], (30, 1, shape[1]))
    x = x.swapaxes(1, 2) if is_tall else x
    errors = dro.polar(x, tolerance=0.05).factor - x / np.linalg.norm(x, axis=(1, 2), keepdims=True)
    assert np.linalg.norm(errors, axis=(1, 2)).max() <= 0.05


@pytest.mark.parametrize("poles", [1, 2, 3])
def test_zolotarev_error_equioscillates(poles):
    constant, weights, shifts, error = zolotarev_rational(poles)
    values = np.geomspace(FLOOR, 1, 20_001)
    errors = values * (constant + np.sum(weights / (values[:, None] ** 2 + shifts), 1)) - 1
    assert np.abs(errors).max() == pytest.approx(error)
    extremes = np.sign(errors[np.abs(errors) > 0.9999 * error])
    assert np.count_nonzero(np.diff(extremes)) == 2 * poles + 1


@pytest.mark.parametrize("error", [0.5, 0.04, 1e-3, 1e-9])
@pytest.mark.parametrize("degrees", [(), (9,), (9, 5, 9)])
def test_polynomials_reach_their_error(error, degrees):
    values = np.geomspace(FLOOR, 1.02, 20_001)
    for polynomial in minimax_polynomials(FLOOR, 1.0, error, 0.02, degrees):
        values = values * np.polyval(polynomial[::-1], values**2)
    assert np.abs(values - 1).max() <= error


@each_method
def test_zero_and_non_finite_slices_stay_apart(method, tolerance):
    x = np.random.default_rng(0).standard_normal((4, 11, 5, 7)).astype(np.float32)
    clean = dro.polar(x, tolerance=tolerance, method=method)
    x[0, 0], x[0, 1, 2, 3], x[0, 2, 0, 0] = 0, np.nan, np.inf
    factor, norm = dro.polar(x, tolerance=tolerance, method=method)
    assert not np.any(factor[0, 0])
    assert norm[0, 0] == 0
    assert np.isnan(factor[0, 1:3]).all()
    assert np.isnan(norm[0, 1:3]).all()
    np.testing.assert_array_equal(factor[0, 3:], clean.factor[0, 3:])


@pytest.mark.parametrize("shape", [(1, 6), (6, 1), (1, 1)])
def test_vectors_are_normalised_exactly(shape):
    x = np.arange(1.0, 1 + math.prod(shape)).reshape(shape)
    factor, norm = dro.polar(x, tolerance=0.05)
    np.testing.assert_allclose(factor, x / np.linalg.norm(x), rtol=1e-6)
    assert norm == pytest.approx(np.linalg.norm(x))


@pytest.mark.parametrize("shape", [(0, 3), (0, 3, 4), (2, 3, 0)])
def test_empty_input(shape):
    factor, norm = dro.polar(np.zeros(shape), tolerance=0.05)
    assert factor.shape == shape
    np.testing.assert_array_equal(norm, np.zeros(shape[:-2]))


def test_exact_factor_keeps_small_directions_of_a_long_matrix():
    x = np.zeros((50_000, 2), np.float32)
    x[0, 0], x[1, 1] = 1, 0.003
    np.testing.assert_allclose(dro.polar(x).factor[:2], np.eye(2), atol=1e-6)


@pytest.mark.parametrize("dtype", [np.int32, jnp.bfloat16, np.float16])
def test_narrow_input(dtype):
    x = np.array([[60_000 // 256 * 256, 0], [0, -32_768]])
    factor, norm = dro.polar(x.astype(dtype))
    assert factor.dtype == (np.float32 if dtype is np.int32 else dtype)
    np.testing.assert_array_equal(factor.astype(np.float32), np.sign(x))
    assert norm == pytest.approx(np.abs(x).sum())


@pytest.mark.parametrize("tolerance", [0.0, 0.05])
@pytest.mark.parametrize("complex_", [False, True])
def test_gradient_of_the_norm_is_the_factor(tolerance, complex_):
    x = jnp.asarray(np.stack(list(hard_matrices(5, 7, complex_).values())))
    gradient = jax.grad(lambda x: dro.nuclear_norm(x, tolerance=tolerance).sum())(x)
    np.testing.assert_allclose(gradient, dro.polar(x, tolerance=tolerance).factor.conj(), atol=5e-3)


@pytest.mark.parametrize("name", ["flat", "gaussian"])
@pytest.mark.parametrize("shape", [(4, 6), (6, 4)])
def test_derivative_of_the_exact_factor(name, shape):
    def reference(x):
        u, _, vh = np.linalg.svd(x, full_matrices=False)
        return u @ vh

    x = hard_matrices(*shape, complex_=True)[name].astype(complex)
    dx = hard_matrices(*shape, complex_=True, seed=1)["power law"]
    primal, tangent = (jnp.asarray(a, jnp.complex64) for a in (x, dx))
    derivative = jax.jvp(lambda x: dro.polar(x).factor, (primal,), (tangent,))[1]
    expected = (reference(x + 1e-6 * dx) - reference(x - 1e-6 * dx)) / 2e-6
    np.testing.assert_allclose(derivative, expected, atol=1e-5)


@pytest.mark.parametrize(("platform", "dtype"), [("cuda", "f16"), ("tpu", "bf16"), ("cpu", "f32")])
def test_method_follows_the_platform_compiled_for(platform, dtype):
    traced = jax.jit(functools.partial(dro.polar, tolerance=0.05)).trace(jnp.zeros((40, 96)))
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert all(line.split("->")[-2].count(f"x{dtype}>") == 2 for line in products)
    assert "custom_call" not in program
    assert ("stablehlo.while" in program) == (platform == "cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": -0.1}, "tolerance"),
        ({"tolerance": 1.0}, "tolerance"),
        ({"tolerance": math.nan}, "tolerance"),
        ({"method": "qr"}, "method"),
        ({"method": "zolotarev"}, "pass a tolerance"),
        ({"x": [1.0, 2.0]}, r"\[\.\.\., m, n\]"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        dro.polar(**{"x": np.eye(2)} | options)


@pytest.mark.parametrize("limit", [1, 3, 7])
def test_batching_visits_each_entry_once(limit):
    def add(x, y):
        assert len(x) <= limit
        return 2 * x + y

    x = jnp.arange(14.0).reshape(7, 2)
    np.testing.assert_array_equal(map_stack(add, x, x**2, limit), 2 * x + x**2)
    for unroll in (False, True):
        results = map_list(add, list(x[:, None]), list(x[:, None] ** 2), limit, unroll=unroll)
        np.testing.assert_array_equal(np.concatenate(results), 2 * x + x**2)
