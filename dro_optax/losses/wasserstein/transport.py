"""Shares a transport budget out among the moves that a search has tried, which sets λ."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dro_optax._common.arrays import argmax, per_row, safe_divisor
from dro_optax.losses.batch.loops import repeat_while
from dro_optax.losses.batch.rows import Rows

_MAX_CUTS = 200


class Moves(NamedTuple):
    """Some moves of each row, what they add to its loss, and their lengths."""

    move: Array  # [rows, count, width]
    gain: Array  # [rows, count]
    length: Array  # [rows, count]


def pick(tree, picks: Array):
    """Columns `picks` [rows, count] of arrays [rows, columns, ...]."""
    return jax.tree.map(
        lambda leaf: jnp.take_along_axis(leaf, per_row(picks, leaf), 1, mode="clip"), tree
    )


def choose(condition: Array, first, second):
    """`jnp.where` on trees, with the condition on their leading axes."""
    return jax.tree.map(lambda a, b: jnp.where(per_row(condition, a), a, b), first, second)


def join(*trees):
    """Arrays [rows, columns, ...] side by side."""
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, 1), *trees)


class Pricing(NamedTuple):
    """The cost of a move, with lengths in units of `unit` so that no power of them overflows."""

    p: Array
    unit: Array
    multiplier: Array  # λ·unit^p

    def cost(self, lengths: Array) -> Array:
        return (lengths / self.unit) ** self.p

    def best_length(self, slopes: Array) -> Array:
        """For a linear loss; as p nears 1, where that is zero or infinite, something between."""
        pull = slopes * self.unit / (self.p * safe_divisor(self.multiplier))
        return self.unit * pull ** (1 / jnp.maximum(self.p - 1, 0.5))

    def score(self, moves: Moves) -> Array:
        """The gain less the price. Moves that do not pay rank by how near they come to paying."""
        costs = self.cost(moves.length)
        surplus = moves.gain - self.multiplier * costs
        scores = surplus / jnp.where((surplus > 0) | (costs == 0), 1, costs)
        return jnp.where(jnp.isfinite(scores) & (costs > 0), scores, -jnp.inf)

    def updated(self, tried: Moves) -> "Pricing":
        return self


class Plan(NamedTuple):
    """Each row is split between a near and a far move, with the same share for all rows."""

    pricing: Pricing
    chosen: Moves  # two columns: the near move and the far one
    far_share: Array
    standing: Moves  # always on offer: first to stay put, then any others
    rows: Rows
    budget: Array | None  # None where λ is fixed

    def score(self, moves: Moves) -> Array:
        return self.pricing.score(moves)

    def updated(self, tried: Moves) -> "Plan":
        """The best plan on its own moves and these, so never a worse one."""
        return _update(self, tried)


@jax.jit
def _update(plan: Plan, tried: Moves) -> Plan:
    offers = join(plan.standing, plan.chosen, tried)
    gains = jnp.where(jnp.isfinite(offers.gain), offers.gain, 0)
    costs = plan.pricing.cost(offers.length)
    if plan.budget is None:
        picks = _respond(gains, costs, plan.pricing.multiplier)
        return plan._replace(chosen=pick(offers, jnp.stack([picks, picks], 1)))
    picks, share, multiplier = _allocate(gains, costs, plan.rows, plan.budget)
    pricing = plan.pricing._replace(multiplier=multiplier)
    return plan._replace(pricing=pricing, chosen=pick(offers, picks), far_share=share)


def _respond(gains: Array, costs: Array, multiplier: Array) -> Array:
    # At a tie, rounding in the farthest moves would outweigh all nearer gains.
    return argmax(gains - multiplier * (1 + 100 * jnp.finfo(gains.dtype).eps) * costs)


class _Response(NamedTuple):
    """Every row's pick at some λ, and their mean gain and cost."""

    picks: Array
    gain: Array
    cost: Array


class _Bracket(NamedTuple):
    near: _Response  # within the budget
    far: _Response  # beyond it
    multiplier: Array  # the λ at which the two are worth the same
    is_open: Array
    cuts: Array


def _allocate(gains: Array, costs: Array, rows: Rows, budget: Array) -> tuple[Array, Array, Array]:
    """The picks [rows, 2], the far one's share, and λ.

    The dual is piecewise linear in λ. Each cut is made where the two lines that bracket its minimum
    cross. The first is at zero, and the last too if the budget does not bind.
    """
    columns = jnp.arange(gains.shape[1])[None]

    def cut(bracket: _Bracket) -> _Bracket:
        near, far, multiplier, _, cuts = bracket
        picks = _respond(gains, costs, multiplier)
        picked = jnp.where((columns == picks[:, None])[:, None], jnp.stack([gains, costs], 1), 0)
        new = _Response(picks, *rows.mean(picked.sum(-1)))
        rounding = 8 * jnp.finfo(gains.dtype).eps * new.gain
        is_better = new.gain - near.gain > multiplier * (new.cost - near.cost) + rounding
        is_open = is_better & (near.cost < new.cost) & (new.cost < far.cost)
        near = choose(is_better & (new.cost <= budget), new, near)
        far = choose((is_better & (new.cost > budget)) | (cuts == 0), new, far)
        binds = far.cost > budget
        multiplier = jnp.where(binds, far.gain - near.gain, 0) / safe_divisor(far.cost - near.cost)
        return _Bracket(near, far, multiplier, is_open & binds, cuts + 1)

    zero = jnp.zeros_like(budget)
    stay = _Response(jnp.zeros_like(gains[:, 0], int), zero, zero)
    start = _Bracket(stay, stay._replace(cost=zero + jnp.inf), zero, jnp.array(True), jnp.array(0))
    near, far, multiplier, *_ = repeat_while(lambda b: b.is_open & (b.cuts < _MAX_CUTS), cut, start)
    share = jnp.where(
        far.cost > budget, (budget - near.cost) / safe_divisor(far.cost - near.cost), 1
    )
    return jnp.stack([near.picks, far.picks], 1), share, multiplier
