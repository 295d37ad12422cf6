"""The ready-made optimizer: robust steps on hidden matrices, AdamW on the rest."""

from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from dro_optax._common.arrays import as_inexact, promoting, widen
from dro_optax._common.checks import check_number
from dro_optax.steps.engine.transformation import Radius, is_zero, robust_step, value_at
from dro_optax.steps.layout.layout import Layout
from dro_optax.steps.layout.paths import flatten_by_path
from dro_optax.steps.norms import Norm, Nuclear
from dro_optax.steps.rules import running_norm_rule


def drosd(
    learning_rate: optax.ScalarOrSchedule,
    *,
    radius: Radius = 0.0,
    momentum: ArrayLike = 0.9,
    nesterov: bool = True,
    decay: ArrayLike = 0.99,
    p: ArrayLike = 2.0,
    max_length: ArrayLike | None = 1.0,
    joint: bool = False,
    weight_decay: ArrayLike = 0.0,
    weight_decay_mask: Any = None,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    adam_weight_decay: ArrayLike = 0.0,
    adam_betas: tuple[float, float] = (0.9, 0.999),
    momentum_dtype: str | None = None,
    norm: Norm = Nuclear(),
    layout: Layout = Layout(),
) -> optax.GradientTransformationExtraArgs:
    """Distributionally robust steepest descent, in place of `optax.contrib.muon`.

    Each hidden matrix moves by −learning_rate·√max(1, out/in)·length·UVᵀ, where the length is that
    of `scale_by_running_norm`. So the learning rate has Muon's units.

    Args:
        learning_rate: A number or a schedule.
        radius: How much of the momentum's norm to distrust: a number, a schedule or an estimator.
        momentum: The decay of the gradients' average, which Muon calls `beta`.
        nesterov: Whether both optimizers look one step ahead.
        decay: The decay of the norm's running mean.
        p: The length is raised to the power p − 1. Near one, every step is Muon's.
        max_length: The cap on the length. By default no step is longer than Muon's.
        joint: One length for all hidden matrices, from the sum of their norms.
        weight_decay: Decoupled decay of the hidden matrices, times the learning rate.
        weight_decay_mask: A tree of booleans, or a function giving one: where to decay.
        adam_learning_rate: For the other parameters. By default, `learning_rate`.
        adam_weight_decay: Decoupled decay of the other parameters.
        adam_betas: Adam's two decays.
        momentum_dtype: Such as "bfloat16", to halve the state. By default, at least float32.
        norm: The norm on gradients. `Nuclear(tolerance=0.2)` is faster and rougher.
        layout: Which parameters are hidden matrices; see `Layout().describe(params)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> params = {"kernel": jnp.eye(2), "bias": jnp.zeros(2)}
        >>> tx = drosd(0.02)
        >>> grads = jax.grad(lambda params: jnp.sum(params["kernel"] ** 2))(params)
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates)["kernel"][0, 0]), 2)
        0.98
    """
    if adam_learning_rate is None:
        adam_learning_rate = learning_rate
    for name, value in (
        ("learning_rate", learning_rate),
        ("adam_learning_rate", adam_learning_rate),
        ("weight_decay", weight_decay),
        ("adam_weight_decay", adam_weight_decay),
    ):
        if not callable(value):
            check_number(name, value, at_least=0)
    for beta in adam_betas:
        check_number("adam_betas", beta, at_least=0, below=1)
    # A mask made from NNX state has boxes, which would not fit the bare arrays that `update` gets.
    _, flags, structure = flatten_by_path(weight_decay_mask)
    weight_decay_mask = structure.unflatten(flags)

    def decay_weights(rate: optax.ScalarOrSchedule, strength: ArrayLike) -> Any:
        tx = optax.add_decayed_weights(
            lambda count: -value_at(rate, count) * value_at(strength, count), weight_decay_mask
        )
        if not is_zero(strength):
            return tx
        # No parameters are needed, but the count runs, so a resumed run can switch decay on.
        return tx._replace(update=lambda x, state, params=None: (x, tx.update(x, state, x)[1]))

    def label(params: Any) -> Any:
        labels = ["matrix" if view.is_matrix else "adam" for view in layout.views(params)]
        return flatten_by_path(params)[2].unflatten(labels)

    matrix = robust_step(
        running_norm_rule(decay, p, max_length),
        radius=radius,
        momentum=momentum,
        nesterov=nesterov,
        norm=norm,
        layout=layout,
        joint=joint,
        momentum_dtype=momentum_dtype,
        learning_rate=learning_rate,
    )
    adam = optax.chain(
        optax.adam(adam_learning_rate, *adam_betas, nesterov=nesterov),
        decay_weights(adam_learning_rate, adam_weight_decay),
    )
    matrix = optax.chain(matrix, _widened(decay_weights(learning_rate, weight_decay)))
    return optax.partition({"matrix": matrix, "adam": _widened(adam)}, label)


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
