"""The Wasserstein risks of linear models that are a norm penalty in closed form."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree, safe_divisor
from dro_optax.losses.ambiguity import AmbiguitySet, RiskInfo
from dro_optax.losses.batch.batch import BatchLoss
from dro_optax.losses.batch.features import per_feature
from dro_optax.losses.wasserstein.moved_loss import move_row
from dro_optax.losses.wasserstein.norms import NORMS


@dataclasses.dataclass(frozen=True)
class NormPenalty(AmbiguitySet):
    """An unbounded Wasserstein ball, for a loss that `for_linear_model` has described.

    Let a be the most that a unit move changes a score, or the gap between two scores. With a
    slope, the 1-Wasserstein risk is the mean loss plus radius·slope·a. Without, the
    2-Wasserstein risk of the squared error is (its root mean + radius·a)².
    """

    radius: ArrayLike
    order: float
    scale: PyTree
    slope: ArrayLike | None

    static_fields = ("order",)
    feature_fields = ("scale",)

    def perturb(self, row: PyTree, noise: PyTree) -> PyTree:
        return move_row(row, noise, self.radius, self.scale, None, None)

    def evaluate(self, loss: BatchLoss, key: Array) -> tuple[Array, RiskInfo]:
        assert loss.linear is not None
        scale = per_feature("scale", self.scale, loss.batch.blank_row())
        columns = jnp.reshape(loss.linear, (len(scale), -1)).T * scale[None]
        if len(columns) > 1:
            columns = columns[:, None] - columns[None]
        gain = NORMS[NORMS[self.order].dual_order].length(columns).max()
        losses, radius = loss.at_data(), jnp.asarray(self.radius)
        if self.slope is not None:
            multiplier = gain * self.slope
            losses += radius * multiplier
        else:
            mean = loss.mean(losses)
            root = jnp.where(mean > 0, jnp.sqrt(safe_divisor(mean)), 0)
            multiplier = gain * (gain + root / radius)
            losses += radius * gain * (2 * root + radius * gain)
        return loss.mean(losses), RiskInfo(multiplier, losses, loss.weights)
