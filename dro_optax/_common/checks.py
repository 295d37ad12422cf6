"""Validation of numeric options, shared by the steps and the losses."""

import operator

import jax
import numpy as np
from jax.typing import ArrayLike


def check_number(
    name: str,
    value: ArrayLike,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> None:
    """Raises unless every entry of `value` is within the bounds. Traced values pass unseen."""
    if isinstance(value, jax.core.Tracer):
        return
    try:
        numbers = np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, got {value!r}.") from None
    for words, holds, bound in (
        ("greater than", operator.gt, above),
        ("at least", operator.ge, at_least),
        ("less than", operator.lt, below),
        ("at most", operator.le, at_most),
    ):
        if bound is not None and not np.all(holds(numbers, bound)):
            raise ValueError(f"{name} must be {words} {bound}, got {value}.")


def check_scalar(name: str, value: ArrayLike, **bounds: float) -> None:
    """`check_number`, for an option that is one number. A traced value's shape is checked too."""
    if value is None or isinstance(value, str):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    check_number(name, value, **bounds)
    if np.shape(value):
        raise ValueError(f"{name} must be one number, got an array of shape {np.shape(value)}.")
