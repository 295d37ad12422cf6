"""The Gaussian and Laplace kernels, which a box may truncate."""

import abc
import copy
import dataclasses
import functools
import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.scipy.special import erfc, log_ndtr, ndtri
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree, polynomial
from dro_optax._common.checks import check_number
from dro_optax.losses.batch.features import box, check_inside_box, per_feature
from dro_optax.losses.batch.inputs import join_lists
from dro_optax.losses.kernels.covariance import current_root, square_root
from dro_optax.losses.kernels.kernel import Kernel


def _normal_tail(distance: Array) -> Array:
    return erfc(distance * 0.5**0.5) / 2


@functools.cache
def _tail_correction() -> np.ndarray:
    """bound − distance, for the bound √(−2·log mass), as a polynomial in bound^(−½) − 0.6."""
    bounds = np.geomspace(1.17, 12, 200)
    return np.polyfit(bounds**-0.5 - 0.6, bounds + scipy.special.ndtri(np.exp(-(bounds**2) / 2)), 9)


@jax.custom_jvp
def _normal_tail_distance(mass: Array) -> Array:
    """−ndtri(mass) for masses from 1e-30 to ½, where one polynomial does the work of its three."""
    if mass.dtype != jnp.float32:
        return -ndtri(mass)
    bound = jnp.sqrt(-2 * jnp.log(mass))
    return bound - polynomial(_tail_correction(), jax.lax.rsqrt(bound) - 0.6)


_normal_tail_distance.defjvps(
    lambda change, distance, _: -math.sqrt(2 * math.pi) * jnp.exp(distance**2 / 2) * change
)


@dataclasses.dataclass(frozen=True)
class _Separable(Kernel):
    """Moves each feature independently, by a symmetric law that a box may truncate."""

    epsilon: ArrayLike
    _: dataclasses.KW_ONLY
    scale: PyTree = 1.0
    lower: PyTree = None
    upper: PyTree = None

    feature_fields = ("scale", "lower", "upper")
    _power: ClassVar[int]  # of the cost; the width grows as ε^(1/power)
    _unit_normalizer: ClassVar[float]

    def __post_init__(self) -> None:
        super().__post_init__()
        for leaf in jax.tree.leaves(self.scale):
            check_number("scale", leaf, at_least=0, below=math.inf)

    @abc.abstractmethod
    def _from_normal(self, noise: Array) -> Array:
        """The unit-width law's quantile at the normal quantile `noise`."""

    @abc.abstractmethod
    def _tail(self, distance: Array) -> Array:
        """The unit-width law's mass beyond a non-negative distance."""

    @abc.abstractmethod
    def _tail_distance(self, mass: Array) -> Array:
        """The inverse of `_tail`."""

    @property
    def is_truncated(self) -> bool:
        return self.lower is not None or self.upper is not None

    def check(self, x: PyTree) -> None:
        check_inside_box(self.lower, self.upper, x)

    def _widths(self, row: PyTree) -> Array:
        scale = per_feature("scale", self.scale, row)
        return scale * jnp.asarray(self.epsilon).astype(scale.dtype) ** (1 / self._power)

    def _masses_outside(self, row: PyTree) -> list[Array]:
        """The untruncated law's mass below the box, and above it."""
        flat, widths = ravel_pytree(row)[0], self._widths(row)
        lower, upper = box(self.lower, self.upper, row)
        masses = []
        for room in (flat - lower, upper - flat):
            is_open = jnp.isinf(room) | (widths == 0)
            distance = jnp.where(is_open | (room < 0), 0, room) / jnp.where(is_open, 1, widths)
            masses.append(jnp.where(is_open, 0, self._tail(distance)))
        return masses

    def perturb(self, row: PyTree, noise: PyTree) -> PyTree:
        (flat, unflatten), normal = ravel_pytree(row), ravel_pytree(noise)[0]
        move = self._from_normal(normal)
        if not self.is_truncated:
            return unflatten(flat + self._widths(row) * move)
        below, above = self._masses_outside(row)
        inside = 1 - below - above
        # Inverting the smaller tail keeps both ends accurate. Past underflow the box is far away.
        is_negative = normal < 0
        outer = _normal_tail(jnp.where(is_negative, -normal, normal))
        left = below + inside * jnp.where(is_negative, outer, 1 - outer)
        right = above + inside * jnp.where(is_negative, 1 - outer, outer)
        tail = jnp.where(left < right, left, right)
        distance = self._tail_distance(jnp.maximum(tail, 1e-30))
        move = jnp.where(tail > 1e-30, jnp.where(left < right, -distance, distance), move)
        moved = flat + self._widths(row) * move
        return unflatten(jnp.clip(moved, *box(self.lower, self.upper, row)))

    def log_normalizer(self, row: PyTree) -> Array:
        widths = self._widths(row)
        volumes = widths * self._unit_normalizer * (1 - sum(self._masses_outside(row)))
        return jnp.log(jnp.where(widths > 0, volumes, 1)).sum()


