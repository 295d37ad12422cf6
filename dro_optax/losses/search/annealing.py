"""Annealed importance sampling: chains that carry a proposal's draws to the worst case.

In the kernel's normal noise u, let exp(h) be the density of a proposal over the kernel's. The
proposal is a mixture, and each chain starts from one part q of it. The chain then follows
q(u)·exp(s·(loss(u)/T − h(u))) as s rises from 0 to 1. So it stays with its own mode, and together
the chains end as the worst case. A step is one Hamiltonian move, accepted by Metropolis's rule.
After any step, the chains are importance samples of the kernel.
"""

import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from dro_optax._common.arrays import per_row
from dro_optax.losses.batch.loops import repeat
from dro_optax.losses.batch.rows import Rows
from dro_optax.losses.dual import Dual
from dro_optax.losses.search.noise import substream
from dro_optax.losses.search.perturbed_loss import PerturbedLoss

_SCHEDULE_POWER = 1.5  # s = 1 − (1 − done)^1.5 slows down where the chains spread most
_PERSISTENCE = 0.6  # of the momentum, from one step to the next
_WIDEST_ANGLE = 1.1  # of a move's rotation; π/2 would draw afresh
_ACCEPTANCE = 0.7  # a row's angle narrows while fewer of its moves are accepted
_JUMP = 3.5  # standard deviations, in one feature
_LONGEST_LOG_STEP = 0.1  # of T
_MEMORY_RATE = 0.15


class Start(Protocol):
    """The law that chains [rows, count, width] start from. It is a pytree.

    It is an even mixture of two parts, which the chains take in turn.
    """

    def from_normal(self, noise: Array) -> Array:
        """Maps standard normal noise to draws."""

    def log_densities(self, points: Array) -> tuple[Array, Array]:
        """Of the mixture, and of each chain's own part, over the standard normal law's."""


class Chains(NamedTuple):
    """Fields are [rows, count, width] or [rows, count], but for the last three."""

    points: Array
    momenta: Array
    slopes: Array
    losses: Array
    log_density: Array
    own_log_density: Array
    log_ratio: Array
    angles: Array  # [rows]
    temperature: Array
    recent_miss: Array  # a running mean of the divergence less the budget


class _Stage(NamedTuple):
    step: Array
    progress: Array  # s
    has_gradient: Array


def anneal(
    perturbed: PerturbedLoss,
    key: Array,
    dual: Dual,
    start: Start,
    temperature: Array,
    *,
    count: int,
    steps: Array | int,
    has_gradient: Array,
) -> Chains:
    """`count` chains a row after `steps` steps, which may be traced. With none, they are zeros.

    Unless the dual fixes it, `temperature` is a first guess, which moves to meet the budget.
    """
    batch = perturbed.batch
    zeros = jnp.zeros_like(batch.rows.weights, shape=(batch.size, count))
    dense = jnp.zeros_like(zeros, shape=(batch.size, count, batch.width))

    def advance(step: Array, chains: Chains) -> Chains:
        noise, uniforms = perturbed.draw_points(substream(key, 0, step), count)
        done = step.astype(batch.dtype) / jnp.asarray(steps).astype(batch.dtype)
        stage = _Stage(step, 1 - (1 - done) ** _SCHEDULE_POWER, has_gradient)
        chains, points, momenta = _propose(chains, start, stage, noise, uniforms[..., 0])
        moved = _arrive(chains, start, stage, points, momenta, *perturbed.losses_and_slopes(points))
        chains = _accept(chains, moved, stage, uniforms[..., 1])
        return chains if dual.temperature is not None else _retune(chains, batch.rows, dual.budget)

    unstarted = Chains(
        points=dense, momenta=dense, slopes=dense,
        losses=zeros, log_density=zeros, own_log_density=zeros, log_ratio=zeros,
        angles=jnp.full_like(batch.rows.weights, _WIDEST_ANGLE),
        temperature=temperature, recent_miss=jnp.zeros_like(temperature),
    )  # fmt: skip
    return repeat(advance, steps, unstarted)


def _is_jump(stage: _Stage) -> Array:
    """A loss with no gradient may rise in steps far out, which moves of one feature can reach."""
    return ~stage.has_gradient & (stage.step % 2 == 1)


def _kick(chains: Chains, start: Start, stage: _Stage) -> Array:
    """The change in momentum before and after a rotation. Its size makes a linear loss exact."""
    # Where the loss has no gradient, the proposal's stands in for it.
    share = jnp.where(stage.has_gradient, stage.progress, 0)

    def known_part(points: Array) -> Array:
        whole, own = start.log_densities(points)
        return jnp.sum(own - share * whole)

    force = jax.grad(known_part)(chains.points) + share / chains.temperature * chains.slopes
    return per_row(jnp.where(_is_jump(stage), 0, jnp.tan(chains.angles / 2)), force) * force


