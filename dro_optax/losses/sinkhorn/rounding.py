"""Tells whether floating-point rounding hides the kernel's moves from the loss."""

import jax
import jax.numpy as jnp
from jax import Array

from dro_optax._common.arrays import length_and_direction
from dro_optax.losses.batch.rows import Rows
from dro_optax.losses.search.noise import Draws
from dro_optax.losses.search.perturbed_loss import PerturbedLoss

_PAIRS = 256  # in the whole batch, with 2 to 32 for each row
_STEP = 0.25  # standard deviations: short enough that few pairs have a kink or a jump between them
_LARGE_MISS, _MOST_MISSES = 0.08, 0.3  # of the slope; and of the pairs, weighted by squared slope
_LEAST_RESPONSE = 0.92  # of the predicted change; the premium falls by half of what is lost
_MOST_ROUGHNESS = 0.1  # rounding adds a quarter of this share to the premium


def is_lost_in_rounding(perturbed: PerturbedLoss, key: Array, deviation: Array) -> Array:
    """Compares the loss's change over short steps with what its gradients predict.

    `deviation` is the change in the loss that matters, √(T·premium).
    """
    rows = perturbed.batch.rows
    count = min(max(_PAIRS // rows.total_count, 2), 32)
    starts, steps = jnp.split(perturbed.draw_points(key, 2 * count)[0], 2, 1)
    steps *= _STEP
    losses, slopes = perturbed.losses_and_slopes(jnp.hstack([starts, starts + steps]))
    before, tangents = jax.jvp(lambda u: perturbed.points(Draws(u)), (starts,), (steps,))
    after = perturbed.points(Draws(starts + steps))
    stuck = jax.tree.map(lambda a, b, move: (a == b) & (move != 0), before, after, tangents)
    return _judge(losses, slopes, steps, jax.tree.leaves(stuck), rows, deviation)


@jax.jit
def _judge(
    losses: Array, slopes: Array, steps: Array, stuck: list[Array], rows: Rows, deviation: Array
) -> Array:
    def mean(values: Array) -> Array:
        return rows.mean(values.astype(losses.dtype).mean(1))

    slopes = jnp.add(*jnp.split(slopes, 2, 1)) / 2
    lengths = length_and_direction(slopes)[0]
    steepest = rows.max(jnp.where(rows.weights[:, None] > 0, lengths, 0))
    unit = jnp.where(steepest > 0, steepest, 1)
    lengths, predicted = lengths / unit, jnp.sum(slopes * steps, -1) / unit
    actual = -jnp.subtract(*jnp.split(losses, 2, 1)) / unit
    misses = jnp.abs(actual - predicted)
    missed = jnp.where(misses > _LARGE_MISS * lengths, lengths**2, 0)
    is_common = mean(missed) > _MOST_MISSES * mean(lengths**2)
    is_deaf = mean(actual * predicted) < _LEAST_RESPONSE * mean(predicted**2)
    is_rough = mean(misses**2) > _MOST_ROUGHNESS * (deviation / unit) ** 2
    # Without a gradient there is no telling which features matter, so every one must move.
    is_stuck = jnp.stack([(mean(leaf) > 0.5).any() for leaf in stuck if leaf.size]).any()
    return jnp.where(steepest > 0, is_common & (is_deaf | is_rough), is_stuck)
