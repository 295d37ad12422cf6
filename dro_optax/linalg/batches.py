"""Runs a function over many matrices with one compiled body and a bounded workspace."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Item = TypeVar("Item")
"""A pytree whose arrays share a leading axis, with one entry per matrix."""


def batch_limit(entries: int) -> int:
    """How many matrices of this many entries to work on at once.

    A CPU wants a batch to stay in its cache; an accelerator wants few, large launches.
    """
    budget = 2**17 if jax.default_backend() == "cpu" else 2**26
    return max(1, budget // max(1, entries))


def map_stack(function: Callable[[Item, Any], Item], item: Item, fixed: Any, limit: int) -> Item:
    """`function(item, fixed)`, run in place on at most `limit` entries at a time."""
    length = _length(item)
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


def map_stacks(
    function: Callable[[Item, Any], Item], items: list[Item], fixed: list[Any], limit: int
) -> list[Item]:
    """`map_stack` on each of many items of one shape.

    Unrolling them would compile `function` once each, and joining them would copy them all.
    Instead a loop picks out one batch of items at a time, and puts the results back.
    """
    batches, size = _even_batches(len(items), max(1, limit // max(1, _length(items[0]))))
    starts = range(0, len(items), size)

    def pick(start: int, items: list[Item]) -> tuple[Item, Any]:
        pairs = list(zip(items[start : start + size], fixed[start : start + size], strict=True))
        pairs += pairs[-1:] * (size - len(pairs))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *pairs)

    def split(batch: Item) -> list[Item]:
        arrays, structure = jax.tree.flatten(batch)
        parts = zip(*(jnp.split(array, size) for array in arrays), strict=True)
        return [structure.unflatten(part) for part in parts]

    if batches == 1:
        return split(map_stack(function, *pick(0, items), limit))

    def put(old: list[Item], new: Item) -> list[Item]:
        return split(new)[: len(old)]

    def keep(old: list[Item], new: Item) -> list[Item]:
        return old

    def run_batch(batch: jax.Array, items: list[Item]) -> list[Item]:
        picked = lax.switch(batch, [functools.partial(pick, start, items) for start in starts])
        result = map_stack(function, *picked, limit)
        return [
            item
            for index, start in enumerate(starts)
            for item in lax.cond(batch == index, put, keep, items[start : start + size], result)
        ]

    return lax.fori_loop(0, batches, run_batch, items)


def _length(item: Any) -> int:
    return len(jax.tree.leaves(item)[0])


def _even_batches(length: int, limit: int) -> tuple[int, int]:
    """The fewest batches within the limit, and the least size that they then need."""
    batches = -(-length // limit)
    return batches, -(-length // batches)
