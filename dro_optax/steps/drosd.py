"""The ready-made optimizer: robust steps on hidden matrices, AdamW on the rest."""

from collections.abc import Sized
from typing import Any

import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from dro_optax._common.arrays import as_inexact, promoting, widen
from dro_optax._common.checks import check_scalar
from dro_optax.steps.engine.options import checked, is_zero, value_at
from dro_optax.steps.engine.transformation import Radius, RobustStep
from dro_optax.steps.layout.layout import Layout, check_layout, label_tree
from dro_optax.steps.layout.paths import flatten_by_path, trained_part
from dro_optax.steps.norms import Norm, Nuclear
from dro_optax.steps.rules import running_norm_rule
from dro_optax.steps.whitening import Kronecker

# `inject_hyperparams` leaves a NumPy scalar alone. A float it would round to zero in float16, and
# store in an entry that older checkpoints lack.
_ADAM_EPS = np.float32(1e-8)


def drosd(
    learning_rate: optax.ScalarOrSchedule,
    *,
    whitening: Kronecker | None = None,
    radius: Radius = 0.0,
    momentum: optax.ScalarOrSchedule = 0.9,
    nesterov: bool = True,
    decay: ArrayLike = 0.99,
    p: ArrayLike = 2.0,
    max_length: ArrayLike | None = 1.0,
    joint: bool = False,
    consistent_rms: ArrayLike | None = None,
    weight_decay: ArrayLike = 0.0,
    weight_decay_mask: Any = None,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    adam_weight_decay: ArrayLike = 0.0,
    adam_betas: tuple[float, float] = (0.9, 0.999),
    adam_eps: ArrayLike = _ADAM_EPS,
    momentum_dtype: str | None = None,
    norm: Norm = Nuclear(),
    layout: Layout = Layout(),
) -> optax.GradientTransformationExtraArgs:
    """Distributionally robust steepest descent, in place of `optax.contrib.muon`.

    Each hidden matrix moves by −learning_rate·√max(1, out/in)·length·UVᵀ, where the length is that
    of `scale_by_running_norm`. So the learning rate has Muon's units.

    Args:
        learning_rate: A number or a schedule.
        whitening: `Kronecker()` whitens the momentum by the gradients' second moment. That takes
            fewer steps to the same loss, for about 1.5 more copies of the matrices in the state.
        radius: How much of the momentum's norm to distrust: a number, a schedule or an estimator.
        momentum: The decay of the gradients' average, which Muon calls `beta`: a number or a
            schedule.
        nesterov: Whether both optimizers look one step ahead.
        decay: The decay of the norm's running mean.
        p: The length is raised to the power p − 1. Near one, every step is Muon's.
        max_length: The cap on the length. By default no step is longer than Muon's.
        joint: One length for all hidden matrices, from the sum of their norms.
        consistent_rms: If given, consistent_rms·√max(in, out) replaces √max(1, out/in). The entries
            of a full step then have this root mean square, and 0.2 gives the rate AdamW's units.
        weight_decay: Decoupled decay of the hidden matrices, times the learning rate.
        weight_decay_mask: A tree of booleans, or a function giving one: where to decay.
        adam_learning_rate: For the other parameters. By default, `learning_rate`.
        adam_weight_decay: Decoupled decay of the other parameters.
        adam_betas: Adam's two decays.
        adam_eps: Added to the denominator of Adam's step. By default, 1e-8.
        momentum_dtype: Such as "bfloat16", to halve the state. By default, at least float32.
        norm: The norm on gradients. `Nuclear(tolerance=0.2)` is faster and rougher.
        layout: Which parameters are hidden matrices; see `Layout().describe(params)`.

    Returns:
        A transformation whose updates are ready for `optax.apply_updates`.

    Examples:
        >>> import jax.numpy as jnp
        >>> params = {"kernel": jnp.eye(2), "bias": jnp.zeros(2)}
        >>> tx = drosd(0.02)
        >>> grads = jax.grad(lambda params: jnp.sum(params["kernel"] ** 2))(params)
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates)["kernel"][0, 0]), 2)
        0.98
    """
    learning_rate = checked("learning_rate", learning_rate, at_least=0)
    if adam_learning_rate is None:
        adam_learning_rate = learning_rate
    matrix = RobustStep(
        running_norm_rule(decay, p, max_length),
        radius=radius,
        momentum=momentum,
        nesterov=nesterov,
        norm=norm,
        whitening=whitening,
        joint=joint,
        momentum_dtype=momentum_dtype,
        learning_rate=learning_rate,
        consistent_rms=consistent_rms,
    )
    check_layout(layout)
    adam_learning_rate = checked("adam_learning_rate", adam_learning_rate, at_least=0)
    weight_decay = checked("weight_decay", weight_decay, at_least=0)
    adam_weight_decay = checked("adam_weight_decay", adam_weight_decay, at_least=0)
    check_scalar("adam_eps", adam_eps, at_least=0)
    if not isinstance(adam_betas, Sized) or len(adam_betas) != 2:
        raise ValueError(f"adam_betas must be two numbers, got {adam_betas!r}.")
    for beta in adam_betas:
        check_scalar("adam_betas", beta, at_least=0, below=1)
    # A mask made from NNX state has boxes, which would not fit the bare arrays that `update` gets.
    _, flags, structure = flatten_by_path(weight_decay_mask)
    mask = structure.unflatten(flags)

    matrix_decay = _widened(_decay_weights(learning_rate, weight_decay, mask))
    adam = optax.chain(
        optax.adam(adam_learning_rate, *adam_betas, eps=adam_eps, nesterov=nesterov),
        _decay_weights(adam_learning_rate, adam_weight_decay, mask),
    )

    def partition(tree: Any) -> optax.GradientTransformationExtraArgs:
        """Reads the tree while it is whole: the matrices' part lacks the biases that explain it."""
        views = layout.views(tree)
        matrices = tuple(view for view in views if view.is_matrix)
        parts = {
            "matrix": optax.chain(matrix.transformation(lambda _: matrices), matrix_decay),
            "adam": _widened(adam),
        }
        return optax.partition(parts, lambda tree: label_tree(tree, views))

    def init(params: Any) -> Any:
        tx = partition(params)
        _check_mask(mask, params)
        return tx.init(params)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        return partition(updates).update(updates, state, trained_part(params, updates), **extra)

    return optax.GradientTransformationExtraArgs(init, update)


