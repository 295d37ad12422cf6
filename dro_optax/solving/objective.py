"""A robust objective of the parameters, and the few programs that are compiled for it."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dro_optax._checks import check_number
from dro_optax.losses.batch import Batch, LossFn, PyTree, as_floats, join_lists, make_batch
from dro_optax.losses.dual import Atoms, dual_value, find_temperature, make_dual
from dro_optax.losses.estimators import Estimator
from dro_optax.losses.growth import critical_temperature, is_finite
from dro_optax.losses.kernels import Gaussian, Kernel
from dro_optax.losses.landscape import Landscape, make_landscape
from dro_optax.losses.risk import check_estimator
from dro_optax.losses.wasserstein import DEFAULT_ROUNDS, moves_in_box, wasserstein_dual
from dro_optax.solving.balls import KL, Ball, SampleAverage, Wasserstein

# Most problems spend longer compiling than running, and these run no slower at the lower levels.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})
jit_for_one_use = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})

_SCALE_PROBES = 8


class Data(NamedTuple):
    x: PyTree
    y: PyTree
    weights: Any

    @property
    def size(self) -> int:
        return len(self.weights)

    def sample(self, most: int = 256) -> "Data":
        """At most so many rows that count, drawn at random."""
        rows = np.flatnonzero(np.asarray(self.weights))
        if len(rows) > most:
            rows = np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
        return jax.tree.map(lambda leaf: np.asarray(leaf)[rows], self)


class Ambiguity(NamedTuple):
    kernel: Ball
    radius: ArrayLike
    multiplier: ArrayLike | None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Objective:
    """The user's functions. Equal objectives share their compiled programs."""

    loss_fn: LossFn = dataclasses.field(hash=False)
    project: Callable[[PyTree], PyTree] | None = dataclasses.field(hash=False)
    linear: Callable[[PyTree], ArrayLike] | None = dataclasses.field(hash=False)
    estimator: Estimator
    chunk_size: int | None
    fingerprint: bytes = b""  # changes with what the functions close over

    def landscape(self, params: PyTree, batch: Batch, kernel: Kernel) -> Landscape:
        matrix = None if self.linear is None else self.linear(params)
        loss_fn = functools.partial(self.loss_fn, params)
        return make_landscape(loss_fn, batch, kernel, matrix, self.chunk_size)

    def losses(self, params: PyTree, batch: Batch) -> Array:
        """[rows], on the data as it is."""
        inputs = batch.x
        if self.linear is not None:
            inputs = jnp.tensordot(batch.flat(), jnp.asarray(self.linear(params)), 1)
        points = jax.tree.map(lambda leaf: leaf[:, None], inputs)
        return batch.losses(functools.partial(self.loss_fn, params), points)[:, 0]

    def risk(self, params: PyTree, key: Array, data: Data, ball: Ambiguity) -> tuple[Array, Array]:
        """The value and λ."""
        batch, (kernel, radius, multiplier) = make_batch(data.x, data.y, weights=data.weights), ball
        if isinstance(kernel, SampleAverage):
            return jnp.sum(batch.weights * self.losses(params, batch)), jnp.array(jnp.inf)
        if isinstance(kernel, KL):
            atoms = Atoms(self.losses(params, batch)[None], masses=batch.weights[None])
            dual, one = make_dual(1.0, radius, multiplier, batch.dtype), jnp.ones(1, batch.dtype)
            temperature = find_temperature(atoms, one, dual)
            return dual_value(atoms, one, dual.budget, temperature), temperature
        if isinstance(kernel, Wasserstein):
            landscape = self.landscape(params, batch, moves_in_box(kernel.lower, kernel.upper))
            return wasserstein_dual(landscape, kernel.p, radius, multiplier, DEFAULT_ROUNDS)[:2]
        dual = make_dual(kernel.epsilon, radius, multiplier, batch.dtype)
        value, temperature = self.estimator.estimate(
            self.landscape(params, batch, kernel), key, dual
        )
        return value, temperature / jnp.asarray(kernel.epsilon, batch.dtype)


def _to_host(tree: PyTree) -> PyTree:
    return jax.tree.map(np.asarray, join_lists(tree))


def _check_finite(**trees: PyTree) -> None:
    for name, tree in trees.items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            if not np.isfinite(leaf).all():
                index = np.argwhere(~np.isfinite(np.atleast_1d(leaf)))[0].tolist()
                raise ValueError(
                    f"{name}{jax.tree_util.keystr(path)} has NaN or infinity at {index}."
                )


