"""Norms on gradients. Each splits G into ‖G‖ and a direction O with ⟨G, O⟩ = ‖G‖."""

import math
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp

from dro_optax._common.arrays import safe_divisor
from dro_optax._common.checks import check_number
from dro_optax.linalg.arrays import inner, matmul, normalize, split_scale
from dro_optax.linalg.polar import Method, check_method, polar
from dro_optax.linalg.svd import compact_svd


@runtime_checkable
class Norm(Protocol):
    """A hashable strategy. `dual_bound` is the most that a direction's dual norm can be."""

    @property
    def dual_bound(self) -> float:
        return 1.0

    def decompose(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The directions and the norms of the matrices `[count, rows, columns]`."""


@dataclass(frozen=True)
class Nuclear(Norm):
    """The sum of the singular values. The direction is UVᴴ; the options are those of `polar`."""

    tolerance: float = 0.05
    method: Method | None = None

    def __post_init__(self) -> None:
        check_method(self.tolerance, self.method)

    @property
    def dual_bound(self) -> float:
        return 1 + self.tolerance

    def decompose(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return polar(x, tolerance=self.tolerance, method=self.method)


@dataclass(frozen=True)
class Frobenius(Norm):
    """The Euclidean norm of the entries. The direction is G/‖G‖, as in gradient descent."""

    def decompose(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale, x = split_scale(x)
        direction, norm = normalize(x)
        return direction, scale * norm


@dataclass(frozen=True)
class Schatten(Norm):
    """The ℓ_order norm of the singular values: 1 is nuclear, 2 Frobenius, `math.inf` spectral.

    The direction is U·diag((σ/‖σ‖)^(order−1))·Vᴴ. It takes an SVD, so it is exact and slow.
    """

    order: float

    def __post_init__(self) -> None:
        check_number("order", self.order, at_least=1)

    def decompose(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale, x = split_scale(x)
        u, values, vh = compact_svd(x)
        # Relative to the largest, no power of a singular value overflows.
        ratios = values / safe_divisor(values[:, :1])
        if self.order == math.inf:
            gains = jnp.zeros_like(ratios).at[:, :1].set(1)
        else:
            total = jnp.sum(ratios**self.order, -1, keepdims=True)
            gains = ratios ** (self.order - 1) * safe_divisor(total) ** (1 / self.order - 1)
        direction = matmul(u * gains[:, None].astype(x.dtype), vh)
        return direction, scale * jnp.sum(gains * values, -1)


@dataclass(frozen=True)
class L1(Norm):
    """The sum of the entries' magnitudes. The direction is sign(G)."""

    def decompose(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        direction = jnp.sign(x)
        return direction, inner(x, direction)
