"""The polar factor and nuclear norm, by the method that suits the platform."""

import functools
import math
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dro_optax._common.arrays import as_inexact, real_dtype, widen
from dro_optax._common.checks import check_scalar
from dro_optax.linalg.arrays import inner, normalize, split_scale
from dro_optax.linalg.batches import batch_limit, map_stack
from dro_optax.linalg.meshes import keeping_sharding
from dro_optax.linalg.newton_schulz import newton_schulz
from dro_optax.linalg.platforms import ARITHMETIC, Platform, by_platform
from dro_optax.linalg.svd import exact_polar
from dro_optax.linalg.zolotarev import zolotarev

Method = Literal["svd", "zolotarev", "newton_schulz"]


class Polar(NamedTuple):
    """The factor UVᴴ, in the input's type, and ⟨x, factor⟩, in at least float32."""

    factor: jax.Array
    nuclear_norm: jax.Array


def polar(x: ArrayLike, *, tolerance: float = 0.0, method: Method | None = None) -> Polar:
    """The polar factor UVᴴ of x = U·diag(σ)·Vᴴ, and the nuclear norm Σσ.

    With `tolerance=t` the factor is U·diag(f(σ))·Vᴴ, up to rounding, where f ≤ 1 + t everywhere
    and f ≥ 1 − t wherever σ ≥ 0.002·‖x‖_F. Below that f falls to f(0) = 0, so a zero matrix
    gives zero. A matrix that holds a NaN or an infinity gives NaN.

    Args:
        x: Real or complex matrices, `[..., m, n]`.
        tolerance: In [0, 1), and fixed at trace time. Zero is exact.
        method: "svd", "zolotarev" or "newton_schulz". By default, the SVD at zero tolerance, and
            otherwise Zolotarev's on a CPU and Newton-Schulz on a GPU or TPU.

    Returns:
        The factors, like x, and the norms ⟨x, factor⟩, one for each matrix.

    Examples:
        >>> factor, norm = polar([[3.0, 0.0], [0.0, -4.0]])
        >>> jnp.diag(factor).tolist(), float(norm)
        ([1.0, -1.0], 7.0)
    """
    check_method(tolerance, method)
    x = as_inexact(x)
    if x.ndim < 2:
        raise ValueError(f"x must have shape [..., m, n], got {x.shape}. A column is x[:, None].")
    return _polar(x, float(tolerance), method)


def nuclear_norm(
    x: ArrayLike, *, tolerance: float = 0.0, method: Method | None = None
) -> jax.Array:
    """The sum of the singular values.

    Its gradient is the polar factor, also at repeated singular values and at low rank.

    Args:
        x: Real or complex matrices, `[..., m, n]`.
        tolerance: In [0, 1), and fixed at trace time. Zero is exact. Otherwise each singular value
            of at least 0.002·‖x‖_F counts within this share of itself, and smaller ones count less.
        method: "svd", "zolotarev" or "newton_schulz". By default, the fastest on the platform.

    Returns:
        One norm for each matrix, in at least float32.

    Examples:
        >>> jax.grad(nuclear_norm)(jnp.diag(jnp.array([2.0, 2.0, 0.0]))).diagonal().tolist()
        [1.0, 1.0, 0.0]
    """
    check_method(tolerance, method)
    return _nuclear_norm(widen(x), tolerance, method)


# Spares a gradient the derivative of the factor, which takes a second decomposition.
@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _nuclear_norm(x: jax.Array, tolerance: float, method: Method | None) -> jax.Array:
    return polar(x, tolerance=tolerance, method=method).nuclear_norm


@_nuclear_norm.defjvp
def _nuclear_norm_jvp(
    tolerance: float, method: Method | None, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    factor, norm = polar(*primals, tolerance=tolerance, method=method)
    return norm, inner(*tangents, factor)


def check_method(tolerance: float, method: Method | None) -> None:
    if isinstance(tolerance, jax.core.Tracer):
        raise TypeError("tolerance decides the algorithm, so it must be static under jit.")
    check_scalar("tolerance", tolerance, at_least=0, below=1)
    if method is not None and method not in get_args(Method):
        raise ValueError(f"method must be one of {get_args(Method)} or None, got {method!r}.")
    if tolerance == 0 and method not in (None, "svd"):
        raise ValueError(f"method={method!r} is approximate: pass a tolerance, such as 0.05.")


@functools.partial(jax.jit, static_argnums=(1, 2))
def _polar(x: jax.Array, tolerance: float, method: Method | None) -> Polar:
    def decompose(platform: Platform, batch: Polar, _: None) -> Polar:
        scale, matrices = split_scale(widen(batch.factor))
        factor, norm = scaled_polar(matrices, tolerance, method, platform)
        return Polar(factor.astype(x.dtype), scale * norm)

    def decompose_all(platform: Platform, start: Polar) -> Polar:
        flat = Polar(start.factor.reshape(count, rows, columns), start.nuclear_norm.ravel())
        limit = batch_limit(platform, rows, columns)
        factor, norms = map_stack(functools.partial(decompose, platform), flat, None, limit)
        return Polar(factor.reshape(x.shape), norms.reshape(stack))

    *stack, rows, columns = x.shape
    count = math.prod(stack)
    start = Polar(x, jnp.zeros_like(inner(x, x), real_dtype(x.dtype)))
    if tolerance == 0:  # The SVD takes one matrix at a time on every platform.
        return keeping_sharding(functools.partial(decompose_all, "cpu"), start, start)
    return keeping_sharding(functools.partial(by_platform, decompose_all), start, start)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def scaled_polar(
    x: jax.Array, tolerance: float, method: Method | None, platform: Platform
) -> Polar:
    """`polar` of `[count, rows, columns]`, each zero or with a largest entry near one."""
    if min(x.shape[1:]) <= 1 or x.size == 0:
        factor = normalize(x)[0]
    elif method == "svd" or tolerance == 0:
        factor = exact_polar(x)
    elif method == "zolotarev" or (method is None and platform == "cpu"):
        factor = zolotarev(x, tolerance)
    else:
        factor, pairing = newton_schulz(x, tolerance, ARITHMETIC[platform])
        return Polar(factor, _norm(pairing, x, factor))
    return Polar(factor, _norm(inner(x, factor), x, factor))


@jax.custom_jvp
def _norm(pairing: jax.Array, x: jax.Array, factor: jax.Array) -> jax.Array:
    """⟨x, factor⟩, with the factor held still, so that the gradient is exactly the factor."""
    return pairing


_norm.defjvps(None, lambda dx, _, __, x, factor: inner(dx, factor), None)
