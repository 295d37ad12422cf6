"""Parameters by path, alike whether or not Flax has boxed them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey, KeyPath


def is_box(node: Any) -> bool:
    """Whether this is an NNX variable or a linen `Partitioned`: one array, held as `.value`.

    `nnx.Optimizer` passes boxes to `init` and bare arrays to `update`. Taking a box for a leaf
    gives both the same paths, and keeps a matrix's sharding annotation off its statistics.
    """
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    if [path for path, _ in children] != [(GetAttrKey("value"),)]:
        return False
    return jax.tree_util.all_leaves([children[0][1]])


def unbox(leaf: Any) -> Any:
    return jax.tree.leaves(leaf)[0]


def path_name(path: KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def flatten_by_path(tree: Any) -> tuple[list[str], list[Any], Any]:
    """The paths, the unboxed arrays, and the structure without its boxes."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=is_box)
    return [path_name(path) for path, _ in pairs], [unbox(leaf) for _, leaf in pairs], structure


def parameter_shape(path: str, leaf: Any) -> tuple[int, ...]:
    if isinstance(leaf, int | float | complex) and not isinstance(leaf, bool):
        return ()
    if not (hasattr(leaf, "shape") and jnp.issubdtype(leaf.dtype, jnp.number)):
        raise TypeError(
            f"{path!r} is not an array of numbers, but {leaf!r}. Pass the parameters alone, such "
            "as eqx.filter(model, eqx.is_inexact_array) or nnx.state(model, nnx.Param)."
        )
    return tuple(leaf.shape)


def trained_part(params: Any, gradients: Any) -> Any:
    """`params` with None wherever there is no gradient, as for an Equinox model's functions."""
    if params is None:
        return None
    return jax.tree.map(
        lambda gradient, param: None if gradient is None else param,
        gradients,
        params,
        is_leaf=lambda node: node is None,
    )
