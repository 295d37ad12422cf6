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


Polynomial = tuple[float, ...]
"""The coefficients of σ, σ³, σ⁵ and so on."""

# Fitting a wider range than this over its degree makes a polynomial dip so near zero that rounding
# flips signs.
_WIDEST_FIT = 0.12


@functools.cache
def minimax_polynomials(
    low: float, high: float, error: float, margin: float, degrees: tuple[int, ...] = ()
) -> tuple[Polynomial, ...]:
    """Odd polynomials that, composed, bring [low, high] within `error` of 1.

    The first have these degrees, each 5 or 9, and the rest are quintics. Each is the best for the
    range that the last one left (Polar Express, arXiv 2505.16932), widened by the share `margin`,
    because it explodes just past that range.
    """
    polynomials: list[Polynomial] = []
    remaining = iter(degrees)
    while (reached := max(1 - low, high - 1)) > max(error, 1e-14):
        powers = np.arange(1, next(remaining, 5) + 1, 2)
        high *= 1 + min(margin, reached)
        fit = _remez(max(low / high, _WIDEST_FIT / powers[-1]), powers) / high**powers
        low, high = (float(fit @ x**powers) for x in (low, high))
        centre = (low + high) / 2
        polynomials.append(tuple(map(float, fit / centre)))
        low, high = low / centre, high / centre
    return tuple(polynomials)


def _remez(low: float, powers: np.ndarray) -> np.ndarray:
    """The polynomial in these odd powers that is nearest to 1 on [low, 1]."""
    if low > 1 - 1e-3:
        # The exchange is ill-conditioned here, and its limit is Taylor's quintic.
        return np.array([15, -10, 3]) / 8 / ((low + 1) / 2) ** powers
    extremes = np.linspace(low, 1, len(powers) + 1)
    signs = (-1) ** np.arange(len(extremes))
    for _ in range(20):
        system = np.column_stack([extremes[:, None] ** powers, signs])
        fit = np.linalg.solve(system, np.ones(len(extremes)))[:-1]
        extremes[1:-1] = np.sqrt(np.sort(np.roots((fit * powers)[::-1]).real))
    return fit