def _decay_weights(
    rate: optax.ScalarOrSchedule, strength: optax.ScalarOrSchedule, mask: Any
) -> optax.GradientTransformation:
    tx = optax.add_decayed_weights(
        lambda count: -value_at(rate, count) * value_at(strength, count), mask
    )
    if not is_zero(strength):
        return tx
    # No parameters are needed, but the count runs, so a resumed run can switch decay on.
    return tx._replace(update=lambda x, state, params=None: (x, tx.update(x, state, x)[1]))


def _check_mask(mask: Any, params: Any) -> None:
    flags = jax.tree.leaves(mask)
    if not jax.tree.leaves(params) or all(map(callable, flags)):
        return
    expected = "weight_decay_mask must be a tree like the parameters, with one boolean for each"
    if any(isinstance(flag, str) or np.size(flag) != 1 for flag in flags):
        raise ValueError(f"{expected}.")
    try:
        jax.tree.map(lambda *_: None, mask, params)
    except ValueError as error:
        raise ValueError(f"{expected}. {error}") from None


def _widened(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Runs `inner` in at least float32, and returns updates in the gradients' own types.

    In 16 bits Adam's second moment stops moving, and its epsilon can round to zero.
    """

    @promoting
    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        wide, params = jax.tree.map(widen, (updates, params))
        wide, state = inner.update(wide, state, params)
        return jax.tree.map(
            lambda new, old: new.astype(as_inexact(old).dtype), wide, updates
        ), state

    return optax.GradientTransformation(
        lambda params: inner.init(jax.tree.map(widen, params)), update
    )
