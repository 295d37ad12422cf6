"""Any set, and input as users bring it, through `solve` and `cross_validate`."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse

import dro_optax as dro
from references.problems import newsvendor_loss, squared_loss
from tests.losses.test_ambiguity import Grid, Shifted

KEY = jax.random.key(0)
Z, GROUPS = np.array([0.0, 1, 2, 7, 3]), np.array([0, 0, 0, 1, 1])
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "pay": RNG.normal(size=30),
        "children": pd.array(RNG.integers(4, size=30), "Int64"),
        "owner": pd.array(RNG.random(30) < 0.5, "boolean"),
        "floor": pd.Categorical(RNG.integers(1, 4, size=30)),
        "city": pd.Categorical(RNG.choice(["Oslo", "Rome"], 30)),
    }
)
DUMMIES, Y = pd.get_dummies(FRAME, columns=["city"]), pd.Series(RNG.normal(size=30))


def squared_distance(centre, z):
    return (z - centre) ** 2


def chi_square(losses):
    return losses.mean() + (2 * 0.05 * losses.var()) ** 0.5


@pytest.mark.parametrize(
    ("ambiguity", "risk"),
    [
        (Shifted(0.5), lambda losses: np.mean((losses**0.5 + 0.5) ** 2)),
        (dro.CVaR(tail=0.75), lambda losses: np.sort(losses)[1:].mean()),
        (dro.ChiSquare(radius=0.05), chi_square),
        (dro.Spectral(lambda u: u**2), lambda losses: np.sort(losses) @ [1, 3, 5, 7] / 16),
        (dro.Groups(2), lambda losses: max(losses[:3].mean(), losses[3])),
    ],
    ids=["from outside", "CVaR", "ChiSquare", "Spectral", "Groups"],
)
def test_each_set_through_both_front_ends(ambiguity, risk):
    best = optimize.minimize_scalar(lambda c: risk((Z[:4] - c) ** 2), (0, 7), tol=1e-10)
    problem = squared_distance, 0, KEY
    solution = dro.solve(*problem, Z[:4], ambiguity=ambiguity, groups=GROUPS[:4])
    assert solution.converged
    assert solution.reliable
    assert_allclose([solution.params, solution.value], [best.x, best.fun], rtol=1e-4)

    options = {"candidates": [ambiguity], "groups": GROUPS, "folds": [(range(4), [4])]}
    result = dro.cross_validate(*problem, Z, **options)
    assert_allclose(result.scores, (3 - best.x) ** 2, atol=1e-3)


def test_an_estimator_from_outside_through_both_front_ends():
    ball = dro.Sinkhorn(dro.Gaussian(0.25), radius=0.075, estimator=Grid(1024))
    problem, demand = (newsvendor_loss, 0.0, KEY), np.array([0.5, 1.2, 2.0, 1.0])
    solution = dro.solve(*problem, demand[:3], ambiguity=ball, weights=np.ones(3), audit=False)
    assert_allclose([solution.params, solution.value], [0.34297768, 0.70647607], rtol=0.015)
    result = dro.cross_validate(*problem, demand, candidates=[ball], folds=[(range(3), [3])])
    assert_allclose(result.scores, -2 * solution.params, rtol=1e-3)


@pytest.mark.parametrize(
    ("write", "new"),
    [
        (lambda: {"kernel": dro.KL(), "radius": 0.1}, r"ambiguity=dro.KL\(radius=0.1\)"),
        (lambda: {"kernel": dro.Wasserstein(2), "radius": 0.1}, r"ambiguity=dro.Wasserstein\("),
        (lambda: {"kernel": dro.SampleAverage()}, r"ambiguity=dro.SampleAverage\(\)"),
        (lambda: {"kernel": dro.KL(radius=0.1)}, r"ambiguity=dro.KL\(radius=0.1\)"),
        (lambda: {"kernel": dro.Gaussian(0.1)}, "Give a radius or a multiplier"),
        (lambda: {"ambiguity": dro.KL(radius=1), "estimator": Grid()}, "estimator cannot go with"),
        (dict, "Give an ambiguity set"),
    ],
)
def test_an_old_spelling_prints_the_new_one(write, new):
    with pytest.raises((TypeError, ValueError), match=new):
        dro.solve(squared_distance, 0.0, KEY, Z, **write())


def test_a_frame_of_mixed_columns():
    solution = dro.solve(squared_loss, np.zeros(6), KEY, DUMMIES, Y, ambiguity=dro.SampleAverage())
    assert_allclose(solution.params, np.linalg.lstsq(DUMMIES.astype(float), Y)[0], atol=1e-5)


def test_bounds_are_matched_to_columns_by_name():
    frame = DUMMIES[["pay", "floor"]]
    ball = dro.Wasserstein(2, radius=0.1, lower=pd.Series({"floor": -9.0, "pay": 0.0}))
    with pytest.raises(ValueError, match="lies outside"):
        dro.solve(squared_loss, np.zeros(2), KEY, frame, Y, ambiguity=ball)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (FRAME, {}, "Column 'city'"),
        (DUMMIES.assign(pay="none"), {}, "Column 'pay'"),
        (DUMMIES.assign(pay=pd.Timestamp(0)), {}, "Column 'pay'"),
        (DUMMIES.assign(children=FRAME.children.shift()), {}, "olumn 'children'"),
        (DUMMIES.assign(pay=FRAME.pay.shift()), {}, "olumn 'pay'"),
        (sparse.csr_matrix(np.ones((30, 6))), {}, "sparse csr_matrix"),
        (DUMMIES, {"ambiguity": dro.Groups(2), "groups": np.arange(30) % 3}, "groups"),
        (DUMMIES, {"ambiguity": dro.Groups(2)}, "groups"),
        (DUMMIES, {"weights": np.ones((30, 1))}, "weights must have shape"),
    ],
)
def test_bad_data_is_named(x, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dro.solve(squared_loss, np.zeros(6), KEY, x, Y, **{"ambiguity": dro.CVaR(0.5)} | options)


def test_tuples_stay_tuples_and_lists_of_numbers_are_arrays():
    def loss(params, z):
        (a, b), c = params["pair"], params["list"]
        return (a - z) ** 2 + (b + z) ** 2 + c @ c

    start = {"pair": (0.0, 1), "list": [1, 2]}
    params = dro.solve(loss, start, KEY, Z, ambiguity=dro.SampleAverage()).params
    assert type(params["pair"]) is tuple
    assert params["list"].dtype == np.float32
    assert_allclose(params["pair"], [2.6, -2.6], rtol=1e-5)