@jax.jit
def _propose(
    chains: Chains, start: Start, stage: _Stage, noise: Array, uniforms: Array
) -> tuple[Chains, Array, Array]:
    """The chains with refreshed momenta, and where they would go. Step zero draws their starts."""
    kept = jnp.where(stage.step > 1, _PERSISTENCE, 0).astype(noise.dtype)
    chains = chains._replace(momenta=kept * chains.momenta + jnp.sqrt(1 - kept**2) * noise)
    momenta, width = chains.momenta + _kick(chains, start, stage), noise.shape[-1]
    angles = per_row(jnp.where(_is_jump(stage), 0, chains.angles), noise)
    points = jnp.cos(angles) * chains.points + jnp.sin(angles) * momenta
    feature = jnp.where(_is_jump(stage), (width * uniforms).astype(jnp.int32), -1)
    is_chosen = feature[..., None] == jnp.arange(width, dtype=jnp.int32)[None, None]
    points += jnp.where(is_chosen, _JUMP * momenta, 0)
    momenta = jnp.cos(angles) * momenta - jnp.sin(angles) * chains.points
    return chains, jnp.where(stage.step == 0, start.from_normal(noise), points), momenta


@jax.jit
def _arrive(
    chains: Chains,
    start: Start,
    stage: _Stage,
    points: Array,
    momenta: Array,
    losses: Array,
    slopes: Array,
) -> Chains:
    """The chains as they would be if every move were accepted."""
    whole, own = start.log_densities(points)
    gain = stage.progress / chains.temperature * (losses - chains.losses)
    gain = jnp.where(stage.step > 0, gain, 0)
    gain += (1 - stage.progress) * (whole - chains.log_density)
    moved = chains._replace(
        points=points, momenta=momenta, slopes=slopes, losses=losses,
        log_density=whole, own_log_density=own, log_ratio=chains.log_ratio - gain,
    )  # fmt: skip
    return moved._replace(momenta=momenta + _kick(moved, start, stage))


@jax.jit
def _accept(chains: Chains, moved: Chains, stage: _Stage, uniforms: Array) -> Chains:
    squares = moved.points**2 - chains.points**2 + moved.momenta**2 - chains.momenta**2
    before, after = (
        each.own_log_density - each.log_density - each.log_ratio for each in (chains, moved)
    )
    log_odds = after - before - squares.sum(-1) / 2
    odds = jnp.where(jnp.isfinite(log_odds), jnp.exp(jnp.minimum(log_odds, 0)), 0)
    is_accepted = (stage.step == 0) | (uniforms < odds)
    stayed = chains._replace(momenta=-chains.momenta)
    choices = {
        name: jnp.where(per_row(is_accepted, new), new, getattr(stayed, name))
        for name, new in moved._asdict().items()
        if new.ndim > 1
    }
    change = jnp.where((stage.step == 0) | _is_jump(stage), 0, odds.mean(-1) - _ACCEPTANCE)
    angles = jnp.minimum(chains.angles * jnp.exp(change / 2), _WIDEST_ANGLE)
    return chains._replace(angles=angles, **choices)


@jax.jit
def _retune(chains: Chains, rows: Rows, budget: Array) -> Chains:
    """Half a Newton step in log T, towards the budget.

    A miss counts only as far as it lasts and exceeds the chains' own noise. To follow that noise
    would bias their weights.
    """
    scores = (chains.losses - chains.losses.max(-1, keepdims=True)) / chains.temperature
    log_shares = jax.nn.log_softmax(scores + chains.log_ratio)
    shares, log_count = jnp.exp(log_shares), math.log(scores.shape[1])
    scores -= jnp.sum(shares * scores, -1, keepdims=True)
    influences = shares * (scores - 1)
    scatter = (influences - jnp.roll(influences, 2, 1)) ** 2 / 2  # between chains of one part
    terms = [shares * (log_shares + log_count - chains.log_ratio), shares * scores**2]
    terms.append(rows.weights[:, None] * scatter)
    divergence, variance, squared_error = rows.mean(jnp.stack(terms, 1).sum(-1))
    miss, noise = divergence - budget, 2 * jnp.sqrt(squared_error)
    recent = chains.recent_miss + (jnp.nan_to_num(miss) - chains.recent_miss) * _MEMORY_RATE
    lasting = jnp.clip(miss, jnp.minimum(recent, 0), jnp.maximum(recent, 0))
    miss = lasting - jnp.clip(lasting, -noise, noise)
    step = miss / jnp.maximum(2 * variance, jnp.finfo(miss.dtype).eps)
    step = jnp.clip(step, -_LONGEST_LOG_STEP, _LONGEST_LOG_STEP)
    return chains._replace(
        temperature=chains.temperature * jnp.exp(jnp.nan_to_num(step)), recent_miss=recent
    )
