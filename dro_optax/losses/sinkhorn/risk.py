"""The Sinkhorn ball, and its risk and worst case as functions."""

import dataclasses
from typing import Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree
from dro_optax.losses.ambiguity import AmbiguitySet, RiskInfo, apply_to_batch, check_size, risk
from dro_optax.losses.batch.batch import BatchLoss, LossFn
from dro_optax.losses.batch.inputs import as_key
from dro_optax.losses.batch.rows import AxisName
from dro_optax.losses.dual import Dual, make_dual
from dro_optax.losses.kernels.kernel import Kernel
from dro_optax.losses.search.perturbed_loss import make_perturbed_loss
from dro_optax.losses.sinkhorn.audit import Doubt, audit, has_finite_dual
from dro_optax.losses.sinkhorn.diagnostics import WorstCase, check_samples_fit, examine
from dro_optax.losses.sinkhorn.estimators.estimator import Estimator, check_estimator
from dro_optax.losses.sinkhorn.estimators.importance import DEFAULT_ESTIMATOR, ImportanceSampling


@dataclasses.dataclass(frozen=True)
class Sinkhorn(AmbiguitySet):
    """The laws that blur each row with a kernel, and then reweight the blur within a budget.

    The risk is λρ̄ + mean_i λε·log E exp(loss(z, y_i) / λε), with z from the kernel around x_i.

    Args:
        kernel: where rows may move, such as `Gaussian(epsilon)`.
        radius: ρ̄. The worst case may diverge from the kernel by ρ̄/ε nats on average.
        multiplier: λ. None solves for it; a number fixes it; a traced parameter learns it.
        estimator: by default `ImportanceSampling`, with more samples in `solve` if rows are few.

    Examples:
        >>> import jax, jax.numpy as jnp, dro_optax as dro
        >>> ball = dro.Sinkhorn(dro.Gaussian(0.1), radius=2.0)
        >>> value, info = dro.risk(lambda z: z, [0.0, 1.0], ambiguity=ball, key=jax.random.key(0))
        >>> print(f"{value:.2f} {info.losses[1]:.2f} {info.multiplier:.2f}")
        2.50 3.00 0.50
    """

    kernel: Kernel
    radius: ArrayLike | None = None
    multiplier: ArrayLike | None = None
    estimator: Estimator | None = None

    is_random = True

    def __post_init__(self) -> None:
        if not isinstance(self.kernel, Kernel):
            raise TypeError(
                f"kernel must be a dro.Kernel such as dro.Gaussian(0.1), got {self.kernel!r}. "
                "Other sets go to dro.risk, as ambiguity."
            )
        check_estimator(self._estimator)
        check_size("Sinkhorn(kernel, ", self.radius, self.multiplier)

    @property
    def _estimator(self) -> Estimator:
        return DEFAULT_ESTIMATOR if self.estimator is None else self.estimator

    def _dual(self, loss: BatchLoss) -> Dual:
        return make_dual(self.kernel.epsilon, self.radius, self.multiplier, loss.batch.dtype)

    def _epsilon(self, loss: BatchLoss) -> Array:
        return jnp.asarray(self.kernel.epsilon).astype(loss.batch.dtype)

    def evaluate(self, loss: BatchLoss, key: Array) -> tuple[Array, RiskInfo]:
        perturbed = make_perturbed_loss(loss, self.kernel)
        value, row_values, temperature = self._estimator.estimate(perturbed, key, self._dual(loss))
        return value, RiskInfo(temperature / self._epsilon(loss), row_values, loss.weights)

    def worst_case(self, loss: BatchLoss, key: Array) -> WorstCase:
        check_samples_fit(loss.batch, self._estimator)
        return examine(
            make_perturbed_loss(loss, self.kernel), key, self._dual(loss), self._estimator
        )

    def check(self, x: PyTree) -> None:
        self.kernel.check(x)

    def perturb(self, row: PyTree, noise: PyTree) -> PyTree:
        return self.kernel.perturb(row, noise)

    def with_samples(self, count: int) -> Self:
        return dataclasses.replace(
            self, estimator=(self.estimator or ImportanceSampling(count)).smooth()
        )

    def is_finite(self, loss: BatchLoss, key: Array, multiplier: Array) -> Array:
        perturbed = make_perturbed_loss(loss, self.kernel)
        temperature = multiplier * self._epsilon(loss)
        return has_finite_dual(perturbed, key, self._dual(loss), temperature)[0]

    def is_reliable(self, loss: BatchLoss, key: Array) -> Array:
        perturbed = make_perturbed_loss(loss, self.kernel)
        return audit(perturbed, key, self._dual(loss), self._estimator).doubt == Doubt.NONE.value


