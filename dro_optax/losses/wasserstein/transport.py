"""Shares a transport budget out among probes on a line through each row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from dro_optax._common.arrays import argmax
from dro_optax.losses.batch.batch import Batch
from dro_optax.losses.batch.loops import repeat_while
from dro_optax.losses.batch.rows import Rows
from dro_optax.losses.dual import budget_price

_NEAR_STEPS = [3.0**power for power in range(-1, 6)]
_FAR_STEPS = [1e3, 1e4]
_REFINEMENTS = [-1, -0.5, 0, 0.5, 1]
_MAX_CUTS = 200
_NUDGE = 1e-5  # also the most that it can take off the premium, relatively


class Plan(NamedTuple):
    """Each row is split between two of its probes, with the same share for all rows."""

    picks: Array  # [rows, 2]: the near probe and the far one
    far_share: Array
    multiplier: Array


def _allocate(
    gains: Array, costs: Array, rows: Rows, budget: Array, fixed_multiplier: Array | None
) -> Plan:
    """The best plan on probes [rows, count], the first of which is to stay put."""

    def respond(multiplier: Array) -> Array:
        return argmax(gains - multiplier * costs)

    def totals(picks: Array) -> tuple[Array, Array]:
        gain, cost = (jnp.take_along_axis(each, picks[:, None], 1)[:, 0] for each in (gains, costs))
        return rows.mean(gain), rows.mean(cost)

    zero = jnp.zeros((), gains.dtype)
    if fixed_multiplier is not None:
        return Plan(jnp.stack([respond(fixed_multiplier)] * 2, 1), zero, fixed_multiplier)

    # The dual is piecewise linear in λ: cut at the crossing of the two lines that bracket it.
    def cut(state: tuple[Array, ...]) -> tuple[Array, ...]:
        near, far, _, _, count = state
        (near_gain, near_cost), (far_gain, far_cost) = totals(near), totals(far)
        multiplier = jnp.where(
            far_cost > budget, (far_gain - near_gain) / (far_cost - near_cost), 0
        )
        # At the very crossing, rounding in the farthest probes would outweigh all nearer gains.
        picks = respond(multiplier * (1 + _NUDGE))
        gain, cost = totals(picks)
        is_better = gain - multiplier * cost > near_gain - multiplier * near_cost + 1e-6 * gain
        near = jnp.where(is_better & (cost <= budget), picks, near)
        far = jnp.where(is_better & (cost > budget), picks, far)
        return near, far, multiplier, is_better & (near_cost < cost) & (cost < far_cost), count + 1

    greedy = respond(zero)
    start: tuple[Array, ...] = 0 * greedy, greedy, zero, jnp.array(True), jnp.array(0)
    near, far, multiplier, *_ = repeat_while(lambda s: s[3] & (s[4] < _MAX_CUTS), cut, start)
    near_cost, far_cost = totals(near)[1], totals(far)[1]
    share = jnp.where(far_cost > budget, (budget - near_cost) / (far_cost - near_cost), 1)
    return Plan(jnp.stack([near, far], 1), share, multiplier)


class Problem(NamedTuple):
    """The dual, with distances in units of `unit` so that no power of them overflows."""

    p: Array
    unit: Array
    rows: Rows
    budget: Array
    fixed_multiplier: Array | None
    wide: Array  # [rows, count]: steps of all sizes in both senses, from zero to the farthest


@jax.jit
def extent(batch: Batch) -> Array:
    largest = batch.rows.max(jnp.abs(batch.flat()))
    return jnp.where(largest > 0, largest, 1)


@jax.jit
def make_problem(
    batch: Batch, slope: Array, p: Array, radius: Array, fixed_multiplier: Array | None
) -> Problem:
    rows, p, radius, fixed_multiplier = stop_gradient((batch.rows, p, radius, fixed_multiplier))
    unit = radius
    if fixed_multiplier is not None:  # roughly how far rows would move if the loss were linear
        unit = jnp.where(
            (p > 1) & (fixed_multiplier > 0), rows.mean(slope) / (p * fixed_multiplier), 0
        )
        unit **= 1 / jnp.maximum(p - 1, 0.5)
    unit = jnp.where(unit > 0, unit, extent(batch) / 30)
    # The far steps stand for infinity, where mass likes to go at p = 1.
    far = (1 + extent(batch) / unit) * jnp.array(_FAR_STEPS, batch.dtype)
    outwards = jnp.append(jnp.array(_NEAR_STEPS, batch.dtype), far)
    wide = jnp.tile(jnp.pad(jnp.stack([outwards, -outwards], 1).ravel(), (1, 0)), (batch.size, 1))
    fixed_multiplier = None if fixed_multiplier is None else fixed_multiplier * unit**p
    return Problem(p, unit, rows, (radius / unit) ** p, fixed_multiplier, wide)


@jax.jit
def best_plan(problem: Problem, losses: Array, steps: Array) -> tuple[Plan, Array]:
    """The plan, and each row's lead: the step that it takes, or else its most rewarding one."""
    gains, costs = losses - losses[:, :1], jnp.abs(steps) ** problem.p
    gains = jnp.where(jnp.isfinite(gains), gains, 0)
    plan = _allocate(gains, costs, problem.rows, problem.budget, problem.fixed_multiplier)
    rewarding = 1 + argmax(gains[:, 1:] / costs[:, 1:])
    lead = jnp.where(plan.picks[:, 1] > 0, plan.picks[:, 1], rewarding)
    return plan, jnp.take_along_axis(steps, lead[:, None], 1)


