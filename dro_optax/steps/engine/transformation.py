"""The one transformation under every rule: length(‖G‖) times direction(G), matrix by matrix."""

import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from dro_optax._common.arrays import as_inexact, promoting, real_dtype, working_dtype
from dro_optax._common.checks import check_scalar
from dro_optax.linalg.meshes import refuse_slices
from dro_optax.steps.engine.averages import equivalent_steps
from dro_optax.steps.engine.batch_step import Matrices, Rule, Step
from dro_optax.steps.engine.leaves import update_leaves
from dro_optax.steps.engine.options import checked, is_zero, value_at
from dro_optax.steps.engine.pieces import cut_arrays, cut_leaves, join_leaves
from dro_optax.steps.engine.second_moments import fresh_tables, read_tables
from dro_optax.steps.engine.state import RobustState, State, Statistics, WhitenedState
from dro_optax.steps.layout.layout import Layout, check_layout
from dro_optax.steps.layout.paths import flatten_by_path
from dro_optax.steps.layout.view import View
from dro_optax.steps.norms import Norm, Nuclear
from dro_optax.steps.radius import GradientNoise, MicrobatchNoise, RadiusEstimator
from dro_optax.steps.samples import matching_samples
from dro_optax.steps.whitening import Kronecker

Radius: TypeAlias = optax.ScalarOrSchedule | RadiusEstimator
Views: TypeAlias = tuple[View, ...]


def robust_step(
    rule: Rule, *, layout: Layout, **options: Any
) -> optax.GradientTransformationExtraArgs:
    """A `RobustStep` with these options, on the matrices that `layout` finds."""
    check_layout(layout)
    return RobustStep(rule, **options).transformation(layout.views)


