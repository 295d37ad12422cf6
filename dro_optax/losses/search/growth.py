"""Tells whether a Sinkhorn risk is finite, which no sample can, from the loss far away."""

import jax
import jax.numpy as jnp
from jax import Array

from dro_optax._common.arrays import length_and_direction
from dro_optax.losses.batch.loops import repeat
from dro_optax.losses.batch.rows import Rows
from dro_optax.losses.search.noise import along
from dro_optax.losses.search.perturbed_loss import PerturbedLoss

_FAR = 1e4  # standard deviations
_GROWTH_STEPS = 12


def critical_temperature(perturbed: PerturbedLoss, start: Array) -> Array:
    """The loss's greatest curvature far out in the noise. Below it, the true dual is infinite.

    It is itself infinite if the loss grows faster than a quadratic there. The search for
    that curvature begins along the unit directions `start`.
    """
    batch = perturbed.batch

    def steps(*fractions: float) -> Array:
        return jnp.tile(_FAR * jnp.array([fractions], batch.dtype), (batch.size, 1))

    def turn(_: Array, direction: Array) -> Array:
        ends = along(direction, steps(1, -1))
        slope, heading = length_and_direction(perturbed.slopes(ends, steps(1, -1)[0]))
        return jnp.where(slope[:, None] > 0, heading, direction)

    direction = repeat(turn, _GROWTH_STEPS, start)
    fractions = [sense * size for size in (1, 1 / 2, 1 / 4, 3 / _FAR, 0) for sense in (1, -1)]
    losses = perturbed.losses(along(direction, steps(*fractions)))
    return _far_curvature(jax.lax.stop_gradient(losses), batch.rows)


@jax.jit
def _far_curvature(losses: Array, rows: Rows) -> Array:
    losses = jnp.where((rows.weights > 0)[:, None], losses, 0)
    far, half, quarter, near, centre = jnp.split(losses, 5, axis=1)
    # Second differences, less what rounding could explain.
    outer = far - 2 * half + centre - 1e-4 * jnp.abs(far)
    inner = half - 2 * quarter + centre
    is_unbounded = far - centre > 1e3 * rows.max(jnp.fmax(jnp.abs(near - centre), 0))
    steepens = is_unbounded & (inner > 0) & (outer > 4.1 * inner)
    curvature = jnp.where(is_unbounded & (outer > 0), 4 * outer / _FAR**2, 0)
    return rows.max(jnp.where(steepens | (far == jnp.inf), jnp.inf, curvature))


def is_finite(critical: Array, temperature: Array, is_solved: bool) -> Array:
    """A solved temperature can always rise to a finite critical one; a fixed one cannot."""
    return (critical <= temperature) | (is_solved & (critical < jnp.inf))
