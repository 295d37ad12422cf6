"""Robust steepest descent that finds its own smoothness constant and checks every step."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from dro_optax._common.arrays import promoting, times, widen
from dro_optax.steps.engine.batch_step import Sizes
from dro_optax.steps.engine.state import RobustState, Statistics
from dro_optax.steps.engine.transformation import Radius, robust_step
from dro_optax.steps.layout.layout import Layout
from dro_optax.steps.layout.paths import trained_part
from dro_optax.steps.line_search import DescentStatus, diagnose, guarantee, search
from dro_optax.steps.norms import Norm, Nuclear


class CertifiedState(NamedTuple):
    """`optax.tree.get(state, "certified_decrease")` reads a field from any wrapped state.

    `optax.tree.get(state, "CertifiedState").status` reads the status.

    Attributes:
        found_smoothness: The L of the last step that was taken; zero before the first.
        certified_decrease: The loss fell by at least this. Zero means that the step was zero.
        loss_evaluations: How often the last step called `value_fn`.
    """

    robust_state: RobustState
    found_smoothness: jax.Array
    certified_decrease: jax.Array
    loss_evaluations: jax.Array

    @property
    def status(self) -> DescentStatus | jax.Array:
        """Why the last step moved or did not; as an array of codes under `jit` or for a batch."""
        # Kept in place of the running norm, which this rule lacks, so that no field is added.
        shape = jnp.shape(self.found_smoothness)
        packed = jnp.reshape(jax.tree.leaves(self.robust_state.statistics)[0], (*shape, -1))
        code = packed[..., Statistics._fields.index("running_norm")].astype(jnp.int32)
        return code if shape or isinstance(code, jax.core.Tracer) else DescentStatus(int(code))


def certified_descent(
    radius: Radius = 0.0, *, norm: Norm = Nuclear(), layout: Layout = Layout()
) -> optax.GradientTransformationExtraArgs:
    """Monotone descent with no learning rate, for full or large batches.

    Let a be the summed norms of the whole gradient, b the bound 1 + tolerance on its direction O,
    and u = max(0, a/b − C). The update is −u/(2Lb)·O. L starts at half of its last value, and
    doubles until the loss falls by u²/(4L), which any true smoothness constant guarantees while
    the gradient's error is within C. The update is zero once u is, or if no L shows that fall
    above the loss's rounding. `state.status` says which: see `DescentStatus`. The loss must be
    smooth, and at a kink the status is `STUCK`.

    Call `update(grads, state, params, value=loss, value_fn=loss_fn)`, as for Optax's line
    searches, and apply the result as it is. Further keywords go to `value_fn` if it takes them.

    Args:
        radius: C, as a number, a schedule or an estimator.
        norm: The norm on gradients.
        layout: Which leaves are matrices. Any other leaf is one column.

    Returns:
        A transformation whose state is a `CertifiedState`.

    Examples:
        >>> loss = lambda w: jnp.sum((w - 3.0) ** 4)
        >>> tx, w = certified_descent(), jnp.zeros((2, 2))
        >>> value, grads = jax.value_and_grad(loss)(w)
        >>> updates, state = tx.update(grads, tx.init(w), w, value=value, value_fn=loss)
        >>> bool(loss(w + updates) <= value - state.certified_decrease < value)
        True
        >>> state.status
        <DescentStatus.DESCENDING: 0>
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
        keywords, trained = _accepted_by(value_fn, extra), trained_part(params, updates)

        def step_for(smoothness: jax.Array) -> Any:
            return jax.tree.map(lambda x: times(-0.5 / norm.dual_bound / smoothness, x), ascent)

        def loss_at(smoothness: jax.Array) -> jax.Array:
            moved = optax.apply_updates(trained, step_for(smoothness))
            # A whole Equinox model also holds functions, which `value_fn` needs back.
            whole = jax.tree.map(
                lambda new, old: old if new is None else new,
                moved,
                params,
                is_leaf=lambda node: node is None,
            )
            return value_fn(whole, **keywords)

        value = jnp.asarray(value)
        trial = search(loss_at, value, slope, state.found_smoothness)
        status, probes = diagnose(loss_at, value, slope, trial, _sensitivity(updates, trained))
        # An infinite L is a zero step. A NaN in the loss must show, not pass for convergence.
        taken = jnp.where(trial.accepted, trial.smoothness, jnp.inf) + 0 * value.astype(dtype)

        def with_outcome(packed: jax.Array) -> jax.Array:
            old = Statistics.unpack(packed)
            length = times(0.5 / norm.dual_bound / taken, old.length)
            return old._replace(length=length, running_norm=jnp.full_like(length, status)).pack()

        # A failed search leaves L alone, unless L was too large for the loss to judge at all.
        is_new = trial.accepted | ((trial.evaluations == 0) & (slope > 0))
        return step_for(taken), CertifiedState(
            robust._replace(statistics=jax.tree.map(with_outcome, robust.statistics)),
            jnp.where(is_new, trial.smoothness, state.found_smoothness),
            guarantee(slope, taken),
            trial.evaluations + probes,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _sure_slope(
    bound: float, sizes: Sizes, running: jax.Array, _: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return jnp.maximum(sizes.norm / bound - sizes.radius, 0), running


def _sensitivity(gradients: Any, params: Any) -> jax.Array:
    pairs = zip(*map(jax.tree.leaves, (gradients, params)), strict=True)
    return jnp.asarray(sum(jnp.sum(jnp.abs(widen(g) * widen(x))) for g, x in pairs))


def _accepted_by(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    names = list(inspect.signature(function).parameters)[1:]
    return {name: value for name, value in keywords.items() if name in names}
