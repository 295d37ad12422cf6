"""What the sets that only reweight share: each solves one problem on a flat array of losses."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree
from dro_optax.losses.ambiguity import AmbiguitySet, RiskInfo
from dro_optax.losses.batch.batch import BatchLoss
from dro_optax.losses.batch.explicit_meshes import on_any_mesh
from dro_optax.losses.batch.rows import AxisName, Rows
from dro_optax.losses.reweighting.entries import Entries, flat_losses, gather_entries
from dro_optax.losses.reweighting.state import OnlineState, Step, advance, fresh_state


class Reweighted(NamedTuple):
    value: Array
    weights: Array
    multiplier: Array


class Reweighting(AmbiguitySet):
    """A set of laws on the rows as they are."""

    @abc.abstractmethod
    def reweight(self, entries: Entries) -> Reweighted:
        """The worst case of the whole batch."""

    @abc.abstractmethod
    def initial_duals(self) -> PyTree:
        """The set's part of the online state."""

    @abc.abstractmethod
    def track(self, duals: Any, entries: Entries, step: Step) -> tuple[Array, PyTree]:
        """The dual objective at these variables, a mean over the entries, and their next values."""

    def check_groups(self, groups: Any) -> None:
        """Raises if the set cannot work with these ids, which may be None or traced."""

    def entries(self, losses: Array, rows: Rows, groups: Any) -> Entries:
        self.check_groups(groups)
        return gather_entries(losses, rows, groups)

    def evaluate(self, loss: BatchLoss, key: Array) -> tuple[Array, RiskInfo]:
        losses, rows = loss.at_data(), loss.batch.rows
        entries = self.entries(losses, rows, loss.groups)
        value, weights, multiplier = self.reweight(entries)
        weights = rows.own(jnp.where(entries.total == 0, 0, weights))
        return entries.finish(value), RiskInfo(multiplier, losses, weights)

    def initial_state(self) -> OnlineState:
        return fresh_state(self.initial_duals())

    def evaluate_online(
        self, state: OnlineState, loss: BatchLoss, key: Array, rate: ArrayLike | None = None
    ) -> tuple[Array, OnlineState]:
        rows = loss.batch.rows
        entries = self.entries(loss.at_data(), rows, loss.groups)
        count = rows.sum(jnp.sign(jax.lax.stop_gradient(rows.weights)))
        # These weights sum to one in every batch, so they say nothing of the batch's own weight.
        return advance(self, state, entries._replace(total=count), count, rate)


@on_any_mesh("losses")
def reduce_losses(
    ambiguity: Reweighting,
    losses: ArrayLike,
    groups: ArrayLike | None,
    where: ArrayLike | None,
    weights: ArrayLike | None,
    axis_name: AxisName,
) -> Array:
    """The risk of an array of losses."""
    entries = ambiguity.entries(*flat_losses(losses, groups, where, weights, axis_name))
    return entries.finish(ambiguity.reweight(entries).value)
