import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dro_optax as dro
from tests.steps.helpers import normal, run

each_covariance = pytest.mark.parametrize("covariance", ["full", "diagonal"])


def as_tree(x):
    """Seven numbers as a matrix and a vector."""
    return {"a": x[..., :4].reshape(*x.shape[:-1], 2, 2), "b": x[..., 4:]}


def covariance_of(rows, covariance):
    full = np.cov(rows.astype(float).T, bias=True)
    return full if covariance == "full" else np.diag(full.diagonal())


def shortest(rows, gamma, covariance):
    tx = dro.scale_by_moment_set(gamma, covariance)
    tree, _ = run(tx, as_tree(rows.mean(0)), sample_grads=as_tree(rows))
    return np.concatenate([tree["a"].ravel(), tree["b"]])


@each_covariance
@pytest.mark.parametrize("count", [3, 20])
@pytest.mark.parametrize("gamma", [0.0, 0.3, 2.0, 1000.0])
def test_shortest_gradient_against_a_convex_solver(covariance, count, gamma):
    rows = normal(count, 7) * np.geomspace(0.1, 3, 7, dtype=np.float32) + normal(7, seed=1)
    rows[:, 2] = 0.5
    values, vectors = np.linalg.eigh(covariance_of(rows, covariance))
    shift = cp.Variable(7)
    point = rows.mean(0) + vectors * np.sqrt(np.maximum(values, 0)) @ shift
    cp.Problem(cp.Minimize(cp.norm(point)), [cp.norm(shift) <= gamma**0.5]).solve("CLARABEL")
    for scale in np.float32([1e-25, 1, 1e25]):
        np.testing.assert_allclose(
            shortest(scale * rows, gamma, covariance) / scale, point.value, atol=5e-4
        )


@each_covariance
@pytest.mark.parametrize(("first", "second"), [(0.2, 1.5), (2.0, 0.5)])
def test_value_against_the_moment_problem(covariance, first, second):
    """The semidefinite program over the mean and second moment, with both of their bounds."""
    rows, step = normal(20, 7) + 1, -np.abs(normal(7, seed=1))
    sigma = covariance_of(rows, covariance)
    shift, moment = cp.Variable((7, 1)), cp.Variable((7, 7), symmetric=True)
    constraints = [
        cp.bmat([[sigma, shift], [shift.T, np.array([[first]])]]) >> 0,
        cp.bmat([[moment, shift], [shift.T, np.ones((1, 1))]]) >> 0,
        moment << second * sigma,
    ]
    for d in (step, -step):
        worst = cp.Problem(cp.Maximize(d @ (rows.mean(0) + shift[:, 0])), constraints).solve(
            "CLARABEL"
        )
        for relu in (False, True):
            value = dro.moment_set_value(
                as_tree(d),
                as_tree(rows),
                gamma=min(first, second),
                covariance=covariance,
                relu=relu,
            )
            assert value == pytest.approx(min(worst, 0) if relu else worst, rel=1e-4)


@pytest.mark.parametrize("offset", [-1.0, 0.3, 2.0])
def test_relu_value_against_a_linear_program_over_distributions(offset):
    rows, grid = np.float32([[offset - 1], [offset + 1]]), offset + np.linspace(-5, 5, 201)
    mass = cp.Variable(len(grid), nonneg=True)
    shifts = grid - offset
    bounds = [cp.sum(mass) == 1, cp.abs(mass @ shifts) <= 0.5, mass @ shifts**2 <= 2.0]
    worst = cp.Problem(cp.Maximize(mass @ np.minimum(-grid, 0)), bounds).solve()
    value = dro.moment_set_value(np.float32([-1]), rows, gamma=0.25, relu=True)
    assert value == pytest.approx(worst, abs=1e-5)


@each_covariance
def test_the_step_is_stationary_for_the_penalised_value(covariance):
    rows = normal(5, 7) + 1

    def objective(step):
        return dro.moment_set_value(step, rows, gamma=0.5, covariance=covariance) + step @ step / 2

    np.testing.assert_allclose(jax.grad(objective)(-shortest(rows, 0.5, covariance)), 0, atol=1e-4)
    assert np.isfinite(jax.grad(objective)(jnp.zeros(7))).all()


@each_covariance
def test_degenerate_samples(covariance):
    assert not shortest(np.zeros((3, 7), np.float32), 1.0, covariance).any()
    np.testing.assert_allclose(shortest(np.ones((3, 7), np.float32), 1.0, covariance), 1)
    rows = normal(3, 7)
    rows[0, 0] = np.nan
    assert np.isnan(shortest(rows, 1.0, covariance)).any()


@each_covariance
def test_memory_is_linear_in_the_parameters(covariance):
    tx = dro.scale_by_moment_set(1.0, covariance)
    samples = jax.ShapeDtypeStruct((8, 1000, 1000), jnp.float32)
    step = jax.jit(lambda rows: tx.update(rows[0], (), sample_grads=rows))
    assert step.lower(samples).compile().memory_analysis().temp_size_in_bytes < 4 * 4 * samples.size


def test_too_many_rows_are_refused():
    with pytest.raises(ValueError, match="at most 4096 rows"):
        run(dro.scale_by_moment_set(1.0), np.ones(2), sample_grads=np.ones((5000, 2)))