def clean_data(x: PyTree, y: PyTree, weights: ArrayLike | None) -> Data:
    x, y = _to_host(x), _to_host(y)
    size = jax.eval_shape(make_batch, x, y, None, _to_host(weights)).weights.shape[0]
    weights = np.ones(size, np.float32) if weights is None else np.asarray(weights)
    check_number("weights", weights, at_least=0, below=np.inf)
    check_number("the sum of the weights", weights.sum(), above=0)
    _check_finite(x=x, y=y)
    return Data(x, y, weights)


def clean_params(params: PyTree) -> PyTree:
    params = _to_host(params)
    if not jax.tree.leaves(params):
        raise ValueError("params holds no arrays.")
    _check_finite(params=params)

    def to_float(leaf: np.ndarray) -> np.ndarray:
        is_wide = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.itemsize >= 4
        return leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype if is_wide else float))

    return jax.tree.map(to_float, params)


def clean_ambiguity(
    kernel: Ball, radius: ArrayLike, multiplier: ArrayLike | None, x: PyTree
) -> Ambiguity:
    if not isinstance(kernel, Ball):
        raise TypeError(
            "kernel must be such as dro.Gaussian(0.1), dro.SampleAverage(), dro.KL() or "
            f"dro.Wasserstein(2), got {kernel!r}."
        )
    check_number("radius", radius, at_least=0, below=np.inf)
    if isinstance(kernel, SampleAverage) and (np.any(radius) or multiplier is not None):
        raise ValueError("The sample average takes no radius or multiplier.")
    if multiplier is not None:
        check_number("multiplier", multiplier, at_least=0, below=np.inf)
        multiplier = np.asarray(multiplier, float)
    if isinstance(kernel, Kernel | Wasserstein):
        moves = kernel if isinstance(kernel, Kernel) else moves_in_box(kernel.lower, kernel.upper)
        moves.check(as_floats(x))
    return Ambiguity(kernel, np.asarray(radius, float), multiplier)


def with_fingerprint(objective: Objective, params: PyTree, data: Data) -> Objective:
    """Traces the user's functions, so that a changed global never meets a stale compilation."""
    check_estimator(objective.estimator)

    def trace(params: PyTree, data: Data) -> PyTree:
        projected = params if objective.project is None else objective.project(params)
        return objective.losses(projected, make_batch(data.x, data.y))

    program = jax.jit(trace).lower(params, jax.tree.map(lambda leaf: leaf[:1].repeat(3, 0), data))
    return dataclasses.replace(
        objective, fingerprint=hashlib.sha256(program.as_text().encode()).digest()
    )


def _normal(shape: tuple[int, ...]) -> np.ndarray:
    """Fixed noise from the host, which needs no compiling."""
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@jit_for_one_use
def gradient_samples(objective: Objective, params: PyTree, data: Data, ball: Ambiguity) -> PyTree:
    """Random sums of the rows' gradients, whose spread shows each parameter's units."""
    batch = make_batch(data.x, data.y)
    kernel = ball.kernel if isinstance(ball.kernel, Kernel) else Gaussian(1.0)
    noise = jnp.asarray(_normal((batch.size, batch.width)), batch.dtype)
    if not isinstance(ball.kernel, Kernel):
        noise *= (
            jnp.asarray(ball.radius, batch.dtype) if isinstance(ball.kernel, Wasserstein) else 0
        )
    # A feature that is nearly constant in the data still varies under the kernel.
    batch = batch._replace(x=jax.vmap(kernel.perturb)(batch.x, batch.unflatten(noise)))
    pullback = jax.vjp(lambda params: objective.losses(params, batch), params)[1]
    return jax.vmap(pullback)(jnp.asarray(_normal((_SCALE_PROBES, batch.size)), batch.dtype))[0]


@jit_for_one_use
def has_finite_risk(
    objective: Objective, params: PyTree, data: Data, ball: Ambiguity, multiplier: Array
) -> Array:
    """Whether a Sinkhorn risk is finite, at its final λ."""
    assert isinstance(ball.kernel, Kernel)
    batch = make_batch(data.x, data.y)
    noise = _normal((batch.size, batch.width))
    direction = jnp.asarray(noise / np.linalg.norm(noise, axis=1, keepdims=True), batch.dtype)
    critical = critical_temperature(objective.landscape(params, batch, ball.kernel), direction)
    return is_finite(critical, multiplier * ball.kernel.epsilon, is_solved=ball.multiplier is None)
