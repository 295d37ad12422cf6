"""The Sinkhorn dual on samples that the user drew."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.arrays import normalize_masses, safe_divisor
from dro_optax.losses.ambiguity import check_size
from dro_optax.losses.batch.explicit_meshes import on_any_mesh
from dro_optax.losses.batch.inputs import as_floats, as_masses, join_lists
from dro_optax.losses.batch.rows import AxisName, Rows
from dro_optax.losses.dual import (
    Dual,
    WeightedSamples,
    estimate_at,
    find_temperature,
    make_dual,
    no_lower_than,
)


@jax.jit
def _masked_dual(losses: Array, mask: Array, rows: Rows, dual: Dual) -> Array:
    """`mask` is [n, m], or [n, 1] if it leaves out whole rows only."""
    mask *= jnp.sign(jax.lax.stop_gradient(rows.weights))[:, None]
    losses, masses = jnp.where(mask == 0, 0, losses), None
    if mask.shape[1] > 1:
        masses = normalize_masses(jnp.where((mask == 0).all(-1, keepdims=True), 1, mask))
    samples, shares = WeightedSamples(losses, masses=masses), rows.normalized()
    value = estimate_at(samples, shares, dual, find_temperature(samples, shares, dual)).value
    counted = rows.weights[:, None] * (1 if masses is None else masses * losses.shape[1])
    counted = jnp.broadcast_to(counted, losses.shape)
    total, count = (rows.across_devices(each.sum()) for each in (counted * losses, counted))
    return no_lower_than(total / safe_divisor(count), value)


@on_any_mesh("losses")
def sinkhorn_loss(
    losses: ArrayLike,
    *,
    epsilon: ArrayLike,
    radius: ArrayLike | None = None,
    multiplier: ArrayLike | None = None,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """The Sinkhorn dual λρ̄ + mean_i λε·log mean_j exp(losses_ij / λε), on given samples.

    Args:
        losses: [n, m], the losses of m draws from the kernel around each of n rows.
        epsilon: the kernel's ε.
        radius: ρ̄. The worst case may diverge from the kernel by ρ̄/ε nats on average. From
            log m nats on, the result is the mean of the row maxima.
        multiplier: λ. None solves for it; a number fixes it; a traced parameter learns it.
        where: [n, m] or [n], False for entries to leave out. They may hold NaN.
        weights: [n], relative weights of the rows.
        axis_name: the axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        The risk, a scalar.

    Examples:
        >>> import dro_optax as dro
        >>> print(f"{dro.sinkhorn_loss([[0.0, 1.0], [2.0, 5.0]], epsilon=0.1, radius=1.0):.2f}")
        3.00
    """
    check_size("Sinkhorn(kernel, ", radius, multiplier)
    array = as_floats(jnp.asarray(join_lists(losses)))
    if array.ndim != 2 or array.size == 0:
        raise ValueError(f"losses must have non-empty shape [rows, samples], got {array.shape}.")
    shape = array.shape if np.ndim(join_lists(where)) > 1 else array.shape[:1]
    mask = as_masses(shape, where, None, array.dtype).reshape(len(array), -1)
    rows = Rows(as_masses(array.shape[:1], None, weights, array.dtype) * mask.max(-1), axis_name)
    return _masked_dual(array, mask, rows, make_dual(epsilon, radius, multiplier, array.dtype))
