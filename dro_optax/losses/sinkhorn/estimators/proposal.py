"""Finds where each row's worst case lies, so that samples can be drawn there.

In the kernel's normal noise, a few gradients give the direction in which a row's loss changes.
Probes along that line give a cheap one-dimensional model, on which the temperature is solved.
The proposal is two normals along the line, fitted to the tilted model, and across it the kernel,
widened or narrowed.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.interpolate
from jax import Array
from jax.lax import stop_gradient

from dro_optax._common.arrays import argmax, length_and_direction, normalize_masses, per_row
from dro_optax.losses.batch.rows import Rows
from dro_optax.losses.dual import (
    Dual,
    WeightedSamples,
    gaussian_temperature,
    mixture_log_ratio,
    solve_temperature,
    tilt,
)
from dro_optax.losses.search.gradient_search import (
    Search,
    borrow_direction,
    draws_to_search,
)
from dro_optax.losses.search.noise import Draws, components, normal_quantile
from dro_optax.losses.search.perturbed_loss import PerturbedLoss
from dro_optax.losses.sinkhorn.estimators.widening import (
    fit_widening,
    probe_ratios,
    radial_model,
    widen_across,
    widening_log_ratio,
)

_CROSS_PROBES = 4
_RADIAL_PROBES = 2  # of the cross probes, which are also taken at other lengths
# Positions on the line, in standard deviations: dense near the row, and reaching 48.
_KNOTS, _GRID = (2 * np.sinh(3.87 * np.linspace(-1, 1, count)) for count in (17, 81))
_SPACING = np.gradient(_GRID)
# Local cubics through the knots, as matrices. They reproduce quadratic losses exactly.
_SPLINE = scipy.interpolate.CubicHermiteSpline(
    _KNOTS, np.eye(len(_KNOTS)), np.gradient(np.eye(len(_KNOTS)), _KNOTS, axis=0, edge_order=2)
)
_LEAST_SECOND_MODE = 1e-5


class Proposal(NamedTuple):
    """For each row, an even mixture of two normals along a line."""

    direction: Array  # [rows, width]
    means: Array  # [rows, 2]
    deviations: Array  # [rows, 2]
    widening: Array  # [rows]: the variance across the line, less one
    normalizing: Array  # [rows], from 0 to 1: how far to rescale the ratios to a mean of one
    cross_variance: Array  # [rows], of loss/T across the line; zero for a loss of one linear score
    temperature: Array

    def from_normal(self, noise: Array) -> Array:
        """Draws [rows, count, width] from standard normal ones, taking the two modes in turn."""
        turns = 1, noise.shape[1] // 2
        lengthwise = jnp.sum(noise * self.direction[:, None], -1)
        steps = jnp.tile(self.means, turns) + jnp.tile(self.deviations, turns) * lengthwise
        scales = jnp.sqrt(1 + self.widening[:, None])
        moves = (steps - scales * lengthwise)[..., None] * self.direction[:, None]
        return per_row(scales, noise) * noise + moves

    def log_densities(self, points: Array) -> tuple[Array, Array]:
        """Of the mixture, and of each draw's own mode, over the kernel's: [rows, count] each."""
        steps = jnp.sum(points * self.direction[:, None], -1)
        widening, squares = self.widening[:, None], jnp.sum(points**2, -1) - steps**2
        across = -widening_log_ratio(widening, squares / (1 + widening), points.shape[-1] - 1)
        first, second = _log_densities_along(self, steps)
        own = jnp.where(jnp.arange(steps.shape[1])[None] % 2 == 0, first, second)
        return across - mixture_log_ratio(first, second), across + own


def _log_densities_along(proposal: Proposal, steps: Array) -> tuple[Array, Array]:
    """Each mode's density over the kernel's, at positions [rows, count] on the line."""
    means, deviations = proposal.means[..., None], proposal.deviations[..., None]
    # steps − standardised steps, written so that it is exactly zero where nothing is shifted.
    difference = (steps[:, None] * (deviations - 1) + means) / deviations
    log_densities = difference * (steps[:, None] - difference / 2) - jnp.log(deviations)
    return log_densities[:, 0], log_densities[:, 1]


def draws_to_fit(search_steps: int) -> int:
    """How many leading draws of each row `fit_proposal` uses up."""
    return draws_to_search(search_steps) + _CROSS_PROBES


def fit_proposal(
    perturbed: PerturbedLoss, noise: Draws, dual: Dual, found: Search, used: int, rise: Array | None
) -> Proposal:
    """Along the direction `found`, with the draws of `noise` after the first `used`.

    If a `rise` [rows, width] was found, one mode goes there instead, and one stays at the row: the
    probes are too far apart to place a jump in the loss.
    """
    rows = stop_gradient(perturbed.batch.rows)
    if rise is not None:
        distance, direction = length_and_direction(rise)
        direction = jnp.where(distance[:, None] > 0, direction, found.direction)
        found = found._replace(direction=direction)
    draws, stretch = _probe_draws(noise, found, rows, used)
    probes = stop_gradient(perturbed.losses(draws))
    proposal = _fit_to_probes(probes, draws.direction, stretch, rows, dual)
    return proposal if rise is None else _with_mode_at(proposal, distance, rows)


@jax.jit
def _with_mode_at(proposal: Proposal, distance: Array, rows: Rows) -> Proposal:
    zeros = jnp.zeros_like(distance)
    means = jnp.stack([zeros, distance], 1)
    placed = proposal._replace(
        means=means, deviations=jnp.ones_like(means), widening=zeros, normalizing=zeros
    )
    return jax.tree.map(lambda *both: jnp.where(rows.any(distance > 0), *both), placed, proposal)


def _constant(array: np.ndarray, like: Array) -> Array:
    return jnp.atleast_2d(jnp.asarray(array, like.dtype))


@functools.partial(jax.jit, static_argnames="used")
def _probe_draws(noise: Draws, found: Search, rows: Rows, used: int) -> tuple[Draws, Array]:
    """Knots on a line through one typical point, then points across it at several lengths."""
    direction = borrow_direction(found.direction, found.evidence, rows)
    plain, dimensions = noise.columns(used, _CROSS_PROBES), direction.shape[1] - 1
    assert plain.sets is not None
    off_centre, radial = np.delete(_KNOTS, len(_KNOTS) // 2), probe_ratios(max(dimensions, 1))

    def arrange(array: Array) -> Array:
        on_line = jnp.repeat(array[:, :1], len(off_centre), axis=1)
        return jnp.concatenate([on_line, array, *[array[:, :_RADIAL_PROBES]] * len(radial)], 1)

    typical = np.ones(len(off_centre) + _CROSS_PROBES)
    ratios = _constant(np.append(typical, radial.repeat(_RADIAL_PROBES)), direction)
    positions = _constant(np.pad(off_centre, (0, ratios.size - len(off_centre))), direction)
    lengthwise, squares = map(arrange, components(plain, direction))
    scales = jnp.sqrt(dimensions * ratios / jnp.maximum(squares, 1e-2))
    stretch = 1 + found.shift[:, None] / 6
    steps = stretch * positions - scales * lengthwise
    return Draws(arrange(plain.sets), plain.signs, direction, steps, scales), stretch


@jax.jit
def _fit_to_probes(
    probes: Array, direction: Array, stretch: Array, rows: Rows, dual: Dual
) -> Proposal:
    constant = functools.partial(_constant, like=probes)
    half = len(_KNOTS) // 2
    probes -= probes[:, 2 * half, None]
    highest = probes.max(-1, keepdims=True, where=jnp.isfinite(probes), initial=0)
    probes = jnp.where(probes == jnp.inf, highest, jnp.where(jnp.isfinite(probes), probes, 0))
    knots, across, radial = jnp.split(probes, [2 * half, 2 * half + _CROSS_PROBES], axis=1)
    knots, dimensions = jnp.insert(knots, half, 0, axis=1), max(direction.shape[1] - 1, 1)
    gains = radial.reshape(len(probes), -1, _RADIAL_PROBES) - across[:, None, :_RADIAL_PROBES]
    lengths = radial_model(gains.mean(-1), dimensions)

    positions, spacing = stretch * constant(_GRID), stretch * constant(_SPACING)
    losses = jnp.matmul(knots, constant(_SPLINE(_GRID).T), precision="highest")
    slopes = jnp.matmul(knots, constant(_SPLINE(_GRID, 1).T), precision="highest") / stretch
    log_masses = jax.nn.log_softmax(constant(np.log(_SPACING)) - positions**2 / 2)
    line = WeightedSamples(losses, log_masses + float(np.log(len(_GRID))))

    # A straight line needs no grid, and its closed form is exact at any budget.
    rise = (knots[:, -1:] - knots[:, :1]) / 2
    bend = jnp.abs(jnp.hstack([knots - rise * constant(_KNOTS / _KNOTS[-1]), across, radial]))
    is_straight = bend.max(-1) <= 1e-4 * jnp.abs(rise[:, 0])
    straight_slope = rise / positions[:, -1:]
    slopes = jnp.where(is_straight[:, None], straight_slope, slopes)

    temperature = dual.temperature
    if temperature is None:
        # The grid cannot resolve smaller divergences, but below that T grows as 1/√budget.
        budget = jnp.maximum(dual.budget, 1e-4)
        guess = gaussian_temperature(jnp.abs(straight_slope[:, 0]), rows, budget)
        solved = solve_temperature([line, lengths, WeightedSamples(across)], rows, budget, guess)
        temperature = jnp.where(rows.any(~is_straight), solved, guess)
        temperature = jnp.where(
            dual.budget > 0, temperature * (budget / dual.budget) ** 0.5, jnp.inf
        )

    tilted = tilt(line, temperature)
    pull = jnp.clip(slopes / jnp.maximum(temperature, 1e-30), -1e9, 1e9)
    modes = _split_modes(tilted.probabilities, spacing, pull)
    means, deviations = _match_moments(modes, positions, spacing, pull)
    # Near the kernel, a high temperature would magnify the noise in the mean ratio. Far from it,
    # that mean says nothing, and dividing by it would be a bias.
    normalizing = jnp.where(is_straight, 0, jnp.clip(2 - tilted.divergence / 0.05, 0, 1))
    widening = jnp.where(is_straight, 0, fit_widening(lengths, temperature, dimensions))
    cross_variance = jnp.var(across / jnp.maximum(temperature, 1e-30), -1)
    return Proposal(
        direction, means, deviations, widening, normalizing, cross_variance, temperature
    )


def _split_modes(probabilities: Array, spacing: Array, pull: Array) -> Array:
    """[rows, 2, grid]: the two sides of the main valley or shoulder, or else the whole twice."""
    # The log density has slope pull − position, so it is convex where the pull grows faster.
    is_convex = pull - jnp.roll(pull, 1, -1) > spacing
    index = jnp.arange(len(_GRID))[None]
    below = jnp.matmul(probabilities, (index >= index.T).astype(pull.dtype), precision="highest")
    lesser_side = jnp.minimum(below, 1 - below)
    is_cut = is_convex & (lesser_side > _LEAST_SECOND_MODE)
    depth = jnp.where(is_cut, lesser_side * spacing / (probabilities + 1e-30), 0)
    is_left = index <= argmax(depth)[:, None]
    is_whole = depth.max(-1, keepdims=True) == 0
    sides = jnp.stack([is_left | is_whole, ~is_left | is_whole], axis=1)
    return normalize_masses(jnp.where(sides, probabilities[:, None], 0))


def _match_moments(
    modes: Array, positions: Array, spacing: Array, pull: Array
) -> tuple[Array, Array]:
    """Each mode's mean and deviation, by Stein's identity, which needs no fine grid."""

    def average(values: Array) -> Array:
        return jnp.sum(modes * values, -1, keepdims=True)

    pull = pull[:, None]
    centres, cell = average(positions[:, None]), average(spacing[:, None])
    offsets = positions[:, None] - centres
    means = jnp.clip(average(pull), centres - cell, centres + cell)
    variances = 1 + average(offsets * (pull - average(pull)))
    on_grid = average(offsets**2)
    deviations = jnp.sqrt(jnp.clip(variances, on_grid + cell**2 / 144, on_grid + cell**2 + 1))
    # A slight change of width adds more noise to the weights than it removes.
    deviations -= jnp.clip(deviations - 1, -0.02, 0.02)
    return means[..., 0], deviations[..., 0]


@functools.partial(jax.jit, static_argnames="used")
def draw_from(proposal: Proposal, noise: Draws, jitter: Array, used: int) -> tuple[Draws, Array]:
    """Two samples for each draw of `noise` after the first `used`, and their log ratios.

    Steps along the line are stratified and mirrored about each mean. Each step is used with both
    signs of the noise across it. `jitter` is [rows, 2], and uniform.
    """
    plain = noise.columns(used, noise.per_row - used)
    across = plain.sets
    assert across is not None
    rows, (_, count, width) = len(jitter), across.shape
    strata, dtype = count // 4, across.dtype
    offsets = (jitter[:, :1, None] + jnp.array([[[0], [0.5]]], dtype)) % 1
    levels = (jnp.arange(strata, dtype=dtype)[None, None] + offsets) / (2 * strata)
    scores = normal_quantile(levels)
    scores = jnp.concatenate([scores, -scores], -1)
    steps = proposal.means[..., None] + proposal.deviations[..., None] * scores
    steps = steps.reshape(rows, count)

    log_ratio = mixture_log_ratio(*_log_densities_along(proposal, steps))
    excess = jnp.expm1(log_ratio).mean(-1, keepdims=True)
    log_ratio -= proposal.normalizing[:, None] * jnp.log1p(jnp.clip(excess, -0.9, 9))

    def twice(array: Array, sign: int = 1) -> Array:
        return jnp.hstack([array, sign * array])

    lengthwise, squares = components(plain, proposal.direction)
    scales, cross_ratio = widen_across(proposal.widening, squares, jitter[:, 1:], width - 1)
    scales = scales if scales.shape[1] == 1 else twice(scales)
    steps = twice(steps) - scales * twice(lengthwise, -1)
    draws = Draws(twice(across, -1), noise.signs, proposal.direction, steps, scales)
    return draws, twice(log_ratio + cross_ratio)


@jax.jit
def refine_temperature(samples: WeightedSamples, rows: Rows, budget: Array, start: Array) -> Array:
    """Solves for T on shifted samples, which say nothing of temperatures far from `start`."""
    samples, rows, budget = stop_gradient((samples, rows, budget))
    assert samples.log_ratio is not None
    trust = 1 + 2 / jnp.sqrt(2 * jnp.maximum(budget, 1e-30))
    log_coverage = jax.nn.logsumexp(samples.log_ratio, -1) - float(np.log(samples.losses.shape[-1]))
    covers_kernel = -rows.mean(log_coverage) < budget / 2
    bounds = start / trust, jnp.where(covers_kernel, jnp.inf, start * trust)
    return solve_temperature([samples], rows, budget, start, bounds)
