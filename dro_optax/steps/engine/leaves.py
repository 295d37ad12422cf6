"""Takes a step on every leaf of a tree, compiling it once for each kind of matrix."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from dro_optax.linalg.batches import batch_limit, map_list, map_stack
from dro_optax.linalg.meshes import keeping_sharding, shared_mesh
from dro_optax.linalg.platforms import Platform, by_platform
from dro_optax.steps.engine.batch_step import Evidence, Matrices, Sizes, Step
from dro_optax.steps.engine.state import Statistics
from dro_optax.steps.layout.view import View
from dro_optax.steps.radius import MicrobatchNoise, RadiusEstimator
from dro_optax.steps.samples import sample_scale

# Below this many entries, a leaf's own launches would cost more than copying it into a batch.
_LARGE_LEAF = 2**19


@functools.partial(jax.jit, static_argnums=(0, 1))
def update_leaves(
    views: tuple[View, ...],
    factors: tuple[float, ...],
    step: Step,
    leaves: list[Matrices],
    samples: list[Any],
) -> list[Matrices]:
    # The momentum arrives with the parameter's sharding. XLA is free to choose the gradient's.
    like = [leaf if leaf.average is None else leaf._replace(values=leaf.average) for leaf in leaves]
    return keeping_sharding(
        functools.partial(_update_leaves, views, factors), like, step, leaves, samples
    )


def _update_leaves(
    views: tuple[View, ...],
    factors: tuple[float, ...],
    step: Step,
    leaves: list[Matrices],
    samples: list[Any],
) -> list[Matrices]:
    if isinstance(step.radius, MicrobatchNoise):
        scale = sample_scale([leaf.values for leaf in leaves], samples)
        step = dataclasses.replace(step, noise_scale=scale)
    stacks = [_fold(view, *entry) for view, *entry in zip(views, leaves, samples, strict=True)]
    results = by_platform(functools.partial(_update_stacks, factors), step, stacks)
    return list(map(_unfold, views, results))


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _fold(view: View, leaf: Matrices, samples: Any) -> tuple[Matrices, Any]:
    """A leaf as `[count, rows, columns]`, and its samples as `[count, k, rows, columns]`."""
    if samples is not None:
        samples = jax.vmap(view.fold, out_axes=-3)(samples)
    count, rank = math.prod(view.stack), len(view.stack)
    stack = leaf.reshaped(view.fold), samples
    return jax.tree.map(lambda x: x.reshape(count, *x.shape[rank:]), stack)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _unfold(view: View, stack: Matrices) -> Matrices:
    stack = jax.tree.map(lambda x: x.reshape(*view.stack, *x.shape[1:]), stack)
    return stack.reshaped(view.unfold)


def _update_stacks(
    factors: tuple[float, ...], platform: Platform, step: Step, stacks: list[tuple[Matrices, Any]]
) -> list[Matrices]:
    step = step.for_platform(platform)
    kinds = defaultdict(list)
    for index, (stack, factor) in enumerate(zip(stacks, factors, strict=True)):
        arrays, structure = jax.tree.flatten(stack)
        kinds[structure, tuple((x.shape, x.dtype) for x in arrays), factor].append(index)

    by_index: dict[int, Matrices] = {}
    for (*_, factor), indices in kinds.items():
        alike, samples = map(list, zip(*(stacks[index] for index in indices), strict=True))
        by_index.update(zip(indices, _update_alike(step, factor, alike, samples), strict=True))
    results = [by_index[index] for index in range(len(stacks))]
    if not step.joint:
        return results

    sums = Statistics.total([result.statistics for result in results])
    radius = sums.radius if isinstance(step.radius, RadiusEstimator) else step.radius
    totals = Sizes(sums.norm, jnp.asarray(radius, sums.norm.dtype), sums.length)
    return [
        _apply_joint_length(step, result, totals, factor, stack.values.dtype)
        for result, factor, (stack, _) in zip(results, factors, stacks, strict=True)
    ]


def _update_alike(
    step: Step, factor: float, stacks: list[Matrices], samples: list[Any]
) -> list[Matrices]:
    """Under `joint` it stops at the directions."""
    values = stacks[0].values
    is_sharded = shared_mesh(stacks) is not None
    # On a mesh all are dealt out at once, which keeps collectives out of the loop.
    fitting = batch_limit(step.platform, *values.shape[1:]) // max(1, len(values))
    limit = len(stacks) if is_sharded else max(1, fitting)
    # An accelerator would wait for the host at each branch of the loop.
    in_groups = functools.partial(map_list, limit=limit, unroll=step.platform != "cpu")

    # A CPU does all the work on a batch while that is in its cache.
    if not is_sharded and (step.platform == "cpu" or values.size < _LARGE_LEAF):
        return in_groups(functools.partial(_in_batches, _whole_step, factor, step), stacks, samples)

    # Otherwise only the direction is batched. The momentum is then never copied or sent, and the
    # length fuses with whatever follows it, such as weight decay and `apply_updates`.
    advanced, evidence = zip(*map(functools.partial(_advance, step), stacks, samples), strict=True)
    directions = in_groups(
        functools.partial(_in_batches, _direction, factor, step),
        [stack._replace(average=None) for stack in advanced],
        list(evidence),
    )
    if not step.joint:
        directions = [_apply_length(step, stack, factor, values.dtype) for stack in directions]
    return [
        new._replace(average=old.average) for new, old in zip(directions, advanced, strict=True)
    ]


# Each of these is traced once for each kind of leaf.
_advance = jax.jit(Step.advance_momentum)
_apply_length = jax.jit(Step.apply_length, static_argnums=(2, 3))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _apply_joint_length(
    step: Step, stack: Matrices, totals: Sizes, factor: float, dtype: DTypeLike
) -> Matrices:
    stack = stack._replace(statistics=step.choose_length(stack.statistics, totals))
    return step.apply_length(stack, factor, dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _in_batches(
    stage: Callable[..., Matrices], factor: float, step: Step, stack: Matrices, given: Any
) -> Matrices:
    limit = batch_limit(step.platform, *stack.values.shape[1:])
    return map_stack(functools.partial(stage, step, factor), stack, given, limit)


def _direction(step: Step, _: float, batch: Matrices, evidence: Evidence) -> Matrices:
    return step.direction_and_norm(batch, evidence)


def _whole_step(step: Step, factor: float, batch: Matrices, samples: Any) -> Matrices:
    result = step.direction_and_norm(*step.advance_momentum(batch, samples))
    if step.joint:
        return result._replace(values=result.values.astype(batch.values.dtype))
    return step.apply_length(result, factor, batch.values.dtype)
