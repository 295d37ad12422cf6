"""The closed-form robust steps. Each is a length, as a function of s = ‖G‖, times a direction O.

Like every `scale_by_*` they keep the gradient's sign, so chain them with a negative scale such
as `optax.scale_by_learning_rate`.
"""

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dro_optax._common.arrays import safe_divisor
from dro_optax._common.checks import check_scalar
from dro_optax.steps.engine.averages import blend, newest_weight
from dro_optax.steps.engine.batch_step import Rule, Sizes
from dro_optax.steps.engine.transformation import Radius, robust_step
from dro_optax.steps.layout.layout import Layout
from dro_optax.steps.norms import Norm, Nuclear
from dro_optax.steps.whitening import Kronecker

Pair = tuple[jax.Array, jax.Array]

# How far the running mean may lie above the recent norm. At 1.3, a regression whose gradients
# keep shrinking ends a fifth above Muon's loss.
_MOST_LAG = 1.1
# Under a cap, the most that one norm counts for, in running means.
_MOST_SPIKE = 2.0


def scale_by_wasserstein(
    p: ArrayLike = 2.0,
    kappa: ArrayLike = 1.0,
    *,
    momentum: optax.ScalarOrSchedule = 0.0,
    nesterov: bool = False,
    norm: Norm = Nuclear(),
    whitening: Kronecker | None = None,
    layout: Layout = Layout(),
    joint: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The step (s/κ)^(p−1)·O, against an adversary who pays a Wasserstein-p penalty.

    Its negative minimises ⟨d, G⟩ + (κ/q)·‖d‖_*^q, with 1/p + 1/q = 1. As p → 1 it becomes Muon's.

    Args:
        p: The order of the Wasserstein distance, above one.
        kappa: κ, the norm at which the length is one.
        momentum: G is the debiased average of the gradients, with this decay or schedule.
        nesterov: Whether G looks one step ahead.
        norm: The norm on gradients, which decides s and O.
        whitening: `Kronecker()` takes s and O in the whitened norm.
        layout: Which leaves are matrices. Any other leaf is one column.
        joint: One length for the whole tree, from the sum of its norms.

    Returns:
        A transformation whose updates have the gradients' sign.

    Examples:
        >>> tx = scale_by_wasserstein(kappa=2.0, norm=Nuclear(tolerance=0.0))
        >>> gradient = jnp.diag(jnp.array([3.0, 1.0]))
        >>> tx.update(gradient, tx.init(gradient))[0].diagonal().tolist()
        [2.0, 2.0]
    """
    check_scalar("p", p, above=1)
    check_scalar("kappa", kappa, above=0)
    rule = Partial(_wasserstein_length, p, kappa)
    return robust_step(
        rule,
        momentum=momentum,
        nesterov=nesterov,
        norm=norm,
        whitening=whitening,
        layout=layout,
        joint=joint,
    )


def scale_by_shrinkage(
    radius: Radius,
    smoothness: ArrayLike,
    *,
    momentum: optax.ScalarOrSchedule = 0.0,
    nesterov: bool = False,
    norm: Norm = Nuclear(),
    whitening: Kronecker | None = None,
    layout: Layout = Layout(),
    joint: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The step max(0, s − C)/(2L)·O, against every gradient within C + L·‖d‖_* of G.

    Its negative minimises ⟨d, G⟩ + C·‖d‖_* + L·‖d‖_*². It lowers an L-smooth loss whenever the
    gradient's error is within the radius C, and is zero when s ≤ C.

    Args:
        radius: C, as a number, a schedule or an estimator.
        smoothness: L.
        momentum: G is the debiased average of the gradients, with this decay or schedule.
        nesterov: Whether G looks one step ahead.
        norm: The norm on gradients, which decides s and O.
        whitening: `Kronecker()` takes s and O in the whitened norm.
        layout: Which leaves are matrices. Any other leaf is one column.
        joint: One length for the whole tree, from the sum of its norms.

    Returns:
        A transformation whose updates have the gradients' sign.

    Examples:
        >>> tx = scale_by_shrinkage(radius=1.0, smoothness=0.5, norm=Nuclear(tolerance=0.0))
        >>> gradient = jnp.diag(jnp.array([3.0, 1.0]))
        >>> tx.update(gradient, tx.init(gradient))[0].diagonal().tolist()
        [3.0, 3.0]
    """
    check_scalar("smoothness", smoothness, above=0)
    return robust_step(
        Partial(_shrinkage_length, smoothness),
        radius=radius,
        momentum=momentum,
        nesterov=nesterov,
        norm=norm,
        whitening=whitening,
        layout=layout,
        joint=joint,
    )


def scale_by_running_norm(
    decay: ArrayLike = 0.99,
    radius: Radius = 0.0,
    *,
    p: ArrayLike = 2.0,
    max_length: ArrayLike | None = None,
    momentum: optax.ScalarOrSchedule = 0.0,
    nesterov: bool = False,
    norm: Norm = Nuclear(),
    whitening: Kronecker | None = None,
    layout: Layout = Layout(),
    joint: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The step max(0, s − C)/(running mean of s)·O, which does not depend on the loss's scale.

    The mean counts for at most 1.1 times the larger of the last two norms, so a fall in the
    gradients' scale does not shorten the steps for long. A gradient that is exactly zero leaves
    the mean as it is, so a matrix that is no longer used comes to rest as its momentum fades.

    Args:
        decay: Of the debiased running mean, which includes the present s.
        radius: C, as a number, a schedule or an estimator.
        p: The length is raised to the power p − 1. Near one, every length is one.
        max_length: A cap on the length, which a spike could otherwise take to 1/(1 − decay).
            With a cap, s enters the mean as at most twice that mean, or a spike would shorten
            the steps long afterwards.
        momentum: G is the debiased average of the gradients, with this decay or schedule.
        nesterov: Whether G looks one step ahead.
        norm: The norm on gradients, which decides s and O.
        whitening: `Kronecker()` takes s and O in the whitened norm.
        layout: Which leaves are matrices. Any other leaf is one column.
        joint: One length for the whole tree, from the sum of its norms.

    Returns:
        A transformation whose updates have the gradients' sign.

    Examples:
        >>> tx = scale_by_running_norm(norm=Nuclear(tolerance=0.0))
        >>> gradient = jnp.diag(jnp.array([300.0, 100.0]))
        >>> tx.update(gradient, tx.init(gradient))[0].diagonal().tolist()
        [1.0, 1.0]
    """
    return robust_step(
        running_norm_rule(decay, p, max_length),
        radius=radius,
        momentum=momentum,
        nesterov=nesterov,
        norm=norm,
        whitening=whitening,
        layout=layout,
        joint=joint,
    )


def running_norm_rule(decay: ArrayLike, p: ArrayLike, max_length: ArrayLike | None) -> Rule:
    check_scalar("decay", decay, at_least=0, below=1)
    check_scalar("p", p, above=1)
    if max_length is not None:
        check_scalar("max_length", max_length, above=0)
    return Partial(_running_norm_length, decay, p, max_length)


def _like(size: jax.Array, *options: ArrayLike) -> list[jax.Array]:
    """Injected options arrive as integers or in the parameters' type."""
    return [jnp.asarray(option, size.dtype) for option in options]


def _wasserstein_length(
    p: ArrayLike, kappa: ArrayLike, sizes: Sizes, running: jax.Array, _: jax.Array
) -> Pair:
    p, kappa = _like(sizes.norm, p, kappa)
    return (sizes.norm / kappa) ** (p - 1), running


def _shrinkage_length(
    smoothness: ArrayLike, sizes: Sizes, running: jax.Array, _: jax.Array
) -> Pair:
    (smoothness,) = _like(sizes.norm, smoothness)
    return jnp.maximum(sizes.norm - sizes.radius, 0) / (2 * smoothness), running


def _running_norm_length(
    decay: ArrayLike,
    p: ArrayLike,
    max_length: ArrayLike | None,
    sizes: Sizes,
    running: jax.Array,
    step: jax.Array,
) -> Pair:
    size, radius, recent = sizes
    p, cap = _like(size, p, jnp.inf if max_length is None else max_length)
    is_capped, is_idle = cap < jnp.inf, recent == 0
    counted = jnp.where(is_capped, jnp.minimum(size, _MOST_SPIKE * running), size)
    # A matrix that was frozen until now starts its mean at its first norm.
    mean = jnp.where(running == 0, size, blend(running, counted, newest_weight(decay, step)))
    mean = jnp.where(is_idle, running, mean)
    # A joint `recent` leaves out the idle matrices, and so can be less than `size`.
    bounded = jnp.where(is_idle, mean, jnp.minimum(mean, _MOST_LAG * jnp.maximum(recent, size)))
    length = (jnp.maximum(size - radius, 0) / safe_divisor(bounded)) ** (p - 1)
    # Kept with no cap, the bound would turn a dip in a noisy norm into a long step after it.
    return jnp.minimum(length, cap), jnp.where(is_capped, bounded, mean)
