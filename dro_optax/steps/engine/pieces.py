"""Cuts fused leaves into their separate matrices, and joins them after the step.

Each function takes or gives one flat list of pieces, in which a leaf that is not split is itself.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from dro_optax.linalg.meshes import keeping_sharding
from dro_optax.steps.engine.batch_step import Matrices
from dro_optax.steps.layout.view import View


def cut_leaves(views: Sequence[View], leaves: list[Matrices]) -> list[Matrices]:
    pieces = []
    for view, leaf in zip(views, leaves, strict=True):
        if not view.split:
            pieces.append(leaf)
            continue
        values, averages = (cut_arrays([view], [x]) for x in (leaf.values, leaf.average))
        pieces += map(
            Matrices, values, averages, jnp.unstack(jnp.asarray(leaf.statistics), axis=-2)
        )
    return pieces


def cut_arrays(views: Sequence[View], arrays: list[Any]) -> list[Any]:
    """Each array ends in its leaf's shape, or is None."""
    return [
        piece
        for view, x in zip(views, arrays, strict=True)
        for piece in (_cut(view, x) if view.split and x is not None else [x] * len(view.pieces))
    ]


def join_leaves(
    views: Sequence[View], pieces: list[Matrices], leaves: list[Matrices]
) -> list[Matrices]:
    """The results are sharded as `leaves` were before the cut."""
    remaining = iter(pieces)
    return [
        _join(view, list(itertools.islice(remaining, len(view.split))), leaf)
        if view.split
        else next(remaining)
        for view, leaf in zip(views, leaves, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=0)
def _cut(view: View, x: jax.Array) -> list[jax.Array]:
    axis = x.ndim - len(view.shape) + view.split_axis
    sharding = jax.typeof(x).sharding
    if sharding.spec[axis] is not None:  # An Explicit mesh axis need not divide the pieces.
        spec = PartitionSpec(*(None if i == axis else s for i, s in enumerate(sharding.spec)))
        x = jax.sharding.reshard(x, jax.NamedSharding(sharding.mesh, spec))
    return jnp.split(x, list(itertools.accumulate(view.split[:-1])), axis)


@functools.partial(jax.jit, static_argnums=0)
def _join(view: View, pieces: list[Matrices], leaf: Matrices) -> Matrices:
    def join(pieces: list[Matrices]) -> Matrices:
        arrays = [(piece.values, piece.average) for piece in pieces]
        values, average = jax.tree.map(lambda *x: jnp.concatenate(x, view.split_axis), *arrays)
        return Matrices(values, average, jnp.stack([piece.statistics for piece in pieces], -2))

    like = leaf if leaf.average is None else leaf._replace(values=leaf.average)
    return keeping_sharding(join, like, pieces)
