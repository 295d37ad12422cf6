"""Options that may be a number or a schedule."""

from typing import Any

import jax

from dro_optax._common.arrays import promoting
from dro_optax._common.checks import check_scalar


@promoting
def value_at(option: Any, count: jax.Array) -> Any:
    return option(count) if callable(option) else option


def checked(name: str, option: Any, **bounds: float) -> Any:
    """The option, if it is one number within the bounds, or a schedule that gives one number."""
    if not callable(option):
        check_scalar(name, option, **bounds)
        return option

    def schedule(count: jax.Array) -> Any:
        check_scalar(f"Each value of {name}", value := option(count))
        return value

    return schedule


def is_zero(option: Any) -> bool:
    """True only for a Python zero: an injected option is an array, and may change later."""
    return isinstance(option, int | float) and option == 0
