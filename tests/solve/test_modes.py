"""solve on sharded data, and under JAX's strict settings."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import dro_optax as dro
from references.problems import squared_loss
from tests.steps.helpers import float64_mode

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(32, 3))
Y = X @ RNG.normal(size=3) + RNG.normal(size=32)
LEAST_SQUARES = np.linalg.lstsq(X, Y)[0]
# At radius zero the Gaussian kernel is a ridge penalty of ε.
RIDGE = np.linalg.solve(X.T @ X / 32 + 0.1 * np.eye(3), X.T @ Y / 32)
BLURRED = {"kernel": dro.Gaussian(0.1), "radius": 0, "estimator": dro.MonteCarlo(1024)}
MINIBATCHES = {"optimizer": optax.sgd(0.1), "steps": 200}


def regress(x=X, y=Y, **options):
    return dro.solve(squared_loss, np.zeros(3), KEY, x, y, audit=False, **options)


@pytest.mark.parametrize("options", [{}, MINIBATCHES], ids=["lbfgs", "minibatches"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_sharded_data(kind, options):
    mesh = jax.make_mesh((8,), ("data",), axis_types=(kind,))
    x, y = jax.device_put((X, Y), NamedSharding(mesh, PartitionSpec("data")))
    if kind == AxisType.Auto:
        solution = regress(x, y, **BLURRED, **options)
    else:
        with jax.set_mesh(mesh):
            solution = regress(x, y, **BLURRED, **options)
    assert_allclose(solution.params, RIDGE, atol=0.02)


@pytest.mark.parametrize(
    ("options", "expected", "tolerance"),
    [
        pytest.param(
            {"ambiguity": dro.SampleAverage()}, LEAST_SQUARES, 1e-6, marks=pytest.mark.quick
        ),
        ({"ambiguity": dro.KL(radius=0), **MINIBATCHES}, LEAST_SQUARES, 1e-9),
        ({"ambiguity": dro.Wasserstein(2, radius=0), "project": lambda t: t}, LEAST_SQUARES, 1e-6),
        ({"kernel": dro.Gaussian(0.1), "radius": 0}, RIDGE, 2e-3),
    ],
    ids=["average", "kl", "wasserstein", "sinkhorn"],
)
def test_float64_strict_promotion_nan_and_leak_checks(options, expected, tolerance):
    strict = jax.numpy_dtype_promotion("strict")
    with float64_mode(), strict, jax.debug_nans(True), jax.checking_leaks():
        solution = regress(**options)
    assert solution.params.dtype == solution.value.dtype == np.float64
    assert_allclose(solution.params, expected, atol=tolerance)
