"""A clean batch of rows, and calls to the user's loss on points around them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree, per_row
from dro_optax.losses.batch.inputs import (
    as_arrays,
    as_floats,
    as_groups,
    as_masses,
    check_chunk_size,
)
from dro_optax.losses.batch.loops import map_rows
from dro_optax.losses.batch.rows import AxisName, Rows

LossFn = Callable[..., ArrayLike]


class Batch(NamedTuple):
    """Rows that may move, their labels, and weights that sum to one."""

    x: PyTree
    y: PyTree
    rows: Rows

    @property
    def size(self) -> int:
        return len(self.rows.weights)

    @property
    def width(self) -> int:
        """How many numbers make one row of x."""
        return sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(self.x))

    @property
    def dtype(self) -> Any:
        return self.rows.weights.dtype

    def blank_row(self) -> PyTree:
        """Zeros shaped like one row of x. A real row might have to come from another device."""
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape[1:], leaf.dtype), self.x)

    def flat(self) -> Array:
        """x as one [size, width] array."""
        return jnp.hstack([leaf.reshape(self.size, -1) for leaf in jax.tree.leaves(self.x)])

    def unflatten(self, flat: Array) -> PyTree:
        """Gives the last axis of a [..., width] array the structure of a row of x."""
        leaves, structure = jax.tree.flatten(self.x)
        shapes = [leaf.shape[1:] for leaf in leaves]
        pieces = jnp.split(flat, np.cumsum([math.prod(shape) for shape in shapes])[:-1], axis=-1)
        return jax.tree.unflatten(
            structure,
            (
                piece.reshape(flat.shape[:-1] + shape)
                for piece, shape in zip(pieces, shapes, strict=True)
            ),
        )

    def losses(self, loss_fn: LossFn, points: PyTree) -> Array:
        """Losses [size, count] of points [size, count, ...], from one call on a flat batch."""
        count = jax.tree.leaves(points)[0].shape[1]
        total = self.size * count
        inputs = jax.tree.map(lambda leaf: leaf.reshape(total, *leaf.shape[2:]), points)
        labels = jax.tree.map(lambda leaf: jnp.repeat(leaf, count, axis=0), self.y)
        try:
            losses = loss_fn(inputs) if self.y is None else loss_fn(inputs, labels)
        except jax.errors.JAXTypeError:
            raise
        except (TypeError, ValueError) as error:
            error.add_note(
                f"loss_fn was called on a batch of {total} points, {count} for each of {self.size} "
                "rows. Pass labels and other per-row arrays as y, so that they are repeated too."
            )
            raise
        _check_losses(losses, total)
        return jnp.asarray(losses).astype(self.dtype).reshape(self.size, count)


def _check_losses(losses: Any, total: int) -> None:
    if not hasattr(losses, "shape"):
        raise TypeError(
            f"loss_fn must return one array of losses, got {type(losses).__name__}. Compute "
            "metrics and update state, such as batch statistics, in a call of their own."
        )
    shape = np.shape(losses)
    if shape not in ((total,), (total, 1)):
        causes = {
            (): "Leave out the mean or sum over the batch.",
            (total, total): "A [batch, 1] array was probably broadcast against a [batch] one.",
        }
        cause = causes.get(shape, "Keep the batch axis, and reduce over the others.")
        raise ValueError(
            f"loss_fn must return one number per row, shape ({total},), but returned shape "
            f"{shape}. {cause}"
        )


def count_rows(**trees: PyTree) -> int:
    """The batch size of the first tree, which the others must share."""
    shapes = {
        name + jax.tree_util.keystr(path): leaf.shape
        for name, tree in trees.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    sizes = {shape[:1] for shape in shapes.values()}
    if not jax.tree.leaves(next(iter(trees.values()))) or len(sizes) != 1 or sizes & {(), (0,)}:
        raise ValueError(
            f"Every array in {' and '.join(trees)} must start with the same, non-empty batch size; "
            f"got {shapes}."
        )
    return sizes.pop()[0]


def make_batch(
    x: PyTree,
    y: PyTree = None,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Batch:
    x, y = as_floats(x), as_arrays(y)
    masses = as_masses((count_rows(x=x, y=y),), where, weights, jax.tree.leaves(x)[0].dtype)
    rows = Rows(masses, axis_name).normalized()
    if where is not None or weights is not None:
        x, y = _replace_uncounted((x, y), rows)
    return Batch(x, y, rows)


@dataclasses.dataclass(frozen=True)
class BatchLoss:
    """A loss function and the n clean rows that it is taken on, as a set receives them.

    Attributes:
        groups: [n], each row's group, if the caller gave any.
    """

    loss_fn: LossFn
    batch: Batch
    groups: Array | None = None
    linear: ArrayLike | None = None
    chunk_size: int | None = None

    @property
    def x(self) -> PyTree:
        """The rows, in floating point. Those of weight zero hold a copy of one that counts."""
        return self.batch.x

    @property
    def weights(self) -> Array:
        """[n], summing to one."""
        return self.batch.rows.weights

    def mean(self, values: Array) -> Array:
        """The weighted mean of values [n], over all devices."""
        return self.batch.rows.mean(values)

    def at_data(self) -> Array:
        """The losses [n] of the rows as they are."""
        return self.at(jax.tree.map(lambda leaf: leaf[:, None], self.x))[:, 0]

    def at(self, points: PyTree) -> Array:
        """The losses [n, m] at points like x with leaves [n, m, ...], under each row's label."""
        leaves = jax.tree.leaves(points)
        size, count = leaves[0].shape[:2]
        if self.linear is not None:
            flat = jnp.concatenate([leaf.reshape(size, count, -1) for leaf in leaves], -1)
            points = jnp.tensordot(flat, jnp.asarray(self.linear).astype(flat.dtype), 1)
        return map_rows(
            lambda chunk: chunk[0].losses(self.loss_fn, chunk[1]),
            (self.batch, points),
            count=count,
            width=self.batch.width,
            chunk_size=self.chunk_size or size * count,
        )


def make_batch_loss(
    loss_fn: LossFn,
    x: PyTree,
    y: PyTree = None,
    *,
    groups: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
    linear: ArrayLike | None = None,
    chunk_size: int | None = None,
    axis_name: AxisName = None,
) -> BatchLoss:
    check_chunk_size(chunk_size)
    batch = make_batch(x, y, where, weights, axis_name)
    ids = as_groups((batch.size,), groups, where, weights)
    matrix = None if linear is None else as_floats(linear).astype(batch.dtype)
    if matrix is not None and matrix.shape[:1] != (batch.width,):
        raise ValueError(f"linear must have {batch.width} rows, one per feature: {matrix.shape}.")
    return BatchLoss(loss_fn, batch, ids, matrix, chunk_size)


@jax.jit
def _replace_uncounted(tree: PyTree, rows: Rows) -> PyTree:
    """A NaN in a row that does not count would still reach the gradient, as 0 × NaN."""

    def replace(leaf: Array) -> Array:
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return leaf
        stand_in = jnp.nan_to_num(rows.best(leaf, rows.weights))
        return jnp.where(per_row(rows.weights == 0, leaf), stand_in[None], leaf)

    return jax.tree.map(replace, tree)
