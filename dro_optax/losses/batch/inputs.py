"""Checks what users bring (lists, integers, masks, options) and turns it into arrays."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy import sparse

from dro_optax._common.arrays import PyTree
from dro_optax._common.checks import check_number

MAX_SAMPLES = 2**20
_NO_NUMBERS = "OSUMm"  # the kinds of NumPy's objects, strings and times
MOST_NUMBERS = 2**30  # in an array that cannot be taken in chunks


def is_table(node: Any) -> bool:
    """Whether this is a list or tuple of numbers, or of such tables of one length."""
    if type(node) not in (list, tuple):
        return False
    return all(map(np.isscalar, node)) or (
        all(map(is_table, node)) and len({np.shape(row) for row in node}) == 1
    )


def _as_numbers(name: str, values: Any) -> np.ndarray:
    """A frame is taken column by column, since as a whole its mixed types become objects."""
    array = np.asarray(values)
    if array.dtype.kind in _NO_NUMBERS and hasattr(values, "items") and array.ndim == 2:
        return np.stack([_as_numbers(f"Column {k!r}", column) for k, column in values.items()], 1)
    if array.dtype == object:
        array = np.array(array.tolist())
    if array.dtype.kind in _NO_NUMBERS:
        raise TypeError(
            f"{name} has type {getattr(values, 'dtype', array.dtype)}, and holds entries that are "
            "missing or no numbers. Fill or encode them first, say with pandas.get_dummies."
        )
    return array


def join_lists(tree: PyTree) -> PyTree:
    """Makes NumPy arrays of data frames, and of lists of numbers, which JAX takes for pytrees."""

    def convert(node: Any) -> Any:
        if sparse.issparse(node):
            raise TypeError(f"Got a sparse {type(node).__name__}; make it dense with .toarray().")
        if hasattr(node, "to_numpy"):
            return _as_numbers(f"Column {getattr(node, 'name', None)!r}", node)
        return _as_numbers("An array", node) if is_table(node) or type(node) is np.ndarray else node

    return jax.tree.map(convert, tree, is_leaf=is_table)


def as_arrays(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.asarray, join_lists(tree))


def as_floats(tree: PyTree) -> PyTree:
    """Gives all leaves one floating type of 32 bits or more, so that small moves are not lost."""
    tree = as_arrays(tree)
    kinds = {leaf.dtype for leaf in jax.tree.leaves(tree)}
    if any(jnp.issubdtype(kind, jnp.complexfloating) for kind in kinds):
        raise TypeError("Complex values have no order; pass real and imaginary parts separately.")
    if any(jnp.issubdtype(kind, jax.dtypes.prng_key) for kind in kinds):
        raise TypeError("Got a random key where numbers belong; check the order of the arguments.")
    is_wide = any(kind.itemsize == 8 for kind in kinds)
    return jax.tree.map(lambda leaf: leaf.astype(float if is_wide else jnp.float32), tree)


def as_key(key: Array) -> Array:
    """One typed key, from that or from a raw `PRNGKey`."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        return key
    if dtype == np.uint32 and shape in ((2,), (4,)):
        return jax.random.wrap_key_data(key)
    found = type(key).__name__ if dtype is None else f"an array of {dtype} with shape {shape}"
    raise TypeError(
        f"key must be one key such as jax.random.key(0), and comes before x; got {found}."
    )


def check_count(name: str, value: int, least: int, most: int) -> None:
    if not isinstance(value, int | np.integer) or not least <= value <= most:
        raise ValueError(f"{name} must be a static integer from {least} to {most}, got {value!r}.")


def check_chunk_size(chunk_size: int | None) -> None:
    if chunk_size is not None:
        check_count("chunk_size", chunk_size, 1, 2**62)


def check_row_size(count: int, width: int) -> None:
    if count * width > MOST_NUMBERS:
        raise ValueError(
            f"The {count} samples of one row, of {width} numbers each, exceed 2**30 numbers. Use "
            "fewer samples, and average over several keys if the result is too noisy."
        )


def as_scalar(name: str, value: ArrayLike, dtype: Any, **bounds: float) -> Array:
    """Checks an option. A traced negative one cannot raise, so it becomes NaN."""
    check_number(name, value, **bounds)
    if np.shape(value):
        raise ValueError(f"{name} must be one number, got shape {np.shape(value)}; use jax.vmap.")
    scalar = jnp.asarray(value).astype(dtype)
    return _nan_if_negative(scalar) if isinstance(value, jax.core.Tracer) else scalar


def _along_leading_axes(name: str, value: Any, shape: tuple[int, ...], least_rows: int) -> Any:
    """Gives an array for the leading axes of `shape` the trailing axes that it lacks."""
    padded = np.shape(value) + (1,) * (len(shape) - np.ndim(value))
    fits = len(padded) == len(shape) and all(
        a in (1, b) for a, b in zip(padded, shape, strict=True)
    )
    if not fits or padded[0] < least_rows:
        shapes = " or ".join(map(str, dict.fromkeys([shape[:1], shape])))
        raise ValueError(f"{name} must have shape {shapes}, got {np.shape(value)}.")
    return (value if isinstance(value, Array) else np.asarray(value)).reshape(padded)


def as_masses(
    shape: tuple[int, ...], where: ArrayLike | None, weights: ArrayLike | None, dtype: Any
) -> Array:
    """The mass of each entry: its weight, or zero under the mask."""
    masses = jnp.ones(shape, dtype)
    if weights is not None:
        weights = join_lists(weights)
        shaped = _along_leading_axes("weights", weights, shape, shape[0])
        check_number("weights", weights, at_least=0, below=math.inf)
        masses *= _nan_if_negative(jnp.asarray(shaped).astype(dtype))
    if where is not None:
        mask = _along_leading_axes("where", join_lists(where), shape, least_rows=1)
        masses = jnp.where(jnp.asarray(mask).astype(bool), masses, 0)
    return masses


def as_groups(
    shape: tuple[int, ...],
    groups: ArrayLike | None,
    where: ArrayLike | None,
    weights: ArrayLike | None,
) -> Any:
    """Flat ids, and zero for entries that do not count. Unless traced, NumPy's, to be checked."""
    if groups is None:
        return None
    given = [join_lists(each) for each in (groups, where, weights) if each is not None]
    xp: Any = jnp if any(isinstance(each, jax.core.Tracer) for each in given) else np
    ids, *masks = map(xp.asarray, given)
    ids = _along_leading_axes("groups", ids, shape, shape[0])
    ids = ids.astype(xp.int32) if ids.dtype.itemsize < 4 else ids
    for mask in masks:
        ids = xp.where(_along_leading_axes("where", mask, shape, least_rows=1).astype(bool), ids, 0)
    return xp.broadcast_to(ids, shape).ravel()


def _nan_if_negative(value: Array) -> Array:
    return value * jnp.sqrt(jnp.where(value < 0, -1, 1).astype(value.dtype))
