"""Runs a function over many matrices with one compiled body and a bounded workspace."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from dro_optax.linalg.meshes import shard_over_matrices, shared_mesh
from dro_optax.linalg.platforms import Platform

Item = TypeVar("Item")
"""A pytree whose arrays share a leading axis, with one entry per matrix."""
Function = Callable[[Any, Any], Any]
"""(item, what goes with it) -> an item of the same shapes and types."""

_CPU_ENTRIES = 2**19
_ACCELERATOR_ENTRIES = 5 * 2**24, 8 * 2**24  # Of about six bytes each: 0.5 to 0.8 GB.


def batch_limit(platform: Platform, rows: int, columns: int) -> int:
    """How many matrices of this shape to work on at once.

    A CPU wants a batch to stay in its cache. An accelerator wants few launches, within a budget
    for the matrices and their Gram matrices. Large ones take more launches each, and get more.
    """
    if platform == "cpu":
        return max(1, _CPU_ENTRIES // max(1, rows * columns))
    short = min(rows, columns)
    least, most = _ACCELERATOR_ENTRIES
    budget = min(max(least, 16 * short**2), most)
    return max(2, budget // max(1, short * (rows + columns)))


def map_stack(function: Function, item: Item, fixed: Any, limit: int) -> Item:
    """`function(item, fixed)`, run in place on at most `limit` entries at a time on each device."""
    if mesh := shared_mesh(item):
        return shard_over_matrices(
            functools.partial(map_stack, function, limit=limit), mesh, item, fixed
        )
    length = len(jax.tree.leaves(item)[0])
    if length <= limit:
        return function(item, fixed)
    batches, size = _even_batches(length, limit)

    def run_batch(batch: jax.Array, item: Item) -> Item:
        # The last batch is moved back to fit, and must leave what is already done as it is.
        start = jnp.minimum(batch * size, length - size)
        fresh = start + jnp.arange(size) >= batch * size
        old, given = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), (item, fixed))

        def write(whole: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
            if length % size:
                new = jnp.where(fresh.reshape(-1, *[1] * (new.ndim - 1)), new, old)
            return lax.dynamic_update_slice_in_dim(whole, new, start, 0)

        return jax.tree.map(write, item, old, function(old, given))

    return lax.fori_loop(0, batches, run_batch, item)


def map_list(
    function: Function, items: list[Item], fixed: list[Any], limit: int, *, unroll: bool
) -> list[Item]:
    """`function` on at most `limit` of these items at a time, joined along their leading axis.

    The items all have the same shapes. Unless unrolled, a loop picks out a few at a time and puts
    the results back in their place, so `function` is compiled once, and not all are copied at once.
    """
    batches, size = _even_batches(len(items), limit)
    groups = [(items[at : at + size], fixed[at : at + size]) for at in range(0, len(items), size)]
    if unroll or batches == 1:
        return [
            result
            for group, given in groups
            for result in _split(function(_join(group), _join(given)), len(group))
        ]

    def run_batch(batch: jax.Array, done: list[list[Item]]) -> list[list[Item]]:
        def pick(index: int) -> tuple[Item, Any]:
            # The last group is filled up with repeats.
            group, given = ((part * size)[:size] for part in (done[index], groups[index][1]))
            return _join(group), _join(given)

        picks = [functools.partial(pick, index) for index in range(len(groups))]
        result = function(*lax.switch(batch, picks))
        return [
            lax.cond(batch == index, put, lambda group, _: group, group, result)
            for index, group in enumerate(done)
        ]

    def put(group: list[Item], result: Item) -> list[Item]:
        return _split(result, size)[: len(group)]

    done = lax.fori_loop(0, len(groups), run_batch, [group for group, _ in groups])
    return [item for group in done for item in group]


def _join(items: list[Item]) -> Item:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *items)


def _split(item: Item, count: int) -> list[Item]:
    leaves, structure = jax.tree.flatten(item)
    parts = (lax.split(x, [len(x) // count] * count) if count > 1 else [x] for x in leaves)
    return [jax.tree.unflatten(structure, each) for each in zip(*parts, strict=True)]


def _even_batches(length: int, limit: int) -> tuple[int, int]:
    """The fewest batches within the limit, and the least size that they then need."""
    batches = -(-length // limit)
    return batches, -(-length // batches)
