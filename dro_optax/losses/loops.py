"""Loops that suit eager calls, `shard_map`, and batches too large to evaluate at once."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dro_optax.losses.arrays import PyTree, take_rows
from dro_optax.losses.meshes import count_devices, is_in_shard_map, with_auto_closure

_NUMBERS_PER_CHUNK = 2**23


def _typed_like_result(step: Callable[[PyTree], PyTree], state: PyTree) -> PyTree:
    """Under `shard_map`, a carry must vary across the same devices before and after a step."""
    if not is_in_shard_map():
        return state
    return jax.tree.map(lambda old, new: old + jnp.zeros_like(new), state, step(state))


def repeat(step: Callable[[Array, PyTree], PyTree], count: int, state: PyTree) -> PyTree:
    """`lax.fori_loop`, except that an eager call does not compile its new closure every time."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(state)):
        state = _typed_like_result(lambda state: step(jnp.asarray(0), state), state)
        return lax.stop_gradient(lax.fori_loop(0, count, step, state))
    for index in range(count):
        state = lax.stop_gradient(step(jnp.asarray(index), state))
    return state


def repeat_while(
    condition: Callable[[PyTree], Array], step: Callable[[PyTree], PyTree], state: PyTree
) -> PyTree:
    return lax.while_loop(condition, step, _typed_like_result(step, state))


def map_rows(
    function: Callable[[PyTree], Array],
    rows: PyTree,
    *,
    count: int,
    width: int,
    chunk_size: int | None,
) -> Array:
    """`function(rows)` in chunks, which the backward pass recomputes.

    Each row stands for `count` points of `width` numbers. A chunk takes the same stretch from
    every device's rows, so that all devices work on it and no row has to travel.
    """
    size = len(jax.tree.leaves(rows)[0])
    blocks = math.gcd(size, count_devices(rows))
    # A model's hidden layers are rarely narrower than 64, whatever its input.
    points = chunk_size // blocks if chunk_size else _NUMBERS_PER_CHUNK // max(width, 64)
    length = size // blocks
    chunks = -(-length // max(1, points // count))
    if chunks == 1:
        return function(rows)
    stretch = -(-length // chunks)

    def split(leaf: Array) -> Array:
        shape = leaf.shape[1:]
        leaf = leaf.reshape(blocks, length, *shape)
        if chunks * stretch > length:
            leaf = leaf[:, np.minimum(np.arange(chunks * stretch), length - 1)]
        leaf = leaf.reshape(blocks, chunks, stretch, *shape).swapaxes(0, 1)
        return leaf.reshape(chunks, blocks * stretch, *shape)

    rows = jax.tree.map(split, rows)
    if count_devices(rows) > 1:
        function = with_auto_closure(function, take_rows(rows, 0))
    results = lax.map(jax.checkpoint(function, prevent_cse=False), rows)
    shape = results.shape[2:]
    results = results.reshape(chunks, blocks, stretch, *shape).swapaxes(0, 1)
    return results.reshape(blocks, -1, *shape)[:, :length].reshape(size, *shape)
