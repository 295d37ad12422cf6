"""τ·log E exp(loss/τ) over each row's ball, from samples tilted towards its two peaks."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from dro_optax._common.arrays import length_and_direction, safe_divisor
from dro_optax.losses.dual import WeightedSamples, mixture_log_ratio, tilt
from dro_optax.losses.search.ascent import Ascent, Probe, ascend, start_ascent, unit
from dro_optax.losses.wasserstein.moved_loss import MovedLoss
from dro_optax.losses.wasserstein.tilted_laws import Ball, Cube
from dro_optax.losses.wasserstein.transport import Moves

_TILTING_STEPS = 4
_STRONGEST_PULL = 1e12
_WIDEST_COPY = 0.3  # of the ball; over a wider one, the loss at its centre says too little


class SoftMaxima(NamedTuple):
    values: Array  # [rows]
    moves: Any  # [rows, count, width], or None where they are not wanted
    probabilities: Array  # [rows, count]
    variances: Array  # [rows], of the values over keys


def soft_maxima(
    moved: MovedLoss, keys: Array, peaks: Moves, temperature: Array, pairs: int
) -> SoftMaxima:
    """From the highest peak, and `pairs` mirrored pairs of samples around each of the two."""
    width = peaks.move.shape[-1]
    ends = jnp.hstack([jnp.ones_like(moved.x), -jnp.ones_like(moved.x)])
    law = Ball() if moved.norm.order == 2 else Cube(stop_gradient(jnp.abs(moved.in_box(ends))))
    pull = _pulls(moved, law, peaks, stop_gradient(temperature))
    noise = jax.vmap(lambda key: law.noise(key, 2 * pairs, width, pull.dtype))(keys)
    halves = jnp.split(noise, 2, 1)
    moves = jnp.hstack(
        [law.sample(pull[:, k, None], jnp.hstack([h, -h])) for k, h in enumerate(halves)]
    )
    log_ratio = mixture_log_ratio(*(law.log_density(pull[:, k, None], moves) for k in (0, 1)))

    # In the cold, the samples may all miss a peak at a kink or inside the ball. A copy of the ball,
    # shrunk towards the peak, then gives the better bound.
    dimensions, gain = jnp.sum(moved.scale > 0).astype(pull.dtype), peaks.gain[:, 0]
    copy = stop_gradient(temperature) * dimensions / safe_divisor(gain)
    is_narrow = ((gain > 0) & (copy < _WIDEST_COPY)) | (temperature == 0)
    copy = jnp.where(is_narrow & (gain > 0), copy, 0)
    moves = jnp.hstack([(1 - copy)[:, None, None] * peaks.move[:, :1], moves])
    centre, losses = jnp.split(moved.losses(moves), [1], 1)
    entropy = dimensions * jnp.log(safe_divisor(copy))
    bound = centre[:, 0] + jnp.where(is_narrow, temperature, 0) * entropy
    tilted = tilt(WeightedSamples(losses, log_ratio), temperature)

    is_bound = (is_narrow & (bound >= tilted.value))[:, None]
    shares = jnp.where(is_bound, 0, tilted.probabilities)
    deviations = shares * (losses - jnp.sum(shares * losses, 1, keepdims=True))
    return SoftMaxima(
        values=jnp.where(is_bound[:, 0], bound, tilted.value),
        moves=moves,
        probabilities=jnp.hstack([is_bound.astype(shares.dtype), shares]),
        variances=jnp.sum(deviations**2, 1),
    )


def _pulls(moved: MovedLoss, law: Ball | Cube, peaks: Moves, temperature: Array) -> Array:
    """[rows, 2, width]: the gradient over τ at the centre of the law that it tilts."""

    def pull(ascent: Ascent) -> Array:
        slope = ascent.notes
        strength = jnp.minimum(slope / jnp.where(slope > 0, temperature, 1), _STRONGEST_PULL)
        return strength[..., None] * unit(ascent.aim)

    def probe(step: Array, ascent: Ascent) -> Probe:
        centre = jnp.where(step == 0, peaks.move, law.centre(pull(ascent)))
        gradient = moved.gains_and_gradients(centre)[1]
        if moved.norm.order == 2:  # that law does not know the box, and would be tilted out of it
            is_inside = jnp.abs(moved.in_box(centre)) >= 0.99 * jnp.abs(centre)
            gradient = jnp.where(is_inside, gradient, 0)
        slope = length_and_direction(gradient)[0]
        is_first = jnp.full_like(slope, step == 0, bool)
        position = jnp.where(is_first[..., None], 0, unit(ascent.aim))
        return Probe(
            position, gradient, is_first, jnp.where(is_first, slope, (slope + ascent.notes) / 2)
        )

    return pull(ascend(probe, start_ascent(peaks.move, jnp.zeros_like(peaks.gain)), _TILTING_STEPS))
