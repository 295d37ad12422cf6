"""The state of `Kronecker`: for each side of a matrix, a Gram matrix and its inverse root.

Both are block diagonal and Hermitian, so they share one table `[blocks, width, width + 1]`. Its
lower triangles hold the Gram matrix, and the upper triangles of its last `width` columns the root.
This layout is part of the checkpoint format.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from dro_optax._common.arrays import safe_divisor, times, working_dtype
from dro_optax.linalg.arrays import adjoint, identity_like, inner, matmul, split_scale
from dro_optax.linalg.block_diagonal import block_gram
from dro_optax.linalg.inverse_root import inverse_root
from dro_optax.linalg.meshes import shared_mesh
from dro_optax.steps.engine.state import State, WhitenedState
from dro_optax.steps.layout.view import View
from dro_optax.steps.whitening import Kronecker

# Besides the damping, each block's eigenvalues gain this share of its Frobenius norm. That keeps
# them above the rounding errors, and within the range of the inverse root.
_FLOOR = 1e-4
# The first gradients change the statistics most, so each of them refreshes every root.
_FIRST_STEPS = 5
_GRADIENTS_PER_REFRESH = 4
# A GPU's fast products need sides that are multiples of this.
_ALIGNMENT = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tables:
    """Those of a batch of matrices. The input side is the rows, unless `is_transposed`."""

    rows: jax.Array
    columns: jax.Array
    is_transposed: bool = field(metadata={"static": True})

    @property
    def input_and_output(self) -> tuple[jax.Array, jax.Array]:
        return (self.columns, self.rows) if self.is_transposed else (self.rows, self.columns)


def fresh_tables(whitening: Kronecker, leaf: ArrayLike, view: View) -> list[jax.Array] | None:
    """The input side's table and then the output side's, for each piece of the leaf."""
    shapes = (shape for piece in view.pieces for shape in _table_shapes(whitening, piece))
    return [_fresh_table(leaf, shape) for shape in shapes] or None


def read_tables(
    whitening: Kronecker | None, pieces: tuple[View, ...], state: State
) -> list[Tables | None]:
    """Each piece's tables, or None where it is not whitened."""
    shapes = [_table_shapes(whitening, piece) for piece in pieces]
    kept = jax.tree.leaves(state.second_moments) if isinstance(state, WhitenedState) else []
    if [table.shape for table in kept] != [shape for pair in shapes for shape in pair]:
        raise ValueError(
            f"This state was not made for whitening={whitening}. "
            "Carry it over with migrate_state(saved, tx.init(params))."
        )
    pairs = zip(kept[::2], kept[1::2], strict=True)

    def next_tables(piece: View) -> Tables:
        inputs, outputs = next(pairs)
        if piece.output < piece.reduction:
            return Tables(outputs, inputs, is_transposed=True)
        return Tables(inputs, outputs, is_transposed=False)

    return [
        next_tables(piece) if pair else None for piece, pair in zip(pieces, shapes, strict=True)
    ]


