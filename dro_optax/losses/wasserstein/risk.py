"""The Wasserstein ball, and the risk and the worst case in it."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree, safe_divisor
from dro_optax._common.checks import check_scalar
from dro_optax.losses.ambiguity import AmbiguitySet, RiskInfo, apply_to_batch, check_size, risk
from dro_optax.losses.batch.batch import BatchLoss, LossFn
from dro_optax.losses.batch.features import check_inside_box
from dro_optax.losses.batch.inputs import as_scalar, check_count
from dro_optax.losses.batch.rows import AxisName
from dro_optax.losses.wasserstein.moved_loss import (
    MovedLoss,
    check_scale,
    make_moved_loss,
    move_row,
)
from dro_optax.losses.wasserstein.norms import NORMS, check_order
from dro_optax.losses.wasserstein.penalty import NormPenalty
from dro_optax.losses.wasserstein.reliability import agrees, is_resolved, search_twice
from dro_optax.losses.wasserstein.restarts import DEFAULT_RESTARTS, MOST_RESTARTS
from dro_optax.losses.wasserstein.scores import on_the_scores
from dro_optax.losses.wasserstein.search import DEFAULT_ROUNDS, Found, extrapolated_losses, search

# A search ends on the very edge of a jump, where another program may round to the other side.
_PAST_THE_JUMP = 1.00001


class WassersteinWorstCase(NamedTuple):
    """The result of `wasserstein_worst_case`. Each of the n rows goes to at most two places.

    Attributes:
        value: the risk.
        multiplier: λ.
        samples: like x, with leaves [n, 2, ...].
        weights: [n, 2], summing to one.
        reliable: False if the value is infinite, if a search from other starts differs by over 2%
            of the premium, or if the moves are lost to rounding or stopped by an overflow.
    """

    value: Array
    multiplier: Array
    samples: PyTree
    weights: Array
    reliable: Array


class _Valuation(NamedTuple):
    value: Array
    info: RiskInfo
    moves: Array  # [rows, 2, width]
    masses: Array  # [rows, 2]


@dataclasses.dataclass(frozen=True)
class Wasserstein(AmbiguitySet):
    """The laws within p-Wasserstein distance `radius` of the data.

    The risk is λ·radius^p + mean_i sup_z [loss(z, y_i) − λ‖(z − x_i)/scale‖^p].

    Args:
        p: the power of the cost, from 1 to 2.
        radius: a distance, in units of `scale`.
        multiplier: λ. None solves for it; a number fixes it; a traced parameter learns it.
        order: the norm of a move: 1, 2 or `math.inf`.
        scale: each feature's unit. A number, an array that broadcasts against a row, or a pytree
            of them. A feature with scale 0 stays fixed.
        lower: the lower corner of a box that rows stay in, given like `scale`.
        upper: its upper corner.
        rounds: steps of ascent in each pass of the search.
        restarts: further starts for each row. Zero is quicker, and enough for a loss of one score.

    Examples:
        >>> import jax, jax.numpy as jnp, dro_optax as dro
        >>> risk = jax.jit(lambda x: dro.risk(jnp.square, x, ambiguity=dro.Wasserstein(radius=0.5)))
        >>> print(f"{risk(jnp.array([-1.0, 1.0]))[0]:.3f}")
        2.250
    """

    p: ArrayLike = 2.0
    radius: ArrayLike | None = None
    multiplier: ArrayLike | None = None
    _: dataclasses.KW_ONLY
    order: float = 2
    scale: PyTree = 1.0
    lower: PyTree = None
    upper: PyTree = None
    rounds: int = DEFAULT_ROUNDS
    restarts: int = DEFAULT_RESTARTS

    static_fields = ("order", "rounds", "restarts")
    feature_fields = ("scale", "lower", "upper")

    def __post_init__(self) -> None:
        check_scalar("p", self.p, at_least=1, at_most=2)
        check_order(self.order, (1, 2, math.inf))
        check_scale("scale", self.scale)
        check_count("rounds", self.rounds, 1, 1000)
        check_count("restarts", self.restarts, 0, MOST_RESTARTS)
        check_size(f"Wasserstein({self.p}, ", self.radius, self.multiplier)

    @property
    def tests_growth(self) -> bool:
        return self.multiplier is None

    def check(self, x: PyTree) -> None:
        check_inside_box(self.lower, self.upper, x)

    def perturb(self, row: PyTree, noise: PyTree) -> PyTree:
        radius = 0.0 if self.radius is None else self.radius
        return move_row(row, noise, radius, self.scale, self.lower, self.upper)

    def for_linear_model(self, slope: float | None) -> AmbiguitySet:
        is_plain = self.multiplier is None and self.lower is None and self.upper is None
        if is_plain and self.radius is not None and self.p == (2 if slope is None else 1):
            return NormPenalty(self.radius, self.order, self.scale, slope)
        return self

    def evaluate(self, loss: BatchLoss, key: Array) -> tuple[Array, RiskInfo]:
        moved = on_the_scores(self._moved(loss))
        return self._value(moved, self._search(moved, jax.random.key(0)))[:2]

    def worst_case(self, loss: BatchLoss, key: Array) -> WassersteinWorstCase:
        return self._examine(self._moved(loss))

    def is_reliable(self, loss: BatchLoss, key: Array) -> Array:
        return self._examine(on_the_scores(self._moved(loss))).reliable

    def _examine(self, moved: MovedLoss) -> WassersteinWorstCase:
        found, other = search_twice(lambda key: self._search(moved, key), jax.random.key(0))
        value, info, moves, masses = self._value(moved, found)
        is_stopped = (found.plan.chosen.length > 0.99 * found.reach) & (masses > 0)
        is_stopped &= found.plan.pricing.p > 1  # at p = 1 the extrapolation is what is wanted
        reliable = agrees(moved, value, self._value(moved, other).value)
        reliable &= is_resolved(moved, moves, masses) & ~moved.rows.any(is_stopped)
        samples = moved.loss.batch.unflatten(moved.points(moves))
        return WassersteinWorstCase(value, info.multiplier, samples, masses, reliable)

    def _moved(self, loss: BatchLoss) -> MovedLoss:
        return make_moved_loss(loss, NORMS[self.order], "scale", self.scale, self.lower, self.upper)

    def _numbers(self, dtype: jnp.dtype) -> tuple[Array, Array, Array | None]:
        radius = as_scalar("radius", 0.0 if self.radius is None else self.radius, dtype)
        multiplier = self.multiplier
        if multiplier is not None:
            multiplier = as_scalar("multiplier", multiplier, dtype, below=math.inf)
        return as_scalar("p", self.p, dtype), radius, multiplier

    def _search(self, moved: MovedLoss, key: Array) -> Found:
        return search(moved, key, *self._numbers(moved.x.dtype), self.rounds, self.restarts)

    def _value(self, moved: MovedLoss, found: Found) -> _Valuation:
        """The Lagrangian at the plan, whose derivatives with the moves fixed are the risk's."""
        (p, radius, multiplier), plan = self._numbers(moved.x.dtype), found.plan
        unit, shares = plan.pricing.unit, jnp.stack([1 - plan.far_share, plan.far_share])[None]
        masses = moved.rows.weights[:, None] * shares
        moves = jnp.where((shares > 0)[..., None], plan.chosen.move, plan.chosen.move[:, :1])
        if not moved.is_differentiable:
            moves *= _PAST_THE_JUMP
        lengths = moved.norm.length(moved.in_box(moves))
        costs = jnp.where(lengths > 0, (safe_divisor(lengths) / unit) ** p, 0)
        price = plan.pricing.multiplier if multiplier is None else multiplier * unit**p
        if multiplier is None:
            multiplier = jnp.where(radius > 0, price / unit**p, jnp.inf)
        losses = extrapolated_losses(moved, moves, found.reach)
        losses = jnp.where(shares > 0, shares * losses, 0).sum(1)
        unspent = (radius / unit) ** p - jnp.sum(shares * costs, 1)
        infinity = jnp.where(found.is_infinite & (multiplier < jnp.inf), jnp.inf, 0)
        value = moved.rows.mean(losses) + price * moved.rows.mean(unspent) + infinity
        robust = moved.nan_if_invalid(losses + price * unspent + infinity)
        info = RiskInfo(multiplier, robust, moved.rows.weights)
        return _Valuation(moved.nan_if_invalid(value), info, moves, masses)


