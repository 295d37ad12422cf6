"""The names that `dro_optax` exports from `losses`."""

from dro_optax.losses.kernels.kernel import Clipped, Kernel
from dro_optax.losses.kernels.power_cost import PowerCost
from dro_optax.losses.kernels.separable import Gaussian, Laplace
from dro_optax.losses.reweighting.kl import kl_loss, sinkhorn_loss
from dro_optax.losses.sinkhorn.estimators.multilevel import nested_expectation
from dro_optax.losses.sinkhorn.estimators.sampling import ImportanceSampling, MonteCarlo, Multilevel
from dro_optax.losses.sinkhorn.risk import sinkhorn_risk
from dro_optax.losses.sinkhorn.worst_case import WorstCase, worst_case
from dro_optax.losses.wasserstein.adversarial import adversarial_risk
from dro_optax.losses.wasserstein.risk import (
    WassersteinWorstCase,
    wasserstein_risk,
    wasserstein_worst_case,
)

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
