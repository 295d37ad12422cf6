"""cross_validate against leave-one-out ridge regression, which has a closed form."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dro_optax as dro
from references.problems import squared_loss

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(10, 5))
Y = X @ RNG.normal(size=5) + RNG.normal(size=10)


def test_it_scores_the_grid_with_one_compilation():
    epsilons, traces = [1e-3, 0.1, 10], []

    def loss(theta, x, y):
        traces.append(len(x))
        return squared_loss(theta, x, y)

    def search(epsilons, radii):
        kernels = [dro.Gaussian(epsilon) for epsilon in epsilons]
        return dro.cross_validate(
            loss, np.zeros(5), KEY, X, Y, kernels=kernels, radii=radii, folds=10
        )

    def left_out_error(epsilon, row):
        x, y = np.delete(X, row, 0), np.delete(Y, row)
        theta = np.linalg.solve(x.T @ x / 9 + epsilon * np.eye(5), x.T @ y / 9)
        return (X[row] @ theta - Y[row]) ** 2

    result = search(epsilons, [0, 50])
    # At radius zero the Gaussian kernel is a ridge penalty of ε.
    expected = [np.mean([left_out_error(e, row) for row in range(10)]) for e in epsilons]
    assert_allclose(result.scores[:, 0], expected, rtol=0.02)
    assert (result.kernel.epsilon, result.radius) == (epsilons[np.argmin(expected)], 0)
    assert result.converged.all()
    assert np.all(result.standard_errors > 0)

    traces.clear()
    assert search([0.3], [[0.1, 0.2, 0.3]]).scores.shape == (1, 3)
    assert len(traces) == 1  # to see whether the loss has changed


def test_bad_grids_are_named():
    def search(**options):
        options = {"kernels": dro.Gaussian(0.1), "radii": [0.1]} | options
        dro.cross_validate(squared_loss, np.zeros(5), KEY, X, Y, **options)

    with pytest.raises(ValueError, match="Give a radius"):
        search(radii=None)
    with pytest.raises(ValueError, match="do not fit"):
        search(radii=np.ones((2, 2)))
    with pytest.raises(ValueError, match="folds must be"):
        search(folds=11)
