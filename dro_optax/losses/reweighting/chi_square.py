"""The chi-square ball."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from dro_optax._common.arrays import safe_divisor
from dro_optax.losses.ambiguity import check_size
from dro_optax.losses.batch.rows import AxisName
from dro_optax.losses.dual import budget_price, make_dual
from dro_optax.losses.reweighting.base import Reweighted, Reweighting, reduce_losses
from dro_optax.losses.reweighting.entries import Entries
from dro_optax.losses.reweighting.levels import Level, fresh_level, track_divergence
from dro_optax.losses.reweighting.state import Step
from dro_optax.losses.reweighting.threshold import smallest_tail, split_power_of_two


def _conjugate(scores: Array) -> tuple[Array, Array]:
    """Of ½(ratio − 1)² on ratios from zero up, and its slope."""
    clipped = jnp.where(scores > -1, scores, -1)
    return clipped + clipped**2 / 2, 1 + clipped


@dataclasses.dataclass(frozen=True)
class ChiSquare(Reweighting):
    """The reweightings q of the rows' weights p with ½·Σ p·(q/p − 1)² ≤ radius.

    See `chi_square_loss`.

    Args:
        radius: half the variance that the ratio q/p may have.
        multiplier: λ. None solves for it; a number fixes it; a traced parameter learns it.
    """

    radius: ArrayLike | None = None
    multiplier: ArrayLike | None = None

    def __post_init__(self) -> None:
        check_size("ChiSquare(", self.radius, self.multiplier)

    @jax.jit
    def reweight(self, entries: Entries) -> Reweighted:
        radius, multiplier = make_dual(1.0, self.radius, self.multiplier, entries.losses.dtype)
        scale, losses = split_power_of_two(entries.losses)
        fixed = stop_gradient(losses)

        def is_enough(threshold: Array) -> Array:
            excess = jnp.maximum(fixed - threshold, 0)
            if multiplier is not None:
                return scale * entries.mean(excess) > multiplier
            return (1 + 2 * radius) * entries.mean(excess) ** 2 > entries.mean(excess**2)

        # The worst case is linear in the loss on these entries, and zero on the others.
        is_kept = smallest_tail(fixed, is_enough)
        kept = jnp.where(is_kept, entries.weights, 0)
        mass, dropped = kept.sum(), jnp.sum(entries.weights - kept)
        mean = jnp.sum(kept * (losses - fixed.max())) / mass
        centred = losses - fixed.max() - mean
        squares = jnp.sum(kept * centred**2)
        spare = radius - dropped / (2 * mass)  # of the radius, once the others are dropped
        if multiplier is None:
            is_tilted = (spare > 0) & (squares > 0)
            slope = jnp.sqrt(jnp.where(is_tilted, 2 * spare, 1) / jnp.where(is_tilted, squares, 1))
            multiplier = jnp.where(
                is_tilted, scale / slope, jnp.where(radius == 0, jnp.inf, 0).astype(scale.dtype)
            )
            slope = jnp.where(is_tilted, slope, 0 * radius)
            premium = scale * slope * squares
        else:
            slope = jnp.where(squares > 0, scale, 0) / safe_divisor(multiplier)
            premium = scale * slope * squares / 2 + budget_price(spare, multiplier)
        worst = kept * jnp.maximum(1 / mass + slope * centred, 0)
        return Reweighted(scale * (fixed.max() + mean) + premium, worst, multiplier)

    def initial_duals(self) -> Level:
        return fresh_level()

    @jax.jit
    def track(self, duals: Level, entries: Entries, step: Step) -> tuple[Array, Level]:
        dual = make_dual(1.0, self.radius, self.multiplier, entries.losses.dtype)
        return track_divergence(_conjugate, dual, duals, entries, step)


def chi_square_loss(
    losses: ArrayLike,
    *,
    radius: ArrayLike | None = None,
    multiplier: ArrayLike | None = None,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """The largest mean of `losses` over reweightings q with ½·Σ p·(q/p − 1)² ≤ radius.

    Here p is the entries' weights. While no q is zero, that is mean + √(2·radius·variance).

    Args:
        losses: an array of any shape. Each entry is reweighted on its own.
        radius: half the variance that the ratio q/p may have.
        multiplier: λ. None solves for it; a number fixes it; a traced parameter learns it.
        where: like `losses`, or like its leading axes; False for entries to leave out. They may
            hold NaN.
        weights: relative weights of the entries, shaped like `losses` or like its leading axes.
        axis_name: the axis of `shard_map` or `pmap` over which the batch is split.

    Returns:
        The risk, or zero if no entry counts. Its gradient in `losses` is the worst case's weights.

    Examples:
        >>> import dro_optax as dro
        >>> print(f"{dro.chi_square_loss([0.0, 2.0], radius=0.125):.2f}")
        1.50
    """
    return reduce_losses(ChiSquare(radius, multiplier), losses, None, where, weights, axis_name)
