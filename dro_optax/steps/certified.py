"""Robust steepest descent that finds its own smoothness constant and checks every step."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.tree_util import Partial

from dro_optax._common.arrays import promoting, safe_divisor, times
from dro_optax.steps.engine.batch_step import Sizes
from dro_optax.steps.engine.state import RobustState, Statistics
from dro_optax.steps.engine.transformation import Radius, robust_step
from dro_optax.steps.layout.layout import Layout
from dro_optax.steps.layout.paths import trained_part
from dro_optax.steps.norms import Norm, Nuclear

_MOST_TRIALS = 64


class CertifiedState(NamedTuple):
    """`optax.tree.get(state, "certified_decrease")` reads a field from any wrapped state.

    Attributes:
        found_smoothness: The L of the last step that was taken; zero before the first.
        certified_decrease: The loss fell by at least this. Zero means that the step was zero.
        loss_evaluations: How often the last step called `value_fn`.
    """

    robust_state: RobustState
    found_smoothness: jax.Array
    certified_decrease: jax.Array
    loss_evaluations: jax.Array


class _Trial(NamedTuple):
    evaluations: jax.Array
    smoothness: jax.Array
    accepted: jax.Array


def certified_descent(
    radius: Radius = 0.0, *, norm: Norm = Nuclear(), layout: Layout = Layout()
) -> optax.GradientTransformationExtraArgs:
    """Monotone descent with no learning rate, for full or large batches.

    Let a be the summed norms of the whole gradient, b the bound 1 + tolerance on its direction O,
    and u = max(0, a/b − C). The update is −u/(2Lb)·O. L starts at half of its last value, and
    doubles until the loss falls by u²/(4L), which any true smoothness constant guarantees while
    the gradient's error is within C. The update is zero once u is, or if no L shows that fall
    above the loss's rounding.

    Call `update(grads, state, params, value=loss, value_fn=loss_fn)`, as for Optax's line
    searches, and apply the result as it is. Further keywords go to `value_fn` if it takes them.

    Args:
        radius: C, as a number, a schedule or an estimator.
        norm: The norm on gradients.
        layout: Which leaves are matrices. Any other leaf is one column.

    Examples:
        >>> loss = lambda w: jnp.sum((w - 3.0) ** 4)
        >>> tx, w = certified_descent(), jnp.zeros((2, 2))
        >>> value, grads = jax.value_and_grad(loss)(w)
        >>> updates, state = tx.update(grads, tx.init(w), w, value=value, value_fn=loss)
        >>> bool(loss(w + updates) <= value - state.certified_decrease < value)
        True
    """
    directions = robust_step(
        Partial(_sure_slope, getattr(norm, "dual_bound", 1.0)),
        radius=radius,
        momentum=0.0,
        nesterov=False,
        norm=norm,
        layout=layout,
        joint=True,
    )

    @promoting
    def init(params: Any) -> CertifiedState:
        robust = directions.init(params)
        dtype = jnp.result_type(*jax.tree.leaves(robust.statistics))
        return CertifiedState(robust, *(jnp.zeros([], x) for x in (dtype, dtype, jnp.int32)))

    @promoting
    def update(
        updates: Any,
        state: CertifiedState,
        params: Any = None,
        *,
        value: Any = None,
        value_fn: Callable[..., jax.Array] | None = None,
        **extra: Any,
    ) -> tuple[Any, CertifiedState]:
        if params is None or value is None or value_fn is None:
            raise ValueError(
                "certified_descent needs update(grads, state, params, value=loss_fn(params), "
                "value_fn=loss_fn)."
            )
        ascent, robust = directions.update(updates, state.robust_state, **extra)
        if not jax.tree.leaves(ascent):
            return ascent, state
        dtype = state.found_smoothness.dtype
        slope = Statistics.unpack(jax.tree.leaves(robust.statistics)[0]).length.max().astype(dtype)
        keywords = _accepted_by(value_fn, extra)

        def step_for(smoothness: jax.Array) -> Any:
            return jax.tree.map(lambda x: times(-0.5 / norm.dual_bound / smoothness, x), ascent)

        def loss_at(smoothness: jax.Array) -> jax.Array:
            moved = optax.apply_updates(trained_part(params, updates), step_for(smoothness))
            # A whole Equinox model also holds functions, which `value_fn` needs back.
            whole = jax.tree.map(
                lambda new, old: old if new is None else new,
                moved,
                params,
                is_leaf=lambda node: node is None,
            )
            return value_fn(whole, **keywords)

        trial = _search(loss_at, jnp.asarray(value), slope, state.found_smoothness)
        # An infinite L is a zero step. A NaN in the loss must show, not pass for convergence.
        taken = jnp.where(trial.accepted, trial.smoothness, jnp.inf) + 0 * jnp.asarray(value, dtype)

        def with_length(packed: jax.Array) -> jax.Array:
            old = Statistics.unpack(packed)
            return old._replace(length=times(0.5 / norm.dual_bound / taken, old.length)).pack()

        # A failed search leaves L alone, unless L was too large for the loss to judge at all.
        is_new = trial.accepted | ((trial.evaluations == 0) & (slope > 0))
        return step_for(taken), CertifiedState(
            robust._replace(statistics=jax.tree.map(with_length, robust.statistics)),
            jnp.where(is_new, trial.smoothness, state.found_smoothness),
            _guarantee(slope, taken),
            trial.evaluations,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _sure_slope(
    bound: float, sizes: Sizes, running: jax.Array, _: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return jnp.maximum(sizes.norm / bound - sizes.radius, 0), running


def _guarantee(slope: jax.Array, smoothness: jax.Array) -> jax.Array:
    return slope * (slope / smoothness) / 4


def _search(
    loss_at: Callable[[jax.Array], jax.Array], value: jax.Array, slope: jax.Array, last: jax.Array
) -> _Trial:
    rounding = 8 * float(jnp.finfo(jnp.result_type(value, float)).eps) * jnp.abs(value)

    def is_open(trial: _Trial) -> jax.Array:
        is_visible = _guarantee(slope, trial.smoothness) > rounding
        return ~trial.accepted & is_visible & (trial.evaluations < _MOST_TRIALS)

    def attempt(trial: _Trial) -> _Trial:
        count, smoothness, _ = trial
        accepted = value - loss_at(smoothness) >= _guarantee(slope, smoothness)
        return _Trial(count + 1, jnp.where(accepted, smoothness, 2 * smoothness), accepted)

    # The first trial promises to remove the whole loss, so it has the problem's own units.
    promise = jnp.where(value == 0, slope, jnp.abs(value).astype(slope.dtype))
    first = _guarantee(slope, safe_divisor(promise))
    start = safe_divisor(jnp.where(last > 0, last / 2, first))
    trial = _Trial(jnp.int32(0), start, jnp.bool(False))
    # Called eagerly, `while_loop` would compile the loss anew at every step.
    while not isinstance(goes_on := is_open(trial), jax.core.Tracer):
        if not goes_on:
            return trial
        trial = attempt(trial)
    return lax.while_loop(is_open, attempt, trial)


def _accepted_by(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    names = list(inspect.signature(function).parameters)[1:]
    return {name: value for name, value in keywords.items() if name in names}
