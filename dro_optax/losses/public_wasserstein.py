"""The names that `dro_optax` exports for the Wasserstein and adversarial balls."""

from dro_optax.losses.wasserstein.adversarial import Adversarial, adversarial_risk
from dro_optax.losses.wasserstein.risk import (
    Wasserstein,
    WassersteinWorstCase,
    wasserstein_risk,
    wasserstein_worst_case,
)

__all__ = [
    "Adversarial",
    "Wasserstein",
    "WassersteinWorstCase",
    "adversarial_risk",
    "wasserstein_risk",
    "wasserstein_worst_case",
]
