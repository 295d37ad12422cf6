"""A robust objective of the parameters, and the few programs that are compiled for it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree
from dro_optax.losses.ambiguity import AmbiguitySet, RiskInfo, apply_to_batch
from dro_optax.losses.batch.batch import BatchLoss, LossFn, make_batch
from dro_optax.losses.reweighting.sample_average import SampleAverage
from dro_optax.solving.inputs import Data
from dro_optax.solving.numerics.metric import Sensitivity
from dro_optax.solving.numerics.problem import MOST_DENSE
from dro_optax.solving.programs import TreeShape, bind, fingerprint, jit_for_one_use

_MOST_MEASURED_ROWS = 2**16
_FEW_MEASURED_ROWS, _FEW_BLOCKS = 256, 8  # where the metric is only diagonal


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Objective:
    """The user's model. Equal objectives share their compiled programs."""

    loss_fn: LossFn = dataclasses.field(hash=False)
    linear: Callable[[PyTree], ArrayLike] | None = dataclasses.field(hash=False)
    shape: TreeShape
    chunk_size: int | None
    fingerprint: bytes = b""

    def apply(
        self,
        method: Callable[[Any, BatchLoss, Any], Any],
        params: PyTree,
        key: Array | None,
        data: Data,
        ambiguity: AmbiguitySet,
    ) -> Any:
        """`method(ambiguity, loss, key)`, for the loss of these parameters on these rows."""
        return apply_to_batch(
            method,
            ambiguity,
            functools.partial(self.loss_fn, params),
            key,
            data.x,
            data.y,
            groups=data.groups,
            weights=data.weights,
            linear=None if self.linear is None else self.linear(params),
            chunk_size=self.chunk_size,
        )

    def risk(
        self, params: PyTree, key: Array | None, data: Data, ambiguity: AmbiguitySet
    ) -> tuple[Array, RiskInfo]:
        return self.apply(type(ambiguity).evaluate, params, key, data, ambiguity)

    def losses(self, params: PyTree, data: Data) -> Array:
        """[rows], on the data as it is."""
        data = data._replace(weights=None)
        return self.apply(lambda _, loss, __: loss.at_data(), params, None, data, SampleAverage())

    def with_fingerprint(self, params: PyTree, data: Data) -> "Objective":
        if getattr(self.loss_fn, "closes_over_nothing", False):  # tracing can outlast a small fit
            return self
        digest, _ = fingerprint(self.losses, params, data.take(np.zeros(3, int)))
        return dataclasses.replace(self, fingerprint=digest)


def value_and_gradient(
    objective: Objective, key: Array, data: Data, ambiguity: AmbiguitySet, position: Array
) -> tuple[Array]:
    """One vector, since each result costs a transfer: the value, λ and the gradient."""

    def risk(position: Array) -> tuple[Array, Array]:
        value, info = objective.risk(objective.shape.unflatten(position), key, data, ambiguity)
        return value, info.multiplier

    results, gradient = jax.value_and_grad(risk, has_aux=True)(position)
    return (jnp.concatenate([jnp.array(results, gradient.dtype), gradient]),)


def _block_gradients(
    objective: Objective, blocks: Data, ambiguity: AmbiguitySet, noise: Array, position: Array
) -> tuple[Array, Array]:
    """For each block of rows, the gradient of a sum of their losses, and their absolute sum."""

    def measure(block: Data, noise: Array) -> tuple[Array, Array]:
        # A feature that is nearly constant in the data still varies in the worst case.
        batch = make_batch(block.x, None)
        block = block._replace(x=jax.vmap(ambiguity.perturb)(batch.x, batch.unflatten(noise)))

        def total(position: Array) -> tuple[Array, Array]:
            losses = objective.losses(objective.shape.unflatten(position), block)
            return block.weights @ losses, block.weights**2 @ jnp.abs(losses)

        return jax.grad(total, has_aux=True)(position)

    return jax.vmap(measure)(blocks, noise)


def make_sensitivity(
    objective: Objective, data: Data, ambiguity: AmbiguitySet
) -> Callable[[np.ndarray], Sensitivity]:
    """Many rows are summed in blocks with random signs, which keeps their gradients' covariance."""
    count, random = sum(objective.shape.sizes), np.random.default_rng(0)
    data = data.sample(_MOST_MEASURED_ROWS if count <= MOST_DENSE else _FEW_MEASURED_ROWS)
    blocks = min(data.size, max(512, 3 * count) if count <= MOST_DENSE else _FEW_BLOCKS)
    depth, dtype = -(-data.size // blocks), data.weights.dtype
    data = data.take(random.permutation(data.size), blocks * depth)
    signed = random.choice([-1, 1], data.size) * np.sqrt(data.weights / data.weights.sum())
    data = data._replace(weights=signed.astype(dtype))
    data = jax.tree.map(
        lambda leaf: leaf.reshape(depth, blocks, *leaf.shape[1:]).swapaxes(0, 1), data
    )
    width = sum(leaf[0, 0].size for leaf in jax.tree.leaves(data.x))
    noise = random.standard_normal((blocks, depth, width), dtype)
    measure = bind(_block_gradients, objective, data, ambiguity, noise)

    def sensitivity(position: np.ndarray) -> Sensitivity:
        gradients, sizes = measure(position)
        return Sensitivity(gradients, np.nansum(sizes))

    return sensitivity


@jit_for_one_use
def diagnose(
    objective: Objective,
    params: PyTree,
    key: Array,
    data: Data,
    audited: Data | None,
    ambiguity: AmbiguitySet,
    multiplier: Array,
) -> tuple[Any, Any]:
    """Whether the true risk is finite, and whether the value on the audited rows is close to it."""

    def is_finite(ambiguity: AmbiguitySet, loss: BatchLoss, key: Array) -> Any:
        return ambiguity.is_finite(loss, key, multiplier)

    return (
        objective.apply(is_finite, params, key, data, ambiguity),
        audited is None
        or objective.apply(type(ambiguity).is_reliable, params, key, audited, ambiguity),
    )