def sinkhorn_risk(
    loss_fn: LossFn,
    key: Array,
    x: PyTree,
    y: PyTree = None,
    *,
    kernel: Kernel,
    radius: ArrayLike | None = None,
    multiplier: ArrayLike | None = None,
    estimator: Estimator = DEFAULT_ESTIMATOR,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    linear: ArrayLike | None = None,
    chunk_size: int | None = None,
    axis_name: AxisName = None,
) -> Array:
    """The worst expected loss over a Sinkhorn ball around the rows of `x`.

    That is λρ̄ + mean_i λε·log E exp(loss(z, y_i) / λε), with z drawn from the kernel around
    x_i. It is differentiable in `x` and in everything that `loss_fn` closes over.

    Args:
        loss_fn: a pure `loss_fn(x, y)`, or `loss_fn(x)` if `y` is None, with one loss per row.
        key: a random key.
        x: what may move, a pytree of arrays [n, ...]. It is treated as floating point.
        y: what stays fixed, such as labels, a pytree of arrays [n, ...].
        kernel: where rows may move, such as `Gaussian(epsilon)`.
        radius: ρ̄. The worst case may diverge from the kernel by ρ̄/ε nats on average.
        multiplier: λ. None solves for it; a number fixes it; a traced parameter learns it.
        estimator: `ImportanceSampling`, `Annealed`, `MeanShift`, `MonteCarlo` or `Multilevel`.
        where: [n], False for rows to leave out. They may hold NaN.
        weights: [n], relative weights of the rows.
        linear: the matrix of a model's first, linear map. `loss_fn` then receives `x @ linear`
            in place of x, and the noise is added after the map, which is much cheaper.
        chunk_size: the most points that `loss_fn` sees at once, though never less than one row's
            samples. By default, as many as hold 2²³ numbers on each device.
        axis_name: the axis of `shard_map` or `pmap` over which the rows are split. The result is
            then that of the whole batch, on every device.

    Returns:
        The risk, a scalar.

    Examples:
        >>> import jax, jax.numpy as jnp, dro_optax as dro
        >>> total = lambda x: x.sum(-1)
        >>> x, key = jnp.zeros((4, 100)), jax.random.key(0)
        >>> print(f"{dro.sinkhorn_risk(total, key, x, kernel=dro.Gaussian(0.1), radius=2.0):.3f}")
        20.000
    """
    return risk(
        loss_fn, x, y, ambiguity=Sinkhorn(kernel, radius, multiplier, estimator), key=as_key(key),
        weights=weights, where=where, linear=linear, chunk_size=chunk_size, axis_name=axis_name,
    )[0]  # fmt: skip


def worst_case(
    loss_fn: LossFn,
    key: Array,
    x: PyTree,
    y: PyTree = None,
    *,
    kernel: Kernel,
    radius: ArrayLike | None = None,
    multiplier: ArrayLike | None = None,
    estimator: Estimator = DEFAULT_ESTIMATOR,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    linear: ArrayLike | None = None,
    chunk_size: int | None = None,
    axis_name: AxisName = None,
) -> WorstCase:
    """The value of `sinkhorn_risk` for the same arguments, with its samples and diagnostics.

    The diagnostics cost twenty or more times as much as the value. `Multilevel` has no
    weighted samples, so it is replaced by the `MonteCarlo` estimator that it is unbiased for.

    Args:
        loss_fn: a pure `loss_fn(x, y)`, or `loss_fn(x)` if `y` is None, with one loss per row. JAX
            need not be able to differentiate it.
        key: a random key.
        x: what may move, a pytree of arrays [n, ...].
        y: what stays fixed, such as labels, a pytree of arrays [n, ...].
        kernel: where rows may move, such as `Gaussian(epsilon)`.
        radius: ρ̄, which allows ρ̄/ε nats of divergence from the kernel.
        multiplier: a fixed λ, or None to solve for it.
        estimator: the estimator whose samples are returned and whose value is checked.
        where: [n], False for rows to leave out.
        weights: [n], relative weights of the rows.
        linear: the matrix of a model's first map, if `loss_fn` takes `x @ linear`. The samples are
            still like x.
        chunk_size: the most points that `loss_fn` sees at once.
        axis_name: the axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        A `WorstCase`: the value, the weighted samples, and whether and why not to rely on them.

    Examples:
        >>> import jax, dro_optax as dro
        >>> key, kernel = jax.random.key(0), dro.Gaussian(0.25)
        >>> examine = lambda x: dro.worst_case(lambda z: z, key, x, kernel=kernel, radius=0.5)
        >>> worst = jax.jit(examine)(jax.numpy.array([1.0, 3.0]))
        >>> print(f"{worst.value:.3f} {worst.divergence:.3f} {worst.reliable}")
        3.000 2.000 True
    """
    return apply_to_batch(
        Sinkhorn.worst_case, Sinkhorn(kernel, radius, multiplier, estimator), loss_fn, key, x, y,
        weights=weights, where=where, linear=linear, chunk_size=chunk_size, axis_name=axis_name,
    )  # fmt: skip
