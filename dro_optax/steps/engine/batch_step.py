"""The arithmetic of one robust step on a batch of matrices."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from dro_optax._common.arrays import times, widen
from dro_optax.linalg.arrays import row_maxima, split_scale
from dro_optax.linalg.platforms import Platform
from dro_optax.steps.engine.averages import average_variance, blend, newest_weight
from dro_optax.steps.engine.second_moments import Tables, observe, roots
from dro_optax.steps.engine.state import Statistics
from dro_optax.steps.engine.whitened_norms import RoughlyWhitened, Whitened
from dro_optax.steps.norms import Norm
from dro_optax.steps.radius import GradientNoise, Observation, RadiusEstimator
from dro_optax.steps.whitening import Kronecker


class Sizes(NamedTuple):
    """What a rule chooses a length from, for each matrix or summed over all of them."""

    norm: jax.Array
    radius: jax.Array
    recent_norm: jax.Array  # The larger of this norm and the last; zero if the gradient is zero.


Rule = Callable[[Sizes, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
"""(sizes, running norm, step) -> (length, running norm), as a `jax.tree_util.Partial`."""


class Matrices(NamedTuple):
    """A stack in progress. `values` are gradients, then momenta, then directions, then updates."""

    values: jax.Array
    average: Any
    statistics: jax.Array
    tables: Tables | None = None  # Of whitening.

    def reshaped(self, reshape: Callable[[jax.Array], jax.Array]) -> "Matrices":
        values, average = jax.tree.map(reshape, (self.values, self.average))
        return self._replace(values=values, average=average)


class Evidence(NamedTuple):
    """What the length needs to know of each gradient, once the momentum has taken it in."""

    # Of each row. Reducing them further for a whole batch saves a GPU two launches a leaf.
    momentum_maxima: jax.Array
    gradient_maxima: jax.Array
    residual: Any  # The gradient less the last momentum, for `GradientNoise`.
    samples: Any  # For `MicrobatchNoise`.
    gradient: Any  # For whitening.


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
    whitening: Kronecker | None = field(metadata={"static": True})
    is_rough: bool = field(metadata={"static": True})  # If whitened, one quintic replaces `norm`.
    joint: bool = field(metadata={"static": True})
    noise_scale: ArrayLike = 1.0
    platform: Platform = field(default="cpu", metadata={"static": True})

    def for_platform(self, platform: Platform) -> "Step":
        return replace(self, platform=platform, norm=self.norm.for_platform(platform))

    def advance_momentum(self, matrices: Matrices, samples: Any) -> tuple[Matrices, Evidence]:
        """The matrices to take the direction of, and the new momentum."""
        values, average, packed, tables = matrices
        gradient = widen(values)
        old = gradient if average is None else average.astype(gradient.dtype)
        ahead = new = blend(old, gradient, self._weight(0, packed.dtype))
        if self.nesterov:  # The average as it would be if this gradient came once more.
            ahead = blend(new, gradient, self._weight(1, packed.dtype))
        residual = gradient - old if isinstance(self.radius, GradientNoise) else None
        maxima = row_maxima(ahead), row_maxima(gradient)
        evidence = Evidence(*maxima, residual, samples, values if tables else None)
        average = None if average is None else new.astype(average.dtype)
        return Matrices(ahead, average, packed, tables), evidence

    def direction_and_norm(self, matrices: Matrices, evidence: Evidence) -> Matrices:
        """Also finds the radius and, unless it is joint, the length."""
        statistics = Statistics.unpack(matrices.statistics)
        norm, tables = self.norm, matrices.tables
        if self.whitening and tables:
            order = 2 if self.is_rough else 4
            tables = observe(self.whitening, tables, evidence.gradient, self.number, order)
            a, b = roots(tables.rows), roots(tables.columns)
            norm = RoughlyWhitened(a, b, self.platform) if self.is_rough else Whitened(a, b, norm)
        scale, ahead = split_scale(matrices.values, evidence.momentum_maxima)
        direction, size = norm.decompose(ahead)
        size = scale * size
        if isinstance(self.radius, RadiusEstimator):
            statistics = self._estimate_radius(self.radius, norm, statistics, evidence)
        else:
            statistics = statistics._replace(radius=jnp.full_like(size, self.radius))
        # Until `choose_length` sets the length, its field carries the recent norm.
        has_gradient = jnp.any(evidence.gradient_maxima != 0, -1)
        recent = jnp.where(has_gradient, jnp.maximum(size, statistics.norm), 0)
        packed = statistics._replace(norm=size, length=recent).pack()
        packed = packed if self.joint else self.choose_length(packed)
        return Matrices(direction, matrices.average, packed, tables)

    def choose_length(self, packed: jax.Array, totals: Sizes | None = None) -> jax.Array:
        """The statistics with their lengths, from their own `Sizes` or from `totals`."""
        statistics = Statistics.unpack(packed)
        own = statistics.norm, statistics.radius, statistics.length
        sizes = Sizes(*(x.astype(packed.dtype) for x in totals or own))
        length, running = (
            jnp.broadcast_to(x, statistics.norm.shape).astype(packed.dtype)
            for x in self.rule(sizes, statistics.running_norm, self.number)
        )
        return statistics._replace(length=length, running_norm=running).pack()

    def apply_length(self, matrices: Matrices, factor: float, dtype: DTypeLike) -> Matrices:
        length = Statistics.unpack(matrices.statistics).length
        gain = factor * jnp.asarray(self.gain, length.dtype)
        return matrices._replace(values=times(gain * length, widen(matrices.values)).astype(dtype))

    def _weight(self, steps_ahead: int, dtype: DTypeLike) -> jax.Array:
        return newest_weight(self.momentum, self.momentum_steps + steps_ahead).astype(dtype)

    def _estimate_radius(
        self, estimator: RadiusEstimator, norm: Norm, statistics: Statistics, evidence: Evidence
    ) -> Statistics:
        variance = average_variance(self.momentum, jnp.maximum(self.momentum_steps - 1, 1))
        seen = Observation(evidence.residual, variance, evidence.samples, self.number)
        error, ratio = estimator.error(seen, norm, statistics.norm_ratio)
        error = times(self.noise_scale, error)
        weight, again = (self._weight(ahead, error.dtype) for ahead in (0, 1))
        share = weight + (1 - weight) * again if self.nesterov else weight
        # Independent errors add in squares.
        radius, carried = (
            jnp.hypot((1 - part) * statistics.momentum_error, part * error)
            for part in (share, weight)
        )
        return statistics._replace(radius=radius, momentum_error=carried, norm_ratio=ratio)
