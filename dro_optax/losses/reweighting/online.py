"""The online form of a reweighting set, for small batches and gradient accumulation."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.checks import check_scalar
from dro_optax.losses.batch.explicit_meshes import on_any_mesh
from dro_optax.losses.batch.inputs import as_masses, join_lists
from dro_optax.losses.batch.rows import AxisName
from dro_optax.losses.pytree_dataclass import PytreeDataclass
from dro_optax.losses.reweighting.base import Reweighting
from dro_optax.losses.reweighting.entries import flat_losses
from dro_optax.losses.reweighting.state import OnlineState, advance

Rate = ArrayLike | Callable[[Array], ArrayLike] | None


@dataclasses.dataclass(frozen=True)
class Tracker(PytreeDataclass):
    """A set whose dual variables are state. `online` makes one."""

    ambiguity: Reweighting
    rate: Rate

    def init(self) -> OnlineState:
        """The state before any minibatch."""
        return self.ambiguity.initial_state()

    @on_any_mesh("losses", split_results=False)
    def loss(
        self,
        state: OnlineState,
        losses: ArrayLike,
        groups: ArrayLike | None = None,
        *,
        where: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        axis_name: AxisName = None,
    ) -> tuple[Array, OnlineState]:
        """One minibatch's term of the population's dual objective.

        Args:
            state: from `init`, or from the last call.
            losses: an array of any shape.
            groups: the ids for `Groups`, shaped like `losses` or like its leading axes.
            where: shaped likewise; False for entries to leave out. They may hold NaN.
            weights: shaped likewise. They are relative to those of all minibatches.
            axis_name: the axis of `shard_map` or `pmap` over which the batch is split.

        Returns:
            The value to differentiate, and the next state. A minibatch with no entry that counts,
            or with a loss that is not finite, leaves the state as it was.
        """
        flat, rows, ids = flat_losses(losses, groups, where, weights, axis_name)
        shape = jnp.shape(join_lists(losses)) or (1,)
        count = rows.sum(as_masses(shape, where, None, flat.dtype).ravel())
        rate = (
            self.rate(jnp.asarray(state.steps).astype(jnp.int32))
            if callable(self.rate)
            else self.rate
        )
        return advance(self.ambiguity, state, self.ambiguity.entries(flat, rows, ids), count, rate)


def online(ambiguity: Reweighting, rate: Rate = None) -> Tracker:
    """Reaches the whole population's risk from minibatches, however small.

    A minibatch's own worst case is too mild, and that of one row is just its loss. The tracker
    instead keeps the set's dual variables as state, and moves them a little on every call. Given
    the state, its loss is a plain mean over rows, so gradients can be accumulated.

    Args:
        ambiguity: `KL`, `ChiSquare`, `CVaR`, `Spectral`, `Groups` or `SampleAverage`.
        rate: each call's share in the dual variables, in (0, 1], or a schedule of it. It has no
            unit, and is never taken below 1/calls. By default it falls as calls^−0.6.

    Returns:
        A tracker, with `init()` and `loss(state, losses)`.

    Examples:
        >>> import jax, jax.numpy as jnp, dro_optax as dro
        >>> tracker = dro.online(dro.CVaR(tail=0.5))
        >>> one_by_one = lambda state, loss: tracker.loss(state, loss)[::-1]
        >>> _, values = jax.lax.scan(one_by_one, tracker.init(), jnp.tile(jnp.arange(4.0), 500))
        >>> print(f"{values[-4:].mean():.1f}")
        2.5
    """
    if not hasattr(ambiguity, "track"):
        raise TypeError(
            f"online takes a set that reweights rows, such as dro.CVaR(0.1); got {ambiguity!r}. "
            "At a fixed or learned multiplier, a set that moves rows is a mean over rows already."
        )
    if rate is not None and not callable(rate):
        check_scalar("rate", rate, above=0, at_most=1)
    return Tracker(ambiguity, rate)
