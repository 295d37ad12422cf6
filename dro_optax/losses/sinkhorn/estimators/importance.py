"""The estimators that draw where the worst case lies: the default, and annealed chains.

Both take the same four stages. The default takes the second and the last only where it needs them.

1. A few gradients give each row a direction (`search`).
2. Searches from other starts look for a better one (`restarts`).
3. Samples are drawn from a proposal that is fitted along that line (`proposal`).
4. Chains carry fresh draws from the proposal to the worst case (`annealing`).
"""

import dataclasses
import functools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from dro_optax.losses.batch.batch import Batch
from dro_optax.losses.batch.inputs import MAX_SAMPLES, check_count, check_row_size
from dro_optax.losses.batch.loops import if_needed
from dro_optax.losses.batch.rows import Rows
from dro_optax.losses.dual import Dual, Estimate, WeightedSamples, estimate_at, tilt
from dro_optax.losses.search.annealing import Chains, anneal
from dro_optax.losses.search.gradient_search import draws_to_search, search
from dro_optax.losses.search.noise import Draws, expand, substream, take_columns
from dro_optax.losses.search.perturbed_loss import PerturbedLoss
from dro_optax.losses.sinkhorn.estimators.effort import (
    AS_NEEDED,
    Effort,
    annealing_steps,
    restart_rounds,
)
from dro_optax.losses.sinkhorn.estimators.estimator import Estimator, Sampled
from dro_optax.losses.sinkhorn.estimators.proposal import (
    draw_from,
    draws_to_fit,
    fit_proposal,
    refine_temperature,
)
from dro_optax.losses.sinkhorn.estimators.resampling import gradient_carrier, is_network, resample
from dro_optax.losses.sinkhorn.estimators.restarts import best_direction, nearest_rise

_MAX_STEPS = 2**16
_SEARCH_STEPS = 2
_STARTS = 8
_RESAMPLED = 4
_MOST_CHAIN_NUMBERS = 2**25  # in the chains that the default adds unasked, which it cannot chunk
# Solving for T on the chains' last states lowers the value by T/2 over their number. That is a
# quarter of a percent of the premium once their number times the budget reaches this.
_ENOUGH_CHAIN_NATS = 100
_ANNEALED_ROUNDS = 4


class _Run(NamedTuple):
    """`samples` are at the chains' points if `is_annealed`, and else at the `draws`."""

    draws: Draws
    samples: WeightedSamples
    temperature: Array
    uniforms: Array  # [rows], for resampling
    chains: Chains | None = None
    is_annealed: Array | bool = False


