"""Distributionally robust optimizer steps and losses for JAX and Optax."""

from dro_optax.linalg.polar import Polar, nuclear_norm, polar
from dro_optax.losses.ambiguity import AmbiguitySet, RiskInfo, risk
from dro_optax.losses.batch.batch import BatchLoss
from dro_optax.losses.kernels.kernel import Clipped, Kernel
from dro_optax.losses.kernels.power_cost import PowerCost
from dro_optax.losses.kernels.separable import Gaussian, Laplace
from dro_optax.losses.reweighting.chi_square import ChiSquare, chi_square_loss
from dro_optax.losses.reweighting.cvar import CVaR, cvar_loss
from dro_optax.losses.reweighting.groups import Groups, group_loss
from dro_optax.losses.reweighting.kl import KL, kl_loss
from dro_optax.losses.reweighting.online import Tracker, online
from dro_optax.losses.reweighting.sample_average import SampleAverage
from dro_optax.losses.reweighting.spectral import Spectral, spectral_loss
from dro_optax.losses.reweighting.state import OnlineState
from dro_optax.losses.sinkhorn.audit import Doubt
from dro_optax.losses.sinkhorn.diagnostics import WorstCase
from dro_optax.losses.sinkhorn.estimators.estimator import Estimator
from dro_optax.losses.sinkhorn.estimators.importance import Annealed, ImportanceSampling
from dro_optax.losses.sinkhorn.estimators.mean_shift import MeanShift
from dro_optax.losses.sinkhorn.estimators.multilevel import nested_expectation
from dro_optax.losses.sinkhorn.estimators.sampling import MonteCarlo, Multilevel
from dro_optax.losses.sinkhorn.on_samples import sinkhorn_loss
from dro_optax.losses.sinkhorn.risk import Sinkhorn, sinkhorn_risk, worst_case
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
from dro_optax.solving.calibration import Calibration, calibrate
from dro_optax.solving.constraints import Constraint
from dro_optax.solving.cross_validation import CrossValidation, cross_validate
from dro_optax.solving.solve import Solution, solve
from dro_optax.solving.status import Status
from dro_optax.steps.certified import certified_descent
from dro_optax.steps.drosd import drosd
from dro_optax.steps.engine.state import StepInfo, step_info
from dro_optax.steps.layout.layout import Layout
from dro_optax.steps.layout.view import MatrixAxes
from dro_optax.steps.line_search import DescentStatus
from dro_optax.steps.migration import migrate_state
from dro_optax.steps.moment_set import moment_set_value, scale_by_moment_set
from dro_optax.steps.norms import L1, Frobenius, Norm, Nuclear, Schatten
from dro_optax.steps.radius import GradientNoise, MicrobatchNoise
from dro_optax.steps.rules import scale_by_running_norm, scale_by_shrinkage, scale_by_wasserstein
from dro_optax.steps.whitening import Kronecker

__all__ = [
    "KL",
    "L1",
    "Adversarial",
    "AdversarialWorstCase",
    "AmbiguitySet",
    "Annealed",
    "BatchLoss",
    "CVaR",
    "Calibration",
    "ChiSquare",
    "Clipped",
    "Constraint",
    "CrossValidation",
    "DescentStatus",
    "Doubt",
    "Estimator",
    "Frobenius",
    "Gaussian",
    "GradientNoise",
    "Groups",
    "ImportanceSampling",
    "Kernel",
    "Kronecker",
    "Laplace",
    "Layout",
    "MatrixAxes",
    "MeanShift",
    "MicrobatchNoise",
    "MonteCarlo",
    "Multilevel",
    "Norm",
    "Nuclear",
    "OnlineState",
    "Polar",
    "PowerCost",
    "RiskInfo",
    "SampleAverage",
    "Schatten",
    "Sinkhorn",
    "Solution",
    "Spectral",
    "Status",
    "StepInfo",
    "Tracker",
    "Wasserstein",
    "WassersteinWorstCase",
    "WorstCase",
    "adversarial_risk",
    "adversarial_worst_case",
    "calibrate",
    "certified_descent",
    "chi_square_loss",
    "cross_validate",
    "cvar_loss",
    "drosd",
    "group_loss",
    "kl_loss",
    "migrate_state",
    "moment_set_value",
    "nested_expectation",
    "nuclear_norm",
    "online",
    "polar",
    "risk",
    "scale_by_moment_set",
    "scale_by_running_norm",
    "scale_by_shrinkage",
    "scale_by_wasserstein",
    "sinkhorn_loss",
    "sinkhorn_risk",
    "solve",
    "spectral_loss",
    "step_info",
    "wasserstein_risk",
    "wasserstein_worst_case",
    "worst_case",
]
