"""Turns what users bring (lists, integers, masks, pytrees) into a clean batch of rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dro_optax._checks import check_number

PyTree = Any
LossFn = Callable[..., ArrayLike]


def join_lists(tree: PyTree) -> PyTree:
    """Makes each nested list of plain numbers one NumPy array, where JAX would see a pytree."""

    def is_table(node: Any) -> bool:
        return type(node) in (list, tuple) and all(np.isscalar(n) or is_table(n) for n in node)

    return jax.tree.map(lambda n: np.asarray(n) if is_table(n) else n, tree, is_leaf=is_table)


def as_arrays(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.asarray, join_lists(tree))


def as_floats(tree: PyTree) -> PyTree:
    """Gives all leaves one floating type of 32 bits or more, so that small moves are not lost."""
    tree = as_arrays(tree)
    kinds = {leaf.dtype for leaf in jax.tree.leaves(tree)}
    if any(jnp.issubdtype(kind, jnp.complexfloating) for kind in kinds):
        raise TypeError("Complex values have no order; pass real and imaginary parts separately.")
    is_wide = any(kind.itemsize == 8 for kind in kinds)
    return jax.tree.map(lambda leaf: leaf.astype(float if is_wide else jnp.float32), tree)


def check_count(name: str, value: int, least: int, most: int) -> None:
    if not isinstance(value, int | np.integer) or not least <= value <= most:
        raise ValueError(f"{name} must be a static integer from {least} to {most}, got {value!r}.")


def as_scalar(name: str, value: ArrayLike, dtype: Any, **bounds: float) -> Array:
    """Checks an option. A traced negative one cannot raise, so it becomes NaN."""
    check_number(name, value, **bounds)
    if np.shape(value):
        raise ValueError(f"{name} must be one number, got shape {np.shape(value)}; use jax.vmap.")
    scalar = jnp.asarray(value).astype(dtype)
    return _nan_if_negative(scalar) if isinstance(value, jax.core.Tracer) else scalar


def as_masses(
    shape: tuple[int, ...], where: ArrayLike | None, weights: ArrayLike | None, dtype: Any
) -> Array:
    """The mass of each entry: its row's weight, or zero under the mask."""
    masses = jnp.ones(shape, dtype)
    if weights is not None:
        weights = join_lists(weights)
        if np.shape(weights) != shape[:1]:
            raise ValueError(f"weights must have shape {shape[:1]}, got {np.shape(weights)}.")
        check_number("weights", weights, at_least=0, below=math.inf)
        masses *= per_row(_nan_if_negative(jnp.asarray(weights).astype(dtype)), masses)
    if where is not None:
        where = jnp.asarray(where).astype(bool)
        leading = where.shape + (1,) * (len(shape) - where.ndim)
        if len(leading) > len(shape) or any(a not in (1, b) for a, b in zip(leading, shape)):  # noqa: B905
            raise ValueError(f"where must have shape {shape} or {shape[:1]}, got {where.shape}.")
        masses = jnp.where(where.reshape(leading), masses, 0)
    return masses


def _nan_if_negative(value: Array) -> Array:
    return value * jnp.sqrt(jnp.where(value < 0, -1, 1).astype(value.dtype))


def per_row(values: Array, like: Array) -> Array:
    """Adds trailing axes to `values` so that it broadcasts against `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def normalize(masses: Array) -> Array:
    """Scales the last axis to sum to one, unless it is all zero."""
    total = masses.sum(-1, keepdims=True)
    return masses / jnp.where(total == 0, 1, total)


@jax.jit
def length_and_direction(vectors: Array) -> tuple[Array, Array]:
    """Splits vectors along the last axis, without underflow. Non-finite entries count as zero."""
    vectors = jnp.where(jnp.isfinite(vectors), vectors, 0)
    largest = jnp.abs(vectors).max(-1, keepdims=True)
    scaled = vectors / jnp.where(largest > 0, largest, 1)
    norm = jnp.maximum(jnp.linalg.norm(scaled, axis=-1, keepdims=True), 1)
    return (largest * norm)[..., 0], scaled / norm


def take_rows(tree: PyTree, index: Array | int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


class Batch(NamedTuple):
    """Rows that may move, their labels, and weights that sum to one."""

    x: PyTree
    y: PyTree
    weights: Array

    @property
    def size(self) -> int:
        return len(self.weights)

    @property
    def width(self) -> int:
        """How many numbers make one row of x."""
        return sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(self.x))

    @property
    def dtype(self) -> Any:
        return self.weights.dtype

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
        losses = loss_fn(inputs) if self.y is None else loss_fn(inputs, labels)
        if not hasattr(losses, "shape"):
            raise TypeError(
                f"loss_fn must return one array of losses, got {type(losses).__name__}."
            )
        if np.shape(losses) not in ((total,), (total, 1)):
            causes = {
                (): " Leave out the mean or sum over the batch.",
                (total, total): " A [batch, 1] array was probably broadcast against a [batch] one.",
            }
            raise ValueError(
                f"loss_fn must return one number per row, shape ({total},), but returned shape "
                f"{np.shape(losses)}.{causes.get(np.shape(losses), '')}"
            )
        return jnp.asarray(losses).astype(self.dtype).reshape(self.size, count)


def make_batch(
    x: PyTree, y: PyTree = None, where: ArrayLike | None = None, weights: ArrayLike | None = None
) -> Batch:
    x, y = as_floats(x), as_arrays(y)
    shapes = {
        name + jax.tree_util.keystr(path): leaf.shape
        for name, tree in (("x", x), ("y", y))
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    sizes = {shape[:1] for shape in shapes.values()}
    if not jax.tree.leaves(x) or len(sizes) != 1 or sizes & {(), (0,)}:
        raise ValueError(
            f"Every array in x and y must start with the same, non-empty batch size; got {shapes}."
        )
    masses = as_masses(sizes.pop(), where, weights, jax.tree.leaves(x)[0].dtype)
    if where is not None or weights is not None:
        # A NaN in a row that does not count would still reach the gradient, as 0 × NaN.
        x, y = jax.tree.map(
            lambda leaf: jnp.where(
                per_row(masses == 0, leaf), jnp.nan_to_num(leaf[masses.argmax()])[None], leaf
            ),
            (x, y),
        )
    return Batch(x, y, normalize(masses))
