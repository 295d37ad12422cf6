"""The names that `dro_optax` exports from `losses`."""

from dro_optax.losses.ambiguity import AmbiguitySet, RiskInfo, risk
from dro_optax.losses.batch.batch import BatchLoss
from dro_optax.losses.reweighting.chi_square import ChiSquare, chi_square_loss
from dro_optax.losses.reweighting.cvar import CVaR, cvar_loss
from dro_optax.losses.reweighting.groups import Groups, group_loss
from dro_optax.losses.reweighting.kl import KL, kl_loss
from dro_optax.losses.reweighting.online import Tracker, online
from dro_optax.losses.reweighting.sample_average import SampleAverage
from dro_optax.losses.reweighting.spectral import Spectral, spectral_loss
from dro_optax.losses.reweighting.state import OnlineState
from dro_optax.losses.sinkhorn.on_samples import sinkhorn_loss

__all__ = [
    "KL",
    "AmbiguitySet",
    "BatchLoss",
    "CVaR",
    "ChiSquare",
    "Groups",
    "OnlineState",
    "RiskInfo",
    "SampleAverage",
    "Spectral",
    "Tracker",
    "chi_square_loss",
    "cvar_loss",
    "group_loss",
    "kl_loss",
    "online",
    "risk",
    "sinkhorn_loss",
    "spectral_loss",
]
