"""The polar factor from matrix products alone, in 16 bits where the tolerance allows.

A step is X ← a·(X + Z·X), where Z is a polynomial in R = X·Xᴴ with no constant term. The factor a
is never applied: X is held in a unit that grows by it. So a step makes no pass over X but products.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from dro_optax._common.arrays import safe_divisor, times, widen, working_dtype
from dro_optax.linalg.arrays import identity_like, inner
from dro_optax.linalg.blocks import Triangle, spans, squared_norm, triangle
from dro_optax.linalg.coefficients import FLOOR, Polynomial, minimax_polynomials
from dro_optax.linalg.products import (
    FULL,
    Arithmetic,
    Panels,
    apply,
    commuting_product,
    gram,
)

# Above this ratio of the sides, steps on the Gram matrix take fewer operations.
_GRAM_ASPECT = 1.5
# From this side on, symmetric products are cut into two blocks a side. Narrower blocks would wait
# on memory, and more of them would double the compile time to save 2%.
_BLOCKED_FROM = 1400
# From this tolerance on, steps of degree nine may stand in for quintics. They round worse.
_ROUGH_TOLERANCE = 0.15
# In a smaller unit R² could overflow float16.
_LEAST_UNIT = 1 / 7
# The entries of a low-rank matrix are its norm over its side. Under this norm they would be
# subnormal in float16, and where they are all alike their roundings would add up.
_LEAST_NORM = 1 / 16
# The first step's factor is as small as X is large, so X starts in this unit.
_START_UNIT = 8

Term = tuple[Any, Triangle]
"""A weight, or one for each matrix of the stack, and what it multiplies."""


def newton_schulz(
    x: jax.Array, tolerance: float, arithmetic: Arithmetic = FULL
) -> tuple[jax.Array, jax.Array]:
    """Applies to x/‖x·xᴴ‖_F^½ the cheapest polynomials that meet the tolerance.

    Args:
        x: `[count, rows, columns]`, each zero or with a largest entry near one.
        tolerance: On the result's singular values.
        arithmetic: That of the products, where the tolerance and the type of x allow it.

    Returns:
        The results, in the type of x, and their inner products with x.
    """
    if jnp.iscomplexobj(x) or tolerance < 3 * arithmetic.rounding:
        arithmetic = FULL
    error = min(tolerance - arithmetic.rounding, 0.95 * tolerance)
    # Degree nine takes one more small product. That can save a step, or a long matrix's third pass.
    degrees: list[tuple[int, ...]] = [()]
    if tolerance >= _ROUGH_TOLERANCE and arithmetic.has_spare_digits:
        degrees.append((9, 5, 9) if _pairs_steps(x, arithmetic) else (9,))
    options = (minimax_polynomials(FLOOR, 1.0, error, arithmetic.margin, each) for each in degrees)
    iterate = _iterate if arithmetic.dtype is None else _rounded
    return iterate(x, min(options, key=len), arithmetic)


def polish(x: jax.Array, error: float, tolerance: float) -> jax.Array:
    """Brings singular values that are within `error` of 1 to within `tolerance`."""
    quintics = minimax_polynomials(1 - error, 1 + error, 0.5 * tolerance, FULL.margin)
    panels = _later_passes(_cut(x), 1.0, [[each] for each in quintics], FULL, x.dtype)
    return jnp.concatenate(panels.parts, panels.axis)


def _iterate(
    x: jax.Array, polynomials: tuple[Polynomial, ...], arithmetic: Arithmetic
) -> tuple[jax.Array, jax.Array]:
    is_stored = min(x.shape[1:]) >= arithmetic.stored_from
    start = _cut(x)
    if is_stored:
        rounded = [(part / _START_UNIT).astype(arithmetic.dtype) for part in start.parts]
        start = Panels(_stored(rounded), start.axis)
    stride = 2 if _pairs_steps(x, arithmetic) else 1
    cut = len(polynomials) % stride or stride
    later = [polynomials[at : at + stride] for at in range(cut, len(polynomials), stride)]
    # In this unit R starts as far above one as it ends below, well within float16's range.
    unit = max(math.prod(a for a, *_ in polynomials[cut:-1]) ** -0.5, _LEAST_UNIT)
    panels = _first_pass(start, polynomials[:cut], unit, arithmetic)
    parts, axis = _later_passes(panels, unit, later, arithmetic, x.dtype)
    pairing = sum(inner(a.astype(x.dtype), b) for a, b in zip(start.parts, parts, strict=True))
    return jnp.concatenate(parts, axis), (_START_UNIT if is_stored else 1) * jnp.asarray(pairing)


_rounded = jax.custom_jvp(_iterate, nondiff_argnums=(1, 2))


@_rounded.defjvp
def _rounded_jvp(
    polynomials: tuple[Polynomial, ...],
    arithmetic: Arithmetic,
    primals: tuple[jax.Array],
    tangents: tuple[jax.Array],
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    """Derivatives have no known scale, so 16 bits could not hold them."""
    unrounded = functools.partial(_iterate, polynomials=polynomials, arithmetic=FULL)
    return _rounded(*primals, polynomials, arithmetic), jax.jvp(unrounded, primals, tangents)[1]


def _pairs_steps(x: jax.Array, arithmetic: Arithmetic) -> bool:
    """Whether two steps should share a Gram matrix, and one pass over X."""
    return arithmetic.has_spare_digits and max(x.shape[1:]) > _GRAM_ASPECT * min(x.shape[1:])


def _cut(x: jax.Array) -> Panels:
    axis = 2 if x.shape[1] > x.shape[2] else 1
    size = x.shape[axis]
    cuts = spans(size, 2 if size >= _BLOCKED_FROM else 1, 64)
    return Panels([lax.slice_in_dim(x, cut.start, cut.stop, axis=axis) for cut in cuts], axis)


def _first_pass(
    x: Panels, polynomials: Sequence[Polynomial], unit: float, arithmetic: Arithmetic
) -> Panels:
    """The steps that also scale X by its Gram matrix's norm, and leave it in this unit."""
    dtype = x.parts[0].dtype
    raw = gram(x, arithmetic, working_dtype(dtype))
    shrink = lax.rsqrt(safe_divisor(squared_norm(raw)))
    # R has a norm of one here, so its entries are small. This unit keeps them from underflow.
    steps, reached = _in_unit(polynomials, _LEAST_UNIT)
    r = _stored(_combine([(shrink / _LEAST_UNIT**2, raw)], dtype=dtype))
    terms = _steps_on_gram(r, steps, arithmetic)
    gain = jnp.sqrt(shrink) / _LEAST_UNIT * reached / unit
    if dtype == working_dtype(dtype):
        x = Panels([times(gain, part) for part in x.parts], x.axis)
        return apply(_combine(terms), x, arithmetic, add=True)
    # Scaling the small matrix instead spares X a pass, and a second rounding.
    factor = _combine([(gain * weight, term) for weight, term in terms], gain)
    return apply(factor, x, arithmetic, add=False)


