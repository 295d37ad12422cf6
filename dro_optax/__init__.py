"""Distributionally robust optimizer steps and losses for JAX and Optax."""

from dro_optax.linalg.polar import Polar, nuclear_norm, polar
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
from dro_optax.solving.balls import KL, SampleAverage, Wasserstein
from dro_optax.solving.cross_validation import CrossValidation, cross_validate
from dro_optax.solving.solve import Solution, solve
from dro_optax.steps.certified import certified_descent
from dro_optax.steps.drosd import drosd
from dro_optax.steps.engine.state import StepInfo, step_info
from dro_optax.steps.layout.layout import Layout
from dro_optax.steps.layout.view import MatrixAxes
from dro_optax.steps.moment_set import moment_set_value, scale_by_moment_set
from dro_optax.steps.norms import L1, Frobenius, Nuclear, Schatten
from dro_optax.steps.radius import GradientNoise, MicrobatchNoise
from dro_optax.steps.rules import scale_by_running_norm, scale_by_shrinkage, scale_by_wasserstein

__all__ = [
    "KL",
    "L1",
    "Clipped",
    "CrossValidation",
    "Frobenius",
    "Gaussian",
    "GradientNoise",
    "ImportanceSampling",
    "Kernel",
    "Laplace",
    "Layout",
    "MatrixAxes",
    "MicrobatchNoise",
    "MonteCarlo",
    "Multilevel",
    "Nuclear",
    "Polar",
    "PowerCost",
    "SampleAverage",
    "Schatten",
    "Solution",
    "StepInfo",
    "Wasserstein",
    "WassersteinWorstCase",
    "WorstCase",
    "adversarial_risk",
    "certified_descent",
    "cross_validate",
    "drosd",
    "kl_loss",
    "moment_set_value",
    "nested_expectation",
    "nuclear_norm",
    "polar",
    "scale_by_moment_set",
    "scale_by_running_norm",
    "scale_by_shrinkage",
    "scale_by_wasserstein",
    "sinkhorn_loss",
    "sinkhorn_risk",
    "solve",
    "step_info",
    "wasserstein_risk",
    "wasserstein_worst_case",
    "worst_case",
]
