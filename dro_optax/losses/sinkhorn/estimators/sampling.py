"""The estimators that draw from the kernel itself."""

import dataclasses

import jax
from jax import Array

from dro_optax.losses.batch.batch import Batch
from dro_optax.losses.batch.inputs import MAX_SAMPLES, check_count
from dro_optax.losses.dual import (
    Dual,
    Estimate,
    WeightedSamples,
    budget_price,
    find_temperature,
    tilt,
)
from dro_optax.losses.search.noise import Draws
from dro_optax.losses.search.perturbed_loss import PerturbedLoss
from dro_optax.losses.sinkhorn.estimators.estimator import Estimator, Sampled
from dro_optax.losses.sinkhorn.estimators.importance import ImportanceSampling
from dro_optax.losses.sinkhorn.estimators.multilevel import MAX_LEVEL, multilevel_values

_PILOT = ImportanceSampling(16).smooth()


@dataclasses.dataclass(frozen=True)
class MonteCarlo(Estimator):
    """Plain draws from the kernel. Too low once the budget nears log(num_samples) nats.

    Args:
        num_samples: draws per row.
    """

    num_samples: int = 32

    def __post_init__(self) -> None:
        check_count("num_samples", self.num_samples, 1, MAX_SAMPLES)

    def sample(self, perturbed: PerturbedLoss, key: Array, dual: Dual) -> Sampled:
        draws, _ = perturbed.draw(key, self.num_samples)
        samples = WeightedSamples(perturbed.losses(draws))
        return Sampled(draws, samples, find_temperature(samples, perturbed.batch.rows, dual))


@dataclasses.dataclass(frozen=True)
class Multilevel(Estimator):
    """Unbiased for `MonteCarlo(2**max_level)`, with about max_level + 1 draws per row.

    It is noisy, and suits stochastic training at a fixed or learned multiplier. One that is to
    be solved for comes from a separate, small importance sample.

    Args:
        max_level: L, from 0 to 16.
    """

    max_level: int = 5

    def __post_init__(self) -> None:
        check_count("max_level", self.max_level, 0, MAX_LEVEL)

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return 2**self.max_level

    def sample(self, perturbed: PerturbedLoss, key: Array, dual: Dual) -> Sampled:
        """It has no weighted samples, so these are from the estimator that it is unbiased for."""
        return MonteCarlo(self.num_samples).sample(perturbed, key, dual)

    def estimate(self, perturbed: PerturbedLoss, key: Array, dual: Dual) -> Estimate:
        pilot_key, key = jax.random.split(key)
        batch, temperature = perturbed.batch, dual.temperature
        if temperature is None:
            temperature = _PILOT.sample(perturbed, pilot_key, dual).temperature

        def sample(key: Array, rows: Batch) -> Array:
            # A row's draws sit in different rows here, so they must not share their noise.
            noise = jax.random.normal(key, (rows.size, 1, batch.width), batch.dtype)
            return dataclasses.replace(perturbed, batch=rows).losses(Draws(noise))[:, 0]

        def soft_mean(_: Batch, losses: Array) -> Array:
            return tilt(WeightedSamples(losses), temperature).value

        values = multilevel_values(sample, soft_mean, key, batch, batch.rows, self.max_level)
        price = budget_price(dual.budget, temperature)
        return Estimate(price + batch.rows.mean(values), price + values, temperature)
