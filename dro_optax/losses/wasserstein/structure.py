"""Recognises a loss of one affine score, such as that of a linear model, from its traced program.

Its worst move lies along the score's gradient or against it, so it needs no restarts. That halves
the time to compile the search, and more than halves the time to run it.
"""

from collections.abc import Callable

import jax
from jax import Array

_AFFINE = {
    "add", "sub", "neg", "reduce_sum", "convert_element_type",
    "reshape", "squeeze", "broadcast_in_dim", "transpose", "slice", "split", "concatenate",
}  # fmt: skip
_AFFINE_IN_ONE_FACTOR = {"mul", "dot_general"}


def has_one_score(losses: Callable[[Array], Array], points: Array) -> bool:
    """Whether `losses` sees each of the points [rows, count, width] through one affine number."""
    program = jax.make_jaxpr(losses)(points).jaxpr
    count = points.size // points.shape[-1]
    if points.size == count:
        return True
    wide = {id(program.invars[0])}  # affine in the points, with several numbers for each
    narrow: set[int] = set()  # functions of the scores
    scores = 0
    for line in program.eqns:
        wides, narrows = (sum(id(v) in each for v in line.invars) for each in (wide, narrow))
        name = line.primitive.name
        if wides and (
            narrows or not (name in _AFFINE or (name in _AFFINE_IN_ONE_FACTOR and wides == 1))
        ):
            return False
        for result in line.outvars if wides or narrows else ():
            is_score = wides > 0 and result.aval.size <= count
            scores += is_score
            (wide if wides and not is_score else narrow).add(id(result))
    return scores == 1