def _later_passes(
    x: Panels,
    unit: float,
    passes: Sequence[Sequence[Polynomial]],
    arithmetic: Arithmetic,
    dtype: DTypeLike,
) -> Panels:
    """Takes X in this unit, and gives the result itself, in `dtype`."""
    for polynomials in passes:
        steps, unit = _in_unit(polynomials, unit)
        r = gram(x, arithmetic)
        b, c, *_ = steps[0]
        if _is_16_bit(r) and sum(map(len, steps)) == 2 and abs(b) > _LEAST_NORM:
            # This form reads one matrix less, but commutes with R too loosely for a second step.
            z = commuting_product(r, _combine([(c, r)], b), arithmetic)
        else:
            terms = _steps_on_gram(r, steps, arithmetic)
            z = _combine(terms) if len(terms) > 1 else terms[0][1]
        x = apply(z, x, arithmetic, add=True)
    return Panels([unit * part.astype(dtype) for part in x.parts], x.axis)


def _in_unit(polynomials: Sequence[Polynomial], unit: float) -> tuple[list[Polynomial], float]:
    """The coefficients of R, R² and so on in each step's Z, and the unit that the last leaves."""
    steps = []
    for a, *rest in polynomials:
        steps.append(tuple(c / a * unit ** (2 * power) for power, c in enumerate(rest, 1)))
        unit *= a
    return steps, unit


def _steps_on_gram(r: Triangle, steps: list[Polynomial], arithmetic: Arithmetic) -> list[Term]:
    """The Z for which I + Z takes one or two steps at once.

    The I stays out of the rounded matrices, where it would drown the small singular values.
    """
    product = functools.partial(commuting_product, arithmetic=arithmetic)
    terms = _evaluate(steps[0], r, arithmetic)
    if len(steps) == 1:
        return terms
    first = _combine(terms)
    half = product(first, r, start=r)
    second = _evaluate(steps[1], product(half, first, start=half), arithmetic)
    return [(1.0, product(_combine(second), first, start=_combine([(1.0, first), *second])))]


def _evaluate(coefficients: Polynomial, r: Triangle, arithmetic: Arithmetic) -> list[Term]:
    """A quadratic in R, or a quartic, with no constant term."""
    is_faint = coefficients[1] * _LEAST_NORM > 1  # R² is about the reciprocal of its coefficient.
    wide = working_dtype(r[0][0].dtype) if is_faint else None
    square = commuting_product(r, r, arithmetic, dtype=wide)
    if len(coefficients) == 2:
        return list(zip(coefficients, (r, square), strict=True))
    # With S = R + R²/κ, a quartic is linear in R, S and S².
    b, c, d, e = coefficients
    kappa = d / (2 * e)
    slope = kappa * (c - e * kappa**2)
    s = _combine([(1.0, r), (1 / kappa, square)])
    return [(b - slope, r), (slope, s), (e * kappa**2, commuting_product(s, s, arithmetic))]


def _combine(terms: list[Term], diagonal: Any = None, dtype: DTypeLike | None = None) -> Triangle:
    """diagonal·I + Σ weight·matrix, rounded once."""
    first = terms[0][1]
    if _is_16_bit(first):
        terms = [(_opaque(weight), matrix) for weight, matrix in terms]

    def block(i: int, j: int) -> jax.Array:
        total = jnp.asarray(sum(times(weight, widen(matrix[i][j])) for weight, matrix in terms))
        if i == j and diagonal is not None:
            total += times(diagonal, identity_like(total))
        return total.astype(dtype or first[i][j].dtype)

    return triangle(len(first), block)


def _is_16_bit(blocks: Triangle) -> bool:
    return blocks[0][0].dtype.itemsize == 2


def _stored(arrays: Any) -> Any:
    """Has XLA read these from memory, not compute them again from wider ones."""
    return lax.optimization_barrier(arrays)


def _opaque(weight: Any) -> jax.Array:
    """Hides a constant from XLA, so that steps share a kernel. See `benchmarks.steps.h100`."""
    return lax.optimization_barrier(jnp.float32(weight))
