"""Wasserstein DRO, by ascent on the inner problem of its dual.

Each row moves along a direction of its own. Rounds alternate between sharing the budget out among
probes on those lines, and turning each line towards the gradient at its best probe.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from dro_optax.losses.arrays import PyTree, argmax, length_and_direction
from dro_optax.losses.batch import Batch, LossFn, make_batch
from dro_optax.losses.dual import budget_price
from dro_optax.losses.inputs import as_scalar, check_count
from dro_optax.losses.kernels import Clipped, Kernel
from dro_optax.losses.landscape import Landscape, make_landscape
from dro_optax.losses.loops import repeat, repeat_while
from dro_optax.losses.meshes import on_any_mesh
from dro_optax.losses.noise import Draws, along, random_directions
from dro_optax.losses.rows import AxisName, Rows
from dro_optax.losses.search import borrow_direction
from dro_optax.losses.separable import Gaussian

DEFAULT_ROUNDS = 10
_NEAR_STEPS = [3.0**power for power in range(-1, 6)]
_FAR_STEPS = [1e3, 1e4]
_ZOOM = [-1, -0.5, 0, 0.5, 1]
_MAX_CUTS = 200
_NUDGE = 1e-5  # also the most that it can take off the premium, relatively


class WassersteinWorstCase(NamedTuple):
    """The result of `wasserstein_worst_case`. Each of the n rows goes to at most two places.

    Attributes:
        value: the risk.
        multiplier: λ.
        samples: like x, with leaves [n, 2, ...].
        weights: [n, 2], summing to one.
    """

    value: Array
    multiplier: Array
    samples: PyTree
    weights: Array


class _Plan(NamedTuple):
    """Each row is split between two of its probes, with the same share for all rows."""

    picks: Array  # [rows, 2]: the near probe and the far one
    far_share: Array
    multiplier: Array


def _allocate(gains: Array, costs: Array, rows: Rows, budget: Array, price: Array | None) -> _Plan:
    """The best plan on probes [rows, count], the first of which is to stay put."""

    def respond(multiplier: Array) -> Array:
        return argmax(gains - multiplier * costs)

    def totals(picks: Array) -> tuple[Array, Array]:
        chosen = (jnp.take_along_axis(each, picks[:, None], 1)[:, 0] for each in (gains, costs))
        return tuple(rows.mean(each) for each in chosen)  # type: ignore[return-value]

    zero = jnp.zeros((), gains.dtype)
    if price is not None:
        return _Plan(jnp.stack([respond(price)] * 2, 1), zero, price)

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
    return _Plan(jnp.stack([near, far], 1), share, multiplier)


class _Problem(NamedTuple):
    """The dual, with distances in units of `unit` so that no power of them overflows."""

    p: Array
    unit: Array
    rows: Rows
    budget: Array
    price: Array | None  # λ, where it is fixed
    wide: Array  # [rows, count]: steps of all sizes in both senses, from zero to the farthest


@jax.jit
def _extent(batch: Batch) -> Array:
    largest = batch.rows.max(jnp.abs(batch.flat()))
    return jnp.where(largest > 0, largest, 1)


@jax.jit
def _make_problem(
    batch: Batch, slope: Array, p: Array, radius: Array, price: Array | None
) -> _Problem:
    rows, p, radius, price = stop_gradient((batch.rows, p, radius, price))
    unit = radius
    if price is not None:  # roughly how far rows would move if the loss were linear
        unit = jnp.where((p > 1) & (price > 0), rows.mean(slope) / (p * price), 0)
        unit **= 1 / jnp.maximum(p - 1, 0.5)
    unit = jnp.where(unit > 0, unit, _extent(batch) / 30)
    # The far steps stand for infinity, where mass likes to go at p = 1.
    far = (1 + _extent(batch) / unit) * jnp.array(_FAR_STEPS, batch.dtype)
    outwards = jnp.append(jnp.array(_NEAR_STEPS, batch.dtype), far)
    wide = jnp.tile(jnp.pad(jnp.stack([outwards, -outwards], 1).ravel(), (1, 0)), (batch.size, 1))
    price = None if price is None else price * unit**p
    return _Problem(p, unit, rows, (radius / unit) ** p, price, wide)


@jax.jit
def _plan(problem: _Problem, losses: Array, steps: Array) -> tuple[_Plan, Array]:
    """The plan, and each row's lead: the step that it takes, or else its most rewarding one."""
    gains, costs = losses - losses[:, :1], jnp.abs(steps) ** problem.p
    gains = jnp.where(jnp.isfinite(gains), gains, 0)
    plan = _allocate(gains, costs, problem.rows, problem.budget, problem.price)
    rewarding = 1 + argmax(gains[:, 1:] / costs[:, 1:])
    lead = jnp.where(plan.picks[:, 1] > 0, plan.picks[:, 1], rewarding)
    return plan, jnp.take_along_axis(steps, lead[:, None], 1)


