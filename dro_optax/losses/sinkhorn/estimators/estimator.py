"""The base of all estimators."""

from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from dro_optax.losses.dual import Dual, Estimate, WeightedSamples, estimate_at, find_temperature
from dro_optax.losses.search.noise import Draws
from dro_optax.losses.search.perturbed_loss import PerturbedLoss


class Sampled(NamedTuple):
    """An estimator's draws, the losses at them, and their T."""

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

    def smooth(self) -> Self:
        """The nearest estimator whose value is smooth for a fixed key, and has its own gradient."""
        return self

    def sample(self, perturbed: PerturbedLoss, key: Array, dual: Dual) -> Sampled:
        """The losses at the draws."""
        batch = perturbed.batch
        drawn = self.draw(perturbed, jax.random.fold_in(key, batch.rows.first), dual)
        noise, log_ratio = jax.tree.map(lambda part: jnp.asarray(part).astype(batch.dtype), drawn)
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
