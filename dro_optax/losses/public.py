"""The names that `dro_optax` exports from `losses`."""

from dro_optax.losses.adversarial import adversarial_risk
from dro_optax.losses.estimators import ImportanceSampling, MonteCarlo, Multilevel
from dro_optax.losses.kernels import Clipped, Kernel
from dro_optax.losses.multilevel import nested_expectation
from dro_optax.losses.power_cost import PowerCost
from dro_optax.losses.reweighting import kl_loss, sinkhorn_loss
from dro_optax.losses.risk import sinkhorn_risk
from dro_optax.losses.separable import Gaussian, Laplace
from dro_optax.losses.wasserstein import (
    WassersteinWorstCase,
    wasserstein_risk,
    wasserstein_worst_case,
)
from dro_optax.losses.worst_case import WorstCase, worst_case

__all__ = [
    "Clipped",
    "Gaussian",
    "ImportanceSampling",
    "Kernel",
    "Laplace",
    "MonteCarlo",
    "Multilevel",
    "PowerCost",
    "WassersteinWorstCase",
    "WorstCase",
    "adversarial_risk",
    "kl_loss",
    "nested_expectation",
    "sinkhorn_loss",
    "sinkhorn_risk",
    "wasserstein_risk",
    "wasserstein_worst_case",
    "worst_case",
]
