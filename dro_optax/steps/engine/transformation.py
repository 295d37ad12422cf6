"""The one transformation under every rule: length(‖G‖) times direction(G), matrix by matrix."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from dro_optax._common.arrays import as_inexact, promoting, real_dtype, working_dtype
from dro_optax._common.checks import check_number
from dro_optax.linalg.meshes import refuse_slices
from dro_optax.steps.engine.batch_step import Matrices, Rule, Step
from dro_optax.steps.engine.leaves import update_leaves
from dro_optax.steps.engine.state import RobustState, Statistics
from dro_optax.steps.layout.layout import Layout
from dro_optax.steps.layout.paths import flatten_by_path
from dro_optax.steps.layout.view import View
from dro_optax.steps.norms import Norm
from dro_optax.steps.radius import GradientNoise, MicrobatchNoise, RadiusEstimator
from dro_optax.steps.samples import matching_samples

Radius: TypeAlias = optax.ScalarOrSchedule | RadiusEstimator


def robust_step(
    rule: Rule,
    *,
    radius: Radius = 0.0,
    momentum: ArrayLike,
    nesterov: bool,
    norm: Norm,
    layout: Layout,
    joint: bool,
    momentum_dtype: str | None = None,
    learning_rate: optax.ScalarOrSchedule | None = None,
) -> optax.GradientTransformationExtraArgs:
    """With a `learning_rate` the result is a finished update: negated, with Muon's shape factor.

    Scaling it here, not in a later transformation, lets XLA build each update where it ends up.
    """
    check_number("momentum", momentum, at_least=0, below=1)
    if isinstance(radius, type):
        raise TypeError(
            f"radius must be an instance, such as {radius.__name__}(...), not the class."
        )
    if not (isinstance(radius, RadiusEstimator) or callable(radius)):
        check_number("radius", radius, at_least=0)
    if isinstance(norm, type) or not isinstance(norm, Norm):
        raise TypeError(f"norm must be a norm such as Nuclear() or Frobenius(), got {norm!r}.")
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, got {layout!r}.")
    if not (momentum_dtype is None or _names_a_float(momentum_dtype)):
        raise TypeError(
            f"momentum_dtype must be a name such as 'bfloat16', got {momentum_dtype!r}."
        )
    has_average = isinstance(radius, GradientNoise) or not is_zero(momentum)

    def init(params: Any) -> RobustState:
        _, leaves, structure = flatten_by_path(params)
        statistics = list(map(_fresh_statistics, leaves, layout.views(params)))

        def zeros(leaf: ArrayLike) -> jax.Array:
            dtype = working_dtype(jnp.result_type(leaf))
            is_real = jnp.issubdtype(dtype, jnp.floating)
            return jnp.zeros_like(leaf, momentum_dtype if momentum_dtype and is_real else dtype)

        return RobustState(
            jnp.zeros([], jnp.int32),
            jax.tree.map(zeros, params) if has_average else None,
            # `optax.tree.map_params` calls this on an empty tree, and would take a tree of
            # statistics for a copy of the parameters.
            structure.unflatten(statistics) if leaves else jnp.zeros([]),
        )

    def update(
        updates: Any, state: RobustState, params: Any = None, *, sample_grads: Any = None, **_: Any
    ) -> tuple[Any, RobustState]:
        count = state.robust_count
        step = Step(
            rule=rule,
            radius=value_at(radius, count),
            momentum=momentum,
            gain=1.0 if learning_rate is None else -value_at(learning_rate, count),
            number=optax.safe_increment(count),
            nesterov=nesterov,
            norm=norm,
            joint=joint,
        )
        leaves = _gather(updates, state)
        if not leaves:
            return updates, state._replace(robust_count=step.number)
        samples: list[Any] = [None] * len(leaves)
        if isinstance(radius, MicrobatchNoise):
            samples = matching_samples(updates, sample_grads, "MicrobatchNoise")
        views = layout.views(updates)
        factors = tuple(1.0 if learning_rate is None else view.shape_factor for view in views)
        results = update_leaves(views, factors, step, leaves, samples)
        values, averages, statistics = zip(*results, strict=True)
        return _refill(updates, values), RobustState(
            step.number,
            _refill(state.gradient_average, averages),
            _refill(state.statistics, statistics),
        )

    return optax.GradientTransformationExtraArgs(init, update)


@promoting
def value_at(option: Any, count: jax.Array) -> Any:
    return option(count) if callable(option) else option


def is_zero(option: Any) -> bool:
    """True only for a Python zero: an injected option is an array, and may change later."""
    return isinstance(option, int | float) and option == 0


def _names_a_float(dtype: Any) -> bool:
    # `inject_hyperparams` takes `jnp.bfloat16` for a schedule, and passes on an array.
    return not isinstance(dtype, jax.Array) and jnp.issubdtype(dtype, jnp.floating)


def _fresh_statistics(leaf: ArrayLike, view: View) -> jax.Array:
    return jnp.zeros((*view.stack, len(Statistics._fields)), real_dtype(jnp.result_type(leaf)))


def _gather(updates: Any, state: RobustState) -> list[Matrices]:
    gradients = list(map(as_inexact, jax.tree.leaves(updates)))
    refuse_slices(gradients)
    if not gradients:
        return []
    averages, statistics = map(jax.tree.leaves, (state.gradient_average, state.statistics))
    given, kept = ([x.shape for x in leaves] for leaves in (gradients, averages))
    if len(statistics) != len(given) or kept not in ([], given):
        raise ValueError(
            "The gradients' shapes are not those of the parameters that this state was made for. "
            "Call init again, or restore the checkpoint of this model."
        )
    return list(map(Matrices, gradients, averages or [None] * len(given), statistics))


def _refill(tree: Any, leaves: Any) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), jax.tree.leaves(leaves))
