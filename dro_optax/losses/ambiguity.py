"""The protocol that every ambiguity set follows, and the risk under any of them."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree
from dro_optax._common.checks import check_scalar
from dro_optax.losses.batch.batch import BatchLoss, LossFn, make_batch_loss
from dro_optax.losses.batch.explicit_meshes import on_any_mesh
from dro_optax.losses.batch.inputs import as_key
from dro_optax.losses.batch.rows import AxisName
from dro_optax.losses.pytree_dataclass import PytreeDataclass, match_columns

Result = TypeVar("Result")


class RiskInfo(NamedTuple):
    """What a set finds out along with the risk, for n rows.

    Attributes:
        multiplier: λ, the price of the radius. It is infinite for a set that has none.
        losses: [n], each row's robust loss. It is the plain loss if the set moves no row.
        weights: [n], each row's weight in the worst case. They sum to one.
    """

    multiplier: Array
    losses: Array
    weights: Array


class AmbiguitySet(PytreeDataclass, abc.ABC):
    """The laws that the worst case may choose from. For a set of your own, define `evaluate`.

    A set is a frozen dataclass and a pytree, so its numbers can be traced. Name the fields that
    cannot be, such as counts, in `static_fields`. All else here has a default that suits most sets.

    Attributes:
        is_random: whether the value depends on the key.
        tests_growth: whether `evaluate` returns infinity only if no λ would make the risk finite.

    Examples:
        >>> import dataclasses, jax, jax.numpy as jnp, dro_optax as dro
        >>> @dataclasses.dataclass(frozen=True)
        ... class Contaminated(dro.AmbiguitySet):
        ...     share: float
        ...     def evaluate(self, loss, key):
        ...         losses = loss.at_data()
        ...         worst = jnp.where(loss.weights > 0, losses, -jnp.inf).argmax()
        ...         weights = ((1 - self.share) * loss.weights).at[worst].add(self.share)
        ...         return weights @ losses, dro.RiskInfo(jnp.inf, losses, weights)
        >>> print(dro.risk(jnp.square, [0.0, 2.0], ambiguity=Contaminated(0.5))[0])
        3.0
    """

    is_random: ClassVar[bool] = False

    @abc.abstractmethod
    def evaluate(self, loss: BatchLoss, key: Array) -> tuple[Array, RiskInfo]:
        """The largest mean loss over the set. The same key must give the same value."""

    @property
    def tests_growth(self) -> bool:
        return False

    def check(self, x: PyTree) -> None:
        """Raises if the set cannot be centred on these rows."""

    def perturb(self, row: PyTree, noise: PyTree) -> PyTree:
        """A typical move of one row for standard normal noise, from which `solve` takes scales."""
        return row

    def with_samples(self, count: int) -> Self:
        """The set with so many samples a row, if it draws any and the user has left that open."""
        return self

    def for_linear_model(self, slope: float | None) -> "AmbiguitySet":
        """A quicker form of the set, if it has one, for a convex loss of `x @ linear`.

        `slope` is the loss's greatest slope in its one score, or in a gap between its scores.
        None stands for the squared error.
        """
        return self

    def is_finite(self, loss: BatchLoss, key: Array, multiplier: Array) -> Array | bool:
        """Whether the true risk at this λ is finite, where the value cannot show that."""
        return True

    def is_reliable(self, loss: BatchLoss, key: Array) -> Array | bool:
        """Whether the value that `evaluate` gives for this key is close to the true risk."""
        return True

    def initial_state(self) -> PyTree:
        """The dual variables that `evaluate_online` carries from one minibatch to the next."""
        return ()

    def evaluate_online(
        self, state: PyTree, loss: BatchLoss, key: Array, rate: ArrayLike | None = None
    ) -> tuple[Array, PyTree]:
        """A minibatch's estimate of the whole population's risk, and the next state."""
        return self.evaluate(loss, key)[0], state


def no_multiplier(like: Array) -> Array:
    """The λ of a set whose constraint cannot be relaxed at any price."""
    return jnp.full((), jnp.inf, like.dtype)


def check_size(name: str, radius: ArrayLike | None, multiplier: ArrayLike | None) -> None:
    """Without either number, a robust loss would silently be the plain mean."""
    if radius is None and multiplier is None:
        raise ValueError(
            f"Give a radius or a multiplier; radius=0 is the plain mean. A set holds its own, as "
            f"in solve(..., ambiguity=dro.{name}radius=0.1)) or cross_validate(..., "
            f"candidates=[dro.{name}radius=r) for r in radii])."
        )
    if radius is not None:
        check_scalar("radius", radius, at_least=0, below=math.inf)
    if multiplier is not None:
        check_scalar("multiplier", multiplier, at_least=0)


def check_ambiguity(ambiguity: AmbiguitySet) -> None:
    if not isinstance(ambiguity, AmbiguitySet):
        raise TypeError(
            "ambiguity must be a set such as dro.CVaR(tail=0.1) or, around a kernel, "
            f"dro.Sinkhorn(kernel, radius=0.1); got {ambiguity!r}."
        )


def apply_to_batch(
    method: Callable[[Any, BatchLoss, Any], Result],
    ambiguity: AmbiguitySet,
    loss_fn: LossFn,
    key: Array | None,
    x: PyTree,
    y: PyTree,
    **options: Any,
) -> Result:
    """`method(ambiguity, loss, key)` on raw input and any mesh. Every front end comes by here."""

    @on_any_mesh("x")
    def run(
        ambiguity: AmbiguitySet, loss_fn: LossFn, key: Any, x: Any, y: Any, options: Any
    ) -> Any:
        key = as_key(key) if ambiguity.is_random or key is not None else None
        return method(ambiguity, make_batch_loss(loss_fn, x, y, **options), key)

    return run(match_columns(ambiguity, x), loss_fn, key, x, y, options)


def risk(
    loss_fn: LossFn,
    x: PyTree,
    y: PyTree = None,
    *,
    ambiguity: AmbiguitySet,
    key: Array | None = None,
    groups: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
    linear: ArrayLike | None = None,
    chunk_size: int | None = None,
    axis_name: AxisName = None,
) -> tuple[Array, RiskInfo]:
    """The mean loss under the worst law in an ambiguity set: sup over Q in the set of E_Q loss.

    Args:
        loss_fn: a pure `loss_fn(x, y)`, or `loss_fn(x)` if `y` is None, with one loss per row.
        x: what may move, a pytree of arrays [n, ...]. It is treated as floating point.
        y: what stays fixed, such as labels, a pytree of arrays [n, ...].
        ambiguity: the set, such as `CVaR(tail=0.1)` or `Sinkhorn(Gaussian(0.1), radius=0.2)`.
        key: a random key, for the sets that draw samples.
        groups: [n], each row's group, for `Groups`.
        weights: [n], relative weights of the rows.
        where: [n], False for rows to leave out. They may hold NaN.
        linear: the matrix of a model's first, linear map. `loss_fn` then receives `x @ linear`.
        chunk_size: the most points that `loss_fn` sees at once, but at least one row's samples.
        axis_name: the axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        The risk, and a `RiskInfo`. Both are differentiable in `x` and in what `loss_fn` closes
        over. Under `jit`, the parts that go unused cost nothing.

    Examples:
        >>> import jax.numpy as jnp, dro_optax as dro
        >>> value, info = dro.risk(jnp.square, [0.0, 1.0], ambiguity=dro.KL(radius=0.1))
        >>> print(f"{value:.3f}", info.losses, f"{info.weights[1]:.3f}")
        0.720 [0. 1.] 0.720
    """
    check_ambiguity(ambiguity)
    if ambiguity.is_random and key is None:
        raise TypeError(f"{type(ambiguity).__name__} draws samples: pass key=jax.random.key(0).")
    return apply_to_batch(
        type(ambiguity).evaluate, ambiguity, loss_fn, key, x, y, groups=groups, weights=weights,
        where=where, linear=linear, chunk_size=chunk_size, axis_name=axis_name,
    )  # fmt: skip
