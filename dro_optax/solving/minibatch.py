"""Minimises an objective on minibatches, with an Optax optimizer."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from dro_optax._common.arrays import PyTree
from dro_optax.losses.ambiguity import AmbiguitySet
from dro_optax.losses.batch.batch import BatchLoss
from dro_optax.solving.inputs import Data, draw_by_weight, host_random
from dro_optax.solving.objective import Objective
from dro_optax.solving.programs import UserFunction
from dro_optax.solving.status import Status

MONITORED_ROWS = 4096
_LEAST_STEPS_PER_ROUND = 100
_MAX_EPOCHS, _MAX_STEPS = 100, 20_000  # whichever is more
_PATIENCE = 4
_EXTRA_TIME = 4  # how many times as long a run may go on that has levelled off too high


class Training(NamedTuple):
    optimizer: optax.GradientTransformation
    batch_size: int
    steps: int | None


class _State(NamedTuple):
    params: PyTree
    optimizer: PyTree
    duals: PyTree
    key: Array


@functools.partial(jax.jit, static_argnames="optimizer")
def _run_round(
    objective: Objective,
    project: UserFunction | None,
    optimizer: optax.GradientTransformation,
    state: _State,
    data: Data,
    ambiguity: AmbiguitySet,
    batches: Array,
) -> _State:
    def step(state: _State, rows: Array) -> tuple[_State, None]:
        key, noise_key = jax.random.split(state.key)
        is_whole = len(rows) == data.size
        # Rows are drawn by their weights, so within a minibatch they count alike.
        batch = data if is_whole else jax.tree.map(lambda a: a[rows], data._replace(weights=None))

        def evaluate(ambiguity: AmbiguitySet, loss: BatchLoss, key: Array) -> tuple[Array, Any]:
            if is_whole:
                return ambiguity.evaluate(loss, key)[0], state.duals
            return ambiguity.evaluate_online(state.duals, loss, key)

        def risk(params: PyTree) -> tuple[Array, Any]:
            return objective.apply(evaluate, params, noise_key, batch, ambiguity)

        (value, duals), gradient = jax.value_and_grad(risk, has_aux=True)(state.params)
        updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
            gradient,
            state.optimizer,
            state.params,
            value=value,
            grad=gradient,
            value_fn=lambda params: risk(params)[0],
        )
        params = optax.apply_updates(state.params, updates)
        params = params if project is None else project.function(params)
        return _State(params, optimizer_state, duals, key), None

    return jax.lax.scan(step, state, batches)[0]


@jax.jit
def evaluate_risk(
    objective: Objective, params: PyTree, key: Array, data: Data, ambiguity: AmbiguitySet
) -> Array:
    """The value and λ."""
    with jax.default_matmul_precision("highest"):
        value, info = objective.risk(params, key, data, ambiguity)
    return jnp.array([value, info.multiplier], value.dtype)


def train(
    objective: Objective,
    project: UserFunction | None,
    training: Training,
    params: PyTree,
    key: Array,
    data: Data,
    ambiguity: AmbiguitySet,
) -> Iterator[PyTree]:
    """Yields the parameters after each round of whole epochs, until the steps run out."""
    batch_size = min(training.batch_size, data.size)
    per_epoch = data.size // batch_size
    epochs_per_round = -(-_LEAST_STEPS_PER_ROUND // per_epoch)
    steps = training.steps or max(_MAX_STEPS, _MAX_EPOCHS * per_epoch)
    random, on_device = host_random(key), jax.device_put(data)
    state = _State(params, training.optimizer.init(params), ambiguity.initial_state(), key)
    while steps > 0:
        epochs = [
            draw_by_weight(random, data.weights, per_epoch * batch_size)
            for _ in range(epochs_per_round)
        ]
        batches = np.reshape(epochs, (-1, batch_size))[:steps]
        state = _run_round(
            objective, project, training.optimizer, state, on_device, ambiguity, batches
        )
        steps -= len(batches)
        yield state.params


def _has_levelled_off(history: list[float]) -> bool:
    """Whether the last few rounds gained under 0.1% of the value, and of all the gain so far."""
    best, earlier = min(history), min(history[:-_PATIENCE], default=np.inf)
    return earlier - best <= 1e-3 * max(min(abs(best), history[0] - best), 1e-6 * abs(history[0]))


def follow(
    rounds: Iterator[PyTree],
    start: PyTree,
    monitor: Callable[[PyTree], float],
    is_near_optimal: Callable[[PyTree], bool] | None,
    stops_early: bool,
) -> tuple[PyTree, list[float], Status]:
    """Runs rounds until the monitored value levels off, at a point that passes the check if any."""
    history, last_round = [monitor(start)], np.inf
    for params in rounds:
        history.append(monitor(params))
        if np.isnan(history[-1]) or (history[-1] == np.inf and history[0] < np.inf):
            return params, history, Status.DIVERGED
        # A value that has not yet moved says only that the learning rate is still zero.
        has_begun = not np.allclose(history, history[0], rtol=1e-6, atol=0)
        if stops_early and has_begun and _has_levelled_off(history):
            last_round = min(last_round, _EXTRA_TIME * len(history))
            if len(history) >= last_round or not is_near_optimal or is_near_optimal(params):
                break
    if history[-1] > history[0] + 0.01 * abs(history[0]):
        return params, history, Status.WORSE
    if not _has_levelled_off(history) or not (has_begun or is_near_optimal):
        return params, history, Status.OUT_OF_STEPS
    is_optimal = not is_near_optimal or is_near_optimal(params)
    return params, history, Status.CONVERGED if is_optimal else Status.LEVELLED_OFF
