"""The state of a robust step, which users checkpoint, and the diagnostics read from it."""

from typing import Any, NamedTuple

import jax
import optax

from dro_optax.steps.paths import is_box, unbox


class Statistics(NamedTuple):
    """One leaf's numbers, with an entry for each of its matrices."""

    last_norm: jax.Array
    last_radius: jax.Array
    last_length: jax.Array
    running_norm: jax.Array
    momentum_error: jax.Array
    norm_ratio: jax.Array


class RobustState(NamedTuple):
    """Field names are distinct from Optax's and from our keywords, for `optax.tree.get`."""

    robust_count: jax.Array
    gradient_average: Any  # None without momentum.
    statistics: Any


class StepInfo(NamedTuple):
    """Trees like the parameters, with a number per matrix, and None where no robust rule runs.

    Attributes:
        norm: The norm of the momentum, or of the gradient without one.
        radius: The part of it that was put down to noise.
        length: What multiplied the direction, before any learning rate or shape factor.
    """

    norm: Any
    radius: Any
    length: Any


def step_info(opt_state: Any) -> StepInfo:
    """What the last step measured and chose, from anywhere inside an optimizer's state."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, RobustState))
    trees = [node.statistics for node in nodes if isinstance(node, RobustState)]
    if not trees:
        raise ValueError("opt_state holds no robust step. Pass the state of drosd or a rule.")

    def is_entry(node: Any) -> bool:
        return isinstance(node, Statistics | optax.MaskedNode)

    def choose(*entries: Any) -> Any:
        found = [entry for entry in entries if isinstance(entry, Statistics)]
        if len(found) > 1:
            raise ValueError("Two robust steps update one parameter. Pass the state of just one.")
        return found[0] if found else None

    merged = jax.tree.map(unbox, jax.tree.map(choose, *trees, is_leaf=is_entry), is_leaf=is_box)
    return StepInfo(
        jax.tree.map(lambda entry: entry.last_norm, merged, is_leaf=is_entry),
        jax.tree.map(lambda entry: entry.last_radius, merged, is_leaf=is_entry),
        jax.tree.map(lambda entry: entry.last_length, merged, is_leaf=is_entry),
    )
