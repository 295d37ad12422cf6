"""Bounds and widths given per feature."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from dro_optax._common.arrays import PyTree
from dro_optax.losses.batch.inputs import is_table, join_lists


class PackedList(NamedTuple):
    """A list of numbers as one array. It may stand for the features, or for the parts of a row."""

    values: Any


def _is_packed(node: Any) -> bool:
    return isinstance(node, PackedList)


def pack_lists(value: PyTree) -> PyTree:
    """`join_lists`, without forgetting which arrays were lists."""

    def pack(node: Any) -> Any:
        return PackedList(join_lists(node)) if is_table(node) else join_lists(node)

    return jax.tree.map(pack, value, is_leaf=is_table)


def per_feature(name: str, value: PyTree, row: PyTree) -> Array:
    """Spreads a number, an array or a pytree of them over the flattened features of a row."""

    def spread(part: Any, subtree: PyTree) -> PyTree:
        values = jnp.asarray(part.values if _is_packed(part) else part)
        if (
            _is_packed(part)
            and isinstance(subtree, list | tuple)
            and values.shape[:1] == (len(subtree),)
        ):
            return [
                spread(PackedList(each), child) for each, child in zip(values, subtree, strict=True)
            ]
        return jax.tree.map(lambda x: jnp.broadcast_to(values.astype(x.dtype), x.shape), subtree)

    try:
        return ravel_pytree(jax.tree.map(spread, pack_lists(value), row, is_leaf=_is_packed))[0]
    except ValueError as error:
        shapes = jax.tree.map(jnp.shape, row)
        raise ValueError(f"{name} does not fit a row of x, which has shape {shapes}.") from error


def in_column_order(name: str, value: Any, x: PyTree) -> Any:
    """An option that is labelled by column, in the order of the frame `x`. Others stay as is."""
    is_series = hasattr(value, "loc") and value.ndim == 1
    if isinstance(x, dict) and is_series and set(value.index) == set(x):
        return dict(value)
    if type(value) is type(x) and type(x) in (dict, list, tuple) and len(value) == len(x):
        keys = value.keys() & x.keys() if isinstance(x, dict) else range(len(x))
        parts = {key: in_column_order(name, value[key], x[key]) for key in keys}
        if any(part is not value[key] for key, part in parts.items()):
            return value | parts if isinstance(x, dict) else type(x)(parts.values())
    if not hasattr(x, "columns") or not (isinstance(value, dict) or hasattr(value, "loc")):
        return value
    columns, labels = list(x.columns), list(value.keys())
    if unmatched := set(columns) ^ set(labels):
        if labels == list(range(len(labels))):  # pandas' default index names nothing
            return value
        raise ValueError(f"{name} and the columns of x differ in {sorted(unmatched, key=str)}.")
    if isinstance(value, dict):
        entries = [value[column] for column in columns]
        return entries if is_table(entries) else jnp.array(entries)
    return value.loc[columns] if is_series else value.loc[columns, columns]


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
