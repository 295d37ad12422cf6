"""Reductions over the rows of a batch, which `shard_map` or `pmap` may have split up."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax

from dro_optax._common.arrays import per_row

AxisName = Hashable | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """The weights of this device's rows. Every reduction covers all the devices on the axis."""

    weights: Array
    axis_name: AxisName = dataclasses.field(default=None, metadata={"static": True})

    @property
    def total_count(self) -> int:
        return len(self.weights) * (1 if self.axis_name is None else lax.axis_size(self.axis_name))

    @property
    def first(self) -> Array | int:
        """The place of this device's first row in the whole batch."""
        return 0 if self.axis_name is None else lax.axis_index(self.axis_name) * len(self.weights)

    def places(self) -> Array:
        return self.first + jnp.arange(len(self.weights), dtype=jnp.int32)

    def across_devices(self, subtotal: Array) -> Array:
        return subtotal if self.axis_name is None else lax.psum(subtotal, self.axis_name)

    def sum(self, values: Array) -> Array:
        return self.across_devices(values.sum(0))

    def mean(self, values: Array) -> Array:
        return self.sum(per_row(self.weights, values) * values)

    def max(self, values: Array) -> Array:
        """The largest of all entries, as a constant."""
        largest = lax.stop_gradient(values).max()
        return largest if self.axis_name is None else lax.pmax(largest, self.axis_name)

    def any(self, flags: Array) -> Array:
        return self.max(flags.astype(jnp.int32)) > 0

    def best(self, values: Array, scores: Array) -> Array:
        """`values[scores.argmax()]`, as a sum, since indexing would gather sharded values."""
        places = self.places()
        place = -self.max(jnp.where(scores == self.max(scores), -places, -self.total_count))
        chosen = jnp.where(per_row(places == place, values), values, jnp.zeros_like(values))
        return self.sum(chosen).astype(values.dtype)

    def gather(self, values: Array) -> Array:
        """All rows' values. Unlike `all_gather`, a sum is known to be the same on every device."""
        if self.axis_name is None:
            return values
        whole = jnp.zeros_like(values, shape=(self.total_count, *values.shape[1:]))
        return self.across_devices(lax.dynamic_update_slice_in_dim(whole, values, self.first, 0))

    def own(self, values: Array) -> Array:
        """This device's part of values for the whole batch."""
        if self.axis_name is None:
            return values
        return lax.dynamic_slice_in_dim(values, self.first, len(self.weights))

    def normalized(self) -> "Rows":
        total = self.sum(self.weights)
        return Rows(self.weights / jnp.where(total == 0, 1, total), self.axis_name)
