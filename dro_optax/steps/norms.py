"""Norms on gradients. Each splits G into ‖G‖ and a direction O with ⟨G, O⟩ = ‖G‖."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from dro_optax._common.arrays import safe_divisor
from dro_optax._common.checks import check_scalar
from dro_optax.linalg.arrays import inner, matmul, normalize, split_scale
from dro_optax.linalg.platforms import Platform
from dro_optax.linalg.polar import Method, check_method, polar, scaled_polar
from dro_optax.linalg.svd import compact_svd


class Norm(ABC):
    """The base of the norms on gradients. Subclass it as a frozen dataclass, with `decompose`.

    Examples:
        >>> @dataclass(frozen=True)
        ... class RowSum(Norm):
        ...     def decompose(self, x):
        ...         lengths = jnp.linalg.norm(x, axis=2, keepdims=True)
        ...         return x / jnp.where(lengths == 0, 1, lengths), lengths.sum((1, 2))
        >>> RowSum().decompose(jnp.eye(3)[None])[1].tolist()
        [3.0]
    """

    @abstractmethod
    def decompose(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Splits matrices into directions O and norms ‖x‖ = ⟨x, O⟩.

        Args:
            x: `[count, rows, columns]`, in at least float32. Each matrix is zero or has a largest
                entry near one, so no square of an entry overflows.

        Returns:
            The directions, like x and zero for a zero matrix, and the norms `[count]`.
        """

    @property
    def dual_bound(self) -> float:
        """The most that a direction's dual norm can be."""
        return 1.0

    def for_platform(self, platform: Platform) -> "Norm":
        """This norm, for a program that is being compiled for "cpu", "gpu" or "tpu"."""
        return self


def norm_of(x: jax.Array, norm: Norm) -> jax.Array:
    """The norms of matrices of any scale."""
    scale, x = split_scale(x)
    return scale * norm.decompose(x)[1]


@dataclass(frozen=True)
class Nuclear(Norm):
    """The sum of the singular values. The direction is the polar factor UVᴴ.

    Args:
        tolerance: How far the direction's singular values may be from one, in [0, 1), wherever
            the gradient's are at least 0.002 of its Frobenius norm. Zero takes an SVD.
        method: "svd", "zolotarev" or "newton_schulz". By default, the fastest on the platform.
    """

    tolerance: float = 0.05
    method: Method | None = None

    def __post_init__(self) -> None:
        check_method(self.tolerance, self.method)

    @property
    def dual_bound(self) -> float:
        return 1 + self.tolerance

    def decompose(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return polar(x, tolerance=self.tolerance, method=self.method)

    def for_platform(self, platform: Platform) -> Norm:
        return _NuclearOnPlatform(float(self.tolerance), self.method, platform)


@dataclass(frozen=True)
class _NuclearOnPlatform(Nuclear):
    """Traces one platform's method, and leaves the scaling and batching to its caller."""

    platform: Platform = "cpu"

    def decompose(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return scaled_polar(x, self.tolerance, self.method, self.platform)


@dataclass(frozen=True)
class Frobenius(Norm):
    """The Euclidean norm of the entries. The direction is G/‖G‖, as in gradient descent."""

    def decompose(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return normalize(x)


@dataclass(frozen=True)
class Schatten(Norm):
    """The ℓ_order norm of the singular values: 1 is nuclear, 2 Frobenius, `math.inf` spectral.

    The direction is U·diag((σ/‖σ‖)^(order−1))·Vᴴ. It takes an SVD, so it is exact and slow.
    """

    order: float

    def __post_init__(self) -> None:
        check_scalar("order", self.order, at_least=1)

    def decompose(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        u, values, vh = compact_svd(x)
        # Relative to the largest, no power of a singular value overflows.
        ratios = values / safe_divisor(values[:, :1])
        if self.order == math.inf:
            gains = jnp.zeros_like(ratios).at[:, :1].set(1)
        else:
            total = jnp.sum(ratios**self.order, -1, keepdims=True)
            gains = ratios ** (self.order - 1) * safe_divisor(total) ** (1 / self.order - 1)
        direction = matmul(u * gains[:, None].astype(x.dtype), vh)
        return direction, jnp.sum(gains * values, -1)


@dataclass(frozen=True)
class L1(Norm):
    """The sum of the entries' magnitudes. The direction is sign(G)."""

    def decompose(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        direction = jnp.sign(x)
        return direction, inner(x, direction)
