"""The platform that a program is compiled for, which need not be the host's."""

import functools
from collections.abc import Callable
from typing import Any, Literal

from jax import lax

from dro_optax.linalg.products import BFLOAT16, FLOAT16, FULL, Arithmetic

Platform = Literal["cpu", "gpu", "tpu"]

ARITHMETIC: dict[Platform, Arithmetic] = {"cpu": FULL, "gpu": FLOAT16, "tpu": BFLOAT16}


def by_platform(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(platform, *arguments)`. All three are traced, and only one is compiled.

    Pass the platform down from here: nested calls would multiply the tracing.
    """
    cpu, gpu, tpu = (functools.partial(function, platform) for platform in ARITHMETIC)
    return lax.platform_dependent(*arguments, cpu=cpu, tpu=tpu, default=gpu)