@dataclass(eq=False)
class RobustStep:
    """With a `learning_rate` the result is a finished update: negated, with its shape factor.

    Scaling it here, not in a later transformation, lets XLA build each update where it ends up.
    """

    rule: Rule
    _: KW_ONLY
    radius: Radius = 0.0
    momentum: optax.ScalarOrSchedule
    nesterov: bool
    norm: Norm
    joint: bool
    whitening: Kronecker | None = None
    momentum_dtype: str | None = None
    learning_rate: optax.ScalarOrSchedule | None = None
    consistent_rms: ArrayLike | None = None

    def __post_init__(self) -> None:
        self.momentum = checked("momentum", self.momentum, at_least=0, below=1)
        if self.consistent_rms is not None:
            check_scalar("consistent_rms", self.consistent_rms, above=0)
        if isinstance(self.radius, type):
            raise TypeError(
                f"radius must be an instance, such as {self.radius.__name__}(...), not the class."
            )
        if not isinstance(self.radius, RadiusEstimator):
            self.radius = checked("radius", self.radius, at_least=0)
        for name, flag in (("nesterov", self.nesterov), ("joint", self.joint)):
            if not isinstance(flag, int | np.bool_):
                raise TypeError(f"{name} must be True or False, got {flag!r}.")
        if isinstance(self.norm, type) or not isinstance(self.norm, Norm):
            raise TypeError(
                f"norm must be a norm such as Nuclear() or Frobenius(), got {self.norm!r}."
            )
        if not isinstance(self.whitening, Kronecker | None):
            raise TypeError(f"whitening must be Kronecker(...) or None, got {self.whitening!r}.")
        if not (self.momentum_dtype is None or _names_a_float(self.momentum_dtype)):
            raise TypeError(
                f"momentum_dtype must be a name such as 'bfloat16', got {self.momentum_dtype!r}."
            )

    def transformation(self, read: Callable[[Any], Views]) -> optax.GradientTransformationExtraArgs:
        """`read` gives the views of a tree's leaves."""

        def update(
            updates: Any, state: Any, params: Any = None, *, sample_grads: Any = None, **_: Any
        ) -> tuple[Any, State]:
            return self._update(read(updates), updates, state, sample_grads)

        return optax.GradientTransformationExtraArgs(
            lambda params: self._init(read(params), params), update
        )

    def _init(self, views: Views, params: Any) -> State:
        _, leaves, structure = flatten_by_path(params)
        has_average = isinstance(self.radius, GradientNoise) or not is_zero(self.momentum)

        def zeros(leaf: ArrayLike) -> jax.Array:
            dtype = working_dtype(jnp.result_type(leaf))
            is_real = jnp.issubdtype(dtype, jnp.floating)
            return jnp.zeros_like(leaf, (self.momentum_dtype or dtype) if is_real else dtype)

        def for_each_leaf(fresh: Callable[[Any, View], Any]) -> Any:
            # `optax.tree.map_params` calls this on an empty tree, and would take a tree of
            # statistics for a copy of the parameters.
            return structure.unflatten(map(fresh, leaves, views)) if leaves else jnp.zeros([])

        average = jax.tree.map(zeros, params) if has_average else None
        state = RobustState(jnp.zeros([], jnp.int32), average, for_each_leaf(_fresh_statistics))
        if self.whitening is None:
            return state
        return WhitenedState(*state, for_each_leaf(functools.partial(fresh_tables, self.whitening)))

    def _update(
        self, views: Views, updates: Any, state: State, sample_grads: Any
    ) -> tuple[Any, State]:
        step = self._step_at(state.robust_count)
        if not views:
            return updates, state._replace(robust_count=step.number)
        leaves = _gather(views, updates, state)
        samples: list[Any] = [None] * len(leaves)
        if isinstance(self.radius, MicrobatchNoise):
            samples = matching_samples(updates, sample_grads, "MicrobatchNoise")
        piece_views = tuple(piece for view in views for piece in view.pieces)
        tables = read_tables(self.whitening, piece_views, state)
        cut = zip(cut_leaves(views, leaves), tables, strict=True)
        pieces = update_leaves(
            piece_views,
            tuple(map(self._shape_factor, piece_views)),
            step,
            [piece._replace(tables=own) for piece, own in cut],
            cut_arrays(views, samples),
        )
        if isinstance(state, WhitenedState):
            kept = [piece.tables.input_and_output for piece in pieces if piece.tables]
            state = state._replace(second_moments=_refill(state.second_moments, kept))
        values, averages, statistics, _ = zip(*join_leaves(views, pieces, leaves), strict=True)
        return _refill(updates, values), state._replace(
            robust_count=step.number,
            gradient_average=_refill(state.gradient_average, averages),
            statistics=_refill(state.statistics, statistics),
        )

    @promoting
    def _step_at(self, count: jax.Array) -> Step:
        number = jnp.asarray(optax.safe_increment(count))
        gain = 1.0 if self.learning_rate is None else -value_at(self.learning_rate, count)
        is_scheduled = callable(self.momentum)
        return Step(
            rule=self.rule,
            radius=value_at(self.radius, count),
            momentum=value_at(self.momentum, count),
            momentum_steps=equivalent_steps(self.momentum, count) if is_scheduled else number,
            gain=gain if self.consistent_rms is None else gain * self.consistent_rms,
            number=number,
            nesterov=self.nesterov,
            norm=self.norm,
            whitening=self.whitening,
            is_rough=self.norm == Nuclear(),
            joint=self.joint,
        )

    def _shape_factor(self, view: View) -> float:
        if self.consistent_rms is not None:
            return math.sqrt(max(view.fan_in, view.fan_out))
        return 1.0 if self.learning_rate is None else view.shape_factor


def _names_a_float(dtype: Any) -> bool:
    # `inject_hyperparams` takes `jnp.bfloat16` for a schedule, and passes on an array.
    return not isinstance(dtype, jax.Array) and jnp.issubdtype(dtype, jnp.floating)


def _fresh_statistics(leaf: ArrayLike, view: View) -> jax.Array:
    return jnp.zeros((*view.grid, len(Statistics._fields)), real_dtype(jnp.result_type(leaf)))


def _gather(views: Views, updates: Any, state: State) -> list[Matrices]:
    gradients = list(map(as_inexact, jax.tree.leaves(updates)))
    refuse_slices(gradients)
    averages, statistics = map(jax.tree.leaves, (state.gradient_average, state.statistics))
    given, kept = ([x.shape for x in leaves] for leaves in (gradients, averages))
    if len(statistics) != len(given) or kept not in ([], given):
        raise ValueError(
            "The gradients' shapes are not those of the parameters that this state was made for. "
            "Call init again, or restore the checkpoint of this model."
        )
    for index, (view, packed) in enumerate(zip(views, statistics, strict=True)):
        if packed.shape[:-1] != view.grid:
            raise ValueError(
                f"This state was made for another reading of {flatten_by_path(updates)[0][index]!r}"
                " as matrices. Carry it over with migrate_state(saved, tx.init(params))."
            )
    return list(map(Matrices, gradients, averages or [None] * len(given), statistics))


def _refill(tree: Any, leaves: Any) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), jax.tree.leaves(leaves))