@jax.jit
def _zoom(lead: Array, progress: ArrayLike) -> Array:
    """Steps around the lead, from a factor of 3 either way at first to 1% in the end."""
    reach = 0.01 ** jnp.asarray(progress).astype(lead.dtype)
    return lead * 3 ** (reach * jnp.array([_ZOOM], lead.dtype))


@jax.jit
def _outgrows_cost(problem: _Problem, wide_losses: Array) -> Array:
    """Whether gain per cost is still rising at the farthest probes, or beats a fixed price."""
    rows = problem.rows
    rates = (wide_losses[:, 1:] - wide_losses[:, :1]) / jnp.abs(problem.wide[:, 1:]) ** problem.p
    rates = jnp.where((rows.weights > 0)[:, None] & (rates > 0), rates, 0)
    limit = 2 * rows.max(rates[:, :-2]) if problem.price is None else 1.0001 * problem.price
    return (rows.max(rates[:, -2:]) > limit) | rows.any(jnp.isinf(rates))


@jax.jit
def _settle(
    problem: _Problem,
    plan: _Plan,
    probes: Array,
    moves: Array,
    losses: Array,
    rows: Rows,
    p: Array,
    radius: Array,
    multiplier: Array | None,
) -> tuple[Array, Array, Array]:
    """The value, λ and masses of a plan whose `moves` reach `losses`."""
    shares = jnp.stack([1 - plan.far_share, plan.far_share])[None]
    if multiplier is None:
        multiplier = jnp.where(radius > 0, plan.multiplier / problem.unit**problem.p, jnp.inf)
    spent = rows.mean(jnp.sum(shares * jnp.abs(problem.unit * moves) ** p, 1))
    value = rows.mean(jnp.sum(shares * losses, 1)) + budget_price(radius**p - spent, multiplier)
    is_infinite = _outgrows_cost(problem, probes[:, : problem.wide.shape[1]])
    value += jnp.where(is_infinite & (multiplier < jnp.inf), jnp.inf, 0)
    return value, multiplier, rows.weights[:, None] * shares


def _first_direction(landscape: Landscape, reach: Array) -> tuple[Array, Array]:
    """The gradient at each row and its length; where that is zero, a gradient from far away."""
    batch = landscape.batch
    random = random_directions(jax.random.key(0), batch.rows, batch.width)

    def gradient(steps: list[float], mix: list[float]) -> tuple[Array, Array]:
        distances = reach * batch.width**0.5 * jnp.array([steps], batch.dtype)
        draws = along(random, jnp.tile(distances, (batch.size, 1)))
        return length_and_direction(landscape.slopes(draws, jnp.array(mix, batch.dtype)))

    (slope, here), (far_slope, there) = gradient([0], [1]), gradient([10, -10], [1, 0.5])
    direction = jnp.where(
        slope[:, None] > 0, here, jnp.where(far_slope[:, None] > 0, there, random)
    )
    return borrow_direction(direction, jnp.maximum(slope, far_slope), batch.rows), slope


def moves_in_box(lower: PyTree, upper: PyTree) -> Kernel:
    """The kernel whose noise is the move itself."""
    return (
        Gaussian(1.0) if lower is None and upper is None else Clipped(Gaussian(1.0), lower, upper)
    )


