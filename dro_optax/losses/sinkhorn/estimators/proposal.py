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

from dro_optax._common.arrays import argmax, normalize_masses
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
    search,
)
from dro_optax.losses.search.noise import Draws, components, normal_quantile
from dro_optax.losses.search.perturbed_loss import PerturbedLoss
from dro_optax.losses.sinkhorn.estimators.widening import (
    fit_widening,
    probe_ratios,
    radial_model,
    widen_across,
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
    temperature: Array


def draws_to_fit(search_steps: int) -> int:
    """How many leading draws of each row `fit_proposal` uses up."""
    return draws_to_search(search_steps) + _CROSS_PROBES


def fit_proposal(perturbed: PerturbedLoss, noise: Draws, dual: Dual, search_steps: int) -> Proposal:
    dual, rows = stop_gradient((dual, perturbed.batch.rows))
    found = search(perturbed, noise, rows, dual, search_steps)
    draws, stretch = _probe_draws(noise, found, rows, draws_to_search(search_steps))
    probes = stop_gradient(perturbed.losses(draws))
    return _fit_to_probes(probes, draws.direction, stretch, rows, dual)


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
    return Proposal(direction, means, deviations, widening, normalizing, temperature)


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
    signs of the noise across it. `jitter` is [rows, copies, 2], for independent blocks of samples.
    """
    plain = noise.columns(used, noise.per_row - used)
    across = plain.sets
    assert across is not None
    (rows, copies, _), (_, count, width) = jitter.shape, across.shape
    strata, dtype = count // copies // 4, across.dtype
    offsets = (jitter[..., :1, None] + jnp.array([0, 0.5], dtype).reshape(1, 1, 2, 1)) % 1
    levels = (jnp.arange(strata, dtype=dtype).reshape(1, 1, 1, -1) + offsets) / (2 * strata)
    scores = normal_quantile(levels)
    scores = jnp.concatenate([scores, -scores], -1)
    steps = proposal.means[:, None, :, None] + proposal.deviations[:, None, :, None] * scores
    steps = steps.reshape(rows, copies, 1, -1)

    means, deviations = proposal.means[:, None, :, None], proposal.deviations[:, None, :, None]
    # steps − standardised steps, written so that it is exactly zero where nothing is shifted.
    difference = (steps * (deviations - 1) + means) / deviations
    log_densities = difference * (steps - difference / 2) - jnp.log(deviations)
    log_ratio = mixture_log_ratio(log_densities[:, :, :1], log_densities[:, :, 1:])
    excess = jnp.expm1(log_ratio).mean(-1, keepdims=True)
    log_ratio -= proposal.normalizing.reshape(rows, 1, 1, 1) * jnp.log1p(jnp.clip(excess, -0.9, 9))

    def twice(array: Array, sign: int = 1) -> Array:
        array = array.reshape(len(array), copies, 1, count // copies, *array.shape[2:])
        return jnp.concatenate([array, sign * array], 2).reshape(len(array), -1, *array.shape[4:])

    lengthwise, squares = components(plain, proposal.direction)
    scales, cross_ratio = widen_across(proposal.widening, squares, jitter[..., 1], width - 1)
    scales = scales if scales.shape[1] == 1 else twice(scales)
    steps = twice(steps.reshape(rows, count)) - scales * twice(lengthwise, -1)
    draws = Draws(twice(across, -1), noise.signs, proposal.direction, steps, scales)
    return draws, twice(log_ratio.reshape(rows, count) + cross_ratio)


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
