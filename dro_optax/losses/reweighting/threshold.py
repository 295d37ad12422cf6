"""Finds the worst losses that meet a condition: exactly, in a fixed number of passes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from dro_optax.losses.batch.loops import repeat

# On an accelerator a pass costs more than very many comparisons in it do. So there each of a few
# losses is tried as the threshold at once, and among more a pass tries 255 thresholds.
_FEW_ON_ACCELERATORS = 8192
_BITS_PER_PASS_ON_ACCELERATORS = 8


def split_power_of_two(losses: Array) -> tuple[Array, Array]:
    """The losses as a power of two times numbers of order one, whose squares stay in range.

    XLA may otherwise compute a loss twice, with and without a fused multiply-add, and so break
    ties differently in two places. It stores a quotient, and whatever passes a barrier.
    """
    largest = jnp.maximum(
        jnp.abs(lax.stop_gradient(losses)).max(), jnp.finfo(losses.dtype).tiny ** 0.5
    )
    scale = jnp.ldexp(jnp.full_like(largest, 0.25), jnp.frexp(largest)[1])
    return scale, lax.optimization_barrier(losses / scale)


def smallest_tail(losses: Array, is_enough: Callable[[Array], Array]) -> Array:
    """The mask losses > t for the largest t at which `is_enough(t)`, or else all of them.

    The condition must hold up to some t and not beyond. That t is found bit by bit, among all the
    floating-point numbers in their order.
    """
    is_cpu = jax.default_backend() == "cpu"
    if not is_cpu and len(losses) <= _FEW_ON_ACCELERATORS:
        return losses > losses.max(where=jax.vmap(is_enough)(losses), initial=-jnp.inf)
    bits = 8 * losses.dtype.itemsize
    unsigned, lowest = jnp.dtype(f"uint{bits}"), losses.min()
    per_pass = 1 if is_cpu else _BITS_PER_PASS_ON_ACCELERATORS
    sign = unsigned.type(1 << (bits - 1))

    def number(rank: Array) -> Array:
        return lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), losses.dtype)

    def find_digit(place: Array, rank: Array) -> Array:
        shift = (bits - per_pass * (place + 1)).astype(unsigned)
        thresholds = number(rank + (jnp.arange(1, 2**per_pass, dtype=unsigned) << shift))
        is_below = (thresholds < lowest) | jax.vmap(is_enough)(thresholds)
        return rank + (is_below.sum(dtype=unsigned) << shift)

    return losses > number(repeat(find_digit, bits // per_pass, jnp.zeros((), unsigned)))
