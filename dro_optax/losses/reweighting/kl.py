"""The Kullback-Leibler ball."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dro_optax.losses.ambiguity import check_size
from dro_optax.losses.batch.rows import AxisName, Rows
from dro_optax.losses.dual import (
    WeightedSamples,
    estimate_at,
    find_temperature,
    make_dual,
    no_lower_than,
    tilt,
)
from dro_optax.losses.reweighting.base import Reweighted, Reweighting, reduce_losses
from dro_optax.losses.reweighting.entries import Entries
from dro_optax.losses.reweighting.levels import Level, fresh_level, track_divergence
from dro_optax.losses.reweighting.state import Step


@dataclasses.dataclass(frozen=True)
class KL(Reweighting):
    """The reweightings q of the rows' weights p with Σ q·log(q/p) ≤ radius. See `kl_loss`.

    Args:
        radius: in nats.
        multiplier: λ. None solves for it; a number fixes it; a traced parameter learns it.
    """

    radius: ArrayLike | None = None
    multiplier: ArrayLike | None = None

    def __post_init__(self) -> None:
        check_size("KL(", self.radius, self.multiplier)

    @jax.jit
    def reweight(self, entries: Entries) -> Reweighted:
        # This is the entropic dual of one row, whose kernel is the data.
        dual = make_dual(1.0, self.radius, self.multiplier, entries.losses.dtype)
        samples = WeightedSamples(entries.losses[None], masses=entries.weights[None])
        row = Rows(jnp.ones(1, entries.losses.dtype))
        value, _, multiplier = estimate_at(samples, row, dual, find_temperature(samples, row, dual))
        value = no_lower_than(entries.mean(entries.losses), value)
        return Reweighted(value, tilt(samples, multiplier).probabilities[0], multiplier)

    def initial_duals(self) -> Level:
        return fresh_level()

    @jax.jit
    def track(self, duals: Level, entries: Entries, step: Step) -> tuple[Array, Level]:
        # No loss can outweigh all those remembered, so past that ratio the curve goes straight.
        highest = jnp.log1p(step.memory)

        def conjugate(scores: Array) -> tuple[Array, Array]:
            capped = jnp.where(scores < highest, scores, highest)
            return jnp.expm1(capped) + jnp.exp(highest) * (scores - capped), jnp.exp(capped)

        dual = make_dual(1.0, self.radius, self.multiplier, entries.losses.dtype)
        return track_divergence(conjugate, dual, duals, entries, step)


def kl_loss(
    losses: ArrayLike,
    *,
    radius: ArrayLike | None = None,
    multiplier: ArrayLike | None = None,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """The largest mean of `losses` over reweightings within `radius` nats of the data.

    It equals λ·radius + λ·log mean exp(losses/λ) at the best λ.

    Args:
        losses: an array of any shape. Each entry is reweighted on its own.
        radius: in nats. From the log of the number of entries on, the result is their maximum.
        multiplier: λ. None solves for it; a number fixes it; a traced parameter learns it.
        where: like `losses`, or like its leading axes; False for entries to leave out. They may
            hold NaN.
        weights: relative weights of the entries, shaped like `losses` or like its leading axes.
        axis_name: the axis of `shard_map` or `pmap` over which the batch is split.

    Returns:
        The risk, or zero if no entry counts. Its gradient in `losses` is the worst case's weights.

    Examples:
        >>> import dro_optax as dro
        >>> print(f"{dro.kl_loss([0.0, 1.0], radius=0.1):.4f}")
        0.7198
    """
    return reduce_losses(KL(radius, multiplier), losses, None, where, weights, axis_name)
