"""Loops that suit eager calls, `shard_map`, and batches too large to evaluate at once."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dro_optax._common.arrays import PyTree, take_rows
from dro_optax._common.meshes import count_devices, is_in_shard_map
from dro_optax.losses.batch.explicit_meshes import as_auto

_NUMBERS_PER_CHUNK = 2**23


def _typed_like_result(step: Callable[[PyTree], PyTree], state: PyTree) -> PyTree:
    """Under `shard_map`, a carry must vary across the same devices before and after a step."""
    if not is_in_shard_map():
        return state
    typed = jax.tree.map(lambda old, new: old + jnp.zeros_like(new), state, step(state))
    before, after = (list(map(jax.typeof, jax.tree.leaves(each))) for each in (state, typed))
    # An entry that has begun to vary may pass that on to another at the next step.
    return typed if before == after else _typed_like_result(step, typed)


def trace(function: Callable[..., PyTree], *examples: PyTree) -> tuple[Callable, list[Array]]:
    """`traced(closure, *arguments)`, and the arrays that `function` closes over."""
    program, result = jax.make_jaxpr(function, return_shape=True)(*examples)
    jaxpr, structure = program.jaxpr, jax.tree.structure(result)

    def traced(closure: list[Array], *arguments: PyTree) -> PyTree:
        outputs = jax.core.eval_jaxpr(jaxpr, closure, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(structure, outputs)

    return traced, list(program.consts)


def repeat(
    step: Callable[[Array, PyTree], PyTree],
    count: Array | int,
    state: PyTree,
    until: Callable[[PyTree], Array] | None = None,
) -> PyTree:
    """`lax.fori_loop`, as a constant. An eager call does not compile its new closure every time.

    `until(state)` tells when further steps would change nothing. Under `shard_map` they are still
    taken, since a loss may hold collectives that every device must reach.
    """
    if not is_traced(count) and count == 0:
        return state
    state = _typed_like_result(functools.partial(step, jnp.int32(0)), lax.stop_gradient(state))
    # With the closure held constant too, an outer `grad` has no loop to differentiate.
    traced, closure = trace(step, np.int32(0), state)
    closure = [lax.stop_gradient(a) if isinstance(a, jax.core.Tracer) else a for a in closure]
    if is_traced(count):
        return _repeat_traced(functools.partial(traced, closure), jnp.int32(count), state)
    indices = np.arange(int(count), dtype=np.int32)
    if not is_traced((state, closure)):
        for index in indices:
            if until is not None and until(state):
                break
            state = traced(closure, index, state)
        return state
    if until is None or is_in_shard_map():
        return lax.scan(lambda state, i: (traced(closure, i, state), None), state, indices)[0]
    return lax.while_loop(
        lambda carry: (carry[0] < count) & ~until(carry[1]),
        lambda carry: (carry[0] + 1, traced(closure, *carry)),
        (indices[0], state),
    )[1]


def _repeat_traced(step: Callable[[Array, PyTree], PyTree], count: Array, state: PyTree) -> PyTree:
    if not is_in_shard_map():
        return lax.fori_loop(jnp.int32(0), count, step, state)

    def step_or_wait(index: Array, state: PyTree) -> PyTree:
        return jax.tree.map(functools.partial(jnp.where, index < count), step(index, state), state)

    state = _typed_like_result(functools.partial(step_or_wait, jnp.int32(0)), state)
    return lax.fori_loop(jnp.int32(0), _most_of_any_device(count), step_or_wait, state)


def _most_of_any_device(count: Array) -> Array:
    return lax.pmax(count, jax.sharding.get_abstract_mesh().manual_axes)


def if_needed(is_needed: Array, function: Callable[[], Array]) -> Array:
    """`function()` or else zero, with its derivatives. Under `shard_map` it always runs."""
    if not is_traced(is_needed):
        return function() if is_needed else jnp.zeros((), jax.eval_shape(function).dtype)
    if is_in_shard_map():
        return jnp.where(is_needed, function(), 0)
    result = jax.eval_shape(function)
    return lax.cond(is_needed, function, lambda: jnp.zeros(result.shape, result.dtype))


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _with_auto_closure(function: Callable[[PyTree], Array], example: PyTree) -> Callable:
    """A loop adds up gradients for what its body closes over, and cannot if that is Explicit."""
    traced, closure = trace(function, example)
    moved = [as_auto(array) for array in closure]
    return lambda argument: traced([restore(array) for array, restore in moved], argument)


def repeat_while(
    condition: Callable[[PyTree], Array], step: Callable[[PyTree], PyTree], state: PyTree
) -> PyTree:
    return lax.while_loop(condition, step, _typed_like_result(step, state))


def map_rows(
    function: Callable[[PyTree], PyTree],
    rows: PyTree,
    *,
    count: int,
    width: int,
    chunk_size: int | None,
) -> PyTree:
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

    def join(leaf: Array) -> Array:
        shape = leaf.shape[2:]
        leaf = leaf.reshape(chunks, blocks, stretch, *shape).swapaxes(0, 1)
        return leaf.reshape(blocks, -1, *shape)[:, :length].reshape(size, *shape)

    rows = jax.tree.map(split, rows)
    if count_devices(rows) > 1:
        function = _with_auto_closure(function, take_rows(rows, 0))
    results = lax.map(jax.checkpoint(function, prevent_cse=False), rows)
    return jax.tree.map(join, results)
