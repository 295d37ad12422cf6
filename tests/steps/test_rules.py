"""Each closed form against a numerical solution of the problem that it claims to solve."""

import math

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import dro_optax as dro
from tests.steps.helpers import EXACT, normal, polar64, run

G = normal(4, 3)

# Each norm on gradients, with its dual norm on steps.
NORMS = {
    "nuclear": (EXACT, cp.sigma_max),
    "frobenius": (dro.Frobenius(), lambda d: cp.norm(d, "fro")),
    "l1": (dro.L1(), lambda d: cp.max(cp.abs(d))),
    "schatten 1": (dro.Schatten(1), cp.sigma_max),
    "spectral": (dro.Schatten(math.inf), cp.normNuc),
}
each_norm = pytest.mark.parametrize(("norm", "dual"), NORMS.values(), ids=NORMS)


def best_steps(gradients, dual, penalty):
    """argmin Σ⟨d, G⟩ + penalty(the largest dual norm of a d)."""
    steps, size = [cp.Variable(g.shape) for g in gradients], cp.Variable(nonneg=True)
    slope = sum(cp.sum(cp.multiply(d, g)) for d, g in zip(steps, gradients, strict=True))
    cp.Problem(cp.Minimize(slope + penalty(size)), [dual(d) <= size for d in steps]).solve(
        "CLARABEL"
    )
    return [d.value for d in steps]


@each_norm
@pytest.mark.parametrize(("p", "kappa"), [(2.0, 3.0), (1.5, 0.7), (3.0, 5.0)])
def test_wasserstein_solves_its_subproblem(norm, dual, p, kappa):
    q = p / (p - 1)
    (best,) = best_steps([G], dual, lambda size: kappa / q * size**q)
    update, _ = run(dro.scale_by_wasserstein(p, kappa, norm=norm), G)
    np.testing.assert_allclose(-update, best, atol=2e-3)


@each_norm
@pytest.mark.parametrize("radius", [0.0, 1.5, 20.0])
def test_shrinkage_solves_its_subproblem(norm, dual, radius):
    (best,) = best_steps([G], dual, lambda size: radius * size + 2.0 * size**2)
    update, _ = run(dro.scale_by_shrinkage(radius, 2.0, norm=norm), G)
    np.testing.assert_allclose(-update, best, atol=1e-3)


def test_joint_shrinkage_solves_its_subproblem():
    gradients = [G, normal(2, 5, seed=1), normal(6, 1, seed=2)]
    best = best_steps(gradients, cp.sigma_max, lambda size: 3.0 * size + 2.0 * size**2)
    tree = [*gradients[:2], gradients[2][:, 0]]
    updates, _ = run(dro.scale_by_shrinkage(3.0, 2.0, norm=EXACT, joint=True), tree)
    for update, step in zip(updates, best, strict=True):
        np.testing.assert_allclose(-update, step.squeeze(), atol=1e-3)


@pytest.mark.parametrize(("p", "q"), [(2, 2), (3, 1.5)])
def test_running_norm_solves_its_subproblem(p, q):
    """Its κ is the debiased running mean of the norms."""
    earlier = 3 * normal(4, 3, seed=1)
    mean = np.average([polar64(earlier)[1], polar64(G)[1]], weights=[0.9, 1])
    (best,) = best_steps([G], cp.sigma_max, lambda size: 0.5 * size + mean / q * size**q)
    update, _ = run(dro.scale_by_running_norm(0.9, 0.5, p=p, norm=EXACT), earlier, G)
    np.testing.assert_allclose(-update, best, atol=1e-3)


@pytest.mark.parametrize("order", [1.5, 2.0, 4.0])
def test_schatten_solves_its_subproblem(order):
    def objective(d):
        values = np.linalg.svd(d.reshape(G.shape), compute_uv=False)
        return d @ G.ravel() + np.linalg.norm(values, order / (order - 1)) ** 2 / 2

    best = optimize.minimize(objective, -G.ravel().astype(float)).x.reshape(G.shape)
    update, _ = run(dro.scale_by_wasserstein(norm=dro.Schatten(order)), G)
    np.testing.assert_allclose(-update, best, atol=1e-3)


