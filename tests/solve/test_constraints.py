"""Constraints, their shadow prices and their conflicts, against cvxpy."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import dro_optax as dro
from references.problems import asset_returns

pytestmark = pytest.mark.usefixtures("optimized")
KEY = jax.random.key(0)
RETURNS = asset_returns(np.random.default_rng(0), 50, 6)
SECTORS, HELD = np.kron(np.eye(2), np.ones(3)), np.full(6, 1 / 6)
LONG, INVESTED = dro.Constraint(lambda w: w, lower=0), dro.Constraint(jnp.sum, 1, 1, "invested")


def daily_loss(w, returns):
    return -returns @ w


def shortfall(w, returns):
    return (returns @ w - 0.3) ** 2


def invest(constraints, loss=daily_loss, start=np.zeros(6), **options):  # noqa: B008
    options = {"ambiguity": dro.SampleAverage(), "constraints": constraints} | options
    return dro.solve(loss, start, KEY, RETURNS, **options)


def assert_matches(solution, objective, limits):
    best = cp.Problem(cp.Minimize(objective), limits).solve(cp.CLARABEL)
    assert solution.converged
    assert solution.violation < 1e-6
    assert_allclose(solution.value, best, rtol=1e-5)
    largest = max(np.abs(limit.dual_value).max() for limit in limits)
    for price, limit in zip(solution.shadow_prices, limits, strict=False):
        assert price.shape == limit.shape
        assert_allclose(price, limit.dual_value, atol=2e-3 * largest)


@pytest.mark.parametrize("kind", [pytest.param("smooth", marks=pytest.mark.quick), "kinked"])
def test_sectors_and_turnover(kind):
    w = cp.Variable(6)
    constraints = [
        LONG,
        INVESTED,
        dro.Constraint(lambda w: SECTORS @ w, upper=[0.9, 0.62]),
        dro.Constraint(lambda w: jnp.abs(w - HELD).sum(), upper=0.5),
    ]
    limits = [w >= 0, cp.sum(w) == 1, SECTORS @ w <= [0.9, 0.62], cp.norm1(w - HELD) <= 0.5]
    if kind == "smooth":
        assert_matches(invest(constraints, shortfall), cp.mean((RETURNS @ w - 0.3) ** 2), limits)
    else:
        solution = invest(constraints, ambiguity=dro.CVaR(tail=0.4))
        assert_matches(solution, cp.sum_largest(-RETURNS @ w, 20) / 20, limits)


@pytest.mark.parametrize("is_projected", [False, True])
def test_a_robust_cvar_constraint_made_with_risk(is_projected):
    def tail_loss(w):
        return dro.risk(lambda z: -z @ w, RETURNS, ambiguity=dro.CVaR(tail=0.2))[0]

    w, cap = cp.Variable(6), dro.Constraint(tail_loss, upper=-0.04)
    limits = [cp.sum_largest(-RETURNS @ w, 10) / 10 <= -0.04, w >= 0, cp.sum(w) == 1]
    if is_projected:
        solution = invest([cap], project=optax.projections.projection_simplex)
    else:
        solution = invest([cap, LONG, INVESTED])
    assert_matches(solution, cp.mean(-RETURNS @ w), limits)
    assert solution.shadow_prices[0] > 0.01


def order_stock(event):
    """The least stock that runs out on at most 10% of days, even if they are reweighted."""
    demand = 100 + 20 * stats.norm.ppf((np.arange(400) + 0.5) / 400)

    def chance(stock):
        return dro.risk(lambda z: event(z - stock), demand, ambiguity=dro.ChiSquare(radius=0.01))[0]

    options = {"ambiguity": dro.SampleAverage(), "constraints": [dro.Constraint(chance, upper=0.1)]}
    return dro.solve(lambda stock, z: stock + 0 * z, 100.0, KEY, demand, **options)


def test_a_chance_constraint():
    # The share p of days solves p + √(2·radius·p(1 − p)) = 0.1.
    share = np.roots([1.02, -0.22, 0.01]).min()
    solution = order_stock(lambda shortage: jax.nn.sigmoid(4 * shortage))
    assert solution.converged
    assert_allclose(solution.params, 100 + 20 * stats.norm.isf(share), rtol=3e-3)

    with pytest.warns(RuntimeWarning, match=r"replace an indicator.*constraints\[0\]"):
        solution = order_stock(lambda shortage: 1.0 * (shortage > 0))
    assert solution.status is dro.Status.FLAT_CONSTRAINT


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_a_shared_capacity_in_any_units(unit):
    def cost(orders, demand):
        return (5 * orders.sum() - 7 * jnp.minimum(orders[None], demand).sum(1)) / unit

    demand, orders = np.abs(RETURNS) * 100, cp.Variable(6)
    sold = sum(cp.mean(cp.minimum(orders[item], demand[:, item])) for item in range(6))
    limit = cp.sum(orders) <= 20.123
    best = cp.Problem(cp.Minimize(5 * cp.sum(orders) - 7 * sold), [limit]).solve()
    capacity = dro.Constraint(jnp.sum, upper=20.123 * unit)
    options = {"ambiguity": dro.SampleAverage(), "constraints": capacity}
    solution = dro.solve(cost, np.zeros(6), KEY, demand * unit, **options)
    assert solution.converged
    assert_allclose(solution.value, best, rtol=1e-5)
    assert_allclose(solution.shadow_prices[0] * unit, limit.dual_value, rtol=1e-3)


def test_repeated_equalities_and_a_ball_whose_gradient_is_zero_at_the_start():
    w, ball = cp.Variable(6), dro.Constraint(lambda w: w @ w, upper=0.25)
    solution = invest([ball, INVESTED, INVESTED])
    limits = [cp.sum_squares(w) <= 0.25, cp.sum(w) == 1]
    best = cp.Problem(cp.Minimize(cp.mean(-RETURNS @ w)), limits).solve()
    assert solution.converged
    assert_allclose(solution.value, best, rtol=1e-5)
    assert_allclose(
        sum(solution.shadow_prices[1:]),
        limits[1].dual_value,
        atol=1e-3 * limits[0].dual_value.item(),
    )


def test_a_conflict_is_named_without_its_bystanders():
    sectors = dro.Constraint(lambda w: SECTORS @ w, upper=0.4, name="sectors")
    with pytest.warns(RuntimeWarning, match=r"At fault: invested; sectors \(entries 0, 1\)\.$"):
        solution = invest([LONG, INVESTED, dro.Constraint(lambda w: w[0], lower=0.1), sectors])
    assert solution.status is dro.Status.INFEASIBLE
    assert solution.conflicts == (1, 3)
    assert solution.violation > 0.01
    assert np.isnan(solution.value)


@pytest.mark.parametrize(
    ("constraints", "options"),
    [
        ([dro.Constraint(lambda w: jnp.abs(w).sum(), upper=0.999), INVESTED], {}),
        ([dro.Constraint(jnp.linalg.norm, upper=0.3), INVESTED], {}),
        ([dro.Constraint(jnp.max, upper=0.1)], {"project": optax.projections.projection_simplex}),
    ],
    ids=["narrowly", "curved", "with the projection"],
)
def test_other_conflicts(constraints, options):
    with pytest.warns(RuntimeWarning, match="no point meets the constraints"):
        assert invest(constraints, **options).conflicts == tuple(range(len(constraints)))


def test_an_unbounded_problem_diverges():
    with pytest.warns(RuntimeWarning, match="ran off"):
        assert invest([INVESTED]).status is dro.Status.DIVERGED


def test_a_changed_closure_of_a_constraint_is_noticed():
    prices = np.ones(6)
    constraints = [LONG, dro.Constraint(lambda w: prices @ w, upper=1)]
    first = invest(constraints).value
    prices = 2 * prices
    assert_allclose(invest(constraints).value, first / 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dro.Constraint(jnp.sum), "needs a lower bound"),
        (lambda: dro.Constraint(jnp.sum, 2, 1), "No number lies between"),
        (lambda: dro.Constraint(jnp.sum, upper=np.nan), "No number lies between"),
        (lambda: dro.Constraint(SECTORS, upper=1), "fn must be a function"),
        (lambda: invest([jnp.sum]), "list of dro.Constraint"),
        (lambda: invest([dro.Constraint(jnp.sum, [0, 1])]), r"constraints\[0\] do not fit"),
        (lambda: invest([LONG], optimizer=optax.sgd(0.1)), "leave out the optimizer"),
    ],
)
def test_bad_constraints_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_bounds_in_a_series_are_matched_by_name_or_refused():
    returns = pd.DataFrame({"a": [3.0], "b": [2.0], "c": [1.0]})
    start = pd.Series(0.0, returns.columns)

    def invest(start, x, **bounds):
        limits = [dro.Constraint(lambda w: w, **bounds), dro.Constraint(jnp.sum, upper=1)]
        options = {"ambiguity": dro.SampleAverage(), "constraints": limits}
        return dro.solve(lambda w, r: -r @ w, start, jax.random.key(0), x, **options).params

    floors, caps = pd.Series({"b": 0, "a": 0, "c": 0.3}), pd.Series({"c": 1, "b": 1, "a": 0.2})
    for problem in (np.zeros(3), returns), (start, returns.to_numpy()):
        assert_allclose(invest(*problem, lower=floors, upper=caps), [0.2, 0.5, 0.3], atol=1e-5)
    with pytest.raises(ValueError, match="labels"):
        invest(start, returns, upper=caps.set_axis(["oil", "banks", "tech"]))
    with pytest.raises(ValueError, match="No number lies between"):
        invest(start, returns, lower=caps, upper=floors)
    with pytest.raises(ValueError, match="another order"):
        invest(caps, returns, lower=0)
