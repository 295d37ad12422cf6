"""Distributionally robust optimizer steps and losses for JAX and Optax."""

from dro_optax.linalg.polar import Polar, nuclear_norm, polar
from dro_optax.losses.public import *  # noqa: F403
from dro_optax.losses.public_sinkhorn import *  # noqa: F403
from dro_optax.losses.public_wasserstein import *  # noqa: F403
from dro_optax.solving.public import *  # noqa: F403
from dro_optax.steps.certified import certified_descent
from dro_optax.steps.drosd import drosd
from dro_optax.steps.engine.state import StepInfo, step_info
from dro_optax.steps.layout.layout import Layout
from dro_optax.steps.layout.view import MatrixAxes
from dro_optax.steps.line_search import DescentStatus
from dro_optax.steps.migration import *  # noqa: F403
from dro_optax.steps.moment_set import moment_set_value, scale_by_moment_set
from dro_optax.steps.norms import L1, Frobenius, Norm, Nuclear, Schatten
from dro_optax.steps.radius import GradientNoise, MicrobatchNoise
from dro_optax.steps.rules import scale_by_running_norm, scale_by_shrinkage, scale_by_wasserstein
from dro_optax.steps.whitening import *  # noqa: F403

__all__ = [
    "L1",
    "DescentStatus",
    "Frobenius",
    "GradientNoise",
    "Layout",
    "MatrixAxes",
    "MicrobatchNoise",
    "Norm",
    "Nuclear",
    "Polar",
    "Schatten",
    "StepInfo",
    "certified_descent",
    "drosd",
    "moment_set_value",
    "nuclear_norm",
    "polar",
    "scale_by_moment_set",
    "scale_by_running_norm",
    "scale_by_shrinkage",
    "scale_by_wasserstein",
    "step_info",
]
