"""The arithmetic of one robust step on a batch of matrices."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dro_optax._common.arrays import times, widen
from dro_optax.steps.engine.averages import average_variance, blend, newest_weight
from dro_optax.steps.engine.state import Statistics
from dro_optax.steps.norms import Norm
from dro_optax.steps.radius import Observation, RadiusEstimator


class Sizes(NamedTuple):
    """What a rule chooses a length from, for each matrix or summed over all of them."""

    norm: jax.Array
    radius: jax.Array
    recent_norm: jax.Array  # The larger of this norm and the last; zero if the gradient is zero.


Rule = Callable[[Sizes, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
"""(sizes, running norm, step) -> (length, running norm), as a `jax.tree_util.Partial`."""


class Matrices(NamedTuple):
    """A stack in progress. `values` are gradients, then directions, then updates."""

    values: jax.Array
    average: Any
    statistics: jax.Array

    def reshaped(self, reshape: Callable[[jax.Array], jax.Array]) -> "Matrices":
        values, average = jax.tree.map(reshape, (self.values, self.average))
        return Matrices(values, average, self.statistics)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Step:
    """The options at one step. Its numbers are traced, so new values compile nothing."""

    rule: Rule
    radius: Any
    momentum: ArrayLike
    momentum_steps: jax.Array  # `number`, or its equivalent under a schedule.
    gain: ArrayLike
    number: jax.Array
    nesterov: bool = field(metadata={"static": True})
    norm: Norm = field(metadata={"static": True})
    joint: bool = field(metadata={"static": True})
    noise_scale: ArrayLike = 1.0

    def direction_and_norm(self, matrices: Matrices, samples: Any) -> Matrices:
        """Advances the momentum, and finds its direction, norm and radius."""
        values, average, packed = matrices
        statistics = Statistics.unpack(packed)
        gradient = widen(values)
        old = gradient if average is None else average.astype(gradient.dtype)
        dtype = packed.dtype
        share = weight = newest_weight(self.momentum, self.momentum_steps).astype(dtype)
        ahead = new = blend(old, gradient, weight)
        if self.nesterov:  # The average as it would be if this gradient came once more.
            again = newest_weight(self.momentum, self.momentum_steps + 1).astype(dtype)
            ahead, share = blend(new, gradient, again), weight + (1 - weight) * again
        direction, size = self.norm.decompose(ahead)

        if isinstance(self.radius, RadiusEstimator):
            variance = average_variance(self.momentum, jnp.maximum(self.momentum_steps - 1, 1))
            seen = Observation(gradient, old, variance, samples, self.number)
            error, ratio = self.radius.error(seen, self.norm, statistics.norm_ratio)
            error = times(self.noise_scale, error)
            # Independent errors add in squares.
            radius, carried = (
                jnp.hypot((1 - part) * statistics.momentum_error, part * error)
                for part in (share, weight)
            )
            statistics = statistics._replace(momentum_error=carried, norm_ratio=ratio)
        else:
            radius = jnp.full_like(size, self.radius)
        if average is not None:
            average = new.astype(average.dtype)
        # Until `apply_length` sets the length, its field carries the recent norm.
        recent = jnp.where(jnp.any(values != 0, (1, 2)), jnp.maximum(size, statistics.norm), 0)
        statistics = statistics._replace(norm=size, radius=radius, length=recent)
        return Matrices(direction, average, statistics.pack())

    def apply_length(self, matrices: Matrices, factor: float, totals: Any = None) -> Matrices:
        """Gives the directions their length, from their own `Sizes` or from `totals`."""
        direction, average, packed = matrices
        statistics = Statistics.unpack(packed)
        own = statistics.norm, statistics.radius, statistics.length
        sizes = Sizes(*(x.astype(packed.dtype) for x in totals or own))
        length, running = (
            jnp.broadcast_to(x, statistics.norm.shape).astype(packed.dtype)
            for x in self.rule(sizes, statistics.running_norm, self.number)
        )
        gain = factor * jnp.asarray(self.gain, length.dtype)
        values = times(gain * length, widen(direction))
        statistics = statistics._replace(length=length, running_norm=running)
        return Matrices(values, average, statistics.pack())
