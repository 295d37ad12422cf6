"""The ∞-Wasserstein ball with entropic regularisation: a soft maximum over each row's ball.

A search finds the two highest peaks in each ball. Above temperature zero, samples are drawn from
two laws that are tilted towards those peaks, and reweighted to the uniform law.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree
from dro_optax._common.checks import check_scalar
from dro_optax.losses.ambiguity import AmbiguitySet, RiskInfo, apply_to_batch, no_multiplier, risk
from dro_optax.losses.batch.batch import BatchLoss, LossFn
from dro_optax.losses.batch.features import check_inside_box
from dro_optax.losses.batch.inputs import (
    MAX_SAMPLES,
    as_key,
    as_scalar,
    check_count,
    check_row_size,
)
from dro_optax.losses.batch.rows import AxisName
from dro_optax.losses.search.noise import row_keys
from dro_optax.losses.wasserstein.local_search import score, select
from dro_optax.losses.wasserstein.moved_loss import (
    MovedLoss,
    check_scale,
    make_moved_loss,
    move_row,
)
from dro_optax.losses.wasserstein.norms import NORMS, check_order
from dro_optax.losses.wasserstein.reliability import agrees, is_resolved, search_twice
from dro_optax.losses.wasserstein.restarts import DEFAULT_RESTARTS, MOST_RESTARTS
from dro_optax.losses.wasserstein.search import find_peaks
from dro_optax.losses.wasserstein.soft_maximum import SoftMaxima, soft_maxima
from dro_optax.losses.wasserstein.transport import Moves

DEFAULT_STEPS = 24
_LEAST_EFFECTIVE_SAMPLES = 2.0


class AdversarialWorstCase(NamedTuple):
    """The result of `adversarial_worst_case`, for n rows and m points a row.

    Attributes:
        value: the risk.
        samples: like x, with leaves [n, m, ...]. The first of each row is at or near the highest
            point found, and at a temperature of zero it is the only one.
        weights: [n, m], summing to one.
        reliable: False if the value is not finite, if a search from other starts differs by over
            2% of the premium, if one sample carries each row, or if the moves are lost to rounding.
    """

    value: Array
    samples: PyTree
    weights: Array
    reliable: Array


@dataclasses.dataclass(frozen=True)
class Adversarial(AmbiguitySet):
    """The laws that move each row within a ball, at a price for leaving the uniform law on it.

    The risk is mean_i τ·log E exp(loss(x_i + radius·u, y_i)/τ), with u uniform on the unit ball.

    Args:
        radius: of the ball. A number, or one for each feature: an array that broadcasts against a
            row, or a pytree of them. A feature with radius 0 stays fixed.
        order: the ball's norm, 2 or `math.inf`.
        temperature: τ, in the units of the loss. Zero is adversarial training.
        num_samples: draws per row above temperature zero, rounded up to a multiple of 4.
        search_steps: steps of ascent from each row's best starts.
        restarts: starts for each row besides the row itself. Zero is much quicker.
        lower: the lower corner of a box that points are clipped to, given like `radius`.
        upper: its upper corner.

    Examples:
        >>> import math, jax, jax.numpy as jnp, dro_optax as dro
        >>> ball = dro.Adversarial([0.5, 0.0], math.inf, temperature=0.0)
        >>> risk = lambda x: dro.risk(lambda z: z.sum(1), x, ambiguity=ball, key=jax.random.key(0))
        >>> print(jax.jit(risk)(jnp.ones((3, 2)))[0])
        2.5
    """

    radius: PyTree
    order: float
    temperature: ArrayLike
    _: dataclasses.KW_ONLY
    num_samples: int = 32
    search_steps: int = DEFAULT_STEPS
    restarts: int = DEFAULT_RESTARTS
    lower: PyTree = None
    upper: PyTree = None

    static_fields = ("order", "num_samples", "search_steps", "restarts")
    feature_fields = ("radius", "lower", "upper")
    is_random = True

    def __post_init__(self) -> None:
        if self.radius is None:
            raise ValueError("Give a radius; radius=0 is the plain mean.")
        check_scale("radius", self.radius)
        check_order(self.order, (2, math.inf))
        check_scalar("temperature", self.temperature, at_least=0)
        check_count("num_samples", self.num_samples, 1, MAX_SAMPLES)
        check_count("search_steps", self.search_steps, 1, 64)
        check_count("restarts", self.restarts, 0, MOST_RESTARTS)

    def check(self, x: PyTree) -> None:
        check_inside_box(self.lower, self.upper, x)

    def perturb(self, row: PyTree, noise: PyTree) -> PyTree:
        return move_row(row, noise, 1.0, self.radius, self.lower, self.upper)

    def evaluate(self, loss: BatchLoss, key: Array) -> tuple[Array, RiskInfo]:
        moved = self._moved(loss)
        values = self._soft_maxima(moved, key, self._peaks(moved, key), with_moves=False).values
        return loss.mean(values), RiskInfo(no_multiplier(values), values, loss.weights)

    def worst_case(self, loss: BatchLoss, key: Array) -> AdversarialWorstCase:
        moved = self._moved(loss)
        peaks, others = search_twice(lambda key: self._peaks(moved, key), key)
        found = self._soft_maxima(moved, key, peaks, with_moves=True)
        other = self._soft_maxima(moved, jax.random.fold_in(key, 1), others, with_moves=False)
        value, masses = loss.mean(found.values), loss.weights[:, None] * found.probabilities

        # Where one sample carries a row, the truth is only known to lie below the peak.
        is_carried = jnp.sum(found.probabilities**2, 1) > 1 / _LEAST_EFFECTIVE_SAMPLES
        ceilings = jnp.where(is_carried, moved.at_data[:, 0] + peaks.gain[:, 0], found.values)
        variance = loss.mean(jnp.where(is_carried, 0, loss.weights * found.variances))
        reliable = (
            agrees(moved, value, loss.mean(other.values), noise=3 * jnp.sqrt(2 * variance))
            & agrees(moved, value, loss.mean(ceilings))
            & is_resolved(moved, found.moves, masses)
        )
        samples = loss.batch.unflatten(moved.points(found.moves))
        return AdversarialWorstCase(value, samples, masses, reliable)

    def is_reliable(self, loss: BatchLoss, key: Array) -> Array:
        return self.worst_case(loss, key).reliable

    def _moved(self, loss: BatchLoss) -> MovedLoss:
        check_row_size(self.num_samples, loss.batch.width)
        norm = NORMS[self.order]
        return make_moved_loss(loss, norm, "radius", self.radius, self.lower, self.upper)

    def _peaks(self, moved: MovedLoss, key: Array) -> Moves:
        """Each row's two highest, the highest first."""
        candidates = find_peaks(moved, key, self.search_steps, self.restarts)
        return select(candidates, score(None, candidates.notes.best), 2).notes.best

    def _soft_maxima(
        self, moved: MovedLoss, key: Array, peaks: Moves, with_moves: bool
    ) -> SoftMaxima:
        if not isinstance(self.temperature, jax.core.Tracer) and self.temperature == 0:
            highest = peaks.move[:, :1]
            values = moved.nan_if_invalid(moved.losses(highest)[:, 0])
            return SoftMaxima(values, highest, jnp.ones_like(moved.at_data), jnp.zeros_like(values))
        temperature = as_scalar("temperature", self.temperature, moved.x.dtype)
        pairs = -(-self.num_samples // 4)

        def on_chunk(part: MovedLoss, arrays: tuple[Array, Moves]) -> SoftMaxima:
            found = soft_maxima(part, *arrays, temperature, pairs)
            return found if with_moves else found._replace(moves=None)

        found = moved.in_chunks(on_chunk, (row_keys(key, moved.rows), peaks), 1 + 4 * pairs)
        return found._replace(values=moved.nan_if_invalid(found.values))


def adversarial_risk(
    loss_fn: LossFn,
    key: Array,
    x: PyTree,
    y: PyTree = None,
    *,
    radius: PyTree,
    order: float,
    temperature: ArrayLike,
    num_samples: int = 32,
    search_steps: int = DEFAULT_STEPS,
    restarts: int = DEFAULT_RESTARTS,
    lower: PyTree = None,
    upper: PyTree = None,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    chunk_size: int | None = None,
    axis_name: AxisName = None,
) -> Array:
    """mean_i τ·log E exp(loss(x_i + radius·u, y_i)/τ), with u uniform on the unit ball.

    It runs from adversarial training at τ = 0 to training on uniform noise at τ = ∞.

    Args:
        loss_fn: a pure `loss_fn(x, y)`, or `loss_fn(x)` if `y` is None, with one loss per row.
        key: a random key.
        x: what may move, a pytree of arrays [n, ...]. It is treated as floating point.
        y: what stays fixed, such as labels, a pytree of arrays [n, ...].
        radius: of the ball. A number, or one for each feature: an array that broadcasts against a
            row, or a pytree of them. A feature with radius 0 stays fixed.
        order: the ball's norm, 2 or `math.inf`.
        temperature: τ, in the units of the loss.
        num_samples: draws per row above temperature zero, rounded up to a multiple of 4.
        search_steps: steps of ascent from each row's best starts.
        restarts: starts for each row besides the row itself. Zero is much quicker.
        lower: the lower corner of a box that points are clipped to, given like `radius`.
        upper: its upper corner.
        where: [n], False for rows to leave out. They may hold NaN.
        weights: [n], relative weights of the rows.
        chunk_size: the most points that `loss_fn` sees at once, but at least one row's.
        axis_name: the axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        The risk, differentiable in `x`, the options and what `loss_fn` closes over. It is NaN if a
        traced row lies outside the box.

    Examples:
        >>> import math, jax, jax.numpy as jnp, dro_optax as dro
        >>> total, x = lambda x: x.sum(-1), jnp.zeros((4, 100))
        >>> ball = dict(radius=0.1, order=math.inf, temperature=0.0)
        >>> risk = jax.jit(lambda key, x: dro.adversarial_risk(total, key, x, **ball))
        >>> print(f"{risk(jax.random.key(0), x):.2f}")
        10.00
    """
    ball = Adversarial(
        radius, order, temperature, num_samples=num_samples, search_steps=search_steps,
        restarts=restarts, lower=lower, upper=upper,
    )  # fmt: skip
    return risk(
        loss_fn, x, y, ambiguity=ball, key=as_key(key),
        weights=weights, where=where, chunk_size=chunk_size, axis_name=axis_name,
    )[0]  # fmt: skip


def adversarial_worst_case(
    loss_fn: LossFn,
    key: Array,
    x: PyTree,
    y: PyTree = None,
    *,
    radius: PyTree,
    order: float,
    temperature: ArrayLike,
    num_samples: int = 32,
    search_steps: int = DEFAULT_STEPS,
    restarts: int = DEFAULT_RESTARTS,
    lower: PyTree = None,
    upper: PyTree = None,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    chunk_size: int | None = None,
    axis_name: AxisName = None,
) -> AdversarialWorstCase:
    """The value of `adversarial_risk`, with the attacked points and a check.

    The check is a second search, so this takes twice as long.

    Args:
        loss_fn: a pure `loss_fn(x, y)`, or `loss_fn(x)` if `y` is None, with one loss per row.
        key: a random key.
        x: what may move, a pytree of arrays [n, ...]. It is treated as floating point.
        y: what stays fixed, such as labels, a pytree of arrays [n, ...].
        radius: of the ball. A number, or one for each feature: an array that broadcasts against a
            row, or a pytree of them. A feature with radius 0 stays fixed.
        order: the ball's norm, 2 or `math.inf`.
        temperature: τ, in the units of the loss.
        num_samples: draws per row above temperature zero, rounded up to a multiple of 4.
        search_steps: steps of ascent from each row's best starts.
        restarts: starts for each row besides the row itself. Zero is much quicker.
        lower: the lower corner of a box that points are clipped to, given like `radius`.
        upper: its upper corner.
        where: [n], False for rows to leave out. They may hold NaN.
        weights: [n], relative weights of the rows.
        chunk_size: the most points that `loss_fn` sees at once, but at least one row's.
        axis_name: the axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        An `AdversarialWorstCase`.

    Examples:
        >>> import math, jax, jax.numpy as jnp, dro_optax as dro
        >>> ball = dict(radius=0.5, order=math.inf, temperature=0.0)
        >>> attack = lambda x: dro.adversarial_worst_case(jnp.abs, jax.random.key(0), x, **ball)
        >>> worst = jax.jit(attack)(jnp.array([-1.0, 2.0]))
        >>> print(worst.value, worst.samples[:, 0], worst.reliable)
        2.0 [-1.5  2.5] True
    """
    ball = Adversarial(
        radius, order, temperature, num_samples=num_samples, search_steps=search_steps,
        restarts=restarts, lower=lower, upper=upper,
    )  # fmt: skip
    return apply_to_batch(
        Adversarial.worst_case, ball, loss_fn, key, x, y,
        weights=weights, where=where, chunk_size=chunk_size, axis_name=axis_name,
    )  # fmt: skip
