"""The conditional value at risk."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from dro_optax._common.checks import check_scalar
from dro_optax.losses.batch.rows import AxisName
from dro_optax.losses.reweighting.base import Reweighted, Reweighting, reduce_losses
from dro_optax.losses.reweighting.entries import Entries
from dro_optax.losses.reweighting.levels import Level, fresh_level, move_level
from dro_optax.losses.reweighting.state import Step
from dro_optax.losses.reweighting.threshold import smallest_tail, split_power_of_two


@dataclasses.dataclass(frozen=True)
class CVaR(Reweighting):
    """The reweightings q of the rows' weights p with q ≤ p/tail. See `cvar_loss`.

    `RiskInfo.multiplier` holds the value at risk, which is the least loss in the tail.

    Args:
        tail: the share of the weight that counts, in (0, 1].
    """

    tail: ArrayLike

    def __post_init__(self) -> None:
        check_scalar("tail", self.tail, above=0, at_most=1)

    def _tail(self, entries: Entries) -> Array:
        tail = jnp.asarray(self.tail).astype(entries.losses.dtype)
        return tail * jnp.where((tail > 0) & (tail <= 1), 1, jnp.nan).astype(tail.dtype)

    @jax.jit
    def reweight(self, entries: Entries) -> Reweighted:
        tail, (scale, losses) = self._tail(entries), split_power_of_two(entries.losses)
        fixed, weights = stop_gradient((losses, entries.weights))

        def mass(mask: Array) -> Array:
            return jnp.where(mask, weights, 0).sum()

        in_tail = smallest_tail(fixed, lambda threshold: mass(fixed > threshold) >= tail)
        edge = fixed.min(where=in_tail, initial=jnp.inf)
        # The losses at the edge share what the worse ones leave of the tail.
        share = stop_gradient(jnp.clip((tail - mass(fixed > edge)) / mass(fixed == edge), 0, 1))
        worst = (
            entries.weights
            * jnp.where(fixed == edge, share, (fixed > edge).astype(tail.dtype))
            / tail
        )
        return Reweighted(scale * (edge + jnp.sum(worst * (losses - edge))), worst, scale * edge)

    def initial_duals(self) -> Level:
        return fresh_level()

    @jax.jit
    def track(self, duals: Level, entries: Entries, step: Step) -> tuple[Array, Level]:
        return track_tail(self._tail(entries), duals, entries, step)


def track_tail(tail: Array, old: Level, entries: Entries, step: Step) -> tuple[Array, Level]:
    """The dual t + E(loss − t)₊/tail, and a step of t towards the value at risk."""
    gaps = entries.losses - old.level
    # Without a ratio of one for ties, equal losses, as from zero weights, would have no gradient.
    is_plain = (gaps == 0) | (old.distance == 0) | (tail == 1)
    ratios = jnp.where(is_plain, 1, (gaps > 0).astype(tail.dtype) / tail)
    excess, mean_ratio = entries.mean(ratios * gaps), entries.mean(ratios)
    gain = step.size / jnp.maximum(step.size * mean_ratio, 1)
    scale = jnp.abs(old.scale + gain * (excess - mean_ratio * old.scale))
    return old.level + excess, move_level(
        old, entries, step, mean_ratio, scale, jnp.ones_like(tail)
    )


def cvar_loss(
    losses: ArrayLike,
    *,
    tail: ArrayLike,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """The mean of the worst `tail` of the losses: min over t of t + mean (losses − t)₊ / tail.

    Args:
        losses: an array of any shape. Each entry is reweighted on its own.
        tail: the share of the weight that counts, in (0, 1]. The entry at its edge counts in part.
        where: like `losses`, or like its leading axes; False for entries to leave out. They may
            hold NaN.
        weights: relative weights of the entries, shaped like `losses` or like its leading axes.
        axis_name: the axis of `shard_map` or `pmap` over which the batch is split.

    Returns:
        The risk, or zero if no entry counts. Its gradient in `losses` is the worst case's weights.

    Examples:
        >>> import dro_optax as dro
        >>> print(dro.cvar_loss([4.0, 1.0, 2.0, 3.0], tail=0.5))
        3.5
    """
    return reduce_losses(CVaR(tail), losses, None, where, weights, axis_name)
