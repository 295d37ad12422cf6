"""Wasserstein DRO, by ascent on the inner problem of its dual.

Each row moves along a direction of its own. Rounds alternate between sharing the budget out among
probes on those lines, and turning each line towards the gradient at its best probe.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree, length_and_direction, times
from dro_optax._common.checks import check_number
from dro_optax.losses.ambiguity import (
    AmbiguitySet,
    RiskInfo,
    apply_to_batch,
    check_size,
    risk,
)
from dro_optax.losses.batch.batch import BatchLoss, LossFn
from dro_optax.losses.batch.inputs import as_scalar, check_count
from dro_optax.losses.batch.loops import repeat
from dro_optax.losses.batch.rows import AxisName
from dro_optax.losses.kernels.kernel import Clipped, Kernel
from dro_optax.losses.kernels.separable import Gaussian
from dro_optax.losses.search.gradient_search import borrow_direction
from dro_optax.losses.search.noise import Draws, along, random_directions
from dro_optax.losses.search.perturbed_loss import PerturbedLoss, make_perturbed_loss
from dro_optax.losses.wasserstein.transport import (
    best_plan,
    extent,
    make_problem,
    plan_value,
    refine_steps,
)

DEFAULT_ROUNDS = 10


class WassersteinWorstCase(NamedTuple):
    """The result of `wasserstein_worst_case`. Each of the n rows goes to at most two places.

    Attributes:
        value: the risk.
        multiplier: λ.
        samples: like x, with leaves [n, 2, ...].
        weights: [n, 2], summing to one.
    """

    value: Array
    multiplier: Array
    samples: PyTree
    weights: Array


def _first_direction(perturbed: PerturbedLoss, reach: Array) -> tuple[Array, Array]:
    """The gradient at each row and its length; where that is zero, a gradient from far away."""
    batch = perturbed.batch
    random = random_directions(jax.random.key(0), batch.rows, batch.width)

    def gradient(steps: list[float], mix: list[float]) -> tuple[Array, Array]:
        distances = reach * batch.width**0.5 * jnp.array([steps], batch.dtype)
        draws = along(random, jnp.tile(distances, (batch.size, 1)))
        return length_and_direction(perturbed.slopes(draws, jnp.array(mix, batch.dtype)))

    (slope, here), (far_slope, there) = gradient([0], [1]), gradient([10, -10], [1, 0.5])
    direction = jnp.where(
        slope[:, None] > 0, here, jnp.where(far_slope[:, None] > 0, there, random)
    )
    return borrow_direction(direction, jnp.maximum(slope, far_slope), batch.rows), slope


def moves_in_box(lower: PyTree, upper: PyTree) -> Kernel:
    """The kernel whose noise is the move itself."""
    return (
        Gaussian(1.0) if lower is None and upper is None else Clipped(Gaussian(1.0), lower, upper)
    )


def _wasserstein_dual(
    perturbed: PerturbedLoss,
    p: ArrayLike,
    radius: ArrayLike,
    multiplier: ArrayLike | None,
    rounds: int,
) -> tuple[WassersteinWorstCase, Array]:
    """The worst case of a loss perturbed with `moves_in_box`, and each row's robust loss."""
    batch = perturbed.batch
    p = as_scalar("p", p, batch.dtype, at_least=1, at_most=2)
    radius = as_scalar("radius", radius, batch.dtype, at_least=0, below=jnp.inf)
    if multiplier is not None:
        multiplier = as_scalar("multiplier", multiplier, batch.dtype, at_least=0, below=jnp.inf)
    direction, slope = _first_direction(perturbed, extent(batch) + stop_gradient(radius))
    problem = make_problem(batch, slope, p, radius, multiplier)

    def line(direction: Array, steps: Array) -> Draws:
        return along(direction, problem.unit * steps)

    def probe(direction: Array, steps: Array) -> Array:
        return stop_gradient(perturbed.losses(line(direction, steps)))

    first_losses = probe(direction, problem.wide)

    def improve(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        direction, lead, turn = state
        gradient = perturbed.slopes(line(direction, lead), jnp.ones(1, batch.dtype))
        heading = jnp.sign(lead) * length_and_direction(gradient)[1]
        length, turned = length_and_direction(direction + turn * heading)
        is_better = (probe(turned, lead) > probe(direction, lead)) & (length[:, None] > 0.1)
        direction = jnp.where(is_better, turned, direction)
        steps = refine_steps(lead, index.astype(batch.dtype) / rounds)
        losses = jnp.hstack([first_losses, probe(direction, steps)])
        lead = best_plan(problem, losses, jnp.hstack([problem.wide, steps]))[1]
        return direction, lead, jnp.where(is_better, 2 * turn, turn / 3)

    lead = best_plan(problem, first_losses, problem.wide)[1]
    direction, lead, _ = repeat(improve, rounds, (direction, lead, jnp.full_like(lead, 1.5)))

    steps = jnp.hstack([problem.wide, refine_steps(lead, 1.0), refine_steps(lead, 0.5)])
    losses = probe(direction, steps)
    plan = best_plan(problem, losses, steps)[0]
    moves = jnp.take_along_axis(steps, plan.picks, 1)
    final = line(direction, moves)
    value, row_values, solved, masses = plan_value(
        problem, plan, losses, moves, perturbed.losses(final), batch.rows, p, radius, multiplier
    )
    return WassersteinWorstCase(value, solved, perturbed.points(final), masses), row_values


@dataclasses.dataclass(frozen=True)
class Wasserstein(AmbiguitySet):
    """The laws within p-Wasserstein distance `radius` of the data.

    The risk is λ·radius^p + mean_i sup_z [loss(z, y_i) − λ‖z − x_i‖₂^p].

    Args:
        p: the order, from 1 to 2.
        radius: a distance, in the units of `x`.
        multiplier: λ. None solves for it; a number fixes it; a traced parameter learns it.
        lower: the lower corner of a box that rows stay in, given as for `Gaussian`.
        upper: its upper corner.
        rounds: rounds of ascent.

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
    lower: PyTree = None
    upper: PyTree = None
    rounds: int = DEFAULT_ROUNDS

    static_fields = ("rounds",)
    feature_fields = ("lower", "upper")

    def __post_init__(self) -> None:
        check_number("p", self.p, at_least=1, at_most=2)
        check_count("rounds", self.rounds, 1, 1000)
        check_size(f"Wasserstein({self.p}, ", self.radius, self.multiplier)

    @property
    def tests_growth(self) -> bool:
        return self.multiplier is None

    @property
    def _radius(self) -> ArrayLike:
        return 0.0 if self.radius is None else self.radius

    def _solve(self, loss: BatchLoss) -> tuple[WassersteinWorstCase, Array]:
        perturbed = make_perturbed_loss(loss, moves_in_box(self.lower, self.upper))
        return _wasserstein_dual(perturbed, self.p, self._radius, self.multiplier, self.rounds)

    def evaluate(self, loss: BatchLoss, key: Array) -> tuple[Array, RiskInfo]:
        worst, row_values = self._solve(loss)
        return worst.value, RiskInfo(worst.multiplier, row_values, loss.weights)

    def worst_case(self, loss: BatchLoss, key: Array) -> WassersteinWorstCase:
        return self._solve(loss)[0]

    def check(self, x: PyTree) -> None:
        moves_in_box(self.lower, self.upper).check(x)

    def perturb(self, row: PyTree, noise: PyTree) -> PyTree:
        moves = jax.tree.map(lambda leaf: times(self._radius, leaf), noise)
        return moves_in_box(self.lower, self.upper).perturb(row, moves)


def wasserstein_risk(
    loss_fn: LossFn,
    x: PyTree,
    y: PyTree = None,
    *,
    p: ArrayLike = 2.0,
    radius: ArrayLike | None = None,
    multiplier: ArrayLike | None = None,
    lower: PyTree = None,
    upper: PyTree = None,
    rounds: int = DEFAULT_ROUNDS,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    linear: ArrayLike | None = None,
    chunk_size: int | None = None,
    axis_name: AxisName = None,
) -> Array:
    """The worst expected loss within p-Wasserstein distance `radius` of the rows of `x`.

    That is λ·radius^p + mean_i sup_z [loss(z, y_i) − λ‖z − x_i‖₂^p]. The supremum comes from a
    local search, so for a loss with many peaks the result is a lower bound. It is infinite if the
    loss outgrows the cost, as a squared loss does at p = 1.

    The arguments not listed here are those of `sinkhorn_risk`.

    Args:
        p: the order, from 1 to 2.
        radius: a distance, in the units of `x`.
        lower: the lower corner of a box that rows stay in, given as for `Gaussian`.
        upper: its upper corner.
        rounds: rounds of ascent.

    Examples:
        >>> import jax, jax.numpy as jnp, dro_optax as dro
        >>> risk = jax.jit(lambda x: dro.wasserstein_risk(jnp.square, x, p=2, radius=0.5))
        >>> print(f"{risk(jnp.array([-1.0, 1.0])):.3f}")
        2.250
    """
    ball = Wasserstein(p, radius, multiplier, lower=lower, upper=upper, rounds=rounds)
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
    lower: PyTree = None,
    upper: PyTree = None,
    rounds: int = DEFAULT_ROUNDS,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    linear: ArrayLike | None = None,
    chunk_size: int | None = None,
    axis_name: AxisName = None,
) -> WassersteinWorstCase:
    """The value of `wasserstein_risk` for the same arguments, with λ and where the rows went."""
    ball = Wasserstein(p, radius, multiplier, lower=lower, upper=upper, rounds=rounds)
    return apply_to_batch(
        Wasserstein.worst_case, ball, loss_fn, None, x, y,
        weights=weights, where=where, linear=linear, chunk_size=chunk_size, axis_name=axis_name,
    )  # fmt: skip
