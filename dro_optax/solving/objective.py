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

from dro_optax._common.arrays import PyTree
from dro_optax._common.checks import check_number
from dro_optax.losses.ambiguity import AmbiguitySet
from dro_optax.losses.batch.batch import Batch, BatchLoss, LossFn, make_batch
from dro_optax.losses.batch.explicit_meshes import on_any_mesh
from dro_optax.losses.batch.inputs import as_floats, join_lists
from dro_optax.losses.kernels.kernel import Kernel
from dro_optax.losses.kernels.separable import Gaussian
from dro_optax.losses.reweighting import kl
from dro_optax.losses.search.gradient_search import critical_temperature, is_finite
from dro_optax.losses.search.perturbed_loss import PerturbedLoss, make_perturbed_loss
from dro_optax.losses.sinkhorn.estimators.estimator import check_estimator
from dro_optax.losses.sinkhorn.estimators.sampling import Estimator
from dro_optax.losses.sinkhorn.risk import Sinkhorn
from dro_optax.losses.wasserstein import risk as wasserstein
from dro_optax.losses.wasserstein.risk import moves_in_box
from dro_optax.solving.balls import KL, Ball, SampleAverage, Wasserstein

# Most problems spend longer compiling than running, and these run no slower at the lower levels.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})
jit_for_one_use = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})

_SCALE_PROBES = 8
_DISTINCT_STARTS = 256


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

    def _model(self, params: PyTree) -> tuple[LossFn, ArrayLike | None]:
        matrix = None if self.linear is None else self.linear(params)
        return functools.partial(self.loss_fn, params), matrix

    def perturbed_loss(self, params: PyTree, batch: Batch, kernel: Kernel) -> PerturbedLoss:
        loss_fn, matrix = self._model(params)
        return make_perturbed_loss(BatchLoss(loss_fn, batch, None, matrix, self.chunk_size), kernel)

    def losses(self, params: PyTree, batch: Batch) -> Array:
        """[rows], on the data as it is."""
        return _plain_losses(*self._model(params), batch)

    def risk(self, params: PyTree, key: Array, data: Data, ball: Ambiguity) -> tuple[Array, Array]:
        """The value and λ."""
        return _risk(*self._model(params), key, data, ball, self.estimator, self.chunk_size)


def _plain_losses(loss_fn: LossFn, matrix: ArrayLike | None, batch: Batch) -> Array:
    inputs = batch.x
    if matrix is not None:
        inputs = jnp.tensordot(batch.flat(), jnp.asarray(matrix).astype(batch.dtype), 1)
    return batch.losses(loss_fn, jax.tree.map(lambda leaf: leaf[:, None], inputs))[:, 0]


@on_any_mesh("data")
def _risk(
    loss_fn: LossFn,
    matrix: ArrayLike | None,
    key: Array,
    data: Data,
    ball: Ambiguity,
    estimator: Estimator,
    chunk_size: int | None,
) -> tuple[Array, Array]:
    batch, (kernel, radius, multiplier) = make_batch(data.x, data.y, weights=data.weights), ball
    if isinstance(kernel, SampleAverage):
        return batch.rows.mean(_plain_losses(loss_fn, matrix, batch)), jnp.array(jnp.inf)
    chosen: AmbiguitySet
    if isinstance(kernel, KL):
        chosen = kl.KL(radius, multiplier)
    elif isinstance(kernel, Wasserstein):
        chosen = wasserstein.Wasserstein(
            kernel.p, radius, multiplier, lower=kernel.lower, upper=kernel.upper
        )
    else:
        chosen = Sinkhorn(kernel, radius, multiplier, estimator)
    value, info = chosen.evaluate(BatchLoss(loss_fn, batch, None, matrix, chunk_size), key)
    return value, info.multiplier


def row_sharding(x: PyTree) -> jax.NamedSharding | None:
    """How the rows of x are split over a mesh, if they are."""
    for leaf in jax.tree.leaves(x):
        sharding = getattr(leaf, "sharding", None)
        if isinstance(sharding, jax.NamedSharding) and len(sharding.spec) and sharding.spec[0]:
            return jax.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec(sharding.spec[0]))
    return None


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
    size = jax.eval_shape(make_batch, x, y, None, _to_host(weights)).rows.weights.shape[0]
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
        before, after = (jax.tree.map(jnp.shape, tree) for tree in (params, projected))
        if before != after:
            raise ValueError(f"project must return params of shape {before}, but gave {after}.")
        return objective.losses(projected, make_batch(data.x, data.y))

    try:
        program = jax.jit(trace).lower(params, jax.tree.map(lambda a: a[:1].repeat(3, 0), data))
    except jax.errors.JAXTypeError as error:
        error.add_note("solve traces loss_fn and project: write them with jax.numpy and jnp.where.")
        raise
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
    noise = _normal((min(batch.size, _DISTINCT_STARTS), batch.width))
    starts = jnp.asarray(noise / np.linalg.norm(noise, axis=1, keepdims=True), batch.dtype)
    direction = starts[jnp.arange(batch.size) % len(starts)]
    critical = critical_temperature(objective.perturbed_loss(params, batch, ball.kernel), direction)
    return is_finite(critical, multiplier * ball.kernel.epsilon, is_solved=ball.multiplier is None)