def wasserstein_risk(
    loss_fn: LossFn,
    x: PyTree,
    y: PyTree = None,
    *,
    p: ArrayLike = 2.0,
    radius: ArrayLike | None = None,
    multiplier: ArrayLike | None = None,
    order: float = 2,
    scale: PyTree = 1.0,
    lower: PyTree = None,
    upper: PyTree = None,
    rounds: int = DEFAULT_ROUNDS,
    restarts: int = DEFAULT_RESTARTS,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    linear: ArrayLike | None = None,
    chunk_size: int | None = None,
    axis_name: AxisName = None,
) -> Array:
    """The worst expected loss within p-Wasserstein distance `radius` of the rows of `x`.

    That is λ·radius^p + mean_i sup_z [loss(z, y_i) − λ‖(z − x_i)/scale‖^p]. The supremum comes
    from a search, so for a loss with many peaks the result is a lower bound. It is infinite if the
    loss outgrows the cost, as a squared loss does at p = 1.

    Args:
        loss_fn: a pure `loss_fn(x, y)`, or `loss_fn(x)` if `y` is None, with one loss per row.
        x: what may move, a pytree of arrays [n, ...]. It is treated as floating point.
        y: what stays fixed, such as labels, a pytree of arrays [n, ...].
        p: the power of the cost, from 1 to 2.
        radius: a distance, in units of `scale`.
        multiplier: λ. None solves for it; a number fixes it; a traced parameter learns it.
        order: the norm of a move: 1, 2 or `math.inf`.
        scale: each feature's unit. A number, an array that broadcasts against a row, or a pytree
            of them. A feature with scale 0 stays fixed.
        lower: the lower corner of a box that rows stay in, given like `scale`.
        upper: its upper corner.
        rounds: steps of ascent in each pass of the search.
        restarts: further starts for each row. Zero is quicker, and enough for a loss of one score.
        where: [n], False for rows to leave out. They may hold NaN.
        weights: [n], relative weights of the rows.
        linear: the matrix of a model's first, linear map. `loss_fn` then receives `x @ linear`.
        chunk_size: the most points that `loss_fn` sees at once, but at least one row's.
        axis_name: the axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        The risk, differentiable in `x`, the options and what `loss_fn` closes over. It is NaN if a
        traced row lies outside the box.

    Examples:
        >>> import jax, jax.numpy as jnp, dro_optax as dro
        >>> risk = jax.jit(lambda x: dro.wasserstein_risk(jnp.square, x, p=2, radius=0.5))
        >>> print(f"{risk(jnp.array([-1.0, 1.0])):.3f}")
        2.250
    """
    ball = Wasserstein(
        p, radius, multiplier,
        order=order, scale=scale, lower=lower, upper=upper, rounds=rounds, restarts=restarts,
    )  # fmt: skip
    return risk(
        loss_fn, x, y, ambiguity=ball,
        weights=weights, where=where, linear=linear, chunk_size=chunk_size, axis_name=axis_name,
    )[0]  # fmt: skip


