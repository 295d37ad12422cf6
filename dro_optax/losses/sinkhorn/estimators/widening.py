"""How much wider than the kernel the worst case is, across the line that the search found.

Near the bottom of a bowl no one direction matters, but the noise's length does. Its square, over
its mean, is the variance ratio v. The loss is probed at a few ratios and interpolated linearly,
which is exact for a quadratic.
"""

import functools

import jax.numpy as jnp
import numpy as np
import scipy.interpolate
import scipy.special
from jax import Array

from dro_optax._common.arrays import polynomial
from dro_optax.losses.dual import WeightedSamples, tilt
from dro_optax.losses.search.noise import normal_quantile

# Ratios are placed by their normal scores, so that they suit every width.
_KNOT_SCORES = np.array([-6.0, 3.0, 9.0, 30.0])
_GRID_SCORES = 2 * np.sinh(0.19 * (np.arange(-13, 19) + 0.5))
_LEAST_SCORE = 0.05
_LEAST_STRATIFIED = 7  # dimensions; in fewer, a draw may be too short to rescale accurately


def _ratios(scores: np.ndarray, dimensions: int) -> np.ndarray:
    """The v at which the χ² density of log v has fallen as far as a normal one at `scores`."""
    # v − log v = level, by Newton's method in log v from the outer side of each root.
    level = 1 + scores**2 / dimensions
    logs = np.where(scores < 0, -level, np.log(2 * level))
    for _ in range(40):
        logs -= (np.exp(logs) - logs - level) / np.expm1(logs)
    return np.exp(logs)


@functools.cache
def _tables(dimensions: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The ratios of the knots and of the grid, the grid's masses, and knots-to-grid weights."""
    knots, grid = (_ratios(scores, dimensions) for scores in (_KNOT_SCORES, _GRID_SCORES))
    log_spacing = np.log(np.gradient(_GRID_SCORES) * _GRID_SCORES / (grid - 1))
    log_masses = scipy.special.log_softmax(log_spacing - _GRID_SCORES**2 / 2)
    gains = np.insert(np.eye(len(knots)), 1, 0, axis=0)
    spline = scipy.interpolate.make_interp_spline(np.insert(knots, 1, 1), gains, k=1)
    return knots, grid, log_masses, spline(grid).T


def probe_ratios(dimensions: int) -> np.ndarray:
    return _tables(dimensions)[0]


def radial_model(gains: Array, dimensions: int) -> WeightedSamples:
    """The loss on a grid of ratios, from its `gains` at `probe_ratios` over that at ratio one."""
    _, grid, log_masses, weights = _tables(dimensions)
    losses = jnp.matmul(gains, jnp.asarray(weights, gains.dtype), precision="highest")
    return WeightedSamples(losses, jnp.asarray(log_masses[None] + np.log(len(grid)), gains.dtype))


def fit_widening(model: WeightedSamples, temperature: Array, dimensions: int) -> Array:
    """[rows]: the tilted law's variance ratio, less one."""
    _, grid, log_masses, _ = _tables(dimensions)
    excess = jnp.asarray(grid[None] - np.exp(log_masses) @ grid, model.losses.dtype)
    widening = jnp.sum(tilt(model, temperature).probabilities * excess, -1)
    # A slight change adds more noise to the weights than it removes.
    slight = _LEAST_SCORE * (2 / dimensions) ** 0.5
    return jnp.maximum(widening - jnp.clip(widening, -slight, slight), -0.99)


@functools.cache
def _log_quantile_polynomial(dimensions: int) -> np.ndarray:
    """log χ² as a polynomial in its normal score, to about 1e-6."""
    scores = 5.5 * np.cos(np.linspace(0, np.pi, 64))
    quantiles = 2 * scipy.special.gammaincinv(dimensions / 2, scipy.special.ndtr(scores))
    return np.polyfit(scores, np.log(quantiles / dimensions), 11)


def widen_across(
    widening: Array, squares: Array, jitter: Array, dimensions: int
) -> tuple[Array, Array]:
    """Factors for plain draws with these squared lengths [rows, count], and their log ratios.

    A draw's length is independent of its direction, so it can be replaced by a stratified one.
    Otherwise rows that share noise would all be too long, or all too short. `jitter` is
    [rows, 1].
    """
    widening, variances = widening[:, None], 1 + widening[:, None]
    if dimensions >= _LEAST_STRATIFIED:
        pairs = squares.shape[1] // 2
        offsets = jnp.asarray(np.arange(pairs) * (3**0.5 - 1) / 2 % 1, jitter.dtype)
        scores = normal_quantile((jitter + offsets[None]) % 1)
        scores = jnp.stack([scores, -scores], -1).reshape(squares.shape)
        stratified = dimensions * jnp.exp(polynomial(_log_quantile_polynomial(dimensions), scores))
        variances, squares = variances * stratified / squares, stratified
    return jnp.sqrt(variances), widening_log_ratio(widening, squares, dimensions)


def widening_log_ratio(widening: Array, squares: Array, dimensions: int) -> Array:
    """The kernel's density over the widened one's, for these squared lengths before widening."""
    return (dimensions * jnp.log1p(widening) - widening * squares) / 2
