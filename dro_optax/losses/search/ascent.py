"""The gradient search that every family shares: steepest ascent with a stride that only shrinks.

A search keeps an *aim*, a point in units of the ball that it explores. The caller's probe projects
the aim on that ball and takes a gradient there. Full strides jump to the far side of the ball,
which is exact for a linear loss and never descends on a convex one; shorter ones follow a ridge.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dro_optax._common.arrays import PyTree, length_and_direction
from dro_optax._common.meshes import is_in_shard_map
from dro_optax.losses.batch.loops import repeat

Evaluate = Callable[[Array], tuple[Array, Array]]

FULL_STRIDE = 1e4  # in radii: long enough that the point it starts from no longer matters


class Ascent(NamedTuple):
    aim: Array  # [..., width]
    stride: Array  # [...]
    notes: PyTree  # whatever the probe carries from step to step


class Probe(NamedTuple):
    position: Array  # [..., width], where the next stride starts
    gradient: Array  # [..., width]; where it is zero, the aim stays
    has_improved: Array  # [...]
    notes: PyTree


def unit(vectors: Array) -> Array:
    return length_and_direction(vectors)[1]


def start_ascent(aim: Array, notes: PyTree) -> Ascent:
    return Ascent(aim, jnp.full_like(aim[..., 0], FULL_STRIDE), notes)


def _shorten(stride: Array) -> Array:
    """1.4, 0.65, 0.4, ...: never 1, at which a gradient that points back would cancel the aim."""
    return 1 / (0.7 + 1.2 / stride)


def ascend(
    probe: Callable[[Array, Ascent], Probe],
    start: Ascent,
    steps: Array | int,
    steepest: Callable[[Array], Array] = unit,
    shorten: Callable[[Array], Array] = _shorten,
) -> Ascent:
    """Calls `probe(step, ascent)` so many times. `steepest` turns a gradient into a direction."""

    def advance(step: Array, ascent: Ascent) -> Ascent:
        position, gradient, has_improved, notes = probe(step, ascent)
        stride = jnp.where(has_improved, ascent.stride, shorten(ascent.stride))
        direction = steepest(gradient)
        is_seen = (direction != 0).any(-1, keepdims=True)
        aim = jnp.where(is_seen, position + stride[..., None] * direction, ascent.aim)
        return Ascent(aim, stride, notes)

    return repeat(advance, steps, start)


def has_gradient(losses: Callable[[Array], Array], points: Array) -> bool:
    """False for a loss that JAX cannot differentiate, or whose gradient is zero by its form."""
    answers = []

    def look(points: Array) -> None:
        # The values stand in for the cotangent, whose type must be theirs, under `shard_map` too.
        values, pull_back = jax.vjp(losses, points)
        program = jax.make_jaxpr(pull_back)(values).jaxpr
        answers.append(any(x is program.invars[0] for line in program.eqns for x in line.invars))

    try:
        jax.make_jaxpr(look)(points)
    except (ValueError, NotImplementedError):  # such as from a callback; a true fault recurs later
        return False
    return answers[0]


def losses_and_gradients(
    losses: Callable[[Array], Array], is_differentiable: bool, points: Array
) -> tuple[Array, Array]:
    """At points [rows, count, width], as constants. A loss without gradients gets zeros."""
    if not is_differentiable:
        return jax.lax.stop_gradient(losses(points)), jnp.zeros_like(points)
    if is_in_shard_map():  # it would sum the devices' gradients for points that they all share
        points += jnp.zeros_like(losses(points), shape=())
    values, pull_back = jax.vjp(losses, points)
    return jax.lax.stop_gradient((values, pull_back(jnp.ones_like(values))[0]))


def evaluator(losses: Callable[[Array], Array], example: Array) -> Evaluate:
    return functools.partial(losses_and_gradients, losses, has_gradient(losses, example))
