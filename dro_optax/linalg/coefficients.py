"""Best approximations to 1 on a range of singular values, derived from the tolerance."""

import functools
from typing import NamedTuple

import numpy as np
from scipy import special

FLOOR = 0.002
"""The tolerance holds for singular values down to this share of the Frobenius norm."""


class Rational(NamedTuple):
    """f(σ) = σ·(constant + Σ weights/(σ² + shifts)), within `error` of 1 on [FLOOR, 1]."""

    constant: float
    weights: np.ndarray
    shifts: np.ndarray
    error: float


@functools.cache
def zolotarev_rational(poles: int) -> Rational:
    """Zolotarev's best approximation, in partial fractions (Nakatsukasa and Freund, 2016)."""
    quarter_period = special.ellipkm1(FLOOR**2)
    arguments = np.arange(1, 2 * poles + 1) * quarter_period / (2 * poles + 1)
    sn, cn, _, _ = special.ellipj(arguments, 1 - FLOOR**2)
    shifts, zeros = ((FLOOR * sn / cn) ** 2).reshape(poles, 2).T
    weights = np.array(
        [np.prod(zeros - shift) / np.prod(shifts[shifts != shift] - shift) for shift in shifts]
    )
    # The error alternates, from its lowest at the floor to its highest at one.
    low, high = (float(x * (1 + np.sum(weights / (x**2 + shifts)))) for x in (FLOOR, 1.0))
    constant = 2 / (low + high)
    return Rational(constant, constant * weights, shifts, (high - low) / (high + low))


Quintic = tuple[float, float, float]
"""The coefficients of σ, σ³ and σ⁵."""

# Fitting a wider range than this makes a quintic dip so near zero that rounding flips signs.
_WIDEST_FIT = 0.024


@functools.cache
def minimax_quintics(low: float, high: float, error: float, margin: float) -> tuple[Quintic, ...]:
    """Odd quintics that, composed, bring [low, high] within `error` of 1.

    Each is the best for the range that the last one left (Polar Express, arXiv 2505.16932),
    widened by the share `margin`, because a quintic explodes just past its range.
    """
    quintics = []
    while (reached := max(1 - low, high - 1)) > max(error, 1e-14):
        high *= 1 + min(margin, reached)
        fit = _remez(max(low / high, _WIDEST_FIT)) / high ** np.array([1, 3, 5])
        low, high = (float(fit @ [x, x**3, x**5]) for x in (low, high))
        centre = (low + high) / 2
        a, b, c = map(float, fit / centre)
        quintics.append((a, b, c))
        low, high = low / centre, high / centre
    return tuple(quintics)


def _remez(low: float) -> np.ndarray:
    """The odd quintic nearest to 1 on [low, 1]."""
    if low > 1 - 1e-3:
        # The exchange is ill-conditioned here, and its limit is Taylor's polynomial.
        return np.array([15, -10, 3]) / 8 / ((low + 1) / 2) ** np.array([1, 3, 5])
    extremes = np.linspace(low, 1, 4)
    for _ in range(20):
        system = np.stack([extremes, extremes**3, extremes**5, [1, -1, 1, -1]], axis=1)
        fit = np.linalg.solve(system, np.ones(4))[:3]
        extremes[1:3] = np.sqrt(np.sort(np.roots(fit[::-1] * [5, 3, 1]).real))
    return fit
