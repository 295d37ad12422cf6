"""Group DRO: the mixtures of known groups."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from dro_optax._common.arrays import safe_divisor
from dro_optax.losses.ambiguity import no_multiplier
from dro_optax.losses.batch.inputs import check_count
from dro_optax.losses.batch.rows import AxisName
from dro_optax.losses.reweighting.base import Reweighted, Reweighting, reduce_losses
from dro_optax.losses.reweighting.entries import Entries
from dro_optax.losses.reweighting.state import Step, zero

_MOST_GROUPS = 2**24
_ENTRIES_PER_SUM = 1024  # a scatter adds one by one, so a longer sum would lose digits
_LEAST_LOG_SHARE = -10.0  # below the leader's; from lower down a group would take long to return
# Ascent alone circles the optimum for long. Leaning on the groups' recent losses damps that.
_ASCENT, _DAMPING = 2.0, 3.0


class Mixture(NamedTuple):
    """The online state. The first three are [num_groups]."""

    log_shares: Array  # in the worst case, up to a constant
    frequencies: Array  # in the data
    means: Array  # of their recent losses
    distance: Array  # of the losses from the worst case's mean

    @property
    def shares(self) -> Array:
        """Each group's weight in the worst case. It is zero for one that has not been seen."""
        is_known = self.frequencies > 0
        recent = self.means - self.means.max(where=is_known, initial=self.means.min())
        logits = self.log_shares + _DAMPING * recent / safe_divisor(self.distance)
        return jax.nn.softmax(logits, where=is_known | ~is_known.any())


@dataclasses.dataclass(frozen=True)
class Groups(Reweighting):
    """All mixtures of the groups that are present. See `group_loss`.

    Args:
        num_groups: the ids, passed as `groups`, run from 0 to one less than this.
    """

    num_groups: int

    static_fields = ("num_groups",)

    def __post_init__(self) -> None:
        check_count("num_groups", self.num_groups, 1, _MOST_GROUPS)

    def _is_id(self, groups: Any) -> Any:
        return (groups >= 0) & (groups < self.num_groups) & (groups % 1 == 0)

    def check_groups(self, groups: Any) -> None:
        if groups is None:
            raise ValueError("Groups needs each row's group: pass groups=.")
        if isinstance(groups, np.ndarray) and not (is_id := self._is_id(groups)).all():
            raise ValueError(
                f"groups must hold integers from 0 to num_groups - 1 = {self.num_groups - 1}, "
                f"got {groups[~is_id][0]}."
            )

    def _sum_by_group(self, entries: Entries, gaps: Array) -> tuple[Array, Array, Array, Array]:
        """The ids, each group's weight and weighted sum of gaps, and one, or NaN for a bad id."""
        assert entries.groups is not None
        is_valid = (self._is_id(entries.groups) | (entries.weights == 0)).all()
        ids = jnp.clip(entries.groups.astype(jnp.int32), 0, self.num_groups - 1)
        terms = jnp.stack([entries.weights, entries.weights * gaps], 1)
        bucket_size = max(_ENTRIES_PER_SUM, self.num_groups)
        masses, sums = jax.ops.segment_sum(terms, ids, self.num_groups, bucket_size=bucket_size).T
        return ids, masses, sums, jnp.where(is_valid, 1, jnp.nan).astype(gaps.dtype)

    @jax.jit
    def reweight(self, entries: Entries) -> Reweighted:
        centre = stop_gradient(entries.mean(entries.losses))
        ids, masses, sums, validity = self._sum_by_group(entries, entries.losses - centre)
        means = lax.optimization_barrier(sums / safe_divisor(masses))
        is_worst = (masses > 0) & (means == means.max(where=masses > 0, initial=-jnp.inf))
        shares = validity * is_worst.astype(means.dtype) / is_worst.sum(dtype=means.dtype)
        worst = entries.weights * (shares / safe_divisor(masses))[ids]
        return Reweighted(centre + jnp.sum(shares * means), worst, no_multiplier(means))

    def initial_duals(self) -> Mixture:
        log_shares, frequencies, means = jnp.zeros((3, self.num_groups), float)
        return Mixture(log_shares, frequencies, means, zero())

    @jax.jit
    def track(self, duals: Mixture, entries: Entries, step: Step) -> tuple[Array, Mixture]:
        is_known, shares = duals.frequencies > 0, duals.shares
        ratios = jnp.where(is_known, shares / safe_divisor(duals.frequencies), 1)
        level = jnp.sum(shares * duals.means)
        level = jnp.where(step.is_first, stop_gradient(entries.mean(entries.losses)), level)
        gaps = entries.losses - level
        _, masses, sums, validity = self._sum_by_group(entries, gaps)

        frequencies = duals.frequencies + step.census_size * (masses - duals.frequencies)
        distance = duals.distance + step.size * (entries.mean(jnp.abs(gaps)) - duals.distance)
        leads = jnp.where(is_known, duals.means - level, 0)
        surprises = sums - masses * leads
        # A group's variables move with its own rows, so those of a rare one are no noisier.
        pace = step.size * 2 * jnp.sqrt(jnp.sum(frequencies > 0, dtype=gaps.dtype))
        means = level + leads + surprises * pace / jnp.maximum(pace * masses, 1)
        # Exponentiated gradient ascent, in units of the losses' spread.
        slopes = (frequencies * leads + surprises) / safe_divisor(distance)
        log_shares = duals.log_shares + jnp.clip(_ASCENT * pace * slopes, -1, 1)
        log_shares -= log_shares.max(where=frequencies > 0, initial=log_shares.min())
        log_shares = jnp.where(frequencies > 0, jnp.maximum(log_shares, _LEAST_LOG_SHARE), 0)
        value = level + validity * jnp.sum(ratios * sums)
        return value, Mixture(log_shares, frequencies, means, distance)


def group_loss(
    losses: ArrayLike,
    groups: ArrayLike,
    *,
    num_groups: int,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """The largest of the groups' mean losses. Groups with no weight in the batch are left out.

    Args:
        losses: an array of any shape.
        groups: the ids, shaped like `losses` or like its leading axes. An entry that does not count
            may have any id.
        num_groups: the ids run from 0 to one less than this.
        where: like `losses`, or like its leading axes; False for entries to leave out. They may
            hold NaN.
        weights: relative weights of the entries, shaped like `losses` or like its leading axes.
        axis_name: the axis of `shard_map` or `pmap` over which the batch is split.

    Returns:
        The risk, or zero if no entry counts. Its gradient in `losses` is the worst case's weights.

    Examples:
        >>> import dro_optax as dro
        >>> print(dro.group_loss([1.0, 5.0, 4.0], [0, 0, 2], num_groups=3))
        4.0
    """
    return reduce_losses(Groups(num_groups), losses, groups, where, weights, axis_name)
