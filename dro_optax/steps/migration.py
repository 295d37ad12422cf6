"""Carries saved optimizer state into the state of today's optimizer."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dro_optax._common.arrays import widen
from dro_optax.steps.engine.state import Statistics

Key = tuple[str, ...]

# Where `drosd` keeps the fields of its two optimizers.
_ROBUST = ("inner_states", "matrix", "inner_state", "0")
_ADAM = ("inner_states", "adam", "inner_state", "0", "0")
_FIELDS = {"gradient_average": _ROBUST, "statistics": _ROBUST, "mu": _ADAM, "nu": _ADAM}
# These describe a reading of the leaves, and a few steps rebuild them.
_REBUILT = {"statistics", "second_moments"}


def migrate_state(saved: Any, fresh: Any, *, adam_betas: tuple[float, float] = (0.9, 0.999)) -> Any:
    """The state `fresh`, filled from a checkpoint of any release or of another layout.

    Counts and moments carry over as they are. A leaf that is now read as other matrices keeps its
    momentum and restarts its running norm. One that has moved between the robust step and AdamW
    takes its momentum along, and Adam's second moment is estimated from that. Whitening and
    injected options that the checkpoint lacks start afresh.

    Args:
        saved: What Orbax restores with no target, or the old state itself.
        fresh: `tx.init(params)`, or any tree that holds it, such as `nnx.state(optimizer)`.
        adam_betas: The decays that `drosd`'s Adam ran with. They matter for leaves that moved.

    Returns:
        A tree with the structure, types and sharding of `fresh`.

    Raises:
        ValueError: If the checkpoint is of another model or optimizer.

    Examples:
        >>> from dro_optax import Layout, drosd
        >>> params = {"a": {"kernel": jnp.eye(2)}, "b": {"kernel": jnp.eye(2)}}
        >>> old, new = drosd(0.02), drosd(0.02, layout=Layout({"b": None}))
        >>> _, saved = old.update(params, old.init(params))
        >>> state = migrate_state(saved, new.init(params))
    """
    old, new = _by_key(saved), _by_key(fresh)
    lost = (key for key in old if key not in new and not _may_be_dropped(key, new))
    if (key := next(lost, None)) is not None:
        raise _mismatch(f"The fresh state has no place for {_name(key)}")

    def carried(key: Key, leaf: Any) -> Any:
        value = old[key] if key in old else _from_other_optimizer(key, old, leaf, adam_betas)
        if value is not None and np.shape(value) == np.shape(leaf):
            return _placed_like(value, leaf)
        if _REBUILT.intersection(key) or (value is None and "hyperparams" in "".join(key)):
            return leaf
        if value is None:
            raise _mismatch(f"The saved state lacks {_name(key)}")
        raise _mismatch(f"{_name(key)} was {np.shape(value)} and is {np.shape(leaf)}")

    return jax.tree.unflatten(jax.tree.structure(fresh), map(carried, new, new.values()))


def _by_key(tree: Any) -> dict[Key, Any]:
    """Orbax gives dicts and lists for all nodes, and a key "value" for each of Flax's boxes."""
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        key = tuple(jax.tree_util.keystr((part,), simple=True) for part in path)
        while key[-1:] == ("value",):
            key = key[:-1]
        leaves[key] = leaf
    return leaves


class _Entry(NamedTuple):
    """A parameter's entry in one field of a `drosd` that lies at `prefix`."""

    prefix: Key
    field: str
    parameter: Key

    @classmethod
    def at(cls, key: Key) -> "_Entry | None":
        for start, (field, place) in itertools.product(range(len(key)), _FIELDS.items()):
            end = start + len(place) + 1
            if key[start:end] == (*place, field):
                return cls(key[:start], field, key[end:])
        return None

    def key_in(self, field: str) -> Key:
        return (*self.prefix, *_FIELDS[field], field, *self.parameter)


def _may_be_dropped(key: Key, new: dict[Key, Any]) -> bool:
    # Bare statistics are the placeholder of a step that had no matrices.
    if key[-1:] == ("statistics",) or "second_moments" in key:
        return True
    if (entry := _Entry.at(key)) is None:
        return False
    return entry.key_in("mu" if _FIELDS[entry.field] == _ROBUST else "statistics") in new


def _from_other_optimizer(
    key: Key, old: dict[Key, Any], leaf: Any, adam_betas: tuple[float, float]
) -> Any:
    """The value for a parameter that has changed optimizers, or None if this is no such entry."""
    if (entry := _Entry.at(key)) is None or entry.field == "statistics":
        return None
    # Adam stores its averages without the debiasing that ours has.
    count = int(np.max(old.get((*entry.prefix, *_ADAM, "count"), 0)))
    first_bias, second_bias = (1 - beta**count for beta in adam_betas)
    if entry.field == "gradient_average":
        mu = old.get(entry.key_in("mu"))
        return None if mu is None else widen(mu) / (first_bias or 1)
    statistics, average = (old.get(entry.key_in(x)) for x in ("statistics", "gradient_average"))
    if statistics is None:
        return None
    if entry.field == "mu":
        return np.zeros(leaf.shape) if average is None else first_bias * widen(average)
    if average is None:  # A nuclear norm bounds the root of the gradient's sum of squares.
        total = np.sum(np.square(Statistics.unpack(statistics).norm))
        return np.full(leaf.shape, second_bias * total / leaf.size)
    # The momentum is taken for an average of noise, so that no step of Adam's is too long.
    squares = jnp.abs(widen(average)) ** 2
    terms = min(count, (1 + adam_betas[0]) / (1 - adam_betas[0]))
    return second_bias * terms * (squares + squares.mean()) / 2


def _placed_like(value: Any, leaf: Any) -> jax.Array:
    dtype = jnp.result_type(leaf) if np.isscalar(leaf) else leaf.dtype
    value = value if isinstance(value, jax.Array) else np.asarray(value)
    value = value if value.dtype == dtype else value.astype(dtype)
    if getattr(leaf, "sharding", None) is not None and getattr(leaf, "committed", True):
        return jax.device_put(value, leaf.sharding)
    # By way of the host, it is tied to no device, and so can meet sharded arrays in one `jit`.
    return jax.device_put(jax.device_get(value))


def _name(key: Key) -> str:
    return repr("/".join(key))


def _mismatch(problem: str) -> ValueError:
    return ValueError(f"{problem}. Both must be states of the same model and optimizer.")
