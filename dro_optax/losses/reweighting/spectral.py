"""Spectral risks, which weight each loss by its rank."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from dro_optax.losses.ambiguity import no_multiplier
from dro_optax.losses.batch.rows import AxisName
from dro_optax.losses.reweighting.base import Reweighted, Reweighting, reduce_losses
from dro_optax.losses.reweighting.cvar import track_tail
from dro_optax.losses.reweighting.entries import Entries
from dro_optax.losses.reweighting.levels import Level, fresh_level
from dro_optax.losses.reweighting.state import Step

Distortion = Callable[[Array], Array]

_CHECKED_LEVELS = np.linspace(0, 1, 257, dtype=np.float32)
_ROUNDING = 1e-5  # what a distortion may be off by, in float32
# The online form mixes the CVaRs of these tails, which lie closest where a distortion bends most.
_TAILS = np.linspace(1, 0, 33) ** 2


def _faults(distortion: Distortion) -> dict[str, Array]:
    values = jax.vmap(distortion)(jnp.asarray(_CHECKED_LEVELS))
    # Over a wide span too, since between neighbours a gentle bend is lost in rounding.
    bends = jnp.hstack([jnp.diff(values[::span], 2) for span in (1, 16, 128)])
    return {
        "run from (0, 0) to (1, 1)": ~(
            jnp.maximum(abs(values[0]), abs(values[-1] - 1)) < _ROUNDING
        ),
        "be convex": ~(bends.min() > -_ROUNDING),
        "never fall": jnp.diff(values).min() < -_ROUNDING,
    }


@jax.jit
def _rank(entries: Entries) -> tuple[Array, Array, Array, Array, Array]:
    """The order, the sorted losses, the weight up to each, and that before and after its ties."""
    places = jnp.arange(len(entries.losses))
    losses, order = lax.sort((stop_gradient(entries.losses), places), num_keys=1, is_stable=False)
    totals = jnp.cumsum(entries.weights[order])
    totals = jnp.minimum(totals / totals[-1], 1)
    rises, between = losses[1:] > losses[:-1], stop_gradient(totals[:-1])
    before = lax.cummax(jnp.pad(jnp.where(rises, between, 0), (1, 0)))
    after = lax.cummin(
        jnp.pad(jnp.where(rises, between, 1), (0, 1), constant_values=1), reverse=True
    )
    return order, losses, totals, before, after


@dataclasses.dataclass(frozen=True)
class Spectral(Reweighting):
    """The reweightings that give any share u of the rows at least Φ(u) of the weight.

    See `spectral_loss`.

    Args:
        distortion: Φ, a convex function that rises from (0, 0) to (1, 1), written with JAX.
    """

    distortion: Distortion

    def __post_init__(self) -> None:
        if not callable(self.distortion):
            raise TypeError(f"distortion must be such as lambda u: u**2, got {self.distortion!r}.")
        with jax.ensure_compile_time_eval():
            for rule, is_broken in _faults(self.distortion).items():
                if not isinstance(is_broken, jax.core.Tracer) and is_broken:
                    raise ValueError(f"distortion must {rule}, as lambda u: u**2 does.")

    def _distort(self, levels: Array) -> Array:
        """Φ, or NaN if it closes over traced numbers that make it no distortion."""
        is_broken = jnp.stack(list(_faults(self.distortion).values())).any()
        values = jax.vmap(self.distortion)(levels).astype(levels.dtype)
        return values * jnp.where(is_broken, jnp.nan, 1).astype(levels.dtype)

    def reweight(self, entries: Entries) -> Reweighted:
        order, losses, totals, before, after = _rank(entries)
        value = losses[0] + jnp.sum((1 - self._distort(totals[:-1])) * jnp.diff(losses))

        ends = jnp.stack([before, after])
        heights, slopes = stop_gradient(
            jax.jvp(jax.vmap(self._distort), [ends], [jnp.ones_like(ends)])
        )
        # Among very many losses rounding swamps Φ's rise, but its slopes at both ends confine that.
        span = jnp.maximum(after - before, jnp.finfo(ends.dtype).eps ** 2)
        secant, noise = (heights[1] - heights[0]) / span, 4 * jnp.finfo(ends.dtype).eps / span
        confined = jnp.fmin(jnp.fmax(secant, slopes[0]), slopes[1])
        ratios = jnp.clip(confined, jnp.maximum(secant - noise, 0), secant + noise)
        worst = entries.weights * jnp.zeros_like(ratios).at[order].set(ratios, unique_indices=True)
        worst /= worst.sum()
        value += jnp.sum(stop_gradient(worst) * (entries.losses - stop_gradient(entries.losses)))
        return Reweighted(value, worst, no_multiplier(value))

    def initial_duals(self) -> Level:
        return jax.tree.map(lambda leaf: jnp.repeat(leaf, len(_TAILS) - 1), fresh_level())

    def track(self, duals: Level, entries: Entries, step: Step) -> tuple[Array, Level]:
        tails = jnp.asarray(_TAILS, entries.losses.dtype)
        slopes = jnp.diff(self._distort(1 - tails)) / -jnp.diff(tails)
        shares = jnp.diff(jnp.pad(slopes, (1, 0))) * tails[:-1]
        values, duals = jax.vmap(track_tail, (0, 0, None, None))(tails[:-1], duals, entries, step)
        return values[0] + jnp.sum(shares * (values - values[0])), duals


def spectral_loss(
    losses: ArrayLike,
    *,
    distortion: Distortion,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """Σ (Φ(Fᵢ) − Φ(Fᵢ₋₁))·lossᵢ, for losses in rising order and their cumulative weight F.

    Args:
        losses: an array of any shape. Each entry is reweighted on its own, and ties alike.
        distortion: Φ, a convex function that rises from (0, 0) to (1, 1), written with JAX.
            `lambda u: u**k` gives the expected worst of k draws.
        where: like `losses`, or like its leading axes; False for entries to leave out. They may
            hold NaN.
        weights: relative weights of the entries, shaped like `losses` or like its leading axes.
        axis_name: the axis of `shard_map` or `pmap` over which the batch is split.

    Returns:
        The risk, or zero if no entry counts. Its gradient in `losses` is the worst case's weights.

    Examples:
        >>> import dro_optax as dro
        >>> print(dro.spectral_loss([1.0, 0.0], distortion=lambda u: u**2))
        0.75
    """
    return reduce_losses(Spectral(distortion), losses, None, where, weights, axis_name)
