"""The names that `dro_optax` exports for the Sinkhorn ball."""

from dro_optax.losses.kernels.kernel import Clipped, Kernel
from dro_optax.losses.kernels.power_cost import PowerCost
from dro_optax.losses.kernels.separable import Gaussian, Laplace
from dro_optax.losses.sinkhorn.audit import Doubt
from dro_optax.losses.sinkhorn.diagnostics import WorstCase
from dro_optax.losses.sinkhorn.estimators.estimator import Estimator
from dro_optax.losses.sinkhorn.estimators.importance import Annealed, ImportanceSampling
from dro_optax.losses.sinkhorn.estimators.mean_shift import MeanShift
from dro_optax.losses.sinkhorn.estimators.multilevel import nested_expectation
from dro_optax.losses.sinkhorn.estimators.sampling import MonteCarlo, Multilevel
from dro_optax.losses.sinkhorn.risk import Sinkhorn, sinkhorn_risk, worst_case

__all__ = [
    "Annealed",
    "Clipped",
    "Doubt",
    "Estimator",
    "Gaussian",
    "ImportanceSampling",
    "Kernel",
    "Laplace",
    "MeanShift",
    "MonteCarlo",
    "Multilevel",
    "PowerCost",
    "Sinkhorn",
    "WorstCase",
    "nested_expectation",
    "sinkhorn_risk",
    "worst_case",
]
