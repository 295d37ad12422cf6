"""How many restarts and annealing steps a batch needs, judged by its own gradients and weights."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dro_optax.losses.batch.rows import Rows
from dro_optax.losses.dual import Dual, WeightedSamples, tilt
from dro_optax.losses.search.gradient_search import Search
from dro_optax.losses.sinkhorn.estimators.proposal import Proposal

# The mean squared sine between successive gradients. It is zero for a loss of one linear score.
_LEAST_TURN = 3e-3
# Another direction can beat the first only if rows move far, or if their loss steepens on the way.
_FAR_SHIFT, _LEAST_STEEPENING = 2.5, 0.25
_TOLERATED_BIAS = 0.04  # of the divergence, which is one half to all of the premium in nats
_STEPS_PER_BIAS, _SHORTEST_RUN = 200, 12  # steps for a bias of the whole divergence; the fewest
_HEAVIEST_TAIL = 3  # as a factor on the log weights' variance
_STEPS_WITHOUT_GRADIENT = 8  # for each one with
_MOST_NATS_PER_DEVIATION = 20  # of the loss, at the start; any colder and chains would freeze


class Effort(NamedTuple):
    """Bounds on the rounds of restarts, and on the annealing steps."""

    least_rounds: Array | int
    most_rounds: Array | int
    least_steps: Array | int
    most_steps: Array | int


AS_NEEDED = Effort(0, 1, 0, 64)


@jax.jit
def restart_rounds(
    effort: Effort, found: Search, has_gradient: Array, rows: Rows, dual: Dual
) -> tuple[Array, Array]:
    """The rounds that follow the gradient, and those that do without one."""
    is_far = rows.mean(found.shift) > _FAR_SHIFT
    steepens = rows.mean(found.steepening) > _LEAST_STEEPENING
    is_needed = (rows.mean(found.turn) > _LEAST_TURN) & (is_far | steepens)
    rounds = jnp.where(is_needed | ~has_gradient, effort.most_rounds, effort.least_rounds)
    moves = dual.budget > 0 if dual.temperature is None else dual.temperature < jnp.inf
    return jnp.where(moves & has_gradient, rounds, 0), jnp.where(moves & ~has_gradient, rounds, 0)


@jax.jit
def annealing_steps(
    effort: Effort,
    samples: WeightedSamples,
    proposal: Proposal,
    rise: Array,
    rows: Rows,
    dual: Dual,
) -> tuple[Array, Array]:
    """How many steps the proposal's `samples` call for, and the temperature to begin them at."""
    temperature, has_jumps = proposal.temperature, rows.any(rise != 0)
    if dual.temperature is None:
        # Along one line a bounded loss may reach its maximum within the budget, at T = 0.
        deviation = jnp.sqrt(rows.mean(samples.losses.var(-1)))
        floor = deviation / (_MOST_NATS_PER_DEVIATION + 2 * dual.budget)
        temperature = jnp.where(
            has_jumps | (temperature == 0), jnp.maximum(temperature, floor), temperature
        )
    is_regular = (temperature > 0) & (temperature < jnp.inf)
    temperature = jnp.where(is_regular, temperature, 1)
    share = _relative_bias(samples, proposal, temperature, rows, dual)
    is_needed = has_jumps | (share > _TOLERATED_BIAS)
    wanted = jnp.where(is_needed, jnp.maximum(_STEPS_PER_BIAS * share, _SHORTEST_RUN), 0)
    least, most = (
        jnp.asarray(each, wanted.dtype) for each in (effort.least_steps, effort.most_steps)
    )
    steps = jnp.clip(wanted, least, most).astype(jnp.int32)
    steps = jnp.where(has_jumps, _STEPS_WITHOUT_GRADIENT * steps, steps)
    return jnp.where(is_regular, steps, 0), temperature


def _relative_bias(
    samples: WeightedSamples, proposal: Proposal, temperature: Array, rows: Rows, dual: Dual
) -> Array:
    """The predicted bias in nats, over the divergence."""
    assert samples.log_ratio is not None
    logits = (samples.losses - samples.losses[:, :1]) / temperature + samples.log_ratio
    divergence = dual.budget
    if dual.temperature is not None:
        divergence = rows.mean(tilt(samples, temperature).divergence)
    # A line that is wider than the kernel shows curvature, whose weights have a heavier tail.
    tail = jnp.clip(jnp.mean(proposal.deviations**2, -1), 1, _HEAVIEST_TAIL)
    share = rows.mean(_bias(logits, tail)) / jnp.maximum(divergence, jnp.finfo(logits.dtype).eps)
    # Along the line the samples are stratified, so uneven weights there do no harm.
    varies_across = rows.mean(proposal.cross_variance) > _TOLERATED_BIAS * divergence
    return jnp.where(varies_across & (share > 0), share, 0)


def _bias(logits: Array, tail: Array) -> Array:
    """[rows]: how far the log of the mean weight falls short, if the weights are log-normal."""
    rows, count = logits.shape
    by_mode = rows, 2, 2, count // 4  # the sign across the line, then the proposal's mode
    masses = jax.nn.softmax(logits).reshape(by_mode).sum((1, 3))
    variance = tail * jnp.sum(masses * logits.reshape(by_mode).var((1, 3)), -1)
    # A smooth step from about variance/count while that is small, to half the variance once one
    # weight wins. The largest of the draws lies near √(2·log count) deviations out.
    return variance / 2 * (variance + 32 / count) / (variance + 7 * math.log(count))
