"""The state of the online form, and the size of its steps."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree, safe_divisor
from dro_optax.losses.reweighting.entries import Entries

# By default the duals remember 2·N^0.6 of the N losses seen. So their noise dies away, while they
# still follow a model whose progress slows.
_MEMORY_FACTOR, _MEMORY_POWER = 2.0, 0.6
_CENSUS_STEPS = 1e4  # how long the mix of weights and groups is taken to stay the same


class OnlineState(NamedTuple):
    """What `online` carries from one minibatch to the next. Every leaf is a floating array.

    Attributes:
        steps: how many minibatches have counted.
        memory: how many losses the dual variables stand for.
        seen: how many losses `mean_weight` and the groups' frequencies stand for.
        mean_weight: of one loss.
        duals: the set's own variables. For `Groups`, `duals.shares` is each group's weight.
    """

    steps: Array
    memory: Array
    seen: Array
    mean_weight: Array
    duals: PyTree


class Step(NamedTuple):
    size: Array  # this batch's share in an average over recent batches
    census_size: Array  # and in an average over very many
    memory: Array
    is_first: Array


def zero() -> Array:
    return jnp.zeros((), float)


def fresh_state(duals: PyTree) -> OnlineState:
    return OnlineState(zero(), zero(), zero(), zero(), duals)


@jax.jit
def _plan(
    state: OnlineState, total: Array, count: Array, rate: ArrayLike | None
) -> tuple[Array, Step, OnlineState]:
    """The batch's weight beside the average batch's, its step, and the next counts."""
    steps, weight = state.steps + 1, total / safe_divisor(count)
    if rate is None:
        rate = count / (_MEMORY_FACTOR * (count * steps) ** _MEMORY_POWER + 1)
    size = jnp.clip(jnp.asarray(rate).astype(steps.dtype), 1 / steps, 1)
    seen = jnp.maximum(jnp.minimum(state.seen + count, _CENSUS_STEPS * count), 1)
    mean_weight = state.mean_weight + count / seen * (weight - state.mean_weight)
    importance = jnp.where(state.mean_weight > 0, weight / safe_divisor(state.mean_weight), 1)
    census_size = count / seen * weight / safe_divisor(mean_weight)
    step = Step(
        jnp.minimum(importance * size, 1), census_size, state.memory, state.mean_weight == 0
    )
    return importance, step, OnlineState(steps, count / size, seen, mean_weight, state.duals)


def advance(
    ambiguity: Any, state: OnlineState, entries: Entries, count: Array, rate: ArrayLike | None
) -> tuple[Array, OnlineState]:
    """The value of a batch of `count` losses at the present state, and the next state."""
    working = jax.tree.map(lambda leaf: stop_gradient(jnp.asarray(leaf)).astype(count.dtype), state)
    importance, step, following = _plan(working, stop_gradient(entries.total), count, rate)
    value, duals = ambiguity.track(working.duals, entries, step)
    value = entries.finish(importance * value)
    # One bad or empty batch must leave no trace.
    is_sound = (count > 0) & jnp.isfinite(value) & ~jnp.isnan(step.size)
    duals = jax.tree.map(functools.partial(jnp.where, entries.total > 0), duals, working.duals)

    def keep(new: Array, old: Array) -> Array:
        return jnp.where(is_sound, stop_gradient(new).astype(jnp.result_type(old)), old)

    value = jnp.where(jnp.isnan(step.size), jnp.nan, value)
    return value, jax.tree.map(keep, following._replace(duals=duals), state)
