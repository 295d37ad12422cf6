"""Parameters by path, alike whether or not Flax has boxed them."""

from typing import Any

import jax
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
