"""Finds where each row's worst case lies, so that samples can be drawn there.

In the kernel's normal noise, a few gradients give the direction in which a row's loss changes.
Probes along that line give a cheap one-dimensional model, on which the temperature is solved.
The proposal is the kernel across the line and, along it, two normals fitted to the tilted model.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.interpolate
from jax import Array
from jax.lax import stop_gradient

from dro_optax.losses.batch import length_and_direction, normalize
from dro_optax.losses.dual import (
    Atoms,
    Dual,
    gaussian_temperature,
    mixture_log_ratio,
    solve_temperature,
    tilt,
)
from dro_optax.losses.landscape import Draws, Landscape, borrow_direction, repeat

_SEARCH_PAIRS = 2
_CROSS_PROBES = 7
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
    normalizing: Array  # [rows], from 0 to 1: how far to rescale the ratios to a mean of one
    temperature: Array


def search_draws_needed(search_steps: int) -> int:
    """How many leading draws of each row `fit_proposal` uses up."""
    return 1 + _CROSS_PROBES + search_steps * _SEARCH_PAIRS


def fit_proposal(landscape: Landscape, noise: Draws, dual: Dual, search_steps: int) -> Proposal:
    dual, weights = stop_gradient((dual, landscape.batch.weights))

    def climb(step: Array, search: _Search) -> _Search:
        gradient = landscape.slopes(*_search_draws(noise, search, step))
        return _advance_search(search, gradient, weights, dual)

    search = repeat(climb, search_steps, _start_search(noise, landscape.batch.size))
    draws, stretch = _probe_draws(noise, search)
    probes = stop_gradient(landscape.losses(draws))
    return _fit_to_probes(probes, draws.direction, stretch, weights, dual)


class _Search(NamedTuple):
    direction: Array  # [rows, width]
    evidence: Array  # [rows], the length of the summed unit gradients; zero until one is seen
    slope: Array  # [rows], the steepest seen
    shift: Array  # [rows], how far the row would move if its loss were linear


@functools.partial(jax.jit, static_argnames="rows")
def _start_search(noise: Draws, rows: int) -> _Search:
    random = noise.sets[jnp.arange(rows) % len(noise.sets), 0]
    random = random if noise.signs is None else random * noise.signs
    zeros = jnp.zeros(rows, random.dtype)
    return _Search(random / jnp.linalg.norm(random, axis=-1, keepdims=True), zeros, zeros, zeros)


@jax.jit
def _search_draws(noise: Draws, search: _Search, step: Array) -> tuple[Draws, Array]:
    """Mirrored points around the present guess, and the weights that average their gradients."""
    sets = jax.lax.dynamic_slice_in_dim(
        noise.sets, 1 + _CROSS_PROBES + step * _SEARCH_PAIRS, _SEARCH_PAIRS, 1
    )
    dtype, width = sets.dtype, sets.shape[-1]
    near = search.shift[:, None] + jnp.array([[0.4, 1.3, -0.4, -1.3]], dtype)
    # Without a gradient the direction is random, so it takes √width times as far to find one.
    far = width**0.5 * (4 + search.shift[:, None]) * jnp.array([[1, 10, -1, -10]], dtype)
    steps = jnp.where((step == 0) | (search.evidence[:, None] > 0), near, far)
    # Slightly uneven, so that opposite gradients at the bottom of a bowl do not cancel.
    mix = jnp.array([0.251, 0.252, 0.249, 0.248], dtype)
    return Draws(jnp.hstack([sets, -sets]), noise.signs, search.direction, steps), mix


@jax.jit
def _advance_search(search: _Search, gradient: Array, weights: Array, dual: Dual) -> _Search:
    slope, heading = length_and_direction(gradient)
    # Older gradients count for less, so that opposite ones on one line never cancel.
    total = 0.7 * search.evidence[:, None] * search.direction + heading
    evidence = jnp.linalg.norm(total, axis=-1, keepdims=True)
    direction = jnp.where(evidence > 0, total / evidence, search.direction)
    # Far out, a curved loss is steep; only the first slope, at the row, predicts the shift.
    slope = jnp.where(search.slope.max() > 0, search.slope, slope)
    typical = gaussian_temperature(slope, weights, jnp.full((), 0.5, slope.dtype))
    if dual.temperature is None:
        shift = jnp.sqrt(2 * dual.budget) * jnp.where(slope > typical, slope / typical, 1)
    else:
        shift = jnp.where(typical > 0, jnp.maximum(slope, typical) / dual.temperature, 0)
    return _Search(direction, evidence[:, 0], slope, jnp.minimum(shift, 1e6))


@jax.jit
def _probe_draws(noise: Draws, search: _Search) -> tuple[Draws, Array]:
    """Knots on a line through one typical point, then a few points across the line."""
    direction = borrow_direction(search.direction, search.evidence)
    across = noise.sets[:, 1 : 1 + _CROSS_PROBES]
    sets = jnp.hstack([jnp.repeat(across[:, :1], len(_KNOTS) - 1, axis=1), across])
    stretch = 1 + search.shift[:, None] / 6
    off_centre = np.delete(_KNOTS, len(_KNOTS) // 2)
    steps = stretch * jnp.asarray(np.pad(off_centre, (0, _CROSS_PROBES)), sets.dtype)[None]
    return Draws(sets, noise.signs, direction, steps), stretch


@jax.jit
def _fit_to_probes(
    probes: Array, direction: Array, stretch: Array, weights: Array, dual: Dual
) -> Proposal:
    def constant(array: np.ndarray) -> Array:
        return jnp.atleast_2d(jnp.asarray(array, probes.dtype))

    half = len(_KNOTS) // 2
    probes -= probes[:, 2 * half, None]
    highest = probes.max(-1, keepdims=True, where=jnp.isfinite(probes), initial=0)
    probes = jnp.where(probes == jnp.inf, highest, jnp.where(jnp.isfinite(probes), probes, 0))
    knots, across = jnp.insert(probes[:, : 2 * half], half, 0, axis=1), probes[:, 2 * half :]

    positions, spacing = stretch * constant(_GRID), stretch * constant(_SPACING)
    losses = jnp.matmul(knots, constant(_SPLINE(_GRID).T), precision="highest")
    slopes = jnp.matmul(knots, constant(_SPLINE(_GRID, 1).T), precision="highest") / stretch
    log_masses = jax.nn.log_softmax(constant(np.log(_SPACING)) - positions**2 / 2)
    line = Atoms(losses, log_masses + float(np.log(len(_GRID))))

    # A straight line needs no grid, and its closed form is exact at any budget.
    rise = (knots[:, -1:] - knots[:, :1]) / 2
    bend = jnp.maximum(
        jnp.abs(knots - rise * constant(_KNOTS / _KNOTS[-1])).max(-1), jnp.abs(across).max(-1)
    )
    is_straight = bend <= 1e-4 * jnp.abs(rise[:, 0])
    straight_slope = rise / positions[:, -1:]
    slopes = jnp.where(is_straight[:, None], straight_slope, slopes)

    temperature = dual.temperature
    if temperature is None:
        # The grid cannot resolve smaller divergences, but below that T grows as 1/√budget.
        budget = jnp.maximum(dual.budget, 1e-4)
        guess = gaussian_temperature(jnp.abs(straight_slope[:, 0]), weights, budget)
        solved = solve_temperature([line, Atoms(across)], weights, budget, guess)
        temperature = jnp.where(is_straight.all(), guess, solved)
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
    return Proposal(direction, means, deviations, normalizing, temperature)


def _split_modes(probabilities: Array, spacing: Array, pull: Array) -> Array:
    """[rows, 2, grid]: the two sides of the main valley or shoulder, or else the whole twice."""
    # The log density has slope pull − position, so it is convex where the pull grows faster.
    is_convex = pull - jnp.roll(pull, 1, -1) > spacing
    index = jnp.arange(len(_GRID))[None]
    below = jnp.matmul(probabilities, (index >= index.T).astype(pull.dtype), precision="highest")
    lesser_side = jnp.minimum(below, 1 - below)
    is_cut = is_convex & (lesser_side > _LEAST_SECOND_MODE)
    depth = jnp.where(is_cut, lesser_side * spacing / (probabilities + 1e-30), 0)
    is_left = index <= depth.argmax(-1, keepdims=True)
    is_whole = depth.max(-1, keepdims=True) == 0
    sides = jnp.stack([is_left | is_whole, ~is_left | is_whole], axis=1)
    return normalize(jnp.where(sides, probabilities[:, None], 0))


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
    signs of the noise across it. `jitter` is [rows, copies], for independent blocks of samples.
    """
    across = noise.sets[:, used:]
    (rows, copies), (sets, count, width) = jitter.shape, across.shape
    strata, dtype = count // copies // 4, across.dtype
    jitter = (jitter[..., None, None] + jnp.array([0, 0.5], dtype).reshape(1, 1, 2, 1)) % 1
    levels = (jnp.arange(strata, dtype=dtype).reshape(1, 1, 1, -1) + jitter) / (2 * strata)
    scores = 2**0.5 * jax.lax.erf_inv(jnp.maximum(2 * levels, 1e-7) - 1)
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

    def twice(array: Array) -> Array:
        return jnp.repeat(array, 2, axis=2).reshape(rows, -1)

    across = across.reshape(sets, copies, 1, -1, width)
    mirrored = jnp.concatenate([across, -across], 2).reshape(sets, -1, width)
    return Draws(mirrored, noise.signs, proposal.direction, twice(steps)), twice(log_ratio)


@jax.jit
def refine_temperature(atoms: Atoms, weights: Array, budget: Array, start: Array) -> Array:
    """Solves for T on shifted samples, which say nothing of temperatures far from `start`."""
    atoms, budget = stop_gradient((atoms, budget))
    assert atoms.log_ratio is not None
    trust = 1 + 2 / jnp.sqrt(2 * jnp.maximum(budget, 1e-30))
    log_coverage = jax.nn.logsumexp(atoms.log_ratio, -1) - float(np.log(atoms.losses.shape[-1]))
    covers_kernel = -jnp.sum(weights * log_coverage) < budget / 2
    bounds = start / trust, jnp.where(covers_kernel, jnp.inf, start * trust)
    return solve_temperature([atoms], weights, budget, start, bounds)
