"""The names that `dro_optax` exports from `solving`."""

from dro_optax.solving.calibration import Calibration, calibrate
from dro_optax.solving.constraints import Constraint
from dro_optax.solving.cross_validation import CrossValidation, cross_validate
from dro_optax.solving.solve import Solution, solve
from dro_optax.solving.status import Status

__all__ = [
    "Calibration",
    "Constraint",
    "CrossValidation",
    "Solution",
    "Status",
    "calibrate",
    "cross_validate",
    "solve",
]