@dataclasses.dataclass(frozen=True)
class ImportanceSampling(Estimator):
    """Draws from where the worst case lies, and reweights. Exact for linear loss and Gaussian.

    Args:
        num_samples: draws per row, rounded up to a multiple of 8.
        search_steps: rounds of four input gradients per row that choose a direction.
        refine: whether to search from more starts where the gradient turns or is missing, and to
            anneal where the weights are uneven. Without that the estimate is cheaper, and smooth
            for a fixed key, but too low on networks, saddles and rare events.
        gradient_samples: how many samples a row, drawn by their weights, the gradient comes from.
            By default 4 for a network, and all for a loss with few parameters.

    Examples:
        >>> import jax, jax.numpy as jnp, dro_optax as dro
        >>> ball = dict(kernel=dro.Gaussian(0.1), radius=2.0, estimator=dro.ImportanceSampling(8))
        >>> print(f"{dro.sinkhorn_risk(lambda z: z, jax.random.key(0), jnp.ones(8), **ball):.3f}")
        3.000
    """

    num_samples: int = 32
    search_steps: int = _SEARCH_STEPS
    _: dataclasses.KW_ONLY
    refine: bool = True
    gradient_samples: int | None = None

    is_adaptive = True

    def __post_init__(self) -> None:
        check_count("num_samples", self.num_samples, 1, MAX_SAMPLES)
        check_count("search_steps", self.search_steps, 1, 64)
        if self.gradient_samples is not None:
            check_count("gradient_samples", self.gradient_samples, 1, MAX_SAMPLES)
        object.__setattr__(self, "num_samples", -(-self.num_samples // 8) * 8)

    def smooth(self) -> Self:
        return dataclasses.replace(self, refine=False, gradient_samples=self.num_samples)

    @property
    def effort(self) -> Effort | None:
        return AS_NEEDED if self.refine else None

    def sample(self, perturbed: PerturbedLoss, key: Array, dual: Dual) -> Sampled:
        run = self._run_with(perturbed, key, dual, self.effort)
        return _sampled(run, _with_gradient(run, perturbed, self.gradient_samples))

    def estimate(self, perturbed: PerturbedLoss, key: Array, dual: Dual) -> Estimate:
        run = self._run_with(perturbed, key, dual, self.effort)
        samples = _with_gradient(run, perturbed, self.gradient_samples)
        return estimate_at(samples, perturbed.batch.rows, dual, run.temperature)

    def with_effort(
        self, perturbed: PerturbedLoss, key: Array, dual: Dual, effort: Effort
    ) -> Estimate:
        """The estimate with another effort, which may be traced. It has no gradient."""
        run = self._run_with(perturbed, key, dual, effort)
        return estimate_at(run.samples, perturbed.batch.rows, dual, run.temperature)

    def _run_with(
        self, perturbed: PerturbedLoss, key: Array, dual: Dual, effort: Effort | None
    ) -> _Run:
        chains = _affordable(self.num_samples // 2, perturbed.batch)
        return _run(perturbed, key, dual, effort, self.num_samples, self.search_steps, chains)


@dataclasses.dataclass(frozen=True)
class Annealed(Estimator):
    """Annealed chains: the most accurate estimator, and the dearest. It is for reported values.

    The chains start where `ImportanceSampling` would draw, after four rounds of restarts. They move
    to the worst case by Hamiltonian steps, which cost one input gradient each. A loss with no
    gradient gets eight times the steps.

    Args:
        chains: for each row, rounded up to an even number.
        steps: of each chain.

    Examples:
        >>> import jax, jax.numpy as jnp, dro_optax as dro
        >>> saddle = lambda z: z[:, 0] ** 2 - z[:, 1] ** 2
        >>> ball = dict(kernel=dro.Gaussian(0.5), radius=2.5, estimator=dro.Annealed(16, 64))
        >>> x, key = jnp.zeros((64, 2)), jax.random.key(0)
        >>> print(f"{jax.jit(lambda x: dro.sinkhorn_risk(saddle, key, x, **ball))(x):.0f}")
        6
    """

    chains: int = 32
    steps: int = 192

    is_adaptive = True

    def __post_init__(self) -> None:
        check_count("chains", self.chains, 1, MAX_SAMPLES)
        check_count("steps", self.steps, 1, _MAX_STEPS)
        object.__setattr__(self, "chains", self.chains + self.chains % 2)
        object.__setattr__(self, "num_samples", -(-self.chains // 8) * 8)

    def sample(self, perturbed: PerturbedLoss, key: Array, dual: Dual) -> Sampled:
        effort = Effort(_ANNEALED_ROUNDS, _ANNEALED_ROUNDS, self.steps, self.steps)
        run = _run(perturbed, key, dual, effort, self.num_samples, _SEARCH_STEPS, self.chains)
        return _sampled(run, _resampled(run, perturbed, self.chains))


def _affordable(count: int, batch: Batch) -> int:
    """An even number of points a row, up to `count`, that fit in memory all at once."""
    most = _MOST_CHAIN_NUMBERS // (batch.rows.total_count * batch.width)
    return max(2, min(count, most - most % 2))


def _run(
    perturbed: PerturbedLoss,
    key: Array,
    dual: Dual,
    effort: Effort | None,
    num_samples: int,
    search_steps: int,
    num_chains: int,
) -> _Run:
    batch, fitting = perturbed.batch, draws_to_fit(search_steps)
    check_row_size(num_samples, batch.width)
    fixed, rows = stop_gradient((dual, batch.rows))
    noise, uniforms = perturbed.draw(key, num_samples // 2, fitting, uniforms=3)
    found, rise = search(perturbed, noise, rows, fixed, search_steps), None
    if effort is not None:
        restart_key, chain_key = substream(key, 1), substream(key, 2)
        has_gradient = rows.any(found.evidence > 0)
        with_gradient, without = restart_rounds(effort, found, has_gradient, rows, fixed)
        starts = _affordable(_STARTS, batch)
        direction = best_direction(perturbed, restart_key, found, starts, with_gradient)
        found = found._replace(direction=direction)
        rise = nearest_rise(perturbed, restart_key, fixed.budget, without)

    proposal = fit_proposal(perturbed, noise, fixed, found, draws_to_search(search_steps), rise)
    draws, log_ratio = draw_from(proposal, noise, uniforms[:, :2], fitting)
    samples = WeightedSamples(perturbed.losses(draws), log_ratio)
    run = _Run(draws, samples, proposal.temperature, uniforms[:, 2])
    if effort is not None:
        steps, start = annealing_steps(effort, stop_gradient(samples), proposal, rise, rows, fixed)
        chains = anneal(
            perturbed, chain_key, fixed, proposal, start,
            count=num_chains, steps=steps, has_gradient=has_gradient,
        )  # fmt: skip
        run = _with_chains(run, chains, steps > 0)
    if dual.temperature is not None:
        return run._replace(temperature=dual.temperature)
    return run._replace(temperature=_solved_temperature(run, rows, fixed.budget))


def _padded(array: Array, count: int) -> Array:
    """The chains' values, repeated until there are as many as samples."""
    return jnp.hstack([array] * -(-count // array.shape[1]))[:, :count]


@jax.jit
def _with_chains(run: _Run, chains: Chains, is_annealed: Array) -> _Run:
    """The chains take the places of the first samples, and the other places get no weight."""
    used, count = chains.losses.shape[1], run.samples.losses.shape[1]
    log_ratio = chains.log_ratio + math.log(count / used)
    log_ratio = jnp.pad(log_ratio, ((0, 0), (0, count - used)), constant_values=-jnp.inf)
    annealed = WeightedSamples(_padded(chains.losses, count), log_ratio), chains.temperature
    samples, temperature = jax.tree.map(
        lambda *both: jnp.where(is_annealed, *both), annealed, (run.samples, run.temperature)
    )
    return _Run(run.draws, samples, temperature, run.uniforms, chains, is_annealed)


def _solved_temperature(run: _Run, rows: Rows, budget: Array) -> Array:
    solved = refine_temperature(run.samples, rows, budget, run.temperature)
    if run.chains is None:
        return solved
    effective_chains = run.chains.losses.shape[1] / rows.mean(rows.weights)
    are_few = effective_chains * budget < _ENOUGH_CHAIN_NATS
    return jnp.where(run.is_annealed & are_few, run.temperature, solved)


def _with_gradient(run: _Run, perturbed: PerturbedLoss, count: int | None) -> WeightedSamples:
    """The run's samples, whose losses have derivatives even if they come from chains."""
    num_samples = run.samples.losses.shape[1]
    count = count or (_RESAMPLED if is_network(perturbed) else num_samples)
    if count < num_samples:
        return _resampled(run, perturbed, count)
    if run.chains is None:
        return run.samples
    carrier = if_needed(jnp.asarray(run.is_annealed), lambda: _carrier(run, perturbed, _RESAMPLED))
    return run.samples._replace(losses=run.samples.losses + carrier)


def _resampled(run: _Run, perturbed: PerturbedLoss, count: int) -> WeightedSamples:
    losses = stop_gradient(run.samples.losses) + _carrier(run, perturbed, count)
    return run.samples._replace(losses=losses)


def _carrier(run: _Run, perturbed: PerturbedLoss, count: int) -> Array:
    return gradient_carrier(perturbed, _picked(stop_gradient(run), count), run.temperature)


@functools.partial(jax.jit, static_argnames="count")
def _picked(run: _Run, count: int) -> Array:
    picks = resample(tilt(run.samples, run.temperature).probabilities, run.uniforms, count)
    points = expand(take_columns(run.draws, picks), picks)
    if run.chains is None:
        return points
    chained = jnp.take_along_axis(run.chains.points, picks[..., None], 1, mode="clip")
    return jnp.where(run.is_annealed, chained, points)


def _sampled(run: _Run, samples: WeightedSamples) -> Sampled:
    if run.chains is None:
        return Sampled(run.draws, samples, run.temperature)
    drawn = expand(run.draws, run.uniforms)
    points = jnp.where(run.is_annealed, _padded(run.chains.points, drawn.shape[1]), drawn)
    return Sampled(Draws(points), samples, run.temperature)


DEFAULT_ESTIMATOR = ImportanceSampling(32)
