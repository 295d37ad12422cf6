"""The Sinkhorn risk of a loss function."""

from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree
from dro_optax.losses.batch.batch import LossFn, make_batch
from dro_optax.losses.batch.explicit_meshes import on_any_mesh
from dro_optax.losses.batch.inputs import as_key
from dro_optax.losses.batch.rows import AxisName
from dro_optax.losses.dual import make_dual
from dro_optax.losses.kernels.kernel import Kernel
from dro_optax.losses.search.perturbed_loss import make_perturbed_loss
from dro_optax.losses.sinkhorn.estimators.sampling import Estimator, ImportanceSampling

DEFAULT_ESTIMATOR = ImportanceSampling(32)


def check_estimator(estimator: Estimator) -> None:
    if not isinstance(estimator, Estimator):
        raise TypeError(f"estimator must be such as dro.ImportanceSampling(32), not {estimator!r}.")


@on_any_mesh("x")
def sinkhorn_risk(
    loss_fn: LossFn,
    key: Array,
    x: PyTree,
    y: PyTree = None,
    *,
    kernel: Kernel,
    radius: ArrayLike = 0.0,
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
        estimator: `ImportanceSampling`, `MonteCarlo` or `Multilevel`.
        where: [n], False for rows to leave out. They may hold NaN.
        weights: [n], relative weights of the rows.
        linear: the matrix of a model's first, linear map. `loss_fn` then receives `x @ linear`
            in place of x, and the noise is added after the map, which is much cheaper.
        chunk_size: the most points that `loss_fn` sees at once, though never less than one row's
            samples. By default, as many as hold 2²³ numbers on each device.
        axis_name: the axis of `shard_map` or `pmap` over which the rows are split. The result is
            then that of the whole batch, on every device.

    Examples:
        >>> import jax, jax.numpy as jnp, dro_optax as dro
        >>> total = lambda x: x.sum(-1)
        >>> x, key = jnp.zeros((4, 100)), jax.random.key(0)
        >>> print(f"{dro.sinkhorn_risk(total, key, x, kernel=dro.Gaussian(0.1), radius=2.0):.3f}")
        20.000
    """
    check_estimator(estimator)
    key = as_key(key)
    perturbed = make_perturbed_loss(
        loss_fn, make_batch(x, y, where, weights, axis_name), kernel, linear, chunk_size
    )
    dual = make_dual(kernel.epsilon, radius, multiplier, perturbed.batch.dtype)
    return estimator.estimate(perturbed, key, dual)[0]
