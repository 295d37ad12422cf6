"""Where fresh candidates start: along the gradient at other rows, and at random points far away.

A classifier's gradient at a row of another class points towards that class, as a targeted attack
would. Far points show the pieces of a loss that the data does not reach, and unsaturate a softmax.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dro_optax._common.arrays import safe_divisor, take_rows
from dro_optax.losses.batch.loops import is_traced, repeat
from dro_optax.losses.search.ascent import FULL_STRIDE, Ascent
from dro_optax.losses.wasserstein.coordinates import coordinate_candidates, points_per_row
from dro_optax.losses.wasserstein.local_search import (
    is_on_ridges,
    refine,
    score,
    select,
    start_candidates,
)
from dro_optax.losses.wasserstein.moved_loss import MovedLoss
from dro_optax.losses.wasserstein.transport import Plan, Pricing, join, pick

PlanOrNone = TypeVar("PlanOrNone", Plan, None)

DEFAULT_RESTARTS, MOST_RESTARTS = 16, 1024
KEPT = 3  # candidates a row that go on after the trials
_TRIAL_STEPS = 3
_LONGEST_START = 30.0  # over a row's present moves; far out, a curved loss overstates its slope
_PASSES_WITHOUT_GRADIENTS = 6
_STEPS_ON_RIDGES = 5  # for each one elsewhere
_LEAST_SPREAD = 0.05  # with which a pass begins, since λ may change in it
_GOLDEN_RATIO = 0.618  # its multiples spread the passes' grids evenly
_DISTANCES = [3.0, 10.0, 3.0, 30.0]  # of pairs of random points, in deviations of the data, in turn


class Restarts(NamedTuple):
    """Points [count, width] that all rows share. Each is a row of x, or else an offset from it."""

    points: Array
    is_row: Array  # [count]


def random_phase(key: Array, like: Array) -> Array:
    """A number in [0, 1) that shifts a grid, so that a second search does not repeat the first."""
    return jax.random.uniform(jax.random.fold_in(key, 1), dtype=like.dtype)


def draw_restarts(moved: MovedLoss, key: Array, count: int, length: Array) -> Restarts:
    """Two rows and two opposite offsets, over and over. `length` is that of a typical move."""
    rows, x, scale = moved.rows, moved.x[:, 0], moved.scale[0]
    mean, pairs = rows.mean(x)[None], -(-count // 4)
    # To change a linear score as much as a corner of the cube does, it takes √width times as far.
    reach = length * x.shape[1] ** 0.5 if moved.norm.order == np.inf else length
    widths = jnp.sqrt(rows.mean((x - mean) ** 2))[None] + reach * scale
    noise = widths * jax.random.normal(key, (pairs, x.shape[1]), x.dtype)

    def distances(point: Array) -> Array:
        gaps = jnp.where(scale > 0, x - point, 0) / safe_divisor(scale)
        return jnp.where(rows.weights > 0, jnp.sum(gaps**2, 1), 0)

    def add_farthest(index: Array, state: tuple[Array, Restarts]) -> tuple[Array, Restarts]:
        nearest, (points, is_row) = state
        row = rows.best(x, nearest)
        found = Restarts(points.at[index].set(row), is_row.at[index].set(rows.max(nearest) > 0))
        return jnp.minimum(nearest, distances(row[None])), found

    blank = Restarts(jnp.zeros((2 * pairs, x.shape[1]), x.dtype), jnp.zeros(2 * pairs, bool))
    far_rows = repeat(add_farthest, 2 * pairs, (distances(mean + noise[:1]), blank))[1]
    offsets = noise * jnp.asarray(np.resize(_DISTANCES, (pairs, 1)), x.dtype)
    offsets = jnp.stack([offsets, -offsets], 1)
    # Once a small batch has no other rows left, offsets with shuffled signs take their place.
    spare = (offsets * jnp.sign(jnp.roll(noise, 1, 1))[:, None]).reshape(2 * pairs, -1)
    others = jnp.where(far_rows.is_row[:, None], far_rows.points, spare).reshape(offsets.shape)
    is_row = jnp.pad(far_rows.is_row.reshape(pairs, 2), ((0, 0), (0, 2)))
    return Restarts(jnp.hstack([others, offsets]).reshape(4 * pairs, -1), is_row.ravel())


def _restarted(
    moved: MovedLoss, restarts: Restarts, lengths: Array, pricing: Pricing | None
) -> Ascent:
    """Candidates along the gradients at the points; where there is none, towards the points."""
    points = restarts.points[None] + jnp.where(restarts.is_row[None, :, None], 0, moved.x)
    moves = moved.moves_to(points)
    if not moved.is_differentiable:
        return start_candidates(FULL_STRIDE * moved.norm.steepest(moves), lengths)
    # A piece of the loss that only one corner of the box reaches is easier to see from outside.
    # So every second pair of offsets, the farther one, is not cut off at the box.
    is_outside = np.arange(len(restarts.points))[None, :, None] % 8 >= 6
    gradients = moved.at_points(jnp.where(is_outside, points, moved.points(moves)))[1]
    gradients = jnp.where(jnp.isfinite(gradients), gradients, 0)
    slopes = jnp.linalg.norm(gradients, moved.norm.dual_order, -1)
    if pricing is not None:
        lengths = jnp.clip(pricing.best_length(slopes), lengths, _LONGEST_START * lengths)
    directions = moved.norm.steepest(
        jnp.where((gradients != 0).any(-1, keepdims=True), gradients, moves)
    )
    return start_candidates(FULL_STRIDE * directions, lengths)


def add_restarts(
    moved: MovedLoss,
    candidates: Ascent,
    restarts: Restarts,
    lengths: Array,
    pricing: Pricing | None,
    phase: Array,
) -> Ascent:
    """The best `KEPT` of these candidates and of fresh ones, after a few steps of each."""
    best = pick(candidates.notes.best, score(pricing, candidates.notes.best).argmax(1)[:, None])
    largest = jnp.abs(best.move).max(-1)
    # A row whose features have barely moved may yet gain from moving them as far as others do.
    typical = moved.rows.mean(
        largest if pricing is None else jnp.minimum(largest, 3 * pricing.unit)
    )
    extent = jnp.maximum(largest, typical[None])

    def trial(part: MovedLoss, arrays: tuple) -> Ascent:
        candidates, lengths, best, extent = arrays
        fresh = _restarted(part, restarts, lengths, pricing)
        rivals = join(candidates, fresh, coordinate_candidates(part, best, extent, pricing, phase))
        rivals = refine(part, rivals, _TRIAL_STEPS, pricing)[0]
        return select(rivals, score(pricing, rivals.notes.best), KEPT)

    count = max(points_per_row(moved), (len(restarts.points) + 2 * KEPT) * (3 if pricing else 1))
    return moved.in_chunks(trial, (candidates, lengths, best, extent), count)


def alternate(
    moved: MovedLoss, key: Array, candidates: Ascent, plan: PlanOrNone, steps: int, restarts: int
) -> tuple[Ascent, PlanOrNone]:
    """Passes of restarts and then `steps` of ascent. A second pass has a better λ to go by."""
    if not restarts or moved.has_one_score:
        return refine(moved, candidates, steps, plan)
    passes = (1 if plan is None else 2) if moved.is_differentiable else _PASSES_WITHOUT_GRADIENTS
    count = 4 * -(-restarts // (4 * passes))
    length = jnp.ones((), moved.x.dtype) if plan is None else plan.pricing.unit
    starts = draw_restarts(moved, key, passes * count, length)
    starts = jax.tree.map(lambda leaf: leaf.reshape(passes, count, *leaf.shape[1:]), starts)
    shift = random_phase(key, length)

    def one_pass(index: Array, state: tuple[Ascent, PlanOrNone]) -> tuple[Ascent, PlanOrNone]:
        candidates, plan = state
        pricing = None if plan is None else plan.pricing
        count: Array | int = steps
        if plan is not None and moved.is_differentiable:
            count = jnp.where(is_on_ridges(moved, candidates), _STEPS_ON_RIDGES * steps, steps)
        notes, lengths = candidates.notes, candidates.notes.length[:, :1]
        if pricing is not None:
            scores = jnp.where(notes.best.length > length / 2, pricing.score(notes.best), -jnp.inf)
            lengths = jnp.maximum(pick(notes.best.length, scores.argmax(1)[:, None]), length)
        candidates = candidates._replace(
            notes=notes._replace(spread=jnp.maximum(jnp.abs(notes.spread), _LEAST_SPREAD))
        )
        phase = (shift + _GOLDEN_RATIO * jnp.asarray(index, length.dtype)) % 1
        candidates = add_restarts(
            moved, candidates, take_rows(starts, index), lengths, pricing, phase
        )
        return refine(moved, candidates, count, plan)

    state = jax.lax.stop_gradient((candidates, plan))
    if passes > 1 and is_traced(state):
        return repeat(one_pass, passes, state)
    for index in range(passes):  # an eager `repeat` would compile the inner loops at every call
        state = one_pass(jnp.int32(index), state)
    return state
