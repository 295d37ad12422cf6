"""Splits rows into training and held-out parts, and scores a fit on the latter."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dro_optax._common.arrays import PyTree
from dro_optax.losses.batch.batch import LossFn
from dro_optax.losses.batch.inputs import check_count
from dro_optax.solving.inputs import Data, host_random
from dro_optax.solving.objective import Objective
from dro_optax.solving.programs import arithmetic, cast_floats, jit_for_one_use
from dro_optax.solving.task import Fit, Task

Folds = int | Iterable[tuple[Any, Any]] | Any  # or anything with scikit-learn's `split`


class Split(NamedTuple):
    training: Data
    held_out: Data


def _as_rows(rows: Any, data: Data, name: str) -> np.ndarray:
    """Row numbers, from those or from a mask, less the rows of no weight."""
    try:
        rows = np.arange(data.size)[rows if isinstance(rows, slice) else np.asarray(rows)]
    except IndexError as error:
        raise ValueError(f"The {name} rows must be indices into {data.size} rows.") from error
    if rows.ndim != 1 or not data.weights[rows].any():
        raise ValueError(f"The {name} rows must be a list of indices, and some must have weight.")
    return rows[data.weights[rows] > 0]


def _index_pairs(task: Task, folds: Folds) -> list[Any]:
    data = task.data
    if hasattr(folds, "split") and not isinstance(folds, str):
        x, y = jax.tree.leaves(data.x)[0], next(iter(jax.tree.leaves(data.y)), None)
        with warnings.catch_warnings():  # the groups may be meant for the set alone
            warnings.filterwarnings("ignore", "The groups parameter is ignored")
            return list(folds.split(x, y, data.groups))
    if isinstance(folds, Iterable) and not isinstance(folds, str):
        return list(folds)
    counted = np.flatnonzero(data.weights)
    count: Any = folds
    check_count("folds", count, 2, len(counted))
    shuffled = host_random(task.key).permutation(counted)
    parts = [np.sort(shuffled[fold::count]) for fold in range(count)]
    return [(np.setdiff1d(counted, part), part) for part in parts]


class Splits:
    """Training parts are padded to one size, so that all of them share one compilation."""

    def __init__(self, task: Task, folds: Folds) -> None:
        pairs = _index_pairs(task, folds)
        if not pairs or any(not hasattr(pair, "__len__") or len(pair) != 2 for pair in pairs):
            raise ValueError("folds must give at least one pair (training rows, held-out rows).")
        self._data = data = task.data
        self._pairs = [
            (_as_rows(training, data, "training"), _as_rows(held_out, data, "held-out"))
            for training, held_out in pairs
        ]
        self.size = max(len(training) for training, _ in self._pairs)

    def __len__(self) -> int:
        return len(self._pairs)

    def __iter__(self) -> Iterator[Split]:
        return (self[fold] for fold in range(len(self)))

    def __getitem__(self, fold: int) -> Split:
        training, held_out = self._pairs[fold]
        return Split(self._data.take(training, self.size), self._data.take(held_out))


_plain_losses = jit_for_one_use(Objective.losses)


def held_out_score(task: Task, fit: Fit, rows: Data, score: LossFn | None) -> float:
    """The user's score runs uncompiled, so it may be any Python function."""
    with arithmetic(task.dtype):
        params, data = cast_floats((task.shape.unflatten(fit.position), rows), task.dtype)
        if score is None:
            size = 1 << (data.size - 1).bit_length()  # few sizes, and so few compilations
            padded = data.take(np.arange(data.size), size)
            scores = np.asarray(_plain_losses(task.objective, params, padded))[: data.size]
        else:
            scores = np.asarray(_call_score(score, task.objective, *jax.device_put((params, data))))
    if scores.shape not in ((), (rows.size,), (rows.size, 1)):
        raise ValueError(
            f"score must return one number, or one for each of the {rows.size} held-out rows, but "
            f"returned shape {scores.shape}."
        )
    return float(np.average(scores.ravel(), weights=rows.weights) if scores.shape else scores)


def _call_score(score: LossFn, objective: Objective, params: PyTree, data: Data) -> Any:
    x = data.x
    if objective.linear is not None:
        flat = jnp.hstack([leaf.reshape(data.size, -1) for leaf in jax.tree.leaves(x)])
        x = jnp.tensordot(flat, jnp.asarray(objective.linear(params)), 1)
    return score(params, x) if data.y is None else score(params, x, data.y)
