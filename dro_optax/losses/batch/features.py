"""Bounds and widths given per feature."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from dro_optax._common.arrays import PyTree
from dro_optax.losses.batch.inputs import is_table, join_lists


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedList:
    """A list or a Series as one array, which can be traced and still be matched to x."""

    values: Any
    labels: tuple[Any, ...] | None = dataclasses.field(default=None, metadata={"static": True})


def is_series(node: Any) -> bool:
    return hasattr(node, "loc") and node.ndim == 1


def _is_packed(node: Any) -> bool:
    return isinstance(node, PackedList)


def pack_lists(value: PyTree) -> PyTree:
    """`join_lists`, without forgetting which arrays were lists, or their labels."""

    def pack(node: Any) -> Any:
        if is_series(node):
            return PackedList(join_lists(node), tuple(node.index))
        return PackedList(join_lists(node)) if is_table(node) else join_lists(node)

    return jax.tree.map(pack, value, is_leaf=is_table)


def per_feature(name: str, value: PyTree, row: PyTree) -> Array:
    """Spreads a number, an array or a pytree of them over the flattened features of a row."""

    def spread(part: Any, subtree: PyTree) -> PyTree:
        values = jnp.asarray(part.values if _is_packed(part) else part)
        is_list = _is_packed(part) and part.labels is None
        if is_list and isinstance(subtree, list | tuple) and values.shape[:1] == (len(subtree),):
            return list(map(spread, map(PackedList, values), subtree))
        return jax.tree.map(lambda x: jnp.broadcast_to(values.astype(x.dtype), x.shape), subtree)

    try:
        return ravel_pytree(jax.tree.map(spread, pack_lists(value), row, is_leaf=_is_packed))[0]
    except ValueError as error:
        shapes = jax.tree.map(jnp.shape, row)
        raise ValueError(f"{name} does not fit a row of x, which has shape {shapes}.") from error


def in_column_order(name: str, value: Any, x: PyTree) -> Any:
    """An option that is labelled by column, in the order of the frame `x`. Others stay as is."""
    if type(value) is type(x) and type(x) in (dict, list, tuple) and len(value) == len(x):
        keys = value.keys() & x.keys() if isinstance(x, dict) else range(len(x))
        parts = {key: in_column_order(name, value[key], x[key]) for key in keys}
        if all(part is value[key] for key, part in parts.items()):
            return value
        return value | parts if isinstance(x, dict) else type(x)(parts.values())
    is_labelled = isinstance(value, dict) or hasattr(value, "loc")
    labels = list(value.keys()) if is_labelled else list(getattr(value, "labels", None) or ())
    if not labels or not (isinstance(x, dict) or hasattr(x, "columns")):
        return value
    columns = sorted(x) if isinstance(x, dict) else list(x.columns)
    if unmatched := set(columns) ^ set(labels):
        # The default index of pandas names nothing, and a dict of arrays may hold any features.
        if labels == list(range(len(labels))) or isinstance(x, dict):
            return value
        raise ValueError(f"{name} and the columns of x differ in {sorted(unmatched, key=str)}.")
    if hasattr(value, "columns"):
        return value.loc[columns, columns]
    named = dict(value) if is_labelled else dict(zip(labels, value.values, strict=True))
    if isinstance(x, dict):
        return named
    entries = [named[column] for column in columns]
    return entries if is_table(entries) else jnp.array(entries)


def box(lower: PyTree, upper: PyTree, row: PyTree) -> tuple[Array, Array]:
    """Flat bounds for a row, where None means no bound."""
    return (
        per_feature("lower", -jnp.inf if lower is None else lower, row),
        per_feature("upper", jnp.inf if upper is None else upper, row),
    )


def check_inside_box(lower: PyTree, upper: PyTree, x: PyTree) -> None:
    def is_outside(row: PyTree) -> Array:
        low, high = box(lower, upper, row)
        flat = ravel_pytree(row)[0]
        return jnp.any((flat < low) | (flat > high))

    if lower is not None or upper is not None:
        outside = jax.vmap(is_outside)(x)
        if not isinstance(outside, jax.core.Tracer) and outside.any():
            raise ValueError(f"Row {outside.argmax()} of x lies outside [lower, upper].")
