"""The names that `dro_optax` exports from `losses`."""

from dro_optax.losses.ambiguity import AmbiguitySet, RiskInfo, risk
from dro_optax.losses.batch.batch import BatchLoss
from dro_optax.losses.reweighting.kl import KL, kl_loss, sinkhorn_loss
from dro_optax.losses.reweighting.sample_average import SampleAverage

__all__ = [
    "KL",
    "AmbiguitySet",
    "BatchLoss",
    "RiskInfo",
    "SampleAverage",
    "kl_loss",
    "risk",
    "sinkhorn_loss",
]
