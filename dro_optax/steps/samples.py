"""Lines up `sample_grads`, the gradients of k microbatches, with the gradient itself."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dro_optax._common.arrays import promoting, safe_divisor, widen
from dro_optax.steps.layout.paths import flatten_by_path


def matching_samples(tree: Any, sample_grads: Any, user: str) -> list[jax.Array]:
    """The samples of each leaf of `tree`, found by path, since a mask may have hidden some."""
    if sample_grads is None:
        raise ValueError(
            f"{user} needs update(..., sample_grads=...), with k gradients on a leading axis: "
            "jax.vmap(jax.grad(loss), in_axes=(None, 0))(params, microbatches)."
        )
    by_path = dict(zip(*flatten_by_path(sample_grads)[:2], strict=True))
    paths, leaves, _ = flatten_by_path(tree)
    samples: list[jax.Array] = []
    for path, leaf in zip(paths, leaves, strict=True):
        if path not in by_path:
            raise ValueError(f"sample_grads has no entry for {path!r}.")
        samples.append(jnp.asarray(by_path[path]))
        rows = samples[0].shape[0] if samples[0].ndim else 0
        if samples[-1].shape != (rows, *np.shape(leaf)) or rows < 2:
            raise ValueError(
                f"sample_grads at {path!r} must have shape (k, *{np.shape(leaf)}), with one "
                f"k ≥ 2 for all leaves, got {samples[-1].shape}."
            )
    return samples


def sum_rows(x: jax.Array) -> jax.Array:
    """`x.sum(0)`, which XLA's CPU backend takes 25 times as long over."""
    return jnp.tensordot(jnp.ones(len(x), x.dtype), x, 1, precision="highest")


@promoting
def sample_scale(gradients: list[jax.Array], samples: list[jax.Array]) -> jax.Array:
    """Where the gradient is a multiple of the samples' mean, the size of that factor, or else one.

    Clipping earlier in a chain shrinks the gradient alone, and its noise would then swamp it.
    """
    gradients, means = list(map(widen, gradients)), [sum_rows(widen(x)) / len(x) for x in samples]

    def dot(a: list[jax.Array], b: list[jax.Array]) -> jax.Array:
        return jnp.asarray(sum(jnp.sum((x.conj() * y).real) for x, y in zip(a, b, strict=True)))

    along = dot(gradients, means)
    factor = along / safe_divisor(dot(means, means))
    return jnp.where(factor * along > 0.9999 * dot(gradients, gradients), jnp.abs(factor), 1)
