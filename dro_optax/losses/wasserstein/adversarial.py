"""The ∞-Wasserstein ball with entropic regularisation: a soft maximum over each row's ball.

Uniform samples almost never land near the worst point of a wide ball. So they are drawn from two
laws that lean, as exp(pull·move), along gradients found from opposite sides, and then reweighted.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree, length_and_direction, times
from dro_optax._common.checks import check_number
from dro_optax._common.meshes import is_in_shard_map
from dro_optax.losses.ambiguity import (
    AmbiguitySet,
    RiskInfo,
    check_size,
    no_multiplier,
    risk,
)
from dro_optax.losses.batch.batch import Batch, BatchLoss, LossFn
from dro_optax.losses.batch.features import box, check_inside_box
from dro_optax.losses.batch.inputs import (
    MAX_SAMPLES,
    as_key,
    as_scalar,
    check_count,
    check_row_size,
)
from dro_optax.losses.batch.loops import map_rows, repeat
from dro_optax.losses.batch.rows import AxisName
from dro_optax.losses.dual import WeightedSamples, mixture_log_ratio, tilt
from dro_optax.losses.search.noise import row_keys

_STRONGEST_PULL = 1e12


class _Cube:
    """The unit ℓ∞ ball, where the leaning law is a truncated exponential in each feature."""

    @staticmethod
    def noise(key: Array, count: int, width: int, dtype: jnp.dtype) -> Array:
        return jax.random.uniform(key, (count, width), dtype, -1, 1)

    @staticmethod
    @jax.jit
    def centre(pull: Array) -> Array:
        """Roughly the leaning law's mean."""
        return pull / jnp.sqrt(9 + pull**2)

    @staticmethod
    @jax.jit
    def sample(pull: Array, noise: Array) -> Array:
        rate = jnp.maximum(jnp.abs(pull), 1e-12)
        uniform = jnp.minimum((1 + noise) / 2, 1 - 1e-7)
        inwards = -jnp.log1p(uniform * jnp.expm1(-2 * rate)) / rate
        return jnp.where(pull < 0, inwards - 1, 1 - inwards)

    @staticmethod
    @jax.jit
    def log_density(pull: Array, moves: Array) -> Array:
        """Of the leaning law over the uniform one."""
        rate = jnp.maximum(jnp.abs(pull), 0.1)
        strong = pull * moves - rate - jnp.log(-jnp.expm1(-2 * rate) / (2 * rate))
        weak = pull * moves - pull**2 / 6 + jnp.minimum(pull**2, 1) ** 2 / 180
        return jnp.where(rate > 0.1, strong, weak).sum(-1)


class _Ball:
    """The unit ℓ₂ ball, which is the shadow of the sphere in two more dimensions.

    On that sphere a conformal map squeezes points towards the pull. It has a closed-form density,
    within a small factor of exp(pull·move).
    """

    @staticmethod
    def noise(key: Array, count: int, width: int, dtype: jnp.dtype) -> Array:
        return jax.random.normal(key, (count, width + 2), dtype)

    @staticmethod
    @jax.jit
    def _squeeze(pull: Array) -> tuple[Array, Array]:
        """The map's strength, from 0 to 1, and its pole."""
        length, pole = length_and_direction(pull)
        ratio = 2 * length[..., None] / (pull.shape[-1] + 1)
        root = jnp.sqrt(1 + ratio**2)
        return jnp.minimum((ratio + ratio**2 / (root + 1)) / (ratio + root), 1 - 1e-6), pole

    @staticmethod
    @jax.jit
    def centre(pull: Array) -> Array:
        strength, pole = _Ball._squeeze(pull)
        return pole * strength / (2 - strength)

    @staticmethod
    @jax.jit
    def sample(pull: Array, noise: Array) -> Array:
        strength, pole = _Ball._squeeze(pull)
        points = length_and_direction(noise)[1][..., :-2]
        cosine = jnp.sum(points * pole, -1, keepdims=True)
        divisor = 1 - strength * (1 - cosine) / 2
        height = 1 - (1 - strength) * (1 - cosine) / divisor
        return height * pole + jnp.sqrt(1 - strength) / divisor * (points - cosine * pole)

    @staticmethod
    @jax.jit
    def log_density(pull: Array, moves: Array) -> Array:
        strength, pole = _Ball._squeeze(pull)
        nearness = jnp.minimum(1 + jnp.sum(moves * pole, -1, keepdims=True), 2) / 2
        per_axis = jnp.log1p(-strength) / 2 - jnp.log1p(-strength * nearness)
        return (pull.shape[-1] + 1) * per_axis[..., 0]


@jax.jit
def _pull(gradient: Array, temperature: Array) -> Array:
    slope, heading = length_and_direction(gradient)
    strength = jnp.minimum(slope / stop_gradient(temperature), _STRONGEST_PULL)
    return jnp.where(slope > 0, strength, 0)[..., None] * heading


@jax.jit
def _opposite_edges(pull: Array, fallback: Array) -> Array:
    """Pulls that reach the ball's surface, along this one and against it."""
    heading = length_and_direction(jnp.where((pull != 0).any(-1, keepdims=True), pull, fallback))[1]
    return _STRONGEST_PULL * jnp.hstack([heading, -heading])


