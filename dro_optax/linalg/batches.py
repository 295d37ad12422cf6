"""Runs a function over many matrices with one compiled body and a bounded workspace."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from dro_optax.linalg.meshes import mesh_of, shard_over_matrices

Item = TypeVar("Item")
"""A pytree whose arrays share a leading axis, with one entry per matrix."""


def batch_limit(entries: int) -> int:
    """How many matrices of this many entries to work on at once.

    A CPU wants a batch to stay in its cache; an accelerator wants few, large launches.
    """
    budget = 2**18 if jax.default_backend() == "cpu" else 2**26
    return max(1, budget // max(1, entries))


def map_stack(function: Callable[[Item, Any], Item], item: Item, fixed: Any, limit: int) -> Item:
    """`function(item, fixed)`, run in place on at most `limit` entries at a time on each device."""
    if mesh := mesh_of(item):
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
    function: Callable[[Item, Any], Item], items: list[Item], fixed: list[Any], limit: int
) -> list[Item]:
    """`function` on stacks of at most `limit` of these items, which all have the same shapes.

    Unrolling would compile `function` for each stack, and stacking them all would copy them all.
    Instead a loop picks out a few items at a time, and puts the results back in their place.
    """
    # On a mesh all are dealt out at once, which keeps collectives out of the loop.
    batches, size = _even_batches(len(items), len(items) if mesh_of(items) else limit)
    starts = range(0, len(items), size)

    def pick(start: int, items: list[Item]) -> list[tuple[Item, Any]]:
        indices = (min(start + offset, len(items) - 1) for offset in range(size))
        return [(items[index], fixed[index]) for index in indices]

    def run(picked: list[tuple[Item, Any]]) -> list[Item]:
        result = function(*jax.tree.map(lambda *parts: jnp.stack(parts), *picked))
        return [jax.tree.map(operator.itemgetter(index), result) for index in range(size)]

    if batches == 1:
        return run(pick(0, items))

    def run_batch(batch: jax.Array, items: list[Item]) -> list[Item]:
        results = run(
            lax.switch(batch, [functools.partial(pick, start, items) for start in starts])
        )
        return [
            item
            for index, start in enumerate(starts)
            for item in lax.cond(batch == index, _put, _keep, items[start : start + size], results)
        ]

    return lax.fori_loop(0, batches, run_batch, items)


def _keep(old: list[Item], new: list[Item]) -> list[Item]:
    return old


def _put(old: list[Item], new: list[Item]) -> list[Item]:
    return new[: len(old)]


def _even_batches(length: int, limit: int) -> tuple[int, int]:
    """The fewest batches within the limit, and the least size that they then need."""
    batches = -(-length // limit)
    return batches, -(-length // batches)
