"""Reference Sinkhorn risks in float64 NumPy, which share no code with the library."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_ndtr, logsumexp, ndtr, ndtri
from scipy.stats import qmc

_DRAWS_PER_CLASS = 256

# φ(T): the mean over rows of T·log E exp(loss/T).
SoftMean = Callable[[float], float]


class Exact(NamedTuple):
    value: float
    temperature: float
    premium: float  # over the kernel mean


def minimize_dual(phi: SoftMean, budget: float, coldest: float = 0.0, unit: float = 1.0) -> Exact:
    """min over T > coldest of T·budget + φ(T), for losses that vary by about `unit`."""
    best = minimize_scalar(
        lambda s: (coldest + unit * np.exp(s)) * budget + phi(coldest + unit * np.exp(s)),
        bounds=(-14, 10),
        method="bounded",
        options={"xatol": 1e-9},
    )
    return Exact(best.fun, coldest + unit * np.exp(best.x), best.fun - phi(unit * 1e6))


def by_quadrature(losses: np.ndarray, log_density: np.ndarray) -> SoftMean:
    """For losses [rows, nodes] on an even grid, where the kernel has this log density."""
    log_masses = log_density - logsumexp(log_density, axis=-1, keepdims=True)
    return lambda t: t * logsumexp(losses / t + log_masses, axis=-1).mean()


def ridge(link: Callable[[np.ndarray], np.ndarray], centres: np.ndarray, width: float) -> SoftMean:
    """For the loss link(θᵀz), where θᵀz is normal with these centres and this deviation."""
    scores = np.linspace(-60, 60, 2401)[None]
    return by_quadrature(link(centres[:, None] + width * scores), -(scores**2) / 2)


def least_squares(residuals: np.ndarray, variance: float) -> SoftMean:
    """For (θᵀz − y)², where θᵀz has this variance. Finite for T > 2·variance."""

    def phi(t: float) -> float:
        return np.mean(residuals**2) / (1 - 2 * variance / t) - t / 2 * np.log1p(-2 * variance / t)

    return phi


def newsvendor(order, demand: np.ndarray, width: float, cost=5.0, price=7.0) -> SoftMean:
    """For cost·order − price·min(order, z), summed over the columns of `demand`, if any."""

    def phi(t: float) -> float:
        gap, pull = (order - demand) / width, price * width / t
        sold_out, left_over = log_ndtr(-gap), pull * gap + pull**2 / 2 + log_ndtr(gap + pull)
        return np.sum((cost - price) * order + t * np.logaddexp(sold_out, left_over)) / len(demand)

    return phi


def mean_cvar(
    means: np.ndarray, variance: float, threshold: float, alpha=0.2, rho=10.0
) -> SoftMean:
    """For y + ρ(τ + (y − τ)₊/α), where y is normal with these means and this variance."""

    def phi(t: float) -> float:
        def side(slope: float, sign: int) -> np.ndarray:
            centre = means + slope * variance / t
            exponent = (slope * (means + centre) / 2 - (slope - 1) * threshold) / t
            return exponent + log_ndtr(sign * (centre - threshold) / np.sqrt(variance))

        return rho * threshold + t * np.logaddexp(side(1, -1), side(1 + rho / alpha, 1)).mean()

    return phi


def quadratic(x: np.ndarray, curvatures: np.ndarray, variance: float) -> SoftMean:
    """For ½·Σ curvature·z². Finite for T > variance·max curvature."""

    def phi(t: float) -> float:
        slack = 1 - variance * curvatures / t
        return np.mean(x**2 @ (curvatures / slack)) / 2 - t / 2 * np.log(slack).sum()

    return phi


def event(margins: np.ndarray) -> SoftMean:
    """For the 0/1 loss of a half-space that lies so many standard deviations from each row."""
    return lambda t: t * np.logaddexp(log_ndtr(margins), log_ndtr(-margins) + 1 / t).mean()


def stumps(features, thresholds, jumps, x: np.ndarray, width: float) -> SoftMean:
    """For Σ jump·(z[feature] > threshold), by listing each feature's intervals."""
    cells = []
    for feature in np.unique(features):
        order = np.flatnonzero(features == feature)
        order = order[np.argsort(thresholds[order])]
        edges = (np.r_[-np.inf, thresholds[order], np.inf][None] - x[:, feature, None]) / width
        masses = np.where(edges[:, :-1] > 0, -np.diff(ndtr(-edges)), np.diff(ndtr(edges)))
        cells.append((np.r_[0, jumps[order].cumsum()][None], masses))
    return lambda t: t * sum(logsumexp(losses / t, 1, masses).mean() for losses, masses in cells)


def cross_entropy(logits: np.ndarray, root: np.ndarray) -> SoftMean:
    """For the first class, where the logits [rows, classes] move by normal noise times `root`.

    It is sampled, around the kernel and around the exact worst case for each other class.
    """
    # Quasi-random, since a tenth of a nat adds less than the noise of as many random draws would.
    noise = ndtri(qmc.Sobol(len(root), seed=0).random(4096))[: _DRAWS_PER_CLASS * root.shape[1]]

    def phi(t: float) -> float:
        modes = (root.T - root.T[0]) / t
        centres = modes.repeat(_DRAWS_PER_CLASS, 0)
        points = np.r_[centres + noise, centres - noise]
        log_ratio = -logsumexp(points @ modes.T - np.sum(modes**2, 1) / 2, 1, 1 / len(modes))
        moved = logits[:, None] + (points @ root)[None]
        losses = logsumexp(moved, 2) - moved[..., 0]
        return t * logsumexp(losses / t + log_ratio, 1, 1 / len(points)).mean()

    return phi


def regression_objective(theta, x, y, epsilon: float, multiplier: float) -> float:
    """Least squares at a fixed multiplier, where every column of x is noised."""
    theta, temperature = np.asarray(theta, np.float64), multiplier * epsilon
    variance = epsilon * theta @ theta
    return (
        least_squares(x @ theta - y, variance)(temperature)
        if 2 * variance < temperature
        else np.inf
    )


def regression_optimum(x, y, epsilon: float, multiplier: float) -> float:
    with np.errstate(invalid="ignore"):
        start = np.zeros(x.shape[1])
        return minimize(
            regression_objective, start, (x, y, epsilon, multiplier), "Powell", tol=1e-10
        ).fun