def wasserstein_worst_case(
    loss_fn: LossFn,
    x: PyTree,
    y: PyTree = None,
    *,
    p: ArrayLike = 2.0,
    radius: ArrayLike | None = None,
    multiplier: ArrayLike | None = None,
    order: float = 2,
    scale: PyTree = 1.0,
    lower: PyTree = None,
    upper: PyTree = None,
    rounds: int = DEFAULT_ROUNDS,
    restarts: int = DEFAULT_RESTARTS,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    linear: ArrayLike | None = None,
    chunk_size: int | None = None,
    axis_name: AxisName = None,
) -> WassersteinWorstCase:
    """The value of `wasserstein_risk`, with λ, where the rows went, and a check.

    The check is a second search, so this takes twice as long.

    Args:
        loss_fn: a pure `loss_fn(x, y)`, or `loss_fn(x)` if `y` is None, with one loss per row.
        x: what may move, a pytree of arrays [n, ...]. It is treated as floating point.
        y: what stays fixed, such as labels, a pytree of arrays [n, ...].
        p: the power of the cost, from 1 to 2.
        radius: a distance, in units of `scale`.
        multiplier: λ. None solves for it; a number fixes it; a traced parameter learns it.
        order: the norm of a move: 1, 2 or `math.inf`.
        scale: each feature's unit. A number, an array that broadcasts against a row, or a pytree
            of them. A feature with scale 0 stays fixed.
        lower: the lower corner of a box that rows stay in, given like `scale`.
        upper: its upper corner.
        rounds: steps of ascent in each pass of the search.
        restarts: further starts for each row. Zero is quicker, and enough for a loss of one score.
        where: [n], False for rows to leave out. They may hold NaN.
        weights: [n], relative weights of the rows.
        linear: the matrix of a model's first, linear map. `loss_fn` then receives `x @ linear`.
        chunk_size: the most points that `loss_fn` sees at once, but at least one row's.
        axis_name: the axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        A `WassersteinWorstCase`.

    Examples:
        >>> import jax, dro_optax as dro
        >>> examine = lambda x: dro.wasserstein_worst_case(lambda z: -z, x, radius=5.0, lower=0.0)
        >>> worst = jax.jit(examine)(jax.numpy.array([1.0, 2.0]))
        >>> print(worst.value, worst.samples[:, 1], worst.reliable)
        0.0 [0. 0.] True
    """
    ball = Wasserstein(
        p, radius, multiplier,
        order=order, scale=scale, lower=lower, upper=upper, rounds=rounds, restarts=restarts,
    )  # fmt: skip
    return apply_to_batch(
        Wasserstein.worst_case, ball, loss_fn, None, x, y,
        weights=weights, where=where, linear=linear, chunk_size=chunk_size, axis_name=axis_name,
    )  # fmt: skip
