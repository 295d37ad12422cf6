"""The random-sampling (multilevel) estimator of a nested expectation, with static shapes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dro_optax.losses.batch import PyTree, as_arrays, as_masses, check_count, normalize, take_rows

MAX_LEVEL = 16


def nested_expectation(
    sample: Callable[[Array, PyTree], PyTree],
    statistic: Callable[[PyTree, PyTree], Array],
    key: Array,
    contexts: PyTree,
    *,
    max_level: int,
    weights: ArrayLike | None = None,
) -> Array:
    """Estimates the mean over contexts of E statistic(context, 2^L inner draws), without bias.

    Level l corrects the statistic of 2^(l−1) draws to that of 2^l, on a random 2^−l of the
    contexts. So n ≥ 2^L contexts take about n·(L + 1) draws, not n·2^L. The gradient is
    unbiased too.

    Args:
        sample: `sample(key, contexts)` makes one independent draw, any pytree, for each context.
            It is called once, on a flat batch in which contexts repeat.
        statistic: `statistic(contexts, draws)` maps draws [n, count, ...] to values [n].
        key: a random key.
        contexts: a pytree of arrays [n, ...].
        max_level: L, from 0 to 16.
        weights: [n], relative weights of the contexts.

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
    size = len(jax.tree.leaves(contexts)[0])
    masses = normalize(as_masses((size,), None, weights, float))
    sample_key, choice_key = jax.random.split(key)

    counts = [-(-size // 2**level) for level in range(1, max_level + 1)]
    picks = jax.random.choice(choice_key, size, (sum(counts),), p=jax.lax.stop_gradient(masses))
    chosen = [jnp.arange(size), *jnp.split(picks, np.cumsum(counts, dtype=int))[:-1]]
    repeated = [jnp.repeat(index, 2**level) for level, index in enumerate(chosen)]
    draws = sample(sample_key, take_rows(contexts, jnp.concatenate(repeated)))

    def values(index: Array, start: int, count: int) -> Array:
        stop = start + len(index) * count
        grouped = jax.tree.map(lambda a: a[start:stop].reshape(-1, count, *a.shape[1:]), draws)
        result = statistic(take_rows(contexts, index), grouped)
        if jnp.shape(result) != index.shape:
            raise ValueError(
                f"statistic must return one number per context, not shape {jnp.shape(result)}."
            )
        return result

    base = values(chosen[0], 0, 1)
    estimate, start = jnp.sum(masses.astype(base.dtype) * base), size
    for level, index in enumerate(chosen[1:], 1):
        halves = values(jnp.repeat(index, 2), start, 2 ** (level - 1))
        estimate += values(index, start, 2**level).mean() - halves.mean()
        start += len(index) * 2**level
    return estimate
