"""Takes a step on every leaf of a tree, compiling it once for each kind of matrix."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from dro_optax.linalg.batches import batch_limit, map_list, map_stack
from dro_optax.linalg.meshes import keeping_sharding
from dro_optax.steps.engine.batch_step import Matrices, Sizes, Step
from dro_optax.steps.engine.state import Statistics
from dro_optax.steps.layout.view import View
from dro_optax.steps.radius import MicrobatchNoise, RadiusEstimator
from dro_optax.steps.samples import sample_scale

Stage = Callable[[Matrices, Any, float], Matrices]
"""(matrices, their samples, their shape factor) -> matrices"""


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
    stacks = [leaf.reshaped(view.fold) for view, leaf in zip(views, leaves, strict=True)]
    samples = [
        rows if rows is None else jax.vmap(view.fold, out_axes=-3)(rows)
        for view, rows in zip(views, samples, strict=True)
    ]

    def each(stage: Stage) -> list[Matrices]:
        return _map_alike(stage, stacks, samples, factors)

    if step.joint:
        stacks = each(lambda batch, rows, _: step.direction_and_norm(batch, rows))
        sums = Statistics.total([stack.statistics for stack in stacks])
        radius = sums.radius if isinstance(step.radius, RadiusEstimator) else step.radius
        totals = Sizes(sums.norm, jnp.asarray(radius, sums.norm.dtype), sums.length)
        stacks = each(lambda batch, _, factor: step.apply_length(batch, factor, totals))
    else:
        stacks = each(
            lambda batch, rows, factor: step.apply_length(
                step.direction_and_norm(batch, rows), factor
            )
        )
    return [stack.reshaped(view.unfold) for view, stack in zip(views, stacks, strict=True)]


def _map_alike(
    stage: Stage, stacks: list[Matrices], samples: list[Any], factors: tuple[float, ...]
) -> list[Matrices]:
    kinds = defaultdict(list)
    for index, (stack, factor) in enumerate(zip(stacks, factors, strict=True)):
        types = tuple((x.shape, x.dtype) for x in jax.tree.leaves((stack, samples[index])))
        kinds[types, factor].append(index)

    results: dict[int, Matrices] = {}
    for (_, factor), indices in kinds.items():
        alike = map_list(
            functools.partial(_run_in_batches, stage, factor),
            [stacks[index] for index in indices],
            [samples[index] for index in indices],
            batch_limit(stacks[indices[0]].values.size),
        )
        results.update(zip(indices, alike, strict=True))
    return [results[index] for index in range(len(stacks))]


def _run_in_batches(stage: Stage, factor: float, stack: Matrices, samples: Any) -> Matrices:
    def run(batch: Matrices, samples: Any) -> Matrices:
        result = stage(batch, samples, factor)
        return result._replace(values=result.values.astype(batch.values.dtype))

    *leading, rows, columns = stack.values.shape
    flat, samples = jax.tree.map(
        lambda x: x.reshape(math.prod(leading), *x.shape[len(leading) :]), (stack, samples)
    )
    result = map_stack(run, flat, samples, batch_limit(rows * columns))
    return jax.tree.map(lambda new, old: new.reshape(old.shape), result, stack)
