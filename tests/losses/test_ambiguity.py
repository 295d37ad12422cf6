"""The protocol: sets and estimators from outside the package, `risk`, and input by name."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import dro_optax as dro

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(6, 2)).astype(np.float32)
THETA, WEIGHTS = np.float32([3, 4]), np.float32([1, 2, 0, 1, 1, 3])
FRAME = pd.DataFrame(X, columns=["age", "pay"])


@dataclasses.dataclass(frozen=True)
class Shifted(dro.AmbiguitySet):
    """Each row may move up or down by `size`."""

    size: float

    def evaluate(self, loss, key):
        losses = loss.at(jnp.stack([loss.x - self.size, loss.x + self.size], 1)).max(1)
        return loss.mean(losses), dro.RiskInfo(jnp.inf, losses, loss.weights)


@dataclasses.dataclass(frozen=True)
class Grid(dro.Estimator):
    """The midpoint rule on [−8, 8], for rows of one number."""

    num_samples: int = 128

    def draw(self, perturbed, key, dual):
        noise = 16 * (jnp.arange(self.num_samples) + 0.5) / self.num_samples - 8
        noise = jnp.tile(noise, (perturbed.batch.size, 1))
        return noise[..., None], jax.scipy.stats.norm.logpdf(noise) + math.log(16)


def test_a_set_from_outside_runs_through_risk():
    for chunk_size in (None, 4):
        value, info = dro.risk(
            jnp.abs, X[:, 0], ambiguity=Shifted(0.5), weights=WEIGHTS, chunk_size=chunk_size
        )
        assert_allclose(value, np.average(np.abs(X[:, 0]), weights=WEIGHTS) + 0.5, rtol=1e-6)
        assert_allclose(info.weights, WEIGHTS / 8)


def test_an_estimator_from_outside_runs_through_risk_and_worst_case():
    options = {"kernel": dro.Gaussian(0.25), "radius": 0.5, "estimator": Grid()}
    value, info = dro.risk(jnp.negative, X[:, 0], ambiguity=dro.Sinkhorn(**options), key=KEY)
    worst = jax.jit(lambda x: dro.worst_case(jnp.negative, KEY, x, **options))(X[:, 0])
    assert_allclose([value, worst.value], 1 - X[:, 0].mean(), rtol=1e-5)
    assert_allclose(info.multiplier, 1, rtol=1e-4)
    assert worst.reliable


@pytest.mark.parametrize(
    ("ambiguity", "premium"),
    [
        (dro.SampleAverage(), 0),
        (dro.Sinkhorn(dro.Gaussian(0.1), radius=0.5), 5),
        (dro.Wasserstein(2, radius=1.0), 5),
        (dro.Adversarial(1.0, math.inf, 0.0), 7),
    ],
    ids=lambda each: type(each).__name__,
)
def test_each_rows_robust_loss(ambiguity, premium):
    value, info = jax.jit(
        lambda ambiguity: dro.risk(
            lambda z: z @ THETA, X, ambiguity=ambiguity, key=KEY, weights=WEIGHTS
        )
    )(ambiguity)
    assert_allclose(info.losses[WEIGHTS > 0], (X @ THETA + premium)[WEIGHTS > 0], atol=5e-3)
    assert_allclose(info.weights @ info.losses, value, rtol=1e-4)


def test_group_dro_over_sinkhorn_losses_follows_the_solved_multiplier():
    ball, ids = (
        dro.Sinkhorn(dro.Gaussian(0.1), radius=0.05, estimator=dro.MonteCarlo(16)),
        np.arange(6) % 2,
    )

    @jax.jit
    @jax.value_and_grad
    def objective(scale):
        info = dro.risk(lambda z: jax.nn.softplus(scale * z @ THETA), X, ambiguity=ball, key=KEY)[1]
        return dro.group_loss(info.losses, ids, num_groups=2)

    slope = (objective(1.01)[0] - objective(0.99)[0]) / 0.02
    assert_allclose(objective(1.0)[1], slope, rtol=3e-4)


@pytest.mark.parametrize(
    "call",
    [
        lambda: dro.sinkhorn_risk(jnp.sin, KEY, [1.0], kernel=dro.Gaussian(0.1)),
        lambda: dro.worst_case(jnp.sin, KEY, [1.0], kernel=dro.Gaussian(0.1)),
        lambda: dro.wasserstein_risk(jnp.sin, [1.0]),
        lambda: dro.wasserstein_worst_case(jnp.sin, [1.0]),
        lambda: dro.sinkhorn_loss(X, epsilon=0.1),
        lambda: dro.kl_loss(X),
        dro.KL,
    ],
)
def test_neither_radius_nor_multiplier_is_refused(call):
    with pytest.raises(ValueError, match=r"a radius or a multiplier.*ambiguity=dro\."):
        call()


def test_a_kernel_is_no_set_and_samples_need_a_key():
    with pytest.raises(TypeError, match=r"dro\.Sinkhorn\(kernel, radius"):
        dro.risk(jnp.sin, [1.0], ambiguity=dro.Gaussian(0.1))
    with pytest.raises(TypeError, match="pass key="):
        dro.risk(jnp.sin, [1.0], ambiguity=dro.Sinkhorn(dro.Gaussian(0.1), radius=0.1))


@pytest.mark.parametrize(
    ("x", "options"),
    [
        ((X, X), {"scale": (1.0, 0.0)}),
        ([X, X], {"scale": [[1, 1], [0, 0]]}),
        ((X, X[:, 0]), {"scale": ([1, 1], 0)}),
        (FRAME, {"scale": pd.Series({"pay": 0.0, "age": 1.0})}),
        (FRAME, {"scale": {"pay": 0.0, "age": 1.0}}),
        (FRAME, {"scale": pd.Series([1.0, 0.0])}),
        (FRAME, {"covariance": pd.DataFrame(np.diag([0, 1]), ["pay", "age"], ["pay", "age"])}),
        ({"table": FRAME}, {"scale": {"table": pd.Series({"pay": 0.0, "age": 1.0})}}),
        ({"a": X[:, 0], "b": X[:, 1]}, {"scale": pd.Series({"b": 0.0, "a": 1.0})}),
    ],
)
def test_options_follow_the_structure_and_the_labels_of_x(x, options):
    """In every case the first half of the leaves, or of the columns, moves, and the rest stays."""

    def loss(z):
        leaves = jax.tree.leaves(z)
        frozen = leaves[1] if len(leaves) > 1 else leaves[0][:, 1]
        return frozen.reshape(len(frozen), -1).sum(1)

    ball = dro.Sinkhorn(
        dro.Clipped(dro.Gaussian(1.0, **options)), multiplier=1.0, estimator=dro.MonteCarlo(4)
    )
    plain = dro.risk(loss, x, ambiguity=dro.SampleAverage())[0]
    assert_allclose(dro.risk(loss, x, ambiguity=ball, key=KEY)[0], plain, atol=1e-6)


def test_labels_survive_a_trip_through_jit():
    kernel = dro.Gaussian(1.0, scale=pd.Series({"pay": 0.0, "age": 1.0}))
    ball = dro.Sinkhorn(kernel, multiplier=1.0, estimator=dro.MonteCarlo(4))
    pay = jax.jit(lambda ball: dro.risk(lambda z: z[:, 1], FRAME, ambiguity=ball, key=KEY)[0])
    assert_allclose(pay(ball), X[:, 1].mean(), atol=1e-6)


def test_labels_that_miss_the_columns_are_named():
    with pytest.raises(ValueError, match=r"lower and the columns of x differ in \['pay', 'wage'\]"):
        dro.wasserstein_risk(jnp.sin, FRAME, radius=1, lower={"age": -9, "wage": -9})


def test_frames_of_mixed_columns():
    def total(x):
        return dro.risk(lambda z: z.sum(1), x, ambiguity=dro.SampleAverage())[0]

    kinds = ["float64", "bool", "Int64", "boolean", "Float32", "category", "object"]
    frame = pd.DataFrame({kind: pd.Series([1, 0]).astype(kind) for kind in kinds})
    assert total(frame) == total(frame.to_numpy()) == 3.5
    days = pd.to_datetime(["2020-01-01", "2020-01-02"])
    for column in (["a", "b"], pd.Categorical(["a", "b"]), days, pd.array([True, None])):
        with pytest.raises(TypeError, match="Column 'odd'"):
            total(frame.assign(odd=column))
    with pytest.raises(TypeError, match="sparse csr_matrix"):
        total(sparse.csr_matrix(X))