@jax.jit
def refine_steps(lead: Array, progress: ArrayLike) -> Array:
    """Steps around the lead, from a factor of 3 either way at first to 1% in the end."""
    reach = 0.01 ** jnp.asarray(progress).astype(lead.dtype)
    return lead * 3 ** (reach * jnp.array([_REFINEMENTS], lead.dtype))


@jax.jit
def _outgrows_cost(problem: Problem, wide_losses: Array) -> Array:
    """Whether gain per cost is still rising at the farthest probes, or beats a fixed λ."""
    rows = problem.rows
    rates = (wide_losses[:, 1:] - wide_losses[:, :1]) / jnp.abs(problem.wide[:, 1:]) ** problem.p
    rates = jnp.where((rows.weights > 0)[:, None] & (rates > 0), rates, 0)
    limit = (
        2 * rows.max(rates[:, :-2])
        if problem.fixed_multiplier is None
        else 1.0001 * problem.fixed_multiplier
    )
    return (rows.max(rates[:, -2:]) > limit) | rows.any(jnp.isinf(rates))


@jax.jit
def plan_value(
    problem: Problem,
    plan: Plan,
    probes: Array,
    moves: Array,
    losses: Array,
    rows: Rows,
    p: Array,
    radius: Array,
    multiplier: Array | None,
) -> tuple[Array, Array, Array, Array]:
    """The value, the rows' values, λ and masses of a plan whose `moves` reach `losses`."""
    shares = jnp.stack([1 - plan.far_share, plan.far_share])[None]
    if multiplier is None:
        multiplier = jnp.where(radius > 0, plan.multiplier / problem.unit**problem.p, jnp.inf)
    spent, reached = (
        jnp.sum(shares * jnp.abs(problem.unit * moves) ** p, 1),
        jnp.sum(shares * losses, 1),
    )
    is_infinite = _outgrows_cost(problem, probes[:, : problem.wide.shape[1]])
    beyond = jnp.where(is_infinite & (multiplier < jnp.inf), jnp.inf, 0)
    value = rows.mean(reached) + budget_price(radius**p - rows.mean(spent), multiplier) + beyond
    row_values = reached + budget_price(radius**p - spent, multiplier) + beyond
    return value, row_values, multiplier, rows.weights[:, None] * shares
