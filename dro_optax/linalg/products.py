"""Matrix products in the arithmetic that each platform is fast in, with symmetry put to use.

Each is A·B + C, which cuBLAS computes in one kernel. Any other sum or scaling is a pass over
memory: XLA folds a constant factor into a product only if no other product has the same one.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
from jax import lax
from jax.typing import DTypeLike

from dro_optax.linalg.blocks import Triangle, triangle


class Arithmetic(NamedTuple):
    """The type that products read, and the allowances that its rounding needs."""

    dtype: str | None  # None is the input's own.
    rounding: float  # The part of the tolerance that is left to rounding.
    margin: float  # How far rounding may push a singular value out of its range, per step.
    has_spare_digits: bool = True  # Enough for degree nine, and for two steps on one Gram matrix.
    # From this shorter side on, matrices also stay in `dtype` between products. That adds noise to
    # the factor, whose norm falls as 1/√side.
    stored_from: float = math.inf


FULL = Arithmetic(None, rounding=0.0, margin=1e-3)
FLOAT16 = Arithmetic("float16", rounding=0.012, margin=0.02, stored_from=512)
BFLOAT16 = Arithmetic("bfloat16", rounding=0.012, margin=0.02, has_spare_digits=False)

Operand = tuple[jax.Array, int]
"""A stack of matrices, and the axis that the product sums over."""


class Panels(NamedTuple):
    """A stack of matrices X, cut along their shorter `axis`.

    Formulas take X to be wide. A tall one is read as its transpose, but never transposed.
    """

    parts: list[jax.Array]
    axis: int


def multiply(
    pairs: Iterable[tuple[Operand, Operand]],
    arithmetic: Arithmetic,
    start: jax.Array | None = None,
    dtype: DTypeLike | None = None,
    is_block: bool = False,
) -> jax.Array:
    """start + Σ a·b, in `dtype`, or else in the type that the operands are stored in."""
    precision = lax.Precision.DEFAULT if arithmetic.dtype else lax.Precision.HIGHEST
    total = start
    for (a, a_axis), (b, b_axis) in pairs:
        stored, axes = a.dtype, (((a_axis,), (b_axis,)), ((0,), (0,)))
        if arithmetic.dtype:
            a, b = a.astype(arithmetic.dtype), b.astype(arithmetic.dtype)
            a, b = _unmergeable(a, b) if is_block else (a, b)
        term = lax.dot_general(a, b, axes, precision, dtype or stored)
        # XLA folds a sum into the product that comes first in it.
        total = term if total is None else lax.add(term, total)
    assert total is not None
    return total


def gram(x: Panels, arithmetic: Arithmetic, dtype: DTypeLike | None = None) -> Triangle:
    """X·Xᴴ."""

    def block(i: int, j: int) -> jax.Array:
        pair = (x.parts[i], 3 - x.axis), (x.parts[j].conj(), 3 - x.axis)
        return multiply([pair], arithmetic, dtype=dtype, is_block=len(x.parts) > 1)

    return triangle(len(x.parts), block)


def commuting_product(
    a: Triangle,
    b: Triangle,
    arithmetic: Arithmetic,
    start: Triangle | None = None,
    dtype: DTypeLike | None = None,
) -> Triangle:
    """start + A·B, for Hermitian matrices that commute."""

    def block(i: int, j: int) -> jax.Array:
        column = [(part.conj(), axis) for part, axis in _row(b, j)]
        pairs = zip(_row(a, i), column, strict=True)
        return multiply(
            pairs, arithmetic, start[i][j] if start else None, dtype, is_block=len(a) > 1
        )

    return triangle(len(a), block)


def apply(z: Triangle, x: Panels, arithmetic: Arithmetic, *, add: bool) -> Panels:
    """Z·X for a Hermitian Z, or with `add` X + Z·X."""

    def panel(i: int, part: jax.Array) -> jax.Array:
        sides = [_row(z, i), [(other, x.axis) for other in x.parts]]
        pairs = zip(*(sides if x.axis == 1 else reversed(sides)), strict=True)
        return multiply(pairs, arithmetic, part if add else None, is_block=len(z) > 1)

    return Panels([panel(*entry) for entry in enumerate(x.parts)], x.axis)


def _row(blocks: Triangle, i: int) -> list[Operand]:
    """The blocks of row i. Those past the diagonal are read transposed, and never copied."""
    return [(block, 2) for block in blocks[i]] + [(row[i].conj(), 1) for row in blocks[i + 1 :]]


def _unmergeable(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Stops XLA from joining products that share an operand, which copies the others.

    `python -m benchmarks.steps.h100` shows whether that still happens.
    """
    if len(a) > 1:
        return lax.optimization_barrier((a, b))
    # XLA drops an axis of one from a product, and would copy what the barrier held in 3-D.
    a, b = lax.optimization_barrier((lax.squeeze(a, [0]), lax.squeeze(b, [0])))
    return lax.expand_dims(a, [0]), lax.expand_dims(b, [0])
