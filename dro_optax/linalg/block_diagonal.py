"""Block-diagonal matrices, held as `[count, blocks, width, width]`.

The blocks may reach past the last row of the matrices that they act on, as if those had more rows
of zeros. Products have the type of their operands.
"""

import jax
import jax.numpy as jnp

from dro_optax.linalg.arrays import quick_einsum, quick_matmul


def block_gram(x: jax.Array, blocks: int, width: int) -> jax.Array:
    """The diagonal blocks of x·xᴴ."""
    strips = _strips(x, blocks, width)
    return quick_einsum("cbik,cbjk->cbij", strips, strips.conj())


def between(left: jax.Array, x: jax.Array, right: jax.Array) -> jax.Array:
    """left·x·right, for matrices x of shape `[count, rows, columns]` and a Hermitian `right`."""
    count, rows, columns = x.shape
    x = quick_matmul(left, _strips(x, *left.shape[1:3]))
    x = x.reshape(count, -1, columns)[:, :rows]
    x = quick_einsum("cbkr,cbjk->crbj", _strips(x.mT, *right.shape[1:3]), right.conj())
    return x.reshape(count, rows, -1)[..., :columns]


def _strips(x: jax.Array, blocks: int, width: int) -> jax.Array:
    count, rows, columns = x.shape
    padded = jnp.pad(x, [(0, 0), (0, blocks * width - rows), (0, 0)])
    return padded.reshape(count, blocks, width, columns)
