"""The names that `dro_optax` exports from `solving`."""

from dro_optax.solving.balls import KL, SampleAverage, Wasserstein
from dro_optax.solving.cross_validation import CrossValidation, cross_validate
from dro_optax.solving.solve import Solution, solve

__all__ = [
    "KL",
    "CrossValidation",
    "SampleAverage",
    "Solution",
    "Wasserstein",
    "cross_validate",
    "solve",
]
