"""Laws on the unit ball that are tilted by exp(pull·move), for importance sampling.

Uniform samples almost never land near the worst point of a wide ball.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dro_optax._common.arrays import length_and_direction

_WEAK_PULL = 0.1  # below it, a series is more accurate than the closed form


class Cube(NamedTuple):
    """The unit ℓ∞ ball, where the tilted law is a truncated exponential in each feature.

    Beyond a face of the box the loss no longer changes, so there the law is level.
    """

    faces: Array  # [rows, 2, width]: how far the box lets each feature rise and fall, at most one

    @staticmethod
    def noise(key: Array, count: int, width: int, dtype: jnp.dtype) -> Array:
        return jax.random.uniform(key, (count, width), dtype, -1, 1)

    @staticmethod
    def centre(pull: Array) -> Array:
        """Roughly the tilted law's mean."""
        return pull / jnp.sqrt(9 + pull**2)

    def _stretches(self, pull: Array, rate: Array) -> tuple[Array, Array, Array, Array]:
        """From the favoured end: the level length, the sloping one, its mass, and all mass."""
        rise, fall = self.faces[:, :1], self.faces[:, 1:]
        level = jnp.where(rate > _WEAK_PULL, 1 - jnp.where(pull < 0, fall, rise), 0)
        sloping = jnp.where(rate > _WEAK_PULL, rise + fall, 2)
        mass = -jnp.expm1(-rate * sloping) / rate
        return level, sloping, mass, level + mass + (2 - level - sloping) * jnp.exp(-rate * sloping)

    @jax.jit
    def sample(self, pull: Array, noise: Array) -> Array:
        rate = jnp.maximum(jnp.abs(pull), 1e-12)
        level, sloping, mass, total = self._stretches(pull, rate)
        drawn = total * jnp.minimum((1 + noise) / 2, 1 - 1e-7)
        down = jnp.minimum(rate * jnp.clip(drawn - level, 0, mass), 1 - 1e-7)
        beyond = jnp.maximum(drawn - level - mass, 0) * jnp.exp(jnp.minimum(rate * sloping, 80))
        inwards = jnp.minimum(jnp.minimum(drawn, level) - jnp.log1p(-down) / rate + beyond, 2)
        return jnp.where(pull < 0, inwards - 1, 1 - inwards)

    @jax.jit
    def log_density(self, pull: Array, moves: Array) -> Array:
        """Of the tilted law over the uniform one."""
        rate = jnp.maximum(jnp.abs(pull), _WEAK_PULL)
        level, sloping, _, total = self._stretches(pull, rate)
        descent = jnp.clip(1 - jnp.sign(pull) * moves - level, 0, sloping)
        strong = -rate * descent - jnp.log(total / 2)
        weak = pull * moves - pull**2 / 6 + jnp.minimum(pull**2, 1) ** 2 / 180
        return jnp.where(rate > _WEAK_PULL, strong, weak).sum(-1)


class Ball:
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
        strength, pole = Ball._squeeze(pull)
        return pole * strength / (2 - strength)

    @staticmethod
    @jax.jit
    def sample(pull: Array, noise: Array) -> Array:
        strength, pole = Ball._squeeze(pull)
        points = length_and_direction(noise)[1][..., :-2]
        cosine = jnp.sum(points * pole, -1, keepdims=True)
        divisor = 1 - strength * (1 - cosine) / 2
        height = 1 - (1 - strength) * (1 - cosine) / divisor
        return height * pole + jnp.sqrt(1 - strength) / divisor * (points - cosine * pole)

    @staticmethod
    @jax.jit
    def log_density(pull: Array, moves: Array) -> Array:
        strength, pole = Ball._squeeze(pull)
        nearness = jnp.minimum(1 + jnp.sum(moves * pole, -1, keepdims=True), 2) / 2
        per_axis = jnp.log1p(-strength) / 2 - jnp.log1p(-strength * nearness)
        return (pull.shape[-1] + 1) * per_axis[..., 0]