@pytest.mark.parametrize("nesterov", [False, True])
def test_momentum_is_a_debiased_average(nesterov):
    gradients = [normal(4, 3, seed=seed) for seed in range(2)]
    terms = gradients + gradients[-1:] * nesterov
    average = np.average(terms, axis=0, weights=0.9 ** np.arange(len(terms))[::-1])
    tx = dro.scale_by_wasserstein(momentum=0.9, nesterov=nesterov, norm=EXACT)
    np.testing.assert_allclose(run(tx, *gradients)[0], np.multiply(*polar64(average)), atol=1e-5)


def test_radius_follows_its_schedule_and_a_stall_shows():
    tx = dro.scale_by_shrinkage(lambda count: 1.0 + 10 * count, 0.5, norm=EXACT)
    norm = polar64(G)[1]
    np.testing.assert_allclose(dro.step_info(run(tx, G)[1]), [norm, 1, norm - 1], rtol=1e-5)
    update, state = run(tx, G, G)
    np.testing.assert_allclose(dro.step_info(state), [norm, 11, 0], rtol=1e-5)
    assert not np.any(update)


def test_a_stack_is_its_matrices_and_other_leaves_are_columns():
    tree = {"stack": normal(2, 3, 4, 3), "bias": normal(2, 5), "number": -3, "nothing": None}
    updates, state = run(dro.scale_by_wasserstein(norm=EXACT), tree)
    factors, norms = polar64(tree["stack"])
    np.testing.assert_allclose(updates["stack"], factors * norms[..., None, None], atol=1e-5)
    np.testing.assert_allclose(dro.step_info(state).norm["stack"], norms, rtol=1e-5)
    np.testing.assert_allclose(updates["bias"], tree["bias"], rtol=1e-5)
    assert updates["number"] == pytest.approx(-3)
    assert updates["nothing"] is None


def test_max_length_caps_a_spike():
    history = [G] * 5 + [1000 * G]
    assert dro.step_info(run(dro.scale_by_running_norm(), *history)[1]).length > 5
    assert dro.step_info(run(dro.scale_by_running_norm(max_length=2), *history)[1]).length == 2


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: dro.scale_by_wasserstein(p=1), "p must"),
        (lambda: dro.scale_by_wasserstein(kappa=0.0), "kappa"),
        (lambda: dro.scale_by_wasserstein(momentum=1.0), "momentum"),
        (lambda: dro.scale_by_wasserstein(norm=dro.Nuclear), "norm"),
        (lambda: dro.scale_by_wasserstein(layout={}), "layout"),
        (lambda: dro.scale_by_shrinkage(-1.0, 1.0), "radius"),
        (lambda: dro.scale_by_shrinkage(dro.GradientNoise, 1.0), "radius"),
        (lambda: dro.scale_by_shrinkage(jnp.array(math.nan), 1.0), "radius"),
        (lambda: dro.scale_by_shrinkage(1.0, 0), "smoothness"),
        (lambda: dro.scale_by_running_norm(decay=1.0), "decay"),
        (lambda: dro.scale_by_running_norm(max_length=0.0), "max_length"),
        (lambda: dro.scale_by_moment_set(-1.0), "gamma"),
        (lambda: dro.scale_by_moment_set(1.0, "sparse"), "covariance"),
        (lambda: dro.drosd(-0.02), "learning_rate"),
        (lambda: dro.drosd(0.02, weight_decay=-1), "weight_decay"),
        (lambda: dro.drosd(0.02, momentum_dtype="int8"), "momentum_dtype"),
        (lambda: dro.Schatten(0.5), "order"),
        (lambda: dro.Nuclear(tolerance=2), "tolerance"),
        (lambda: dro.GradientNoise(-1), "scale"),
        (lambda: dro.MicrobatchNoise(1.0), "confidence"),
        (lambda: dro.Layout(convention="keras"), "convention"),
        (lambda: dro.Layout({"kernel": (0, 1)}), "MatrixAxes"),
        (lambda: dro.step_info(()), "no robust step"),
    ],
)
def test_bad_options_are_named(build, name):
    with pytest.raises((TypeError, ValueError), match=name):
        build()
