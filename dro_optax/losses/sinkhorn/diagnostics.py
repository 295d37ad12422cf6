"""The worst-case distribution behind a Sinkhorn risk, and whether to believe it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dro_optax._common.arrays import PyTree
from dro_optax._common.meshes import count_devices
from dro_optax.losses.batch.batch import Batch
from dro_optax.losses.batch.explicit_meshes import on_any_mesh
from dro_optax.losses.batch.inputs import MOST_NUMBERS
from dro_optax.losses.dual import Dual, estimate_at, tilt
from dro_optax.losses.search.perturbed_loss import PerturbedLoss
from dro_optax.losses.sinkhorn.audit import Doubt, audit
from dro_optax.losses.sinkhorn.estimators.estimator import Estimator


class WorstCase(NamedTuple):
    """The result of `worst_case`, for n rows and m samples a row.

    Attributes:
        value: the risk.
        multiplier: λ.
        standard_error: of the value, over random keys.
        reliable: False if the value may be more than a tenth of the premium off. See `cause`.
        samples: like x, with leaves [n, m, ...].
        weights: [n, m], summing to one.
        divergence: from the kernel, in nats. It is radius/ε where λ is solved for.
        effective_sample_size: [n], from 1 to m.
        kernel_mean: the value at radius zero.
        finite: False if the loss outgrows the transport cost.
        doubt: the number of the `Doubt` that makes the value unreliable, or zero.
    """

    value: Array
    multiplier: Array
    standard_error: Array
    reliable: Array
    samples: PyTree
    weights: Array
    divergence: Array
    effective_sample_size: Array
    kernel_mean: Array
    finite: Array
    doubt: Array

    @property
    def cause(self) -> str:
        """Why the value is not reliable and what to try, or "" if it is. Read it outside `jit`."""
        return Doubt(int(self.doubt)).advice

    @on_any_mesh("self")
    def draw(self, key: Array, count: int) -> tuple[PyTree, Array]:
        """`count` points from the worst case, and the row of x (and y) that each came from."""
        picks = jax.random.choice(key, self.weights.size, (count,), p=self.weights.ravel())
        rows, columns = jnp.divmod(picks, self.weights.shape[1])
        return jax.tree.map(lambda leaf: leaf[rows, columns], self.samples), rows


def check_samples_fit(batch: Batch, estimator: Estimator) -> None:
    if batch.size * estimator.num_samples * batch.width > MOST_NUMBERS * count_devices(batch):
        raise ValueError(
            "worst_case returns up to 2**30 numbers a device; use fewer rows or samples, or "
            "sinkhorn_risk for the value alone."
        )


def examine(perturbed: PerturbedLoss, key: Array, dual: Dual, estimator: Estimator) -> WorstCase:
    batch = perturbed.batch
    draws, samples, temperature = estimator.sample(perturbed, key, dual)
    estimate = estimate_at(samples, batch.rows, dual, temperature)
    tilted = tilt(samples, temperature)
    verdict = audit(perturbed, key, dual, estimator, estimate)
    return WorstCase(
        value=estimate.value,
        multiplier=temperature / jnp.asarray(perturbed.kernel.epsilon).astype(batch.dtype),
        standard_error=verdict.standard_error,
        reliable=verdict.doubt == Doubt.NONE.value,
        samples=perturbed.points(draws),
        weights=batch.rows.weights[:, None] * tilted.probabilities,
        divergence=batch.rows.mean(tilted.divergence),
        effective_sample_size=1 / jnp.sum(tilted.probabilities**2, -1),
        kernel_mean=verdict.kernel_mean,
        finite=verdict.finite,
        doubt=verdict.doubt,
    )
