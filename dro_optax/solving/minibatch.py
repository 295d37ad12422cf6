"""Minimises an objective on minibatches, with an Optax optimizer."""

import functools
from collections.abc import Callable

import jax
import numpy as np
import optax
from jax import Array

from dro_optax._common.arrays import PyTree, take_rows
from dro_optax.solving.lbfgs import Status
from dro_optax.solving.objective import Ambiguity, Data, Objective

_LEAST_STEPS_PER_ROUND = 100
_PATIENCE = 4
MONITORED_ROWS = 4096


@functools.partial(jax.jit, static_argnames="optimizer")
def _run_round(
    objective: Objective,
    optimizer: optax.GradientTransformation,
    state: tuple[PyTree, PyTree, Array],
    data: Data,
    ball: Ambiguity,
    batches: Array,
) -> tuple[PyTree, PyTree, Array]:
    def step(state: tuple[PyTree, PyTree, Array], rows: Array) -> tuple[PyTree, None]:
        params, optimizer_state, key = state
        key, noise_key = jax.random.split(key)

        def risk(params: PyTree) -> Array:
            return objective.risk(params, noise_key, take_rows(data, rows), ball)[0]

        value, gradient = jax.value_and_grad(risk)(params)
        updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
            gradient, optimizer_state, params, value=value, grad=gradient, value_fn=risk
        )
        params = optax.apply_updates(params, updates)
        params = params if objective.project is None else objective.project(params)
        return (params, optimizer_state, key), None

    return jax.lax.scan(step, state, batches)[0]


evaluate_risk = jax.jit(Objective.risk)


def _has_levelled_off(history: list[float]) -> bool:
    """Whether the last few rounds gained under 0.1% of the value, and of all the gain so far."""
    best, earlier = min(history), min(history[:-_PATIENCE], default=np.inf)
    return earlier - best <= 1e-3 * max(min(abs(best), history[0] - best), 1e-6 * abs(history[0]))


def descend_on_minibatches(
    objective: Objective,
    optimizer: optax.GradientTransformation,
    params: PyTree,
    key: Array,
    data: Data,
    ball: Ambiguity,
    batch_size: int,
    steps: int,
    stops_early: bool,
    show: Callable[[float], None],
) -> tuple[PyTree, list[float], Status]:
    """Works in rounds of whole epochs. The history is the value on fixed rows and samples."""
    per_epoch = data.size // batch_size
    epochs_per_round = -(-_LEAST_STEPS_PER_ROUND // per_epoch)
    shuffler = np.random.default_rng(np.asarray(jax.random.key_data(key)).ravel())
    monitored = jax.device_put(data.sample(MONITORED_ROWS))

    def monitor(params: PyTree) -> float:
        return float(evaluate_risk(objective, params, key, monitored, ball)[0])

    state, history = (params, optimizer.init(params), key), [monitor(params)]
    while steps > 0:
        orders = [shuffler.permutation(data.size) for _ in range(epochs_per_round)]
        batches = np.array(orders)[:, : per_epoch * batch_size].reshape(-1, batch_size)[:steps]
        state = _run_round(objective, optimizer, state, data, ball, batches)
        steps -= len(batches)
        history.append(monitor(state[0]))
        show(history[-1])
        if np.isnan(history[-1]) or (history[-1] == np.inf and history[0] < np.inf):
            return state[0], history, Status.DIVERGED
        if stops_early and _has_levelled_off(history):
            break
    if history[-1] > history[0] + 0.01 * abs(history[0]):
        return state[0], history, Status.WORSE
    return (
        state[0],
        history,
        Status.CONVERGED if _has_levelled_off(history) else Status.OUT_OF_STEPS,
    )
