"""sinkhorn_loss and kl_loss, against float64 references and a convex primal solve."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import dro_optax as dro
from references import exact

pytestmark = pytest.mark.usefixtures("optimized")
LOSSES = np.random.default_rng(0).normal(size=(4, 8))


def soft_mean(losses):
    return exact.by_quadrature(losses, np.zeros_like(losses))


def solved(losses, budget=0.5, **options):
    return dro.sinkhorn_loss(losses, epsilon=0.1, radius=0.1 * budget, **options)


def fixed(losses, temperature):
    return dro.sinkhorn_loss(losses, epsilon=0.1, multiplier=10 * temperature)


@pytest.mark.parametrize("budget", [0.01, 0.3, 1.5, 3.0])
def test_value_gradient_and_multiplier_match_the_primal(budget):
    weights = np.array([0.1, 0.2, 0.3, 0.4])
    plan = cp.Variable(LOSSES.shape, nonneg=True)
    spent = weights @ cp.sum(cp.rel_entr(plan, 1 / 8), axis=1) <= budget
    gain = weights @ cp.sum(cp.multiply(plan, LOSSES), axis=1)
    primal = cp.Problem(cp.Maximize(gain), [cp.sum(plan, axis=1) == 1, spent]).solve()

    value, (gradient, temperature) = jax.value_and_grad(solved, (0, 1))(
        LOSSES, budget, weights=weights
    )
    assert_allclose(value, primal, rtol=1e-5)
    assert_allclose(gradient, weights[:, None] * plan.value, atol=1e-4)
    assert_allclose(temperature, spent.dual_value, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("temperature", np.logspace(-8, 8, 9))
def test_every_temperature_is_right_in_float32(temperature):
    value, gradient = jax.value_and_grad(fixed)(LOSSES, temperature)
    assert_allclose(value, soft_mean(LOSSES)(temperature), atol=5e-7)
    assert_allclose(gradient, softmax(LOSSES / temperature, axis=1) / 4, atol=1e-6)


def test_high_temperatures_and_radius_zero_give_the_mean_and_never_less():
    for seed in range(20):
        # On this grid the mean is exact, in whatever order it is summed.
        losses = np.round(2**14 * np.random.default_rng(seed).normal(size=(4, 8))) / 2**14
        for value in (fixed(losses, 1e8), solved(losses, 0.0), solved(losses, 1e-20)):
            assert losses.mean() <= value <= losses.mean() + 1e-6
    assert_allclose(jax.grad(solved)(LOSSES, 0.0), 1 / 32, rtol=1e-6)


@pytest.mark.parametrize("budget", [np.log(8), 2.1, 1e6])
def test_a_budget_past_log_m_gives_the_row_maxima(budget):
    value, gradient = jax.value_and_grad(solved)(LOSSES, budget)
    assert_allclose(value, LOSSES.max(1).mean(), rtol=1e-6)
    assert_allclose(gradient, np.eye(8)[LOSSES.argmax(1)] / 4, atol=1e-5)


@pytest.mark.parametrize("budget", np.logspace(-10, 0, 6))
def test_heavy_tails_at_any_budget(budget):
    losses = np.exp(4 * LOSSES)
    expected = exact.minimize_dual(soft_mean(losses), budget, unit=losses.std() * 1e3)
    assert_allclose(solved(losses, budget), expected.value, rtol=2e-6)


@pytest.mark.parametrize(("shift", "scale"), [(100, 1), (1e4, 1), (0, 1e4), (0, 1e-4), (0, 1e30)])
def test_the_value_shifts_and_scales_with_the_losses(shift, scale):
    moved = shift + scale * LOSSES
    assert_allclose(solved(moved), shift + scale * solved(LOSSES), rtol=1e-6)
    # This value is twenty times smaller than the losses, so their own rounding shows in it.
    expected = shift + scale * fixed(LOSSES, 1.0)
    assert_allclose(fixed(moved, scale), expected, rtol=1e-6, atol=1e-7 * scale)


def test_losses_that_the_compiler_recomputes_with_other_rounding():
    value = jax.jit(lambda residuals: fixed(residuals * residuals, 0.0))(LOSSES)
    assert_allclose(value, (LOSSES**2).max(1).mean(), rtol=1e-6)


def test_the_hessian_follows_the_solved_multiplier():
    def gradient(losses):
        temperature = exact.minimize_dual(soft_mean(losses), 0.5).temperature
        return softmax(losses / temperature, axis=1) / 4

    change = LOSSES[::-1] ** 2
    expected = (gradient(LOSSES + 1e-3 * change) - gradient(LOSSES - 1e-3 * change)) / 2e-3
    curvature = jax.jit(lambda losses: jax.jvp(jax.grad(solved), [losses], [change + 0 * losses]))
    assert_allclose(curvature(LOSSES)[1], expected, atol=1e-4)
    assert_allclose(
        np.sum(change * jax.jit(jax.hessian(solved))(LOSSES)[0, 0]), expected[0, 0], atol=1e-4
    )


def test_constant_losses():
    value, gradient = jax.value_and_grad(solved)(np.full((4, 8), 3.0))
    assert_allclose(value, 3)
    assert_allclose(gradient, 1 / 32, rtol=1e-6)


def test_a_learned_multiplier_descends_to_the_solved_one():
    def loss(log_multiplier):
        return solved(LOSSES, multiplier=jnp.exp(log_multiplier))

    learned = jax.lax.fori_loop(0, 100, lambda _, s: s - jax.grad(loss)(s), 0.0)
    expected = exact.minimize_dual(soft_mean(LOSSES), 0.5)
    assert_allclose(0.1 * np.exp(learned), expected.temperature, rtol=1e-4)


def test_masked_entries_and_rows_count_for_nothing():
    where = np.ones((4, 8), bool)
    where[0], where[:, 5:] = False, False
    value, gradient = jax.value_and_grad(solved)(np.where(where, LOSSES, np.nan), where=where)
    assert_allclose(value, exact.minimize_dual(soft_mean(LOSSES[1:, :5]), 0.5).value, rtol=1e-6)
    assert np.all(gradient[~where] == 0)
    assert_allclose(gradient.sum(), 1, rtol=1e-6)

    value, gradient = jax.value_and_grad(solved)(LOSSES, where=np.zeros(4, bool))
    assert value == 0
    assert np.all(gradient == 0)
    assert dro.kl_loss([0, 100], radius=1.0, where=[True, False]) == 0


def test_a_weight_of_two_repeats_the_row():
    repeated = LOSSES[[0, 0, 1, 2]]
    assert_allclose(solved(LOSSES, weights=[2, 1, 1, 0]), solved(repeated), rtol=1e-6)
    weighted = dro.kl_loss(LOSSES[:, 0], radius=0.2, weights=[2, 1, 1, 0])
    assert_allclose(weighted, dro.kl_loss(repeated[:, 0], radius=0.2), rtol=1e-6)


def test_kl_loss_takes_the_log_outside_the_mean_under_vmap():
    radii = np.array([0.01, 0.5, 10])
    values = jax.vmap(lambda radius: dro.kl_loss(LOSSES[0], radius=radius))(radii)
    expected = [exact.minimize_dual(soft_mean(LOSSES[:1]), radius).value for radius in radii]
    assert_allclose(values, expected, rtol=1e-5)


def test_bfloat16_is_accumulated_in_float32():
    losses = jnp.asarray(LOSSES, jnp.bfloat16)
    assert solved(losses).dtype == jnp.float32
    assert solved(losses) == solved(losses.astype(jnp.float32))
    assert jax.grad(solved)(losses).dtype == jnp.bfloat16


def test_bad_numbers_show_in_the_result():
    assert np.isnan(solved(np.where(LOSSES > 1, np.nan, LOSSES)))
    assert fixed(np.where(LOSSES > 1, np.inf, LOSSES), 1.0) == np.inf
    assert np.isnan(jax.jit(solved)(LOSSES, -1.0))
    assert np.isnan(jax.jit(fixed)(LOSSES, -1.0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radius": -1}, "radius must be at least 0"),
        ({"epsilon": 0}, "epsilon must be greater than 0"),
        ({"multiplier": -1}, "multiplier must be at least 0"),
        ({"radius": [1, 2]}, "radius must be one number"),
        ({"weights": [1, 2]}, r"weights must have shape \(4,\)"),
        ({"weights": [1, 2, 3, -1]}, "weights must be at least 0"),
        ({"where": np.ones(8)}, "where must have shape"),
        ({"losses": LOSSES[0]}, r"\[rows, samples\]"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        dro.sinkhorn_loss(**{"losses": LOSSES, "epsilon": 0.1, "radius": 0} | options)


def test_a_row_whose_losses_nearly_underflow():
    """A logistic loss is this small on a row that is classified with confidence."""
    losses = np.array([[1e-30, 2e-30], [1.0, 3.0]], np.float32)
    value, gradient = jax.value_and_grad(dro.sinkhorn_loss)(losses, epsilon=1.0, radius=5.0)
    assert value == pytest.approx(1.5)
    np.testing.assert_allclose(gradient, [[0, 0.5], [0, 0.5]], atol=1e-3)
