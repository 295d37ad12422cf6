"""Three ways to estimate the inner expectation of the Sinkhorn dual."""

import dataclasses
from typing import NamedTuple

import jax
from jax import Array

from dro_optax.losses.batch import Batch
from dro_optax.losses.dual import Atoms, Dual, budget_price, find_temperature, risk_at, tilt
from dro_optax.losses.inputs import MAX_SAMPLES, check_count
from dro_optax.losses.landscape import Landscape
from dro_optax.losses.multilevel import MAX_LEVEL, multilevel_mean
from dro_optax.losses.noise import Draws
from dro_optax.losses.proposal import (
    draw_from,
    draws_to_fit,
    fit_proposal,
    refine_temperature,
)


class Samples(NamedTuple):
    """Independent copies of an estimator's samples, side by side, and the T of them all."""

    draws: Draws
    atoms: Atoms
    temperature: Array


@dataclasses.dataclass(frozen=True)
class _Sampler:
    """An estimator that plugs weighted samples into the dual."""

    num_samples: int = 32

    def __post_init__(self) -> None:
        check_count("num_samples", self.num_samples, 1, MAX_SAMPLES)

    def sample(self, landscape: Landscape, key: Array, dual: Dual, copies: int = 1) -> Samples:
        raise NotImplementedError

    def estimate(self, landscape: Landscape, key: Array, dual: Dual) -> tuple[Array, Array]:
        """The risk and its temperature."""
        _, atoms, temperature = self.sample(landscape, key, dual)
        return risk_at(atoms, landscape.batch.rows, dual, temperature), temperature


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class MonteCarlo(_Sampler):
    """Plain draws from the kernel. Too low once the budget nears log(num_samples) nats.

    Args:
        num_samples: draws per row.
    """

    def sample(self, landscape: Landscape, key: Array, dual: Dual, copies: int = 1) -> Samples:
        draws, _ = landscape.draw(key, self.num_samples, copies)
        atoms = Atoms(landscape.losses(draws))
        return Samples(draws, atoms, find_temperature(atoms, landscape.batch.rows, dual))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ImportanceSampling(_Sampler):
    """Draws from where the worst case lies, and reweights. Exact for linear loss and Gaussian.

    Args:
        num_samples: draws per row, rounded up to a multiple of 8.
        search_steps: rounds of four input gradients per row that choose the direction. More
            rounds help where the gradient turns as the row moves.
    """

    search_steps: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("search_steps", self.search_steps, 1, 64)
        object.__setattr__(self, "num_samples", -(-self.num_samples // 8) * 8)

    def sample(self, landscape: Landscape, key: Array, dual: Dual, copies: int = 1) -> Samples:
        fitting = draws_to_fit(self.search_steps)
        noise, jitter = landscape.draw(key, self.num_samples // 2, copies, fitting)
        proposal = fit_proposal(landscape, noise, dual, self.search_steps)
        draws, log_ratio = draw_from(proposal, noise, jitter, fitting)
        atoms = Atoms(landscape.losses(draws), log_ratio)
        if dual.temperature is not None:
            return Samples(draws, atoms, dual.temperature)
        rows = landscape.batch.rows
        temperature = refine_temperature(atoms, rows, dual.budget, proposal.temperature)
        return Samples(draws, atoms, temperature)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Multilevel:
    """Unbiased for `MonteCarlo(2**max_level)`, with about max_level + 1 draws per row.

    It is noisy, and suits stochastic training at a fixed or learned multiplier. One that is to
    be solved for comes from a separate, small importance sample.

    Args:
        max_level: L, from 0 to 16.
    """

    max_level: int = 5

    def __post_init__(self) -> None:
        check_count("max_level", self.max_level, 0, MAX_LEVEL)

    def estimate(self, landscape: Landscape, key: Array, dual: Dual) -> tuple[Array, Array]:
        """The risk and its temperature."""
        pilot_key, key = jax.random.split(key)
        batch, temperature = landscape.batch, dual.temperature
        if temperature is None:
            temperature = ImportanceSampling(16).sample(landscape, pilot_key, dual).temperature

        def sample(key: Array, rows: Batch) -> Array:
            # A row's draws sit in different rows here, so they must not share their noise.
            noise = jax.random.normal(key, (rows.size, 1, batch.width), batch.dtype)
            return dataclasses.replace(landscape, batch=rows).losses(Draws(noise))[:, 0]

        def soft_mean(_: Batch, losses: Array) -> Array:
            return tilt(Atoms(losses), temperature).value

        value = multilevel_mean(sample, soft_mean, key, batch, batch.rows, self.max_level)
        return budget_price(dual.budget, temperature) + value, temperature


Estimator = MonteCarlo | ImportanceSampling | Multilevel
