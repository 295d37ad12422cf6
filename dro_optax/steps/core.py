"""The one transformation under every rule: length(‖G‖) times direction(G), matrix by matrix."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from dro_optax._checks import check_number
from dro_optax.linalg.arrays import as_inexact, real_dtype, times, widen, working_dtype
from dro_optax.linalg.batches import batch_limit, map_list, map_stack
from dro_optax.steps.averages import average_variance, blend, newest_weight
from dro_optax.steps.layout import Layout
from dro_optax.steps.noise import Estimator, GradientNoise, MicrobatchNoise, Observation
from dro_optax.steps.norms import Norm
from dro_optax.steps.paths import flatten_by_path
from dro_optax.steps.samples import matching_samples, rescaled_like
from dro_optax.steps.state import RobustState, Statistics
from dro_optax.steps.view import View

Radius: TypeAlias = optax.ScalarOrSchedule | Estimator

Rule = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
"""(norm, radius, running norm, step) -> (length, running norm), as a `jax.tree_util.Partial`."""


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
    if isinstance(radius, type) or not (isinstance(radius, Estimator) or callable(radius)):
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
        step = _Step(
            rule=rule,
            radius=value_at(radius, count),
            momentum=momentum,
            gain=1.0 if learning_rate is None else -value_at(learning_rate, count),
            number=optax.safe_increment(count),
            nesterov=nesterov,
            norm=norm,
            joint=joint,
            shape_factor=learning_rate is not None,
        )
        samples = None
        if isinstance(radius, MicrobatchNoise):
            samples = matching_samples(updates, sample_grads, "MicrobatchNoise")
        return _update(step, layout.views(updates), updates, state, samples)

    return optax.GradientTransformationExtraArgs(init, update)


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


class _Matrices(NamedTuple):
    """A stack in progress. `values` are gradients, then directions, then updates."""

    values: jax.Array
    average: Any
    statistics: jax.Array

    def reshaped(self, reshape: Callable[[jax.Array], jax.Array]) -> "_Matrices":
        values, average = jax.tree.map(reshape, (self.values, self.average))
        return _Matrices(values, average, self.statistics)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Step:
    """The options at one step. Its numbers are traced, so new values compile nothing."""

    rule: Rule
    radius: Any
    momentum: ArrayLike
    gain: ArrayLike
    number: jax.Array
    nesterov: bool = field(metadata={"static": True})
    norm: Norm = field(metadata={"static": True})
    joint: bool = field(metadata={"static": True})
    shape_factor: bool = field(metadata={"static": True})

    def measure(self, matrices: _Matrices, samples: Any) -> _Matrices:
        """Advances the momentum, and finds its direction, norm and radius."""
        values, average, packed = matrices
        statistics = Statistics.unpack(packed)
        gradient = widen(values)
        old = gradient if average is None else average.astype(gradient.dtype)
        dtype = packed.dtype
        share = weight = newest_weight(self.momentum, self.number).astype(dtype)
        if self.nesterov:  # The average as it would be if this gradient came once more.
            share += (1 - weight) * newest_weight(self.momentum, self.number + 1).astype(dtype)
        direction, size = self.norm.decompose(blend(old, gradient, share))

        if isinstance(self.radius, Estimator):
            variance = average_variance(self.momentum, jnp.maximum(self.number - 1, 1))
            seen = Observation(gradient, old, variance, samples, self.number)
            error, ratio = self.radius.error(seen, self.norm, statistics.norm_ratio)
            # Independent errors add in squares.
            radius, carried = (
                jnp.hypot((1 - part) * statistics.momentum_error, part * error)
                for part in (share, weight)
            )
            statistics = statistics._replace(momentum_error=carried, norm_ratio=ratio)
        else:
            radius = jnp.full_like(size, self.radius)
        if average is not None:
            average = blend(old, gradient, weight).astype(average.dtype)
        statistics = statistics._replace(norm=size, radius=radius)
        return _Matrices(direction, average, statistics.pack())

    def stretch(self, matrices: _Matrices, factor: float, totals: Any = None) -> _Matrices:
        """Gives the directions their length, from their own norm and radius or from `totals`."""
        direction, average, packed = matrices
        statistics = Statistics.unpack(packed)
        size, radius = totals or (statistics.norm, statistics.radius)
        length, running = (
            jnp.broadcast_to(x, statistics.norm.shape).astype(packed.dtype)
            for x in self.rule(size, radius, statistics.running_norm, self.number)
        )
        gain = factor * jnp.asarray(self.gain, length.dtype)
        values = times(gain * length, widen(direction))
        statistics = statistics._replace(length=length, running_norm=running)
        return _Matrices(values, average, statistics.pack())


@functools.partial(jax.jit, static_argnums=1)
def _update(
    step: _Step, views: tuple[View, ...], updates: Any, state: RobustState, samples: Any
) -> tuple[Any, RobustState]:
    if not views:
        return updates, state._replace(robust_count=step.number)
    structure = flatten_by_path(updates)[2]
    nothing = [None] * len(views)
    leaves = zip(
        map(as_inexact, jax.tree.leaves(updates)),
        jax.tree.leaves(state.gradient_average) or nothing,
        jax.tree.leaves(state.statistics),
        strict=True,
    )
    stacks = [
        _Matrices(*leaf).reshaped(view.fold) for view, leaf in zip(views, leaves, strict=True)
    ]
    if samples is not None:
        samples = rescaled_like(updates, samples)
        samples = [jax.vmap(v.fold, out_axes=-3)(x) for v, x in zip(views, samples, strict=True)]
    factors = [
        math.sqrt(max(1, view.fan_out / max(1, view.fan_in))) if step.shape_factor else 1.0
        for view in views
    ]

    def whole_step(matrices: _Matrices, samples: Any, factor: float) -> _Matrices:
        return step.stretch(step.measure(matrices, samples), factor)

    if step.joint:
        stacks = _map_alike(
            lambda *x, factor: step.measure(*x), stacks, samples or nothing, factors
        )
        sums = Statistics.total([stack.statistics for stack in stacks])
        radius = sums.radius if isinstance(step.radius, Estimator) else step.radius
        totals = sums.norm, jnp.asarray(radius, sums.norm.dtype)
        stacks = _map_alike(
            lambda matrices, _, factor: step.stretch(matrices, factor, totals),
            stacks,
            nothing,
            factors,
        )
    else:
        stacks = _map_alike(whole_step, stacks, samples or nothing, factors)

    values, averages, statistics = zip(
        *(stack.reshaped(view.unfold) for view, stack in zip(views, stacks, strict=True)),
        strict=True,
    )
    return jax.tree.unflatten(jax.tree.structure(updates), values), RobustState(
        step.number,
        jax.tree.unflatten(jax.tree.structure(state.gradient_average), jax.tree.leaves(averages)),
        structure.unflatten(statistics),
    )


def _map_alike(
    function: Callable[..., _Matrices],
    stacks: list[_Matrices],
    samples: list[Any],
    factors: list[float],
) -> list[_Matrices]:
    """Applies `function` to every stack, compiling it once for each kind of stack."""
    kinds = defaultdict(list)
    for index, (stack, factor) in enumerate(zip(stacks, factors, strict=True)):
        types = tuple((x.shape, x.dtype) for x in jax.tree.leaves((stack, samples[index])))
        kinds[types, factor].append(index)

    def in_own_type(factor: float, batch: _Matrices, samples: Any) -> _Matrices:
        result = function(batch, samples, factor=factor)
        return result._replace(values=result.values.astype(batch.values.dtype))

    def run(factor: float, stack: _Matrices, samples: Any) -> _Matrices:
        *leading, rows, columns = stack.values.shape
        flat, given = jax.tree.map(
            lambda x: x.reshape(math.prod(leading), *x.shape[len(leading) :]), (stack, samples)
        )
        limit = batch_limit(rows * columns)
        result = map_stack(functools.partial(in_own_type, factor), flat, given, limit)
        return jax.tree.map(lambda new, old: new.reshape(old.shape), result, stack)

    results: dict[int, _Matrices] = {}
    for (_, factor), indices in kinds.items():
        alike = map_list(
            functools.partial(run, factor),
            [stacks[index] for index in indices],
            [samples[index] for index in indices],
            batch_limit(stacks[indices[0]].values.size),
        )
        results.update(zip(indices, alike, strict=True))
    return [results[index] for index in range(len(stacks))]
