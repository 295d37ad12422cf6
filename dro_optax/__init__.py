"""Distributionally robust optimizer steps and losses for JAX and Optax."""

from dro_optax.linalg.polar import Polar, nuclear_norm, polar
from dro_optax.steps.drosd import drosd
from dro_optax.steps.layout import Layout
from dro_optax.steps.noise import GradientNoise, MicrobatchNoise
from dro_optax.steps.norms import L1, Frobenius, Nuclear, Schatten
from dro_optax.steps.rules import scale_by_running_norm, scale_by_shrinkage, scale_by_wasserstein
from dro_optax.steps.state import StepInfo, step_info
from dro_optax.steps.view import MatrixAxes

__all__ = [
    "L1",
    "Frobenius",
    "GradientNoise",
    "Layout",
    "MatrixAxes",
    "MicrobatchNoise",
    "Nuclear",
    "Polar",
    "Schatten",
    "StepInfo",
    "drosd",
    "nuclear_norm",
    "polar",
    "scale_by_running_norm",
    "scale_by_shrinkage",
    "scale_by_wasserstein",
    "step_info",
]
