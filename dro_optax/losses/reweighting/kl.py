"""The losses on arrays, whose worst case reweights samples that the user drew."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from dro_optax._common.arrays import normalize_masses
from dro_optax.losses.ambiguity import (
    AmbiguitySet,
    RiskInfo,
    check_size,
)
from dro_optax.losses.batch.batch import BatchLoss
from dro_optax.losses.batch.explicit_meshes import on_any_mesh
from dro_optax.losses.batch.inputs import as_floats, as_masses
from dro_optax.losses.batch.rows import AxisName, Rows
from dro_optax.losses.dual import Dual, WeightedSamples, estimate_at, find_temperature, make_dual


@jax.jit
def _masked_dual(losses: Array, masses: Array, rows: Rows, dual: Dual) -> tuple[Array, Array]:
    """The value and its temperature."""
    is_empty = (masses == 0).all(-1, keepdims=True)
    losses = jnp.where(masses == 0, 0, losses)
    masses = normalize_masses(jnp.where(is_empty, 1, masses))
    samples, shares = WeightedSamples(losses, masses=masses), rows.normalized()
    temperature = find_temperature(samples, shares, dual)
    value = estimate_at(samples, shares, dual, temperature).value
    # Rounding must not put a worst case below the average case.
    counted = rows.weights[:, None] * masses * losses.shape[1]
    total, count = (rows.across_devices(each.sum()) for each in (counted * losses, counted))
    floor = total / jnp.where(count == 0, 1, count)
    return value + stop_gradient(jnp.where(value < floor, floor - value, 0)), temperature


@jax.jit
def kl_dual(losses: Array, rows: Rows, dual: Dual) -> tuple[Array, Array]:
    """The value and λ of KL-DRO, which is the dual of one row whose kernel is the data."""
    losses, masses = rows.gather(losses)[None], rows.gather(rows.weights)[None]
    return _masked_dual(losses, masses, Rows(jnp.sign(stop_gradient(masses).max(-1))), dual)


@dataclasses.dataclass(frozen=True)
class KL(AmbiguitySet):
    """Reweightings of the rows within `radius` nats, as in `kl_loss`."""

    radius: ArrayLike | None = None
    multiplier: ArrayLike | None = None

    def __post_init__(self) -> None:
        check_size("KL(", self.radius, self.multiplier)

    def evaluate(self, loss: BatchLoss, key: Array) -> tuple[Array, RiskInfo]:
        losses = loss.at_data()
        dual = make_dual(1.0, self.radius, self.multiplier, losses.dtype)
        value, multiplier = kl_dual(losses, loss.batch.rows, dual)
        weights = jax.grad(lambda losses: kl_dual(losses, loss.batch.rows, dual)[0])(
            stop_gradient(losses)
        )
        return value, RiskInfo(multiplier, losses, weights)


def _as_losses(losses: ArrayLike, *axes: str) -> Array:
    array = as_floats(jnp.asarray(losses))
    if array.ndim != len(axes) or array.size == 0:
        raise ValueError(
            f"losses must have non-empty shape [{', '.join(axes)}], got {array.shape}."
        )
    return array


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

    Examples:
        >>> import dro_optax as dro
        >>> print(f"{dro.sinkhorn_loss([[0.0, 1.0], [2.0, 5.0]], epsilon=0.1, radius=1.0):.2f}")
        3.00
    """
    check_size("Sinkhorn(kernel, ", radius, multiplier)
    array = _as_losses(losses, "rows", "samples")
    masses = as_masses(array.shape, where, weights, array.dtype)
    dual = make_dual(epsilon, radius, multiplier, array.dtype)
    rows = Rows(masses.max(-1), axis_name)
    return _masked_dual(array, (masses != 0).astype(array.dtype), rows, dual)[0]


@on_any_mesh("losses")
def kl_loss(
    losses: ArrayLike,
    *,
    radius: ArrayLike | None = None,
    multiplier: ArrayLike | None = None,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """The largest mean of `losses` [n] over reweightings within `radius` nats of the data.

    It equals λ·radius + λ·log mean exp(losses/λ) at the best λ. The other arguments are those
    of `sinkhorn_loss`.

    Examples:
        >>> import dro_optax as dro
        >>> print(f"{dro.kl_loss([0.0, 1.0], radius=0.1):.4f}")
        0.7198
    """
    check_size("KL(", radius, multiplier)
    array = _as_losses(losses, "rows")
    rows = Rows(as_masses(array.shape, where, weights, array.dtype), axis_name)
    return kl_dual(array, rows, make_dual(1.0, radius, multiplier, array.dtype))[0]
