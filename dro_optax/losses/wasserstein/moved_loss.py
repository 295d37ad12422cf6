"""Each row's loss as a function of its move, in units of each feature's scale and inside a box."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree, per_row, safe_divisor, times
from dro_optax._common.checks import check_number
from dro_optax.losses.batch.batch import Batch, BatchLoss
from dro_optax.losses.batch.features import box, check_inside_box, per_feature
from dro_optax.losses.batch.inputs import join_lists
from dro_optax.losses.batch.loops import map_rows
from dro_optax.losses.batch.rows import Rows
from dro_optax.losses.search.ascent import has_gradient, losses_and_gradients
from dro_optax.losses.wasserstein.norms import GroundNorm
from dro_optax.losses.wasserstein.structure import has_one_score


@dataclasses.dataclass(frozen=True)
class MovedLoss:
    """Moves are [rows, count, width], and take a row x to x + scale·move."""

    loss: BatchLoss
    norm: GroundNorm
    scale: Array  # [1, 1, width]
    bounds: tuple[Array, Array] | None  # the box's corners, shaped like the scale
    is_differentiable: bool
    has_one_score: bool  # and a gradient, along which the worst move then lies
    at_data: Array  # [rows, 1], as a constant
    reach: Array  # [rows, 1]: the longest move that a search may try

    @property
    def rows(self) -> Rows:
        return self.loss.batch.rows

    @property
    def x(self) -> Array:
        """[rows, 1, width]."""
        return self.loss.batch.flat()[:, None]

    def in_box(self, moves: Array) -> Array:
        """The moves, cut off at the box. One that ends on a face follows it in derivatives."""
        return moves if self.bounds is None else _cut(self.x, self.scale, self.bounds, moves)[0]

    def points(self, moves: Array) -> Array:
        """Where the moves end, [rows, count, width]."""
        if self.bounds is None:
            return self.x + self.scale * moves
        return _cut(self.x, self.scale, self.bounds, moves)[1]

    def moves_to(self, points: Array) -> Array:
        return jnp.where(self.scale > 0, points - self.x, 0) / safe_divisor(self.scale)

    def project(self, aims: Array, lengths: Array) -> Array:
        """The moves in the box, and no longer than `lengths` [rows, ...], nearest lengths·aims."""
        shape = jnp.broadcast_shapes(aims.shape, (*lengths.shape, 1))
        aims = jnp.broadcast_to(aims, shape).reshape(shape[0], -1, shape[-1])
        aims, lengths = jnp.where(self.scale > 0, aims, 0), lengths.reshape(shape[0], -1, 1)
        room = None
        if self.bounds is not None:
            below, above = map(self.moves_to, self.bounds)
            room = jnp.maximum(jnp.where(aims > 0, above, -below), 0) / lengths
        return (jnp.sign(aims) * lengths * self.norm.shrink(jnp.abs(aims), room)).reshape(shape)

    def losses(self, moves: Array) -> Array:
        """[rows, count], differentiable."""
        return self.in_chunks(lambda part, moves: part._at(part.points(moves)), moves)

    def gains(self, moves: Array) -> Array:
        """The losses less those at the data, as constants."""
        return stop_gradient(self.losses(moves) - self.at_data)

    def gains_and_gradients(self, moves: Array) -> tuple[Array, Array]:
        """The gradients are those of the loss itself, also where they point out of the box."""
        return self.at_points(self.points(moves))

    def at_points(self, points: Array) -> tuple[Array, Array]:
        """The gains at points [rows, count, width], and their gradients in the move."""

        def evaluate(part: MovedLoss, points: Array) -> tuple[Array, Array]:
            return losses_and_gradients(part._at, self.is_differentiable, points)

        losses, gradients = self.in_chunks(evaluate, points)
        return losses - self.at_data, jnp.where(
            self.scale > 0, stop_gradient(self.scale) * gradients, 0
        )

    def in_chunks(
        self, function: Callable[["MovedLoss", PyTree], PyTree], arrays: PyTree, count: int = 0
    ) -> PyTree:
        """`function(self, arrays)` on a few rows at a time, each of which needs `count` points."""

        def on_chunk(chunk: tuple[Batch, Array, Array, PyTree]) -> PyTree:
            batch, at_data, reach, arrays = chunk
            loss = dataclasses.replace(self.loss, batch=batch, chunk_size=None)
            part = dataclasses.replace(self, loss=loss, at_data=at_data, reach=reach)
            return function(part, arrays)

        batch = self.loss.batch
        return map_rows(
            on_chunk, (batch, self.at_data, self.reach, arrays),
            count=count or arrays.shape[1], width=batch.width, chunk_size=self.loss.chunk_size,
        )  # fmt: skip

    def nan_if_invalid(self, values: Array) -> Array:
        """NaN, in derivatives too, if a traced row is outside the box or a scale is negative."""
        is_invalid = self.scale < 0
        if self.bounds is not None:
            is_outside = (self.x < self.bounds[0]) | (self.x > self.bounds[1])
            is_invalid |= is_outside & per_row(self.rows.weights > 0, is_outside)
        return values * jnp.sqrt(jnp.where(self.rows.any(is_invalid), -1, 1).astype(values.dtype))

    def _at(self, points: Array) -> Array:
        return self.loss.at(self.loss.batch.unflatten(points))


@jax.jit
def _cut(x: Array, scale: Array, bounds: tuple[Array, Array], moves: Array) -> tuple[Array, Array]:
    """Moves and points. A move that reaches a face but for rounding ends exactly on it."""
    face = jnp.where(moves > 0, bounds[1], bounds[0])
    nearly = 1 - 4 * jnp.finfo(x.dtype).eps
    is_cut = jnp.abs(scale * moves) > nearly * jnp.abs(face - x)
    face = jnp.where(is_cut, face, x)  # an infinite bound must stay out of the derivatives
    cut = (face - x) / safe_divisor(scale)
    return jnp.where(is_cut, cut, moves), jnp.where(is_cut, face, x + scale * moves)


def make_moved_loss(
    loss: BatchLoss, norm: GroundNorm, name: str, scale: PyTree, lower: PyTree, upper: PyTree
) -> MovedLoss:
    """`name` is what the user calls the scale."""
    batch, row = loss.batch, loss.batch.blank_row()
    check_inside_box(lower, upper, batch.x)
    low, high = (corner[None, None] for corner in box(lower, upper, row))
    at_data = stop_gradient(loss.at_data())[:, None]
    example = batch.flat()[:, None]

    def at(points: Array) -> Array:
        return dataclasses.replace(loss, chunk_size=None).at(batch.unflatten(points))

    is_differentiable = has_gradient(at, example)
    return MovedLoss(
        loss=loss,
        norm=norm,
        scale=per_feature(name, scale, row)[None, None],
        bounds=None if lower is None and upper is None else (low, high),
        is_differentiable=is_differentiable,
        has_one_score=is_differentiable and has_one_score(at, example),
        at_data=at_data,
        reach=jnp.ones_like(at_data),
    )


def check_scale(name: str, scale: PyTree) -> None:
    for leaf in jax.tree.leaves(join_lists(scale)):
        check_number(name, leaf, at_least=0, below=math.inf)


def move_row(
    row: PyTree, move: PyTree, length: ArrayLike, scale: PyTree, lower: PyTree, upper: PyTree
) -> PyTree:
    """row + length·scale·move, clipped to the box."""
    flat, unflatten = ravel_pytree(row)
    step = times(length, per_feature("scale", scale, row) * ravel_pytree(move)[0])
    return unflatten(jnp.clip(flat + step, *box(lower, upper, row)))
