"""The random-sampling (multilevel) estimator of a nested expectation, with static shapes."""

import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree
from dro_optax.losses.batch.batch import count_rows
from dro_optax.losses.batch.explicit_meshes import on_any_mesh
from dro_optax.losses.batch.inputs import as_arrays, as_key, as_masses, check_count
from dro_optax.losses.batch.rows import AxisName, Rows

MAX_LEVEL = 16


@on_any_mesh("contexts")
def nested_expectation(
    sample: Callable[[Array, PyTree], PyTree],
    statistic: Callable[[PyTree, PyTree], Array],
    key: Array,
    contexts: PyTree,
    *,
    max_level: int,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """Estimates the mean over contexts of E statistic(context, 2^L inner draws), without bias.

    Level l corrects the statistic of 2^(l−1) draws to that of 2^l, on one random context
    in every 2^l. So n ≥ 2^L contexts take about n·(L + 1) draws, not n·2^L. The gradient is
    unbiased too.

    Args:
        sample: `sample(key, contexts)` makes one independent draw, any pytree, for each context.
            It is called once, on a flat batch in which contexts repeat.
        statistic: `statistic(contexts, draws)` maps draws [n, count, ...] to values [n].
        key: a random key.
        contexts: a pytree of arrays [n, ...].
        max_level: L, from 0 to 16.
        weights: [n], relative weights of the contexts.
        axis_name: the axis of `shard_map` or `pmap` over which the contexts are split.

    Returns:
        The estimate, a scalar.

    Examples:
        >>> import jax, jax.numpy as jnp, dro_optax as dro
        >>> sample = lambda key, means: means + jax.random.normal(key, means.shape)
        >>> squared_mean = lambda means, draws: draws.mean(1) ** 2
        >>> value = dro.nested_expectation(
        ...     sample, squared_mean, jax.random.key(0), jnp.ones(50_000), max_level=2
        ... )
        >>> print(abs(value - (1 + 1 / 4)) < 0.05)
        True
    """
    check_count("max_level", max_level, 0, MAX_LEVEL)
    contexts = as_arrays(contexts)
    masses = as_masses((count_rows(contexts=contexts),), None, weights, float)
    rows = Rows(masses, axis_name).normalized()
    values = multilevel_values(sample, statistic, as_key(key), contexts, rows, max_level)
    return rows.sum(rows.weights.astype(values.dtype) * values)


def multilevel_values(
    sample: Callable[[Array, PyTree], PyTree],
    statistic: Callable[[PyTree, PyTree], Array],
    key: Array,
    contexts: PyTree,
    rows: Rows,
    max_level: int,
) -> Array:
    """An unbiased estimate [n] for each context, on clean input."""
    if rows.axis_name is not None:
        key = jax.random.fold_in(key, rows.first)
    sample_key, choice_key = jax.random.split(key)
    repeated, levels = _choose(choice_key, contexts, rows.weights, max_level)
    draws = _separate(sample(sample_key, repeated), len(rows.weights), max_level)

    def values(contexts: PyTree, draws: PyTree) -> Array:
        result = statistic(contexts, draws)
        if jnp.shape(result) != jax.tree.leaves(draws)[0].shape[:1]:
            raise ValueError(
                f"statistic must return one number per context, not shape {jnp.shape(result)}."
            )
        return result

    terms = []
    for level, ((chosen, factors), drawn) in enumerate(zip(levels, draws, strict=True)):
        term = values(chosen, drawn)
        if level:
            halves = jax.tree.map(lambda a: a.reshape(2 * len(a), -1, *a.shape[2:]), drawn)
            term -= values(_repeat(chosen, 2), halves).reshape(-1, 2).mean(1)
        terms.append((factors.astype(term.dtype) * term[:, None]).ravel()[: len(rows.weights)])
    return functools.reduce(jnp.add, terms)


def _repeat(tree: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.repeat(leaf, count, axis=0), tree)


def _level_sizes(size: int, max_level: int) -> list[int]:
    return [size + -size % 2**level for level in range(max_level + 1)]


@functools.partial(jax.jit, static_argnames="max_level")
def _choose(
    key: Array, contexts: PyTree, weights: Array, max_level: int
) -> tuple[PyTree, list[tuple[PyTree, Array]]]:
    """One flat batch with a context for each draw, and each level's contexts and factors.

    Level l picks one of every 2^l neighbours, by weight, to stand for them all. Its factor
    is one over its chance, and theirs are zero. The levels are interleaved in the batch. Both keep
    a sharded context on its own device.
    """
    sizes = _level_sizes(len(weights), max_level)
    scores = jnp.log(jax.lax.stop_gradient(weights))[:, None] + jax.random.gumbel(
        key, (len(weights), max_level), weights.dtype
    )

    def choose(level: int) -> tuple[PyTree, Array]:
        def grouped(leaf: Array, filler: float = 0) -> Array:
            spare = (sizes[level] - len(leaf), *leaf.shape[1:])
            leaf = jnp.concatenate([leaf, jnp.full_like(leaf, filler, shape=spare)])
            return leaf.reshape(-1, 2**level, *leaf.shape[1:])

        def pick(leaf: Array) -> Array:
            return jax.vmap(operator.getitem)(grouped(leaf), picks)

        picks = grouped(scores[:, level - 1], -jnp.inf).argmax(1)
        own, total = pick(weights), grouped(weights).sum(1)
        factor = jax.lax.stop_gradient(total / jnp.where(own == 0, 1, own))
        is_picked = jnp.arange(2**level, dtype=picks.dtype)[None] == picks[:, None]
        return jax.tree.map(pick, contexts), jnp.where(is_picked, factor[:, None], 0)

    def interleave(*leaves: Array) -> Array:
        shape = leaves[0].shape[1:]
        parts = [leaf.reshape(math.gcd(*sizes), -1, *shape) for leaf in leaves]
        return jnp.concatenate(parts, 1).reshape(sum(sizes), *shape)

    levels = [(contexts, jnp.ones_like(weights)[:, None]), *map(choose, range(1, max_level + 1))]
    repeated = [_repeat(chosen, 2**level) for level, (chosen, _) in enumerate(levels)]
    return jax.tree.map(interleave, *repeated), levels


@functools.partial(jax.jit, static_argnums=(1, 2))
def _separate(draws: PyTree, size: int, max_level: int) -> list[PyTree]:
    """Undoes the interleaving: for each level l, draws [contexts, 2^l, ...]."""
    sizes = _level_sizes(size, max_level)
    blocks = math.gcd(*sizes)
    edges = np.cumsum([0, *sizes]) // blocks

    def part(level: int, leaf: Array) -> Array:
        shape = leaf.shape[1:]
        leaf = leaf.reshape(blocks, -1, *shape)[:, edges[level] : edges[level + 1]]
        return leaf.reshape(-1, 2**level, *shape)

    return [jax.tree.map(functools.partial(part, level), draws) for level in range(max_level + 1)]
