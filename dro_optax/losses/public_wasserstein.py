"""The names that `dro_optax` exports for the Wasserstein and adversarial balls."""

from dro_optax.losses.wasserstein.adversarial import (
    Adversarial,
    AdversarialWorstCase,
    adversarial_risk,
    adversarial_worst_case,
)
from dro_optax.losses.wasserstein.risk import (
    Wasserstein,
    WassersteinWorstCase,
    wasserstein_risk,
    wasserstein_worst_case,
)

__all__ = [
    "Adversarial",
    "AdversarialWorstCase",
    "Wasserstein",
    "WassersteinWorstCase",
    "adversarial_risk",
    "adversarial_worst_case",
    "wasserstein_risk",
    "wasserstein_worst_case",
]
