"""Kernels Q_x ∝ exp(−cost(x, z)/ε), each written as a map from standard normal noise.

That form lets one importance sampler, which only knows normal noise, serve every kernel.
"""

import abc
import copy
import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree
from dro_optax._common.checks import check_number
from dro_optax.losses.batch.features import box, check_inside_box
from dro_optax.losses.batch.inputs import as_floats
from dro_optax.losses.pytree_dataclass import PytreeDataclass, match_columns


class Kernel(PytreeDataclass, abc.ABC):
    """Where a row may move. For a kernel of your own, give `epsilon` and define `perturb`.

    Examples:
        >>> import dataclasses, jax.numpy as jnp, dro_optax as dro
        >>> @dataclasses.dataclass(frozen=True)
        ... class LogNormal(dro.Kernel):
        ...     epsilon: float
        ...     def perturb(self, row, noise):
        ...         return row * jnp.exp(self.epsilon**0.5 * noise)
    """

    epsilon: ArrayLike

    def __post_init__(self) -> None:
        check_number("epsilon", self.epsilon, above=0, below=math.inf)
        if np.shape(self.epsilon):
            raise ValueError("epsilon must be one number; give per-feature widths as `scale`.")

    @abc.abstractmethod
    def perturb(self, row: PyTree, noise: PyTree) -> PyTree:
        """Maps standard normal `noise`, shaped like one `row` of x, to a draw around the row."""

    def log_normalizer(self, row: PyTree) -> ArrayLike:
        """log ∫ exp(−cost(row, z)/ε) dz, which only `effective_radius` needs."""
        raise NotImplementedError(f"{type(self).__name__} does not define log_normalizer.")

    def check(self, x: PyTree) -> None:
        """Raises if the kernel cannot be centred on these rows."""

    def prepared(self) -> Self:
        """The kernel, with whatever it derives from its options brought up to date."""
        return self

    def effective_radius(self, rho: ArrayLike, x: PyTree) -> Array:
        """Converts a bound ρ on the Sinkhorn discrepancy from the rows `x` into the `radius` ρ̄."""
        log_normalizers = jax.vmap(match_columns(self, x).log_normalizer)(as_floats(x))
        least = -jnp.mean(log_normalizers) * self.epsilon
        radius = jnp.asarray(rho) - least
        if not isinstance(radius, jax.core.Tracer) and not jnp.all(radius >= 0):
            raise ValueError(
                f"The ambiguity set is empty at rho={rho}; the least feasible rho is {least:.9g}."
            )
        return radius


@dataclasses.dataclass(frozen=True)
class Clipped(Kernel):
    """Any kernel, with its draws moved to the nearest point of a box.

    Unlike truncation, this leaves mass on the faces of the box. It costs next to nothing.

    Args:
        kernel: the kernel to clip.
        lower: the box's lower corner: a number, an array that broadcasts against a row, or a
            pytree of them. None leaves it open.
        upper: its upper corner.
    """

    kernel: Kernel
    lower: PyTree = None
    upper: PyTree = None

    feature_fields = ("lower", "upper")

    @property
    def epsilon(self) -> ArrayLike:  # type: ignore[override]
        return self.kernel.epsilon

    def check(self, x: PyTree) -> None:
        check_inside_box(self.lower, self.upper, x)

    def prepared(self) -> Self:
        kernel = copy.copy(self)
        vars(kernel)["kernel"] = self.kernel.prepared()
        return kernel

    def perturb(self, row: PyTree, noise: PyTree) -> PyTree:
        flat, unflatten = ravel_pytree(self.kernel.perturb(row, noise))
        return unflatten(jnp.clip(flat, *box(self.lower, self.upper, row)))

    def log_normalizer(self, row: PyTree) -> ArrayLike:
        return self.kernel.log_normalizer(row)
