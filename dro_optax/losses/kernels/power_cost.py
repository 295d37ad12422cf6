"""The kernel of the cost ‖z − x‖₂^p, which rescales normal noise to a gamma-distributed length."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree
from dro_optax._common.checks import check_number
from dro_optax.losses.kernels.kernel import Kernel


@functools.cache
def _radial_table(width: int, p: float) -> tuple[np.ndarray, np.ndarray]:
    """log ‖noise‖, and the log length at the same quantile of the density exp(−‖u‖^p)."""
    scores = np.sinh(np.linspace(-1, 1, 2**13 + 1) * np.arcsinh(35))
    scores = scores[scores > -7]
    tails = scipy.special.ndtr(-np.abs(scores))

    def log_gamma_quantiles(shape: float) -> np.ndarray:
        lower, upper = scipy.special.gammaincinv, scipy.special.gammainccinv
        quantiles = np.where(scores < 0, lower(shape, tails), upper(shape, tails))
        leading_term = (np.log(tails) + math.lgamma(shape + 1)) / shape  # where they underflow
        return np.log(quantiles, where=quantiles > 1e-290, out=leading_term)

    log_norms = (math.log(2) + log_gamma_quantiles(width / 2)) / 2
    log_lengths = log_gamma_quantiles(width / p) / p
    # Beyond the last quantile, length^p and ‖noise‖²/2 grow alike.
    far = log_norms[-1] + np.linspace(0, 5, 513)[1:] ** 2
    growth = (np.exp(2 * far) - np.exp(2 * log_norms[-1])) / 2
    far_lengths = np.log(np.exp(p * log_lengths[-1]) + growth) / p
    return np.append(log_norms, far), np.append(log_lengths, far_lengths)


@dataclasses.dataclass(frozen=True)
class PowerCost(Kernel):
    """The kernel of the cost ‖z − x‖₂^p. At p = 2 it is N(x, (ε/2)I).

    Args:
        epsilon: ε. The mean cost of a draw in d dimensions is ε·d/p.
        p: the order, at least 1. It cannot be traced.
    """

    epsilon: ArrayLike
    p: float

    static_fields = ("p",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.p, jax.core.Tracer):
            raise TypeError("p cannot be traced; pass it as a static argument.")
        check_number("p", self.p, at_least=1, below=math.inf)
        object.__setattr__(self, "p", float(self.p))

    def perturb(self, row: PyTree, noise: PyTree) -> PyTree:
        (flat, unflatten), normal = ravel_pytree(row), ravel_pytree(noise)[0]
        table = (jnp.asarray(column, flat.dtype) for column in _radial_table(flat.size, self.p))
        log_norm = jnp.log(jnp.maximum(jnp.sum(normal**2), 1e-30)) / 2
        stretch = jnp.exp(jnp.interp(log_norm, *table) - log_norm)
        width = jnp.asarray(self.epsilon).astype(flat.dtype) ** (1 / self.p)
        return unflatten(flat + width * stretch * normal)

    def log_normalizer(self, row: PyTree) -> Array:
        d = ravel_pytree(row)[0].size
        log_ball = d / 2 * math.log(math.pi) - math.lgamma(1 + d / 2)
        return log_ball + math.lgamma(1 + d / self.p) + d / self.p * jnp.log(self.epsilon)
