"""The base of all estimators."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dro_optax.losses.dual import Dual, Estimate, WeightedSamples, estimate_at, find_temperature
from dro_optax.losses.search.noise import Draws
from dro_optax.losses.search.perturbed_loss import PerturbedLoss


class Sampled(NamedTuple):
    """Independent copies of an estimator's samples, side by side, and the T of them all."""

    draws: Draws
    samples: WeightedSamples
    temperature: Array


class Estimator:
    """Estimates E exp(loss/T) around each row. For an estimator of your own, define `draw`.

    An estimator is a frozen dataclass of static options.

    Attributes:
        num_samples: draws per row.
        is_adaptive: whether the draws depend on the loss.

    Examples:
        >>> import dataclasses, jax, jax.numpy as jnp, dro_optax as dro
        >>> @dataclasses.dataclass(frozen=True)
        ... class Antithetic(dro.Estimator):
        ...     num_samples: int = 32
        ...     def draw(self, perturbed, key, dual):
        ...         rows, width = perturbed.batch.size, perturbed.batch.width
        ...         noise = jax.random.normal(key, (rows, self.num_samples // 2, width))
        ...         return jnp.hstack([noise, -noise]), None
    """

    num_samples: int = 32
    is_adaptive: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def draw(self, perturbed: PerturbedLoss, key: Array, dual: Dual) -> tuple[Array, Array | None]:
        """Noise [rows, count, width], and the log of the standard normal density over its own.

        The log ratios are [rows, count], or None if the noise is standard normal.
        """
        raise NotImplementedError(f"{type(self).__name__} must define draw.")

    def sample(self, perturbed: PerturbedLoss, key: Array, dual: Dual, copies: int = 1) -> Sampled:
        """The losses at so many independent copies of the draws."""
        batch = perturbed.batch
        keys = jax.random.split(jax.random.fold_in(key, batch.rows.first), copies)
        noise, log_ratio = jax.tree.map(
            lambda *parts: jnp.hstack(parts).astype(batch.dtype),
            *(self.draw(perturbed, each, dual) for each in keys),
        )
        if noise.ndim != 3 or noise.shape[::2] != (batch.size, batch.width):
            raise ValueError(
                f"draw must return noise of shape ({batch.size}, count, {batch.width}), "
                f"got {noise.shape}."
            )
        samples = WeightedSamples(perturbed.losses(Draws(noise)), log_ratio)
        return Sampled(Draws(noise), samples, find_temperature(samples, batch.rows, dual))

    def estimate(self, perturbed: PerturbedLoss, key: Array, dual: Dual) -> Estimate:
        """The risk, each row's part in it, and the temperature."""
        _, samples, temperature = self.sample(perturbed, key, dual)
        return estimate_at(samples, perturbed.batch.rows, dual, temperature)


def check_estimator(estimator: Estimator) -> None:
    if not isinstance(estimator, Estimator):
        raise TypeError(f"estimator must be such as dro.ImportanceSampling(32), not {estimator!r}.")
