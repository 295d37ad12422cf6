"""Shares a transport budget out among the moves that a search has tried, which sets λ."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from dro_optax._common.arrays import argmax, per_row, safe_divisor
from dro_optax.losses.batch.loops import repeat_while
from dro_optax.losses.batch.rows import Rows

Tree = TypeVar("Tree")

_MAX_CUTS = 200
_PRECISION = 1e-10  # of the premium; in float64, every further digit costs two cuts


class Moves(NamedTuple):
    """Some moves of each row, what they add to its loss, and their lengths."""

    move: Array  # [rows, count, width]
    gain: Array  # [rows, count]
    length: Array  # [rows, count]


def pick(tree: Tree, picks: Array) -> Tree:
    """Columns `picks` [rows, count] of arrays [rows, columns, ...]."""
    return jax.tree.map(
        lambda leaf: jnp.take_along_axis(leaf, per_row(picks, leaf), 1, mode="clip"), tree
    )


def choose(condition: Array, first: Tree, second: Tree) -> Tree:
    """`jnp.where` on trees, with the condition on their leading axes."""
    return jax.tree.map(lambda a, b: jnp.where(per_row(condition, a), a, b), first, second)


def join(*trees: Tree) -> Tree:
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
    # Transposed, since XLA reduces over a short last axis several times as slowly.
    gains = jnp.where(jnp.isfinite(offers.gain), offers.gain, 0).T
    costs, multiplier = plan.pricing.cost(offers.length).T, plan.pricing.multiplier
    if plan.budget is None:
        spent, share = jnp.stack([_respond(gains, costs, multiplier)[1]] * 2, 1), plan.far_share
    else:
        spent, share, multiplier = _allocate(gains, costs, plan.rows, plan.budget, multiplier)
    picks = argmax(jnp.where(costs.T[:, None] == spent[..., None], gains.T[:, None], -jnp.inf))
    pricing = plan.pricing._replace(multiplier=multiplier)
    return plan._replace(pricing=pricing, chosen=pick(offers, picks), far_share=share)


def _respond(gains: Array, costs: Array, multiplier: Array) -> tuple[Array, Array]:
    """Of offers [count, rows], the gain and cost of each row's cheapest that pays best at λ."""
    # At a tie, rounding in the farthest moves would outweigh all nearer gains.
    price = multiplier * (1 + 100 * jnp.finfo(gains.dtype).eps)
    surplus = gains - price * costs
    best = surplus.max(0)
    cost = jnp.where(surplus < best[None], jnp.inf, costs).min(0)
    return best + price * cost, cost


class _Response(NamedTuple):
    """What each row spends at some λ, and the mean gain and cost."""

    spent: Array
    gain: Array
    cost: Array


class _Bracket(NamedTuple):
    near: _Response  # within the budget
    far: _Response  # beyond it; its cost is infinite until one is found
    multiplier: Array  # the λ at which the two are worth the same
    is_open: Array
    cuts: Array


def _allocate(
    gains: Array, costs: Array, rows: Rows, budget: Array, guess: Array
) -> tuple[Array, Array, Array]:
    """The costs [rows, 2] of the near and the far moves, the far ones' share, and λ.

    The dual is piecewise linear in λ. Each cut is made where the two lines that bracket its minimum
    cross. That is at zero while no response has exceeded the budget.
    """
    precision = max(8 * float(jnp.finfo(gains.dtype).eps), _PRECISION)

    def cut(bracket: _Bracket) -> _Bracket:
        near, far, multiplier, _, cuts = bracket
        gain, cost = _respond(gains, costs, multiplier)
        new, is_first = _Response(cost, rows.mean(gain), rows.mean(cost)), far.cost == jnp.inf
        is_better = (1 - precision) * new.gain - near.gain > multiplier * (new.cost - near.cost)
        is_open = is_first | (is_better & (near.cost < new.cost) & (new.cost < far.cost))
        near = choose(is_better & (new.cost <= budget), new, near)
        far = choose(((is_better | is_first) & (new.cost > budget)) | (multiplier == 0), new, far)
        binds = far.cost > budget
        rise = jnp.where(binds, jnp.maximum(far.gain - near.gain, 0), 0)
        return _Bracket(
            near, far, rise / safe_divisor(far.cost - near.cost), is_open & binds, cuts + 1
        )

    zero = jnp.zeros_like(budget)
    stay = _Response(costs[0], zero, zero)
    start = _Bracket(
        stay, stay._replace(cost=zero + jnp.inf), 0.9 * guess, jnp.array(True), jnp.array(0)
    )
    near, far, multiplier, *_ = repeat_while(lambda b: b.is_open & (b.cuts < _MAX_CUTS), cut, start)
    share = jnp.where(
        far.cost > budget, (budget - near.cost) / safe_divisor(far.cost - near.cost), 1
    )
    return jnp.stack([near.spent, far.spent], 1), share, multiplier
