"""Three ways to estimate the inner expectation of the Sinkhorn dual."""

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
from dro_optax.losses.sinkhorn.estimators.multilevel import MAX_LEVEL, multilevel_values
from dro_optax.losses.sinkhorn.estimators.proposal import (
    draw_from,
    draws_to_fit,
    fit_proposal,
    refine_temperature,
)


@dataclasses.dataclass(frozen=True)
class MonteCarlo(Estimator):
    """Plain draws from the kernel. Too low once the budget nears log(num_samples) nats.

    Args:
        num_samples: draws per row.
    """

    num_samples: int = 32

    def __post_init__(self) -> None:
        check_count("num_samples", self.num_samples, 1, MAX_SAMPLES)

    def sample(self, perturbed: PerturbedLoss, key: Array, dual: Dual, copies: int = 1) -> Sampled:
        draws, _ = perturbed.draw(key, self.num_samples, copies)
        samples = WeightedSamples(perturbed.losses(draws))
        return Sampled(draws, samples, find_temperature(samples, perturbed.batch.rows, dual))


@dataclasses.dataclass(frozen=True)
class ImportanceSampling(Estimator):
    """Draws from where the worst case lies, and reweights. Exact for linear loss and Gaussian.

    Args:
        num_samples: draws per row, rounded up to a multiple of 8.
        search_steps: rounds of four input gradients per row that choose the direction. More
            rounds help where the gradient turns as the row moves.
    """

    num_samples: int = 32
    search_steps: int = 2

    is_adaptive = True

    def __post_init__(self) -> None:
        check_count("num_samples", self.num_samples, 1, MAX_SAMPLES)
        check_count("search_steps", self.search_steps, 1, 64)
        object.__setattr__(self, "num_samples", -(-self.num_samples // 8) * 8)

    def sample(self, perturbed: PerturbedLoss, key: Array, dual: Dual, copies: int = 1) -> Sampled:
        fitting = draws_to_fit(self.search_steps)
        noise, jitter = perturbed.draw(key, self.num_samples // 2, copies, fitting)
        proposal = fit_proposal(perturbed, noise, dual, self.search_steps)
        draws, log_ratio = draw_from(proposal, noise, jitter, fitting)
        samples = WeightedSamples(perturbed.losses(draws), log_ratio)
        if dual.temperature is not None:
            return Sampled(draws, samples, dual.temperature)
        rows = perturbed.batch.rows
        temperature = refine_temperature(samples, rows, dual.budget, proposal.temperature)
        return Sampled(draws, samples, temperature)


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

    def sample(self, perturbed: PerturbedLoss, key: Array, dual: Dual, copies: int = 1) -> Sampled:
        """It has no weighted samples, so these are from the estimator that it is unbiased for."""
        return MonteCarlo(self.num_samples).sample(perturbed, key, dual, copies)

    def estimate(self, perturbed: PerturbedLoss, key: Array, dual: Dual) -> Estimate:
        pilot_key, key = jax.random.split(key)
        batch, temperature = perturbed.batch, dual.temperature
        if temperature is None:
            temperature = ImportanceSampling(16).sample(perturbed, pilot_key, dual).temperature

        def sample(key: Array, rows: Batch) -> Array:
            # A row's draws sit in different rows here, so they must not share their noise.
            noise = jax.random.normal(key, (rows.size, 1, batch.width), batch.dtype)
            return dataclasses.replace(perturbed, batch=rows).losses(Draws(noise))[:, 0]

        def soft_mean(_: Batch, losses: Array) -> Array:
            return tilt(WeightedSamples(losses), temperature).value

        values = multilevel_values(sample, soft_mean, key, batch, batch.rows, self.max_level)
        price = budget_price(dual.budget, temperature)
        return Estimate(price + batch.rows.mean(values), price + values, temperature)


DEFAULT_ESTIMATOR = ImportanceSampling(32)
