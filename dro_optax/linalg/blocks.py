"""Hermitian and triangular matrices, held as the blocks of their lower triangle.

XLA has no symmetric or triangular product. Working block by block skips the half of the
operations that such a product would skip.
"""

from collections.abc import Callable
from itertools import pairwise

import jax
import jax.numpy as jnp

from dro_optax.linalg.arrays import adjoint, inner

Triangle = list[list[jax.Array]]
"""Row i holds blocks 0 to i."""


def spans(size: int, parts: int, unit: int) -> list[slice]:
    """At most `parts` near-equal slices of `range(size)` that begin at multiples of `unit`."""
    units = -(-size // unit)
    parts = min(parts, units)
    edges = [min(size, unit * -(-units * part // parts)) for part in range(parts + 1)]
    return [slice(start, stop) for start, stop in pairwise(edges)]


def triangle(count: int, block: Callable[[int, int], jax.Array]) -> Triangle:
    return [[block(i, j) for j in range(i + 1)] for i in range(count)]


def squared_norm(blocks: Triangle) -> jax.Array:
    """The squared Frobenius norm of each Hermitian matrix."""
    squares = (
        (1 if i == j else 2) * inner(block, block)
        for i, row in enumerate(blocks)
        for j, block in enumerate(row)
    )
    return jnp.asarray(sum(squares))


def join_hermitian(blocks: Triangle) -> jax.Array:
    below = range(len(blocks))
    return jnp.block(
        [row + [adjoint(blocks[j][i]) for j in below[i + 1 :]] for i, row in enumerate(blocks)]
    )
