"""An unbiased gradient of each row's robust loss, from a few of its samples."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from dro_optax.losses.batch.loops import trace
from dro_optax.losses.search.noise import Draws
from dro_optax.losses.search.perturbed_loss import PerturbedLoss

# A loss that closes over more numbers than both of these is taken for a network.
_NUMBERS_PER_FEATURE, _LEAST_NUMBERS = 4, 2048


def is_network(perturbed: PerturbedLoss) -> bool:
    """Whether the model, and not the sampling around it, is what a gradient spends its time on."""
    batch = perturbed.batch
    inputs = perturbed.inputs(Draws(perturbed.origin()))
    _, closure = trace(lambda batch, inputs: batch.losses(perturbed.loss_fn, inputs), batch, inputs)
    numbers = sum(jnp.size(array) for array in closure)
    return numbers > max(_NUMBERS_PER_FEATURE * batch.width, _LEAST_NUMBERS)


@functools.partial(jax.jit, static_argnames="count")
def resample(probabilities: Array, uniforms: Array, count: int) -> Array:
    """[rows, count] indices, evenly spaced in cumulative probability from `uniforms` [rows]."""
    levels = (jnp.arange(count, dtype=uniforms.dtype)[None] + uniforms[:, None]) / count
    below = jnp.cumsum(probabilities, -1)
    return jnp.sum(below[:, None, :-1] < (levels * below[:, -1:])[..., None], -1)


def gradient_carrier(perturbed: PerturbedLoss, points: Array, temperature: Array) -> Array:
    """Zeros [rows, 1] with the derivatives of T·log E exp(loss/T), from its worst case's points."""
    losses = perturbed.losses(Draws(stop_gradient(points)))
    return _carrier(losses, stop_gradient(temperature))


@jax.jit
def _carrier(losses: Array, temperature: Array) -> Array:
    losses = jnp.where(jnp.isfinite(losses), losses, 0)
    changes = losses - stop_gradient(losses)
    # The variance has no first derivative here. Its second is the worst case's response.
    variance = changes.var(-1, ddof=int(losses.shape[1] > 1), keepdims=True)
    response = variance / jnp.where(temperature > 0, 2 * temperature, jnp.inf)
    return changes.mean(-1, keepdims=True) + response
