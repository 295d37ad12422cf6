"""Losses of any shape, with their mask, weights and groups, as flat and clean arrays."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.arrays import safe_divisor
from dro_optax.losses.batch.inputs import as_floats, as_groups, as_masses, join_lists
from dro_optax.losses.batch.rows import AxisName, Rows


class Entries(NamedTuple):
    """The whole batch, on every device. Arrays are [n], and some entry always has weight."""

    losses: Array  # finite; an entry that does not count holds the least loss that does
    weights: Array  # summing to one
    groups: Array | None
    total: Array  # of the weights as given, so zero if all was masked
    spoiled: Array  # zero, or the infinity or NaN that the value must show

    def mean(self, values: Array) -> Array:
        return jnp.sum(self.weights * values)

    def finish(self, value: Array) -> Array:
        """The value for the input as it was given."""
        return jnp.where(self.total == 0, 0, value) + self.spoiled


def flat_losses(
    losses: ArrayLike,
    groups: ArrayLike | None,
    where: ArrayLike | None,
    weights: ArrayLike | None,
    axis_name: AxisName,
) -> tuple[Array, Rows, Any]:
    """This device's losses, their weights as given, and their groups."""
    array = jnp.atleast_1d(as_floats(jnp.asarray(join_lists(losses))))
    if array.size == 0:
        raise ValueError(f"losses must not be empty, got shape {array.shape}.")
    rows = Rows(as_masses(array.shape, where, weights, array.dtype).ravel(), axis_name)
    return array.ravel(), rows, as_groups(array.shape, groups, where, weights)


@jax.jit
def gather_entries(losses: Array, rows: Rows, groups: Array | None) -> Entries:
    losses, masses = rows.gather(losses), rows.gather(rows.weights)
    total = masses.sum()
    is_bad = (masses != 0) & ~jnp.isfinite(losses)
    is_good = (masses != 0) & ~is_bad
    least = jax.lax.stop_gradient(losses).min(where=is_good, initial=jnp.inf)
    spoiled = jnp.where(is_bad, jnp.where(losses > 0, losses, jnp.nan), 0).sum()
    return Entries(
        losses=jnp.where(is_good, losses, jnp.where(least < jnp.inf, least, 0)),
        weights=jnp.where(total == 0, 1 / len(masses), masses / safe_divisor(total)),
        groups=None if groups is None else rows.gather(groups),
        total=total,
        spoiled=jnp.where(jnp.isnan(total), jnp.nan, spoiled),
    )