def wasserstein_dual(
    landscape: Landscape, p: ArrayLike, radius: ArrayLike, multiplier: ArrayLike | None, rounds: int
) -> WassersteinWorstCase:
    """The worst case on a landscape made with `moves_in_box`."""
    batch = landscape.batch
    check_count("rounds", rounds, 1, 1000)
    p = as_scalar("p", p, batch.dtype, at_least=1, at_most=2)
    radius = as_scalar("radius", radius, batch.dtype, at_least=0, below=jnp.inf)
    if multiplier is not None:
        multiplier = as_scalar("multiplier", multiplier, batch.dtype, at_least=0, below=jnp.inf)
    direction, slope = _first_direction(landscape, _extent(batch) + stop_gradient(radius))
    problem = _make_problem(batch, slope, p, radius, multiplier)

    def line(direction: Array, steps: Array) -> Draws:
        return along(direction, problem.unit * steps)

    def probe(direction: Array, steps: Array) -> Array:
        return stop_gradient(landscape.losses(line(direction, steps)))

    first_losses = probe(direction, problem.wide)

    def improve(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        direction, lead, turn = state
        gradient = landscape.slopes(line(direction, lead), jnp.ones(1, batch.dtype))
        heading = jnp.sign(lead) * length_and_direction(gradient)[1]
        length, turned = length_and_direction(direction + turn * heading)
        is_better = (probe(turned, lead) > probe(direction, lead)) & (length[:, None] > 0.1)
        direction = jnp.where(is_better, turned, direction)
        steps = _zoom(lead, index.astype(batch.dtype) / rounds)
        losses = jnp.hstack([first_losses, probe(direction, steps)])
        lead = _plan(problem, losses, jnp.hstack([problem.wide, steps]))[1]
        return direction, lead, jnp.where(is_better, 2 * turn, turn / 3)

    lead = _plan(problem, first_losses, problem.wide)[1]
    direction, lead, _ = repeat(improve, rounds, (direction, lead, jnp.full_like(lead, 1.5)))

    steps = jnp.hstack([problem.wide, _zoom(lead, 1.0), _zoom(lead, 0.5)])
    losses = probe(direction, steps)
    plan = _plan(problem, losses, steps)[0]
    moves = jnp.take_along_axis(steps, plan.picks, 1)
    final = line(direction, moves)
    value, price, masses = _settle(
        problem, plan, losses, moves, landscape.losses(final), batch.rows, p, radius, multiplier
    )
    return WassersteinWorstCase(value, price, landscape.points(final), masses)


@on_any_mesh("x")
def wasserstein_risk(
    loss_fn: LossFn,
    x: PyTree,
    y: PyTree = None,
    *,
    p: ArrayLike = 2.0,
    radius: ArrayLike = 0.0,
    multiplier: ArrayLike | None = None,
    lower: PyTree = None,
    upper: PyTree = None,
    rounds: int = DEFAULT_ROUNDS,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    linear: ArrayLike | None = None,
    chunk_size: int | None = None,
    axis_name: AxisName = None,
) -> Array:
    """The worst expected loss within p-Wasserstein distance `radius` of the rows of `x`.

    That is λ·radius^p + mean_i sup_z [loss(z, y_i) − λ‖z − x_i‖₂^p]. The supremum comes from a
    local search, so for a loss with many peaks the result is a lower bound. It is infinite if the
    loss outgrows the cost, as a squared loss does at p = 1.

    The arguments not listed here are those of `sinkhorn_risk`.

    Args:
        p: the order, from 1 to 2.
        radius: a distance, in the units of `x`.
        lower: the lower corner of a box that rows stay in, given as for `Gaussian`.
        upper: its upper corner.
        rounds: rounds of ascent.

    Examples:
        >>> import jax, jax.numpy as jnp, dro_optax as dro
        >>> risk = jax.jit(lambda x: dro.wasserstein_risk(jnp.square, x, p=2, radius=0.5))
        >>> print(f"{risk(jnp.array([-1.0, 1.0])):.3f}")
        2.250
    """
    batch = make_batch(x, y, where, weights, axis_name)
    landscape = make_landscape(loss_fn, batch, moves_in_box(lower, upper), linear, chunk_size)
    return wasserstein_dual(landscape, p, radius, multiplier, rounds).value


@on_any_mesh("x")
def wasserstein_worst_case(
    loss_fn: LossFn,
    x: PyTree,
    y: PyTree = None,
    *,
    p: ArrayLike = 2.0,
    radius: ArrayLike = 0.0,
    multiplier: ArrayLike | None = None,
    lower: PyTree = None,
    upper: PyTree = None,
    rounds: int = DEFAULT_ROUNDS,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    linear: ArrayLike | None = None,
    chunk_size: int | None = None,
    axis_name: AxisName = None,
) -> WassersteinWorstCase:
    """The value of `wasserstein_risk` for the same arguments, with λ and where the rows went."""
    batch = make_batch(x, y, where, weights, axis_name)
    landscape = make_landscape(loss_fn, batch, moves_in_box(lower, upper), linear, chunk_size)
    return wasserstein_dual(landscape, p, radius, multiplier, rounds)
