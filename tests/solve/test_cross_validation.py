"""cross_validate and calibrate, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit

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


def squared_distance(centre, z):
    return (z - centre) ** 2


Z = np.array([0.0, 1, 2, 3, 4, 5, 6, 8, 9, 10, 12, 24])
GROUPS = np.array(list("aaaabbbbcccc"))


def validate(**options):
    options = {"candidates": [dro.SampleAverage()]} | options
    return dro.cross_validate(squared_distance, 0.0, KEY, Z, **options)


@pytest.mark.parametrize(
    "splitter", [TimeSeriesSplit(3), GroupKFold(3), KFold(5)], ids=lambda each: type(each).__name__
)
def test_splitters_and_their_index_pairs(splitter):
    pairs = list(splitter.split(Z, groups=GROUPS if isinstance(splitter, GroupKFold) else None))
    expected = [np.mean((Z[held_out] - Z[training].mean()) ** 2) for training, held_out in pairs]
    for folds in (splitter, iter(pairs)):
        assert_allclose(validate(folds=folds, groups=GROUPS).fold_scores[0], expected, rtol=1e-6)


def test_a_shifted_validation_set_picks_among_kinds():
    is_training = Z < 9
    candidates = [dro.SampleAverage(), dro.CVaR(tail=1 / 8), dro.KL(radius=0.01)]
    result = validate(candidates=candidates, folds=[(is_training, ~is_training)])
    assert result.ambiguity is candidates[1]
    assert (result.kernel, result.radius) == (None, None)
    assert_allclose(result.scores[1], np.mean((Z[8:] - 4) ** 2), rtol=1e-4)
    assert np.isnan(result.standard_errors).all()


def test_a_score_sees_only_held_out_rows_and_may_be_one_number_from_numpy():
    seen = []

    def score(centre, z):
        seen.append(np.asarray(z))
        return np.median(np.abs(seen[-1] - float(centre)))

    result = validate(folds=KFold(5), score=score)
    assert_allclose(np.concatenate(seen), Z)
    assert_allclose(result.fold_scores[0, 0], Z[3:].mean() - 1, rtol=1e-6)


def test_weights_count_in_the_fit_and_in_the_score():
    weights = np.arange(12) % 3
    result = validate(folds=[(np.arange(6), np.arange(6, 12))], weights=weights)
    centre = np.average(Z[:6], weights=weights[:6])
    assert_allclose(result.scores, np.average((Z[6:] - centre) ** 2, weights=weights[6:]), 1e-6)


@pytest.mark.parametrize(
    ("options", "centre"),
    [
        ({"constraints": [dro.Constraint(jnp.negative, lower=-1)]}, 1),
        ({"project": lambda centre: jnp.minimum(centre, 1)}, 1),
        ({"optimizer": optax.sgd(0.25), "steps": 1, "batch_size": 6, "chunk_size": 3}, 1.25),
    ],
    ids=["constraints", "project", "optimizer"],
)
def test_the_options_of_solve(options, centre):
    result = validate(folds=[(np.arange(6), [11])], **options)
    assert_allclose(result.scores, (24 - centre) ** 2, rtol=1e-5)


def test_linear_reaches_the_score_too():
    def loss(_, scores, y):
        return (scores - y) ** 2

    options = {"candidates": [dro.SampleAverage()], "folds": [(np.arange(8), [8, 9])]}
    options |= {"linear": lambda theta: theta, "score": loss}
    expected = np.mean((X[8:] @ np.linalg.lstsq(X[:8], Y[:8])[0] - Y[8:]) ** 2)
    result = dro.cross_validate(loss, np.zeros(5), KEY, X, Y, **options)
    assert_allclose(result.scores, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 13}, "folds must be"),
        ({"folds": [([0, 1], [12])]}, "held-out rows must be indices into 12 rows"),
        ({"folds": [np.arange(5)]}, "at least one pair"),
        ({"score": lambda centre, z: jnp.ones(7)}, "score must return one number"),
        ({"score": lambda centre, z: np.nan}, "the score is NaN"),
        ({"radii": [0.1]}, "radii cannot go with candidates"),
        ({"candidates": []}, "Give candidates"),
        ({"candidates": [dro.Gaussian(0.1)]}, r"dro.Sinkhorn\(kernel"),
        ({"constraints": [dro.Constraint(jnp.square, upper=-1)]}, "No candidate.*constraint"),
        ({"candidates": None, "kernels": dro.Gaussian(0.1)}, "Give a radius"),
        ({"candidates": None, "kernels": dro.Gaussian(0.1), "radii": np.ones((2, 2))}, "not fit"),
        (
            {"candidates": None, "kernels": dro.SampleAverage(), "radii": [0]},
            r"candidates=\[dro.SampleAverage\(\), ...\]",
        ),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        validate(**options)


def plain(unused, z):
    return z + unused**2


def calibrate(z=Z, **options):
    """For a small radius, the value is the mean plus √(2·radius·variance)."""
    options = {"ambiguity": dro.ChiSquare(radius=1.0)} | options
    return dro.calibrate(plain, 0.0, KEY, z, **options)


def test_the_largest_radius_that_meets_a_target():
    found = calibrate(target=Z.mean() + 2)
    assert_allclose(found.radius, 2**2 / (2 * Z.var()), rtol=1e-3)
    assert found.ambiguity.radius == found.radius
    assert Z.mean() + 1.99 < found.solution.value <= Z.mean() + 2


def test_the_least_radius_that_covers_the_held_out_loss():
    z = np.random.default_rng(0).uniform(size=90)
    pairs = list(ShuffleSplit(9, test_size=0.5, random_state=0).split(z))
    needed = [
        max(z[out].mean() - z[rows].mean(), 0) ** 2 / (2 * z[rows].var()) for rows, out in pairs
    ]
    found = calibrate(z, coverage=0.8, folds=pairs)
    assert 1 <= found.radius / sorted(needed)[7] <= 1.05
    assert found.coverage >= 8 / 9


def test_the_default_resamples_find_a_radius_of_the_order_that_theory_gives():
    # The gap between 60 rows and the 22 left out has variance σ²·(1/60 + 1/22).
    found = calibrate(np.random.default_rng(0).uniform(size=60), coverage=0.9)
    assert 1 / 3 < found.radius / (1.28**2 * (1 / 60 + 1 / 22) / 2) < 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either a coverage"),
        ({"coverage": 90}, "coverage must be at most"),
        ({"target": 1}, "No radius meets the target"),
        ({"target": 100}, "Every radius meets the target"),
        ({"coverage": 0.9, "folds": TimeSeriesSplit(3)}, "No radius of ChiSquare reaches"),
        ({"target": 9, "ambiguity": dro.CVaR(tail=0.5)}, "CVaR has no radius"),
        ({"target": 9, "ambiguity": dro.KL(multiplier=1.0)}, "fixed multiplier"),
    ],
)
def test_what_cannot_be_calibrated_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        calibrate(**options)