def _table_shapes(whitening: Kronecker | None, view: View) -> list[tuple[int, ...]]:
    sides = view.fan_in, view.fan_out
    if whitening is None or min(sides) < 2 or 0 in view.stack:
        return []
    widest = min(whitening.block_size, whitening.block_ratio * min(sides))

    def shape(side: int) -> tuple[int, ...]:
        blocks = -(-side // widest)
        width = min(widest, side, _ALIGNMENT * -(-side // (blocks * _ALIGNMENT)))
        return *view.stack, blocks, width, width + 1

    return list(map(shape, sides))


@functools.partial(jax.jit, static_argnums=1, keep_unused=True)
def _fresh_table(leaf: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A Gram matrix of zero and a root that whitens nothing, spread over the leaf's devices."""
    width = shape[-2]
    table = jnp.broadcast_to(jnp.eye(width, width + 1, 1, working_dtype(leaf.dtype)), shape)
    if not (mesh := shared_mesh(leaf)):
        return table
    axes = mesh.explicit_axes or mesh.axis_names
    rows = None if width % math.prod(mesh.shape[axis] for axis in axes) else axes
    place = jax.sharding.reshard if mesh.explicit_axes else lax.with_sharding_constraint
    return place(table, jax.NamedSharding(mesh, PartitionSpec(*[None] * (len(shape) - 2), rows)))


def roots(table: jax.Array) -> jax.Array:
    return jnp.triu(table[..., 1:]) + adjoint(jnp.triu(table[..., 1:], 1))


def observe(
    whitening: Kronecker, tables: Tables, gradient: jax.Array, number: jax.Array, order: int
) -> Tables:
    """The tables after step `number`. They hold inverse roots of this order, two or four."""
    tables, gradient = lax.stop_gradient((tables, gradient))
    is_early = number <= _FIRST_STEPS
    stride = max(1, whitening.every // _GRADIENTS_PER_REFRESH)
    decay = jnp.where(is_early, whitening.decay, whitening.decay**stride)

    def take_in(rows: jax.Array, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = split_scale(gradient.astype(rows.dtype))[1]
        return _take_in(rows, x, decay), _take_in(columns, adjoint(x), decay)

    is_due = is_early | (number % stride == 0)
    with jax.named_scope("take_in"):
        rows, columns = lax.cond(is_due, take_in, lambda *same: same, tables.rows, tables.columns)

    # Each side has half of the period to itself, and spreads its blocks over those steps.
    turns = max(1, whitening.every // 2)
    fan_in, fan_out = gradient.shape[:0:-1] if tables.is_transposed else gradient.shape[1:]

    def refresh(table: jax.Array, is_output: bool) -> jax.Array:
        least = whitening.long_input_damping if fan_in > fan_out and not is_output else 0
        root = functools.partial(_damped_root, damping=max(whitening.damping, least), order=order)
        turn = (number - 1 - is_output * turns) % whitening.every
        return _refresh(table, turn, turns, is_early, root)

    rows, columns = refresh(rows, tables.is_transposed), refresh(columns, not tables.is_transposed)
    return replace(tables, rows=rows, columns=columns)


def _is_lower(table: jax.Array) -> jax.Array:
    return jnp.tri(table.shape[-2], dtype=bool)[None, None]


def _grams(table: jax.Array) -> jax.Array:
    return jnp.tril(table[..., :-1]) + adjoint(jnp.tril(table[..., :-1], -1))


def _trace(blocks: jax.Array) -> jax.Array:
    return jnp.diagonal(blocks, axis1=2, axis2=3).real.sum((1, 2))


def _take_in(table: jax.Array, x: jax.Array, decay: jax.Array) -> jax.Array:
    """Each gradient counts the same whatever its size, so a spike is forgotten like any other."""
    gram = block_gram(x, table.shape[1], table.shape[2])
    size, old = _trace(gram), table[..., :-1]
    new = times(decay, old) + times((1 - decay).astype(size.dtype) / safe_divisor(size), gram)
    # A gradient that is zero or NaN says nothing about the directions.
    is_new = _is_lower(table) & (size > 0)[:, None, None, None]
    return table.at[..., :-1].set(jnp.where(is_new, new, old))


def _refresh(
    table: jax.Array, turn: jax.Array, turns: int, is_early: jax.Array, root: Callable
) -> jax.Array:
    """Recomputes the roots of the group of blocks whose turn it is, or early on of all groups."""
    _, blocks, width, _ = table.shape
    group = -(-blocks // turns)
    groups = -(-blocks // group)

    def refreshed(part: jax.Array, table: jax.Array) -> jax.Array:
        # At a mean eigenvalue of one, roots from different steps fit together.
        grams = times(blocks * width / safe_divisor(_trace(table[..., :-1])), _grams(part))
        new = root(grams.reshape(-1, width, width)).reshape(grams.shape)
        return jnp.triu(jnp.pad(new, [(0, 0)] * 3 + [(1, 0)]), 1) + jnp.tril(part)

    def visit(index: jax.Array, table: jax.Array) -> jax.Array:
        # XLA copies what a branch passes through, so it gets the group and not the whole table.
        part = lax.dynamic_slice_in_dim(table, index * group, group, 1)
        part = lax.cond(is_early | (index == turn), refreshed, lambda same, _: same, part, table)
        return lax.dynamic_update_slice_in_dim(table, part, index * group, 1)

    return lax.fori_loop(0, groups, visit, table)


def _damped_root(grams: jax.Array, damping: float, order: int) -> jax.Array:
    shift = damping + _FLOOR * jnp.sqrt(inner(grams, grams))
    root = inverse_root(grams + times(shift, identity_like(grams)), _FLOOR)
    if order == 2:
        return root
    return matmul(root, inverse_root(root, (_FLOOR / grams.shape[-1]) ** 0.5))
