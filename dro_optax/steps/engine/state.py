"""The state of a robust step, which users checkpoint, and the diagnostics read from it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from dro_optax._common.arrays import promoting
from dro_optax.steps.layout.paths import is_box, unbox


class Statistics(NamedTuple):
    """The numbers kept for each matrix.

    A leaf stores them along the last axis of one array, since compile time and dispatch time
    grow with the count of arrays. Their order is part of the checkpoint format.
    """

    norm: jax.Array
    radius: jax.Array
    length: jax.Array
    running_norm: jax.Array
    momentum_error: jax.Array
    norm_ratio: jax.Array

    @classmethod
    def unpack(cls, packed: jax.Array) -> "Statistics":
        return cls(*jnp.unstack(jnp.asarray(packed), axis=-1))

    @classmethod
    @promoting
    def total(cls, leaves: list[jax.Array]) -> "Statistics":
        """The sums over all the matrices of all these packed leaves."""
        return cls.unpack(jnp.vstack([x.reshape(-1, len(cls._fields)) for x in leaves]).sum(0))

    def pack(self) -> jax.Array:
        return jnp.stack(self, axis=-1)


class RobustState(NamedTuple):
    """Field names are distinct from Optax's and from our keywords, for `optax.tree.get`."""

    robust_count: jax.Array
    gradient_average: Any  # None without momentum.
    statistics: Any  # A tree of packed `Statistics`.


class WhitenedState(NamedTuple):
    """A type of its own, since Orbax would not restore plain state into one with more fields."""

    robust_count: jax.Array
    gradient_average: Any
    statistics: Any
    second_moments: Any  # For each leaf, two tables a matrix: the input side's, then the output's.


State = RobustState | WhitenedState


class StepInfo(NamedTuple):
    """Trees like the parameters, with a number per matrix, and None where no robust rule runs.

    A stack of matrices has an array of numbers, and a split leaf one more axis, for its pieces.

    Attributes:
        norm: The norm of the momentum, or of the gradient without one.
        radius: The part of it that was put down to noise.
        length: What multiplied the direction, before any learning rate or shape factor.
    """

    norm: Any
    radius: Any
    length: Any


def step_info(opt_state: Any) -> StepInfo:
    """What the last step measured and chose, from anywhere inside an optimizer's state.

    Args:
        opt_state: The state of `drosd` or of a rule, also inside any of Optax's wrappers.

    Returns:
        Each matrix's norm, radius and length, as trees like the parameters.
    """
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, State))
    trees = [node.statistics for node in nodes if isinstance(node, State)]
    if not trees:
        raise ValueError("opt_state holds no robust step. Pass the state of drosd or a rule.")
    # A step with no matrices holds a bare zero in place of a tree.
    merged = _merge(*(tree for tree in trees if getattr(_bare(tree), "ndim", None) != 0))

    def read(name: str) -> Any:
        return jax.tree.map(lambda packed: packed[..., Statistics._fields.index(name)], merged)

    return StepInfo(*map(read, StepInfo._fields))


def _bare(node: Any) -> Any:
    return unbox(node) if is_box(node) else node


def _merge(*trees: Any) -> Any:
    """One tree from those of a partition's parts, whose masks may hide subtrees at any depth."""
    shown = [_bare(tree) for tree in trees if not isinstance(tree, optax.MaskedNode | None)]
    filled = [tree for tree in shown if jax.tree.leaves(tree)] or shown[:1]
    if not filled:
        return None
    if jax.tree_util.all_leaves(filled[:1]):
        if len(filled) > 1:
            raise ValueError("Two robust steps update one parameter. Pass the state of just one.")
        return filled[0]
    return jax.tree.map(_merge, *filled, is_leaf=lambda node: node is not filled[0])
