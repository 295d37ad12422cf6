"""Shrinks the search for a loss of x @ linear to the few directions that change its scores."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from dro_optax._common.arrays import safe_divisor
from dro_optax.losses.wasserstein.moved_loss import MovedLoss
from dro_optax.losses.wasserstein.norms import NORMS


def on_the_scores(moved: MovedLoss) -> MovedLoss:
    """A problem with the same risk in fewer dimensions, if there is one. A box rules that out."""
    loss = moved.loss
    if loss.linear is None or moved.bounds is not None:
        return moved
    matrix = jnp.asarray(loss.linear)
    columns = matrix.reshape(len(matrix), -1)
    if columns.shape[1] == 1:
        return _on_one_score(moved, matrix)
    if moved.norm.order == 2 and 2 * columns.shape[1] < len(columns):
        return _in_column_space(moved, columns, matrix.shape[1:])
    return moved


def _on_one_score(moved: MovedLoss, column: Array) -> MovedLoss:
    batch = moved.loss.batch
    scores = jnp.tensordot(batch.flat(), column, 1, precision="highest")
    scale = NORMS[moved.norm.dual_order].length(moved.scale * column.ravel()[None, None])[..., None]
    loss = dataclasses.replace(moved.loss, batch=batch._replace(x=scores), linear=None)
    # In one dimension all norms agree, and this one is the quickest.
    return dataclasses.replace(
        moved, loss=loss, norm=NORMS[math.inf], scale=moved.nan_if_invalid(scale)
    )


def _in_column_space(moved: MovedLoss, columns: Array, shape: tuple[int, ...]) -> MovedLoss:
    """A row becomes its coordinates in that space, and a frozen remainder of its scores."""
    batch, scale, count = moved.loss.batch, moved.scale[0], columns.shape[1]
    scaled = scale.T * columns
    # Derivatives hold the moves fixed, and so their basis too.
    basis = jnp.linalg.qr(stop_gradient(scaled))[0]
    square = _product(basis.T, scaled)
    x = batch.flat()
    centred = jnp.where(scale > 0, x - batch.rows.mean(x)[None], 0) / safe_divisor(scale)
    coordinates = stop_gradient(_product(centred, basis))
    x = jnp.hstack([coordinates, _product(x, columns) - _product(coordinates, square)])
    linear = jnp.vstack([square, jnp.eye(count, dtype=x.dtype)]).reshape(2 * count, *shape)
    is_free = (jnp.arange(2 * count) < count).astype(x.dtype)[None, None]
    loss = dataclasses.replace(moved.loss, batch=batch._replace(x=x), linear=linear)
    at_data = stop_gradient(loss.at_data())[:, None]  # with this form's rounding
    return dataclasses.replace(
        moved, loss=loss, scale=moved.nan_if_invalid(is_free), at_data=at_data
    )


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")
