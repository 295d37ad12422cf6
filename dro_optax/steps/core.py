"""The one transformation under every rule: length(‖G‖) times direction(G), matrix by matrix."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from dro_optax._checks import check_number
from dro_optax.linalg.arrays import as_inexact, real_dtype, times, working_dtype
from dro_optax.linalg.batches import batch_limit, map_stacks
from dro_optax.steps.averages import average_variance, blend, newest_weight
from dro_optax.steps.layout import Layout
from dro_optax.steps.noise import (
    Estimator,
    GradientNoise,
    MicrobatchNoise,
    Observation,
    matching_samples,
)
from dro_optax.steps.norms import Norm
from dro_optax.steps.paths import flatten_by_path
from dro_optax.steps.state import RobustState, Statistics
from dro_optax.steps.view import View

Radius = optax.ScalarOrSchedule | Estimator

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
    if not (isinstance(radius, Estimator) or callable(radius)):
        check_number("radius", radius, at_least=0)
    if isinstance(norm, type) or not isinstance(norm, Norm):
        raise TypeError(f"norm must be a norm such as Nuclear() or Frobenius(), got {norm!r}.")
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, got {layout!r}.")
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


def _fresh_statistics(leaf: ArrayLike, view: View) -> Statistics:
    dtype = real_dtype(jnp.result_type(leaf))
    zeros = (jnp.zeros(view.stack, dtype) for _ in Statistics._fields)
    return Statistics(*zeros)._replace(norm_ratio=jnp.ones(view.stack, dtype))


class _Matrices(NamedTuple):
    """A stack in progress. `values` are gradients, then directions, then updates."""

    values: jax.Array
    average: Any
    statistics: Statistics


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
        values, average, statistics = matrices
        gradient = values.astype(working_dtype(values.dtype))
        old = gradient if average is None else average.astype(gradient.dtype)
        dtype = statistics.last_norm.dtype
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
        statistics = statistics._replace(last_norm=size, last_radius=radius)
        return _Matrices(direction, average, statistics)

    def stretch(self, matrices: _Matrices, factor: float, totals: Any = None) -> _Matrices:
        """Gives the directions their length, from their own norm and radius or from `totals`."""
        direction, average, statistics = matrices
        size, radius = totals or (statistics.last_norm, statistics.last_radius)
        length, running = (
            jnp.broadcast_to(x, statistics.last_norm.shape).astype(statistics.last_norm.dtype)
            for x in self.rule(size, radius, statistics.running_norm, self.number)
        )
        gain = factor * jnp.asarray(self.gain, length.dtype)
        values = times(gain * length, direction.astype(working_dtype(direction.dtype)))
        statistics = statistics._replace(last_length=length, running_norm=running)
        return _Matrices(values, average, statistics)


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
        structure.flatten_up_to(state.statistics),
        strict=True,
    )
    stacks = [_fold(view, _Matrices(*leaf)) for view, leaf in zip(views, leaves, strict=True)]
    if samples is not None:
        samples = [jax.vmap(v.fold, out_axes=1)(x) for v, x in zip(views, samples, strict=True)]
    factors = [
        math.sqrt(max(1, view.fan_out / max(1, view.fan_in))) if step.shape_factor else 1.0
        for view in views
    ]

    def whole_step(matrices: _Matrices, samples: Any, factor: float) -> _Matrices:
        return step.stretch(step.measure(matrices, samples), factor)

    if step.joint:
        stacks = _map_alike(lambda *x, factor: step.measure(*x), stacks, samples or nothing, factors)
        size = _total([stack.statistics.last_norm for stack in stacks])
        radius = step.radius
        if isinstance(radius, Estimator):
            radius = _total([stack.statistics.last_radius for stack in stacks])
        totals = size, jnp.asarray(radius, size.dtype)
        stacks = _map_alike(
            lambda matrices, _, factor: step.stretch(matrices, factor, totals),
            stacks,
            nothing,
            factors,
        )
    else:
        stacks = _map_alike(whole_step, stacks, samples or nothing, factors)

    values, averages, statistics = zip(*map(_unfold, views, stacks), strict=True)
    return jax.tree.structure(updates).unflatten(values), RobustState(
        step.number,
        jax.tree.structure(state.gradient_average).unflatten(jax.tree.leaves(averages)),
        structure.unflatten(statistics),
    )


def _total(arrays: list[jax.Array]) -> jax.Array:
    return jnp.sum(jnp.concatenate(arrays))


def _fold(view: View, leaf: _Matrices) -> _Matrices:
    values, average = jax.tree.map(view.fold, (leaf.values, leaf.average))
    return _Matrices(values, average, jax.tree.map(jnp.ravel, leaf.statistics))


def _unfold(view: View, stack: _Matrices) -> _Matrices:
    values, average = jax.tree.map(view.unfold, (stack.values, stack.average))
    statistics = jax.tree.map(lambda x: x.reshape(view.stack), stack.statistics)
    return _Matrices(values, average, statistics)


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

    def in_own_type(factor: float, stack: _Matrices, samples: Any) -> _Matrices:
        result = function(stack, samples, factor=factor)
        return result._replace(values=result.values.astype(stack.values.dtype))

    results: dict[int, _Matrices] = {}
    for (_, factor), indices in kinds.items():
        alike = map_stacks(
            functools.partial(in_own_type, factor),
            [stacks[index] for index in indices],
            [samples[index] for index in indices],
            batch_limit(math.prod(stacks[indices[0]].values.shape[1:])),
        )
        results.update(zip(indices, alike, strict=True))
    return [results[index] for index in range(len(stacks))]
