"""Limits on any function of the parameters."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree
from dro_optax.solving.inputs import labels_of
from dro_optax.solving.numerics.limits import Limits
from dro_optax.solving.programs import TreeShape, UserFunction, bind, fingerprint, flatten


@dataclasses.dataclass(frozen=True)
class Constraint:
    """Asks that lower ≤ fn(params) ≤ upper, entry by entry.

    Args:
        fn: a JAX function of the parameters that returns a number or an array. It may have kinks.
        lower: a number, or an array that broadcasts to fn's result. None or −inf is no bound.
            A Series is matched by name to the columns of x, or to a Series of parameters.
        upper: likewise. Where it equals `lower`, the constraint is an equality.
        name: what messages call it; by default its place in the list.

    Examples:
        >>> import jax, dro_optax as dro
        >>> budget = dro.Constraint(lambda amounts: amounts.sum(), upper=2.0)
        >>> loss = lambda amounts, wishes: ((amounts[None] - wishes) ** 2).sum(1)
        >>> options = dict(ambiguity=dro.SampleAverage(), constraints=[budget])
        >>> solution = dro.solve(loss, [0, 0], jax.random.key(0), [[1.0, 3.0]], **options)
        >>> print(f"{solution.params[1]:.3f} {solution.shadow_prices[0]:.3f}")
        2.000 2.000
    """

    fn: Callable[[PyTree], ArrayLike]
    lower: ArrayLike | None = None
    upper: ArrayLike | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"fn must be a function of the parameters, got {self.fn!r}.")
        if self.lower is None and self.upper is None:
            raise ValueError("A constraint needs a lower bound, an upper bound or both.")
        if labels_of(self.lower) or labels_of(self.upper):
            return  # These are checked once they are in order.
        lower, upper = self.bounds
        if not np.all((lower <= upper) & (lower < np.inf) & (upper > -np.inf)):
            raise ValueError(f"No number lies between lower={self.lower} and upper={self.upper}.")

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return (
            np.asarray(-np.inf if self.lower is None else self.lower, np.float64),
            np.asarray(np.inf if self.upper is None else self.upper, np.float64),
        )


@dataclasses.dataclass(frozen=True)
class _AllOf:
    functions: tuple[Callable[[PyTree], ArrayLike], ...]

    def __call__(self, params: PyTree) -> list[Array]:
        return [jnp.asarray(function(params)) for function in self.functions]


def _linearise(function: UserFunction, position: Array) -> tuple[Array, Array]:
    values, pullback = jax.vjp(function, position)
    return values, jax.vmap(pullback)(jnp.eye(len(values), dtype=values.dtype))[0]


def _penalise(
    function: UserFunction, position: Array, lower: Array, upper: Array, stiffness: Array
) -> tuple[Array, Array]:
    values, pullback = jax.vjp(function, position)
    return values, pullback(stiffness * (values - jnp.clip(values, lower, upper)))[0]


class Constraints(NamedTuple):
    """All of a problem's constraints, traced."""

    function: UserFunction
    results: TreeShape
    lower: np.ndarray
    upper: np.ndarray
    names: list[str]

    @property
    def owners(self) -> np.ndarray:
        """For each entry, the place of its constraint."""
        return np.repeat(np.arange(len(self.names)), self.results.sizes)

    def limits(self) -> Limits:
        programs = bind(_linearise, self.function), bind(_penalise, self.function)
        return Limits(self.lower, self.upper, self.owners, *programs)

    def shadow_prices(self, multipliers: np.ndarray) -> tuple[np.ndarray, ...]:
        prices = np.where(self.lower == self.upper, multipliers, np.abs(multipliers))
        return tuple(self.results.unflatten(prices))

    def describe(self, is_named: np.ndarray) -> str:
        """Names the flagged entries."""
        parts = []
        for name, flags in zip(self.names, self.results.unflatten(is_named), strict=True):
            entries = np.flatnonzero(flags).tolist()
            if entries:
                listed = ", ".join(map(str, entries[:10])) + ", ..." * (len(entries) > 10)
                parts.append(name if flags.size == 1 else f"{name} (entries {listed})")
        return "; ".join(parts)


def as_constraints(
    constraints: Constraint | Sequence[Constraint] | None, labels: list[Any]
) -> list[Constraint]:
    """Bounds that have labels are put in the order of `labels`."""

    def in_order(bound: Any) -> Any:
        if not (own := labels_of(bound)):
            return bound
        if set(own) != set(labels):
            raise ValueError(
                f"A constraint's bound has the labels {own}, which are not those of the columns or "
                "the parameters. Pass bound[names].to_numpy(), in the order of the results of fn."
            )
        return bound.loc[labels].to_numpy()

    def checked(constraint: Any) -> Constraint:
        if not isinstance(constraint, Constraint):
            raise TypeError(f"constraints must be a list of dro.Constraint, got {constraint!r}.")
        lower, upper = in_order(constraint.lower), in_order(constraint.upper)
        return dataclasses.replace(constraint, lower=lower, upper=upper)

    listed = [constraints] if isinstance(constraints, Constraint) else constraints or ()
    return list(map(checked, listed))


def trace_constraints(constraints: list[Constraint], params: PyTree) -> Constraints:
    function = _AllOf(tuple(constraint.fn for constraint in constraints))
    digest, results = fingerprint(function, params)
    names = [each.name or f"constraints[{place}]" for place, each in enumerate(constraints)]
    bounds = []
    for constraint, result, name in zip(constraints, results, names, strict=True):
        try:
            bounds.append([np.broadcast_to(bound, result.shape) for bound in constraint.bounds])
        except ValueError:
            raise ValueError(f"The bounds of {name} do not fit its shape {result.shape}.") from None
    lower, upper = map(flatten, zip(*bounds, strict=True))
    shapes = TreeShape.of([each[0] for each in bounds])
    traced = UserFunction(function, TreeShape.of(params), digest)
    return Constraints(traced, shapes, lower, upper, names)
