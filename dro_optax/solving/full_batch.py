"""Minimises an objective on fixed samples, for one problem or for many side by side."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np
from jax import Array

from dro_optax._common.arrays import PyTree
from dro_optax.losses.kernels.kernel import Kernel
from dro_optax.losses.sinkhorn.estimators.sampling import ImportanceSampling
from dro_optax.solving.balls import Wasserstein
from dro_optax.solving.lbfgs import Descent, Outcome, Point, Terrain, minimize
from dro_optax.solving.objective import (
    Ambiguity,
    Data,
    Objective,
    gradient_samples,
    jit,
    row_sharding,
)

_SAMPLES_IN_ALL = 2**14


def default_estimator(rows: int) -> ImportanceSampling:
    """Few rows get many samples each, or the fit would follow their noise."""
    return ImportanceSampling(min(max(32, _SAMPLES_IN_ALL // rows), 4096))


def flatten(params: PyTree, leading: tuple[int, ...] = ()) -> np.ndarray:
    leaves = [
        np.asarray(leaf, np.float64).reshape(*leading, -1) for leaf in jax.tree.leaves(params)
    ]
    return np.concatenate(leaves, -1)


def unflatten(like: PyTree, position: np.ndarray) -> PyTree:
    """The inverse of `flatten`. It rounds to the dtypes of `like`, and keeps leading axes."""
    leaves, structure = jax.tree.flatten(like)
    pieces = np.split(position, np.cumsum([leaf.size for leaf in leaves])[:-1], axis=-1)
    with np.errstate(over="ignore"):
        pieces = [
            piece.reshape(position.shape[:-1] + leaf.shape).astype(leaf.dtype)
            for piece, leaf in zip(pieces, leaves, strict=True)
        ]
    return jax.tree.unflatten(structure, pieces)


def value_and_gradient(
    objective: Objective, params: PyTree, key: Array, data: Data, ball: Ambiguity
) -> tuple[tuple[Array, Array], PyTree]:
    return jax.value_and_grad(objective.risk, has_aux=True)(params, key, data, ball)


_compiled_value_and_gradient = jit(value_and_gradient)


def evaluate(
    objective: Objective, params: PyTree, key: Array, data: Data, ball: Ambiguity
) -> tuple[tuple[Array, Array], PyTree]:
    """The value, λ and gradient, with the parameters replicated over the data's mesh, if any."""
    if sharding := row_sharding(data):
        whole = jax.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec())
        params = jax.device_put(params, whole)
    return _compiled_value_and_gradient(objective, params, key, data, ball)


@jit
def _project(objective: Objective, params: PyTree, tangent: PyTree) -> tuple[PyTree, PyTree]:
    assert objective.project is not None
    return jax.jvp(objective.project, (params,), (tangent,))


def _constrain(terrain: Terrain, objective: Objective, like: PyTree) -> Terrain:
    def apply(part: int, position: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return flatten(
            _project(objective, unflatten(like, position), unflatten(like, vector))[part]
        )

    return dataclasses.replace(
        terrain, project=lambda at: apply(0, at, at), tangent=functools.partial(apply, 1)
    )


def start_descent(
    objective: Objective, params: PyTree, sample: Data, ball: Ambiguity, max_steps: int
) -> Descent:
    gradients = gradient_samples(objective, params, sample, ball)
    gradients = flatten(gradients, jax.tree.leaves(gradients)[0].shape[:1])
    spreads = np.sqrt(np.mean(np.nan_to_num(gradients, posinf=0, neginf=0) ** 2, axis=0))
    # Parameters of like units share one scale, since the spreads are only rough.
    typical = np.median(spreads[spreads > 0]) if spreads.any() else 1.0
    octaves = np.log2(np.where(spreads > 0, spreads, typical) / typical)
    scales = 2 ** -(octaves - np.clip(octaves, -1, 1)) / typical

    rounding = 8 * max(np.finfo(leaf.dtype).eps for leaf in jax.tree.leaves(params))
    # Importance samples follow the parameters, which moves the value but not its gradient.
    is_adaptive = isinstance(ball.kernel, Kernel) and isinstance(
        objective.estimator, ImportanceSampling
    )
    noise = 1e-4 if is_adaptive else float(rounding)
    # A solved multiplier can outbid any growth of the cost's order, so the loss's order is higher.
    terrain = Terrain(
        scales, noise, isinstance(ball.kernel, Wasserstein) and ball.multiplier is None
    )
    if objective.project is not None:
        terrain = _constrain(terrain, objective, params)
    return minimize(flatten(params), terrain, max_steps)


def run_descents(
    descents: Iterable[Descent],
    evaluate_all: Callable[[Sequence[int], np.ndarray], Sequence[Point]],
    lanes: int,
) -> list[Outcome]:
    """Keeps up to `lanes` descents going. `evaluate_all` gets their numbers and positions."""
    waiting = enumerate(descents)
    running: dict[int, tuple[Descent, np.ndarray]] = {}
    outcomes: dict[int, Outcome] = {}
    while True:
        while len(running) < lanes and (entry := next(waiting, None)):
            running[entry[0]] = entry[1], next(entry[1])
        if not running:
            return [outcomes[number] for number in sorted(outcomes)]
        numbers = list(running)
        points = evaluate_all(numbers, np.array([running[number][1] for number in numbers]))
        for number, point in zip(numbers, points, strict=False):
            descent = running.pop(number)[0]
            try:
                running[number] = descent, descent.send(point)
            except StopIteration as stop:
                outcomes[number] = stop.value
