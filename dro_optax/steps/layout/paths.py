"""Parameters by path, alike whether or not Flax has boxed them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import DictKey, GetAttrKey, KeyPath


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
    """A key that is a tuple, as `flatten_dict` makes them, counts as its parts."""
    keys = (
        DictKey("/".join(map(str, key.key))) if isinstance(getattr(key, "key", 0), tuple) else key
        for key in path
    )
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")


def flatten_by_path(tree: Any) -> tuple[list[str], list[Any], Any]:
    """The paths, the unboxed arrays, and the structure without its boxes."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=is_box)
    return [path_name(path) for path, _ in pairs], [unbox(leaf) for _, leaf in pairs], structure


class Outline(NamedTuple):
    shapes: tuple[tuple[str, tuple[int, ...] | None], ...]  # By path; None under a mask.
    filtered: tuple[str, ...]  # The paths at which the tree holds None.


def outline(tree: Any) -> Outline:
    def is_absent(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode | None)

    shapes: dict[str, tuple[int, ...] | None] = {}
    filtered = []
    for keys, node in jax.tree.leaves_with_path(tree, lambda x: is_absent(x) or is_box(x)):
        path = path_name(keys)
        if path in shapes:
            raise ValueError(f"Two parameters have the path {path!r}. Rename one of them.")
        if node is None:
            filtered.append(path)
        else:
            shapes[path] = None if is_absent(node) else _parameter_shape(path, unbox(node))
    return Outline(tuple(shapes.items()), tuple(filtered))


def _parameter_shape(path: str, leaf: Any) -> tuple[int, ...]:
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