@dataclasses.dataclass(frozen=True)
class Gaussian(_Separable):
    """N(x, εI), the kernel of the cost ½‖z − x‖².

    Args:
        epsilon: ε, the variance.
        scale: multiplies each feature's standard deviation. A number, an array that broadcasts
            against a row, or a pytree of them. A feature with scale 0 stays fixed.
        lower: the lower corner of a box to which the kernel is truncated, given like `scale`.
        upper: its upper corner.
        covariance: a positive semi-definite [d, d] matrix C over a row's flattened features. The
            kernel becomes N(x, εC) and the cost ½·uᵀC⁻¹u. Rows move only within the range of C.
    """

    covariance: ArrayLike | None = dataclasses.field(default=None, kw_only=True)

    _power = 2
    _unit_normalizer = math.sqrt(2 * math.pi)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.covariance is None:
            return
        if self.is_truncated:
            raise ValueError("A correlated kernel cannot be truncated; wrap it in dro.Clipped.")
        object.__setattr__(self, "_root", square_root(join_lists(self.covariance)))

    def prepared(self) -> Self:
        if not isinstance(self.covariance, jax.Array):
            return self
        kernel = copy.copy(self)
        vars(kernel)["_root"] = current_root(self.covariance, vars(self)["_root"])
        return kernel

    def _from_normal(self, noise: Array) -> Array:
        return noise

    def _tail(self, distance: Array) -> Array:
        return _normal_tail(distance)

    def _tail_distance(self, mass: Array) -> Array:
        return _normal_tail_distance(mass)

    def _factor(self, row: PyTree) -> Array:
        flat, root = ravel_pytree(row)[0], jnp.asarray(vars(self)["_root"])
        if len(root) != flat.size:
            raise ValueError(
                f"covariance has shape {root.shape}, but rows have {flat.size} features."
            )
        return root.astype(flat.dtype)

    def displacement(self, row: PyTree, noise: Array) -> Array:
        """The move for flat `noise` [..., d]. Without a box it is the same for every row."""
        if self.covariance is not None:
            noise = jnp.matmul(noise, self._factor(row).T, precision="highest")
        return noise * jnp.broadcast_to(self._widths(row), noise.shape)

    def perturb(self, row: PyTree, noise: PyTree) -> PyTree:
        if self.covariance is None:
            return super().perturb(row, noise)
        flat, unflatten = ravel_pytree(row)
        return unflatten(flat + self.displacement(row, ravel_pytree(noise)[0]))

    def log_normalizer(self, row: PyTree) -> Array:
        if self.covariance is None:
            return super().log_normalizer(row)
        factor = self.prepared()._factor(row)
        axes = jnp.linalg.svdvals(self._widths(row)[:, None] * factor)
        is_axis = (factor != 0).any(0)[::-1] & (axes > 0)
        return jnp.log(jnp.where(is_axis, axes * self._unit_normalizer, 1)).sum()


@dataclasses.dataclass(frozen=True)
class Laplace(_Separable):
    """Independent Laplace noise of scale ε, the kernel of the cost ‖z − x‖₁.

    The risk is finite only for losses that grow at most linearly, unless a box bounds the rows.

    Args:
        epsilon: ε, the mean size of a feature's move.
        scale: multiplies each feature's moves. A number, an array that broadcasts against a row,
            or a pytree of them. A feature with scale 0 stays fixed.
        lower: the lower corner of a box to which the kernel is truncated, given like `scale`.
        upper: its upper corner.
    """

    _power = 1
    _unit_normalizer = 2.0

    def _from_normal(self, noise: Array) -> Array:
        return -jnp.sign(noise) * (log_ndtr(-jnp.abs(noise)) + math.log(2))

    def _tail(self, distance: Array) -> Array:
        return jnp.exp(-distance) / 2

    def _tail_distance(self, mass: Array) -> Array:
        return -jnp.log(2 * mass)
