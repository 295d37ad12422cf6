"""The search for a smoothness constant L, and the reason when it finds none."""

import enum
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from dro_optax._common.arrays import safe_divisor

LossAt = Callable[[jax.Array], jax.Array]
"""L -> the loss after the step that L implies."""
Carry = TypeVar("Carry")

_MOST_TRIALS = 64
_ROUNDING = 8  # A loss is trusted to this many units in its last place.
# In roundings: the fall that the first probe predicts, the error that the second aims at, and the
# error that shows a kink. A smooth loss's second error is under one rounding.
_FIRST_FALL, _SECOND_ERROR, _KINK_ERROR = 512, 64, 8


class DescentStatus(enum.IntEnum):
    """Why the last step of `certified_descent` moved, or did not.

    Attributes:
        DESCENDING: The loss fell by at least `certified_decrease`, or no step was taken yet.
        WITHIN_RADIUS: The gradient's norm is at most the radius, so no descent is sure. At
            radius zero, the gradient is zero.
        AT_ROUNDING: The fall that is left is too small for the loss's precision to show.
        STUCK: The loss does not fall as its gradient says, however short the step, so this need
            not be a minimum. Either it has a kink here, as an ℓ₁ penalty has at zero, or the
            gradient's error exceeds the radius. Smooth the loss, or raise the radius or the batch.
        NOT_FINITE: The loss or its gradient is a NaN or infinite.
    """

    DESCENDING = 0
    WITHIN_RADIUS = 1
    AT_ROUNDING = 2
    STUCK = 3
    NOT_FINITE = 4


class Trial(NamedTuple):
    evaluations: jax.Array
    smoothness: jax.Array
    accepted: jax.Array


class _Probe(NamedTuple):
    evaluations: jax.Array
    fall: jax.Array  # What the gradient predicts for the next step.
    error: jax.Array  # By how much the loss ended above the last prediction.


def guarantee(slope: jax.Array, smoothness: jax.Array) -> jax.Array:
    return slope * (slope / smoothness) / 4


def search(loss_at: LossAt, value: jax.Array, slope: jax.Array, last: jax.Array) -> Trial:
    rounding = _relative_rounding(value) * jnp.abs(value)

    def is_open(trial: Trial) -> jax.Array:
        is_visible = guarantee(slope, trial.smoothness) > rounding
        return ~trial.accepted & is_visible & (trial.evaluations < _MOST_TRIALS)

    def attempt(trial: Trial) -> Trial:
        count, smoothness, _ = trial
        accepted = value - loss_at(smoothness) >= guarantee(slope, smoothness)
        return Trial(count + 1, jnp.where(accepted, smoothness, 2 * smoothness), accepted)

    # The first trial promises to remove the whole loss, so it has the problem's own units.
    promise = jnp.where(value == 0, slope, jnp.abs(value).astype(slope.dtype))
    first = guarantee(slope, safe_divisor(promise))
    start = safe_divisor(jnp.where(last > 0, last / 2, first))
    return _while(is_open, attempt, Trial(jnp.int32(0), start, jnp.bool(False)))


def diagnose(
    loss_at: LossAt, value: jax.Array, slope: jax.Array, trial: Trial, sensitivity: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The status, and the evaluations that it took: two after a failed search, or else none.

    The gradient's prediction errs by the square of the step if the loss is smooth, and in
    proportion to it otherwise. So a second probe, shortened in proportion, tells them apart.
    `sensitivity` is Σ|gradient·parameter|, through which the parameters' rounding enters the loss.
    """
    size = (jnp.abs(value) + sensitivity).astype(slope.dtype)
    rounding = _relative_rounding(value) * jnp.where(size == 0, slope, size)
    has_failed = ~trial.accepted & (trial.evaluations > 0)

    def measure(probe: _Probe) -> _Probe:
        change = loss_at(2 * guarantee(slope, probe.fall)) - value
        error = change.astype(slope.dtype) + probe.fall
        shorter = probe.fall * (_SECOND_ERROR * rounding / jnp.maximum(error, probe.fall / 4))
        return _Probe(probe.evaluations + 1, shorter, error)

    start = _Probe(jnp.int32(0), _FIRST_FALL * rounding, jnp.zeros_like(rounding))
    probe = _while(lambda probe: has_failed & (probe.evaluations < 2), measure, start)
    cases = {
        DescentStatus.NOT_FINITE: ~jnp.isfinite(value + slope),
        DescentStatus.DESCENDING: trial.accepted,
        DescentStatus.WITHIN_RADIUS: slope == 0,
        DescentStatus.STUCK: probe.error > _KINK_ERROR * rounding,
    }
    status = jnp.select([*cases.values()], [*map(int, cases)], int(DescentStatus.AT_ROUNDING))
    return status, probe.evaluations


def _relative_rounding(value: jax.Array) -> float:
    return _ROUNDING * float(jnp.finfo(jnp.result_type(value, float)).eps)


def _while(
    goes_on: Callable[[Carry], jax.Array], advance: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    # Called eagerly, `while_loop` would compile the loss anew at every step.
    while not isinstance(is_open := goes_on(carry), jax.core.Tracer):
        if not is_open:
            return carry
        carry = advance(carry)
    return lax.while_loop(goes_on, advance, carry)
