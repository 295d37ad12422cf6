"""Radius estimators. Each measures the error of one gradient, in the step's own norm.

The core carries those errors through the momentum, so the radius is that of the average.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.linalg import hadamard

from dro_optax._common.arrays import safe_divisor, widen
from dro_optax._common.checks import check_scalar
from dro_optax.linalg.arrays import matmul
from dro_optax.steps.norms import Frobenius, Norm, norm_of

_CALIBRATION_PERIOD = 32
# Each contrast costs one norm per step.
_MOST_CONFIDENCE = 1 - 1 / 256


class Observation(NamedTuple):
    """What an estimator sees of a batch of matrices."""

    residual: jax.Array  # The gradient less the momentum before it.
    variance: jax.Array  # The variance of that momentum, relative to one gradient's.
    samples: jax.Array  # [count, k, rows, columns], if the estimator asks for them.
    step: jax.Array  # From 1.


@jax.tree_util.register_static
@dataclass(frozen=True)
class GradientNoise:
    """`scale` times the noise that shows in how far each gradient falls from the momentum.

    It needs nothing but the gradients. The residual's Frobenius norm is taken at every step, and
    its ratio to the step's own norm every 32 steps. With small batches the momentum is mostly
    noise, so a `scale` near one stalls training.
    """

    scale: float = 0.5

    def __post_init__(self) -> None:
        check_scalar("scale", self.scale, at_least=0)

    def error(self, seen: Observation, norm: Norm, ratio: jax.Array) -> tuple[jax.Array, jax.Array]:
        def calibrate() -> jax.Array:
            exact = norm_of(seen.residual, norm)
            return jnp.where(size > 0, exact / safe_divisor(size), ratio)

        size = norm_of(seen.residual, Frobenius())
        # The second step is the first with a momentum to compare against.
        ratio = lax.cond(seen.step % _CALIBRATION_PERIOD == 2, calibrate, lambda: ratio)
        share = jnp.where(seen.step > 1, self.scale * lax.rsqrt(1 + seen.variance), 0)
        return share.astype(size.dtype) * safe_divisor(ratio) * size, ratio


@jax.tree_util.register_static
@dataclass(frozen=True)
class MicrobatchNoise:
    """A radius that covers the gradient's error with probability at least `confidence`.

    Pass `update(..., sample_grads=tree)`, with k equal microbatches' gradients on a leading axis.
    Sign-flipped means of them are distributed like the error itself, if the errors are
    independent and symmetric, so their order statistics bound it in any norm and dimension.
    That takes K ≥ 1/(1 − confidence) microbatches, K a power of two, and K − 1 norms per step.

    Args:
        confidence: In (0, 255/256].
        scale: Multiplies the radius. Below one it gives up the coverage for longer steps.
    """

    confidence: float
    scale: float = 1.0

    def __post_init__(self) -> None:
        check_scalar("confidence", self.confidence, above=0, at_most=_MOST_CONFIDENCE)
        check_scalar("scale", self.scale, at_least=0)

    def error(self, seen: Observation, norm: Norm, ratio: jax.Array) -> tuple[jax.Array, jax.Array]:
        count, given, *shape = seen.samples.shape
        groups = max(2, 2 ** math.ceil(-math.log2(1 - self.confidence)))
        if given < groups:
            raise ValueError(
                f"confidence={self.confidence} needs at least {groups} rows of sample_grads, got "
                f"{given}. Use more microbatches or a lower confidence."
            )
        # Rows that do not fill a group are left out, and the scale makes up for them.
        used = given - given % groups
        signs = np.repeat(hadamard(groups)[1:], used // groups, axis=1) / math.sqrt(used * given)
        rows = widen(seen.samples[:, :used].reshape(count, used, -1))
        contrasts = matmul(jnp.asarray(signs[None], rows.dtype), rows)
        norms = norm_of(contrasts.reshape(-1, *shape), norm).reshape(count, -1)
        norms = norms.astype(ratio.dtype)
        return self.scale * jnp.sort(norms)[:, math.ceil(self.confidence * groups) - 1], ratio


RadiusEstimator = GradientNoise | MicrobatchNoise