@dataclasses.dataclass(frozen=True)
class Adversarial(AmbiguitySet):
    """The laws that move each row within a ball, at a price for leaving the uniform law on it.

    The risk is mean_i τ·log E exp(loss(z, y_i)/τ), with z uniform on the ball around x_i.

    Args:
        radius: of the ball.
        order: its norm, 2 or `math.inf`.
        temperature: τ, in the units of the loss. Zero is adversarial training.
        num_samples: draws per row, rounded up to a multiple of 4.
        search_steps: rounds of ascent, from two starts, that place the samples.
        lower: the lower corner of a box that samples are clipped to, given as for `Gaussian`.
        upper: its upper corner.
    """

    radius: ArrayLike
    order: float
    temperature: ArrayLike
    _: dataclasses.KW_ONLY
    num_samples: int = 32
    search_steps: int = 4
    lower: PyTree = None
    upper: PyTree = None

    static_fields = ("order", "num_samples", "search_steps")
    feature_fields = ("lower", "upper")
    is_random = True

    def __post_init__(self) -> None:
        if isinstance(self.order, jax.core.Tracer) or self.order not in (2, math.inf):
            raise ValueError(f"order must be a static 2 or math.inf, got {self.order!r}.")
        check_size("Adversarial(", self.radius, None)
        check_number("temperature", self.temperature, at_least=0)
        check_count("num_samples", self.num_samples, 1, MAX_SAMPLES)
        check_count("search_steps", self.search_steps, 1, 64)

    @property
    def is_adaptive(self) -> bool:
        return True

    def check(self, x: PyTree) -> None:
        check_inside_box(self.lower, self.upper, x)

    def perturb(self, row: PyTree, noise: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf, move: leaf + times(self.radius, move), row, noise)

    def evaluate(self, loss: BatchLoss, key: Array) -> tuple[Array, RiskInfo]:
        batch = loss.batch
        shape, pairs = (_Ball if self.order == 2 else _Cube), -(-self.num_samples // 4)
        check_row_size(self.num_samples, batch.width)
        self.check(batch.x)
        bounds = [bound[None, None] for bound in box(self.lower, self.upper, batch.blank_row())]
        size = as_scalar("radius", self.radius, batch.dtype)
        temperature = as_scalar("temperature", self.temperature, batch.dtype)

        def soft_maxima(chunk: tuple[Batch, Array]) -> Array:
            batch, keys = chunk

            def losses(moves: Array) -> Array:
                points = jnp.clip(batch.flat()[:, None] + size * moves, *bounds)
                return dataclasses.replace(loss, batch=batch, chunk_size=None).at(
                    batch.unflatten(points)
                )

            def pull_at(moves: Array) -> Array:
                if is_in_shard_map():  # it would sum the gradients for moves that devices share
                    moves += jnp.zeros_like(losses(moves), shape=())
                return _pull(stop_gradient(jax.grad(lambda m: losses(m).sum())(moves)), temperature)

            def climb(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                pull = (state[0] + pull_at(shape.centre(state[1]))) / 2
                return pull, pull

            noise = jax.vmap(lambda key: shape.noise(key, 1 + 2 * pairs, batch.width, batch.dtype))(
                keys
            )
            random = noise[:, :1, : batch.width]
            edges = _opposite_edges(pull_at(jnp.zeros_like(random)), random)
            pull = repeat(climb, self.search_steps, (jnp.zeros_like(edges), edges))[0] / (
                1 - 0.5**self.search_steps
            )

            noise = noise[:, 1:].reshape(batch.size, 2, pairs, -1)
            moves = shape.sample(pull[:, :, None], jnp.concatenate([noise, -noise], 2))
            moves = moves.reshape(batch.size, -1, batch.width)
            log_ratio = mixture_log_ratio(
                *(shape.log_density(pull[:, k, None], moves) for k in (0, 1))
            )
            return tilt(WeightedSamples(losses(moves), log_ratio), temperature).value

        rows = batch, row_keys(key, batch.rows)
        values = map_rows(
            soft_maxima, rows, count=4 * pairs, width=batch.width, chunk_size=loss.chunk_size
        )
        return loss.mean(values), RiskInfo(no_multiplier(values), values, loss.weights)


def adversarial_risk(
    loss_fn: LossFn,
    key: Array,
    x: PyTree,
    y: PyTree = None,
    *,
    radius: ArrayLike,
    order: float,
    temperature: ArrayLike,
    num_samples: int = 32,
    search_steps: int = 4,
    lower: PyTree = None,
    upper: PyTree = None,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    chunk_size: int | None = None,
    axis_name: AxisName = None,
) -> Array:
    """mean_i τ·log E exp(loss(z, y_i)/τ), with z uniform on a ball around x_i.

    It runs from adversarial training at τ = 0 to training on uniform noise at τ = ∞. The
    arguments not listed here are those of `sinkhorn_risk`.

    Args:
        radius: of the ball.
        order: its norm, 2 or `math.inf`.
        temperature: τ, in the units of the loss.
        num_samples: draws per row, rounded up to a multiple of 4.
        search_steps: rounds of ascent, from two starts, that place the samples.
        lower: the lower corner of a box that samples are clipped to, given as for `Gaussian`.
        upper: its upper corner.

    Examples:
        >>> import math, jax, jax.numpy as jnp, dro_optax as dro
        >>> total, x = lambda x: x.sum(-1), jnp.zeros((4, 100))
        >>> ball = dict(radius=0.1, order=math.inf, temperature=0.0)
        >>> risk = jax.jit(lambda key, x: dro.adversarial_risk(total, key, x, **ball))
        >>> print(f"{risk(jax.random.key(0), x):.2f}")
        10.00
    """
    ball = Adversarial(
        radius, order, temperature,
        num_samples=num_samples, search_steps=search_steps, lower=lower, upper=upper,
    )  # fmt: skip
    return risk(
        loss_fn, x, y, ambiguity=ball, key=as_key(key),
        weights=weights, where=where, chunk_size=chunk_size, axis_name=axis_name,
    )[0]  # fmt: skip
