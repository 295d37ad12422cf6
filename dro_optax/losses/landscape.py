"""Each row's loss as a function of standard normal noise, evaluated in bounded memory."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dro_optax.losses.batch import Batch, LossFn, PyTree, as_floats, length_and_direction, take_rows
from dro_optax.losses.kernels import Gaussian, Kernel

_NUMBERS_PER_CHUNK = 2**23
# Random numbers cost more than a small model does, so past this many, rows share them.
_ALWAYS_FRESH_NUMBERS = 2**13
_MOST_FRESH_NUMBERS = 2**22
_ROWS_PER_SET = 32


class Draws(NamedTuple):
    """Noise [rows, count, width], stored in factors so that it never has to fit in memory.

    Row i starts from set i mod sets, with its own signs: standard normal still, and uncorrelated
    with the other rows. Its component along `direction` is then replaced by `steps`.
    """

    sets: Array  # [sets, count, width]
    signs: Array | None  # [rows, width]
    direction: Array | None = None  # [rows, width], of unit length
    steps: Array | None = None  # [rows, count]

    def rows(self, index: Array) -> "Draws":
        """The draws of some rows, each with a set of its own unless all share one."""
        sets = self.sets if len(self.sets) == 1 else self.sets[index % len(self.sets)]
        return Draws(sets, *take_rows(self[1:], index))


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def _draw(
    key: Array, shape: tuple[int, ...], copies: int, extra: int, dtype: jnp.dtype, is_shared: bool
) -> tuple[Draws, Array]:
    rows, count, width = shape
    fresh = min(rows * count * width // _ROWS_PER_SET, _MOST_FRESH_NUMBERS)
    affordable = max(fresh, _ALWAYS_FRESH_NUMBERS) // (count * width)
    num_sets = 1 if is_shared else min(rows, max(1, affordable))
    sign_words = 0 if is_shared or num_sets == rows else -(-width // 32)
    count = extra + copies * count

    # One call serves all three needs, because each call to the generator is compiled anew.
    sizes = np.cumsum([num_sets * count * width, copies, rows * sign_words])
    normals, uniforms, words = jnp.split(
        jax.random.bits(key, (int(sizes[-1]),), jnp.uint32), sizes[:-1]
    )
    # Golden-ratio steps leave each row's number uniform, and spread the rows' numbers evenly.
    uniforms = uniforms[None] + jnp.arange(rows, dtype=jnp.uint32)[:, None] * np.uint32(0x9E3779B9)
    normals, uniforms = (((bits >> 9).astype(dtype) + 0.5) / 2**23 for bits in (normals, uniforms))
    # XLA would evaluate erf_inv again for every row that shares a set, but it stores a quotient.
    halves = jnp.where(normals < 0.5, -(0.5**0.5), 0.5**0.5).astype(dtype)
    sets = (jax.lax.erf_inv(jnp.abs(2 * normals - 1)) / halves).reshape(num_sets, count, width)
    flips = words.reshape(rows, sign_words, 1) >> jnp.arange(32, dtype=jnp.uint32)[None, None]
    signs = 1 / (1 - 2 * (flips & 1).reshape(rows, 32 * sign_words)[:, :width].astype(dtype))
    return Draws(sets, signs if sign_words else None), uniforms


@functools.partial(jax.jit, static_argnames="rows")
def _expand(draws: Draws, rows: int) -> Array:
    sets, count, width = draws.sets.shape
    if draws.signs is None:
        noise = jnp.broadcast_to(draws.sets, (rows, count, width))
    else:
        noise = jnp.tile(draws.sets, (-(-rows // sets), 1, 1))[:rows] * draws.signs[:, None]
    if draws.direction is None or draws.steps is None:
        return noise
    along = jnp.einsum("rcw,rw->rc", noise, draws.direction, precision="highest")
    return noise + (draws.steps - along)[..., None] * draws.direction[:, None]


@jax.jit
def _perturb(kernel: Kernel, batch: Batch, noise: Array) -> PyTree:
    return jax.vmap(jax.vmap(kernel.perturb, (None, 0)))(batch.x, batch.unflatten(noise))


def repeat(step: Callable[[Array, PyTree], PyTree], count: int, state: PyTree) -> PyTree:
    """`lax.fori_loop`, except that an eager call does not compile its new closure every time."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(state)):
        return jax.lax.stop_gradient(jax.lax.fori_loop(0, count, step, state))
    for index in range(count):
        state = jax.lax.stop_gradient(step(jnp.asarray(index), state))
    return state


@jax.jit
def borrow_direction(direction: Array, evidence: Array) -> Array:
    """A row whose loss looks flat all around is most likely to change where another's does."""
    is_lost = (evidence == 0) & (evidence.max() > 0)
    return jnp.where(is_lost[:, None], direction[evidence.argmax()][None], direction)


def rows_per_chunk(count: int, width: int, chunk_size: int | None) -> int:
    # A model's hidden layers are rarely narrower than 64, whatever its input.
    return max(1, (chunk_size or _NUMBERS_PER_CHUNK // max(width, 64)) // count)


def map_rows(function: Callable[[Array], PyTree], rows: int, most: int) -> PyTree:
    """Applies `function` to chunks of row numbers; the backward pass recomputes each chunk."""
    chunks = -(-rows // most)
    size = -(-rows // chunks)
    index = jnp.minimum(jnp.arange(chunks * size), rows - 1).reshape(chunks, size)
    results = jax.lax.map(jax.checkpoint(function, prevent_cse=False), index)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:rows], results)


@dataclasses.dataclass(frozen=True)
class Landscape:
    """A loss, the rows it is taken on, and the kernel that moves them."""

    loss_fn: LossFn
    batch: Batch
    kernel: Kernel
    chunk_size: int | None = None

    is_noise_shared = False

    def draw(self, key: Array, count: int, copies: int = 1, extra: int = 0) -> tuple[Draws, Array]:
        """Noise for extra + copies·count samples of each row, and uniforms [rows, copies]."""
        shape = self.batch.size, count, self.batch.width
        return _draw(key, shape, copies, extra, self.batch.dtype, self.is_noise_shared)

    def along(self, direction: Array, steps: Array) -> Draws:
        """Noise that is exactly steps [rows, count] times direction [rows, width]."""
        zeros = jnp.zeros((1, steps.shape[1], self.batch.width), self.batch.dtype)
        return Draws(zeros, None, direction, steps)

    def random_direction(self, key: Array) -> Array:
        shape = self.batch.size, self.batch.width
        return length_and_direction(jax.random.normal(key, shape, self.batch.dtype))[1]

    def points(self, draws: Draws) -> PyTree:
        """The perturbed rows, [rows, count, ...]."""
        return _perturb(self.kernel, self.batch, _expand(draws, self.batch.size))

    def losses(self, draws: Draws) -> Array:
        """[rows, count]."""
        return self._in_chunks(self._losses, draws)

    def slopes(self, draws: Draws, mix: Array) -> Array:
        """[rows, width]: the gradients with respect to the noise, combined by `mix` [count]."""

        def slopes(batch: Batch, draws: Draws) -> Array:
            def total(offset: Array) -> Array:
                return jnp.sum(mix[None] * self._losses(batch, draws, offset))

            return jax.grad(total)(jnp.zeros((batch.size, batch.width), batch.dtype))

        return jax.lax.stop_gradient(self._in_chunks(slopes, draws))

    def _inputs(self, batch: Batch, draws: Draws, offset: Array | None) -> PyTree:
        noise = _expand(draws, batch.size)
        if offset is not None:  # stacked, since XLA sums over a short middle axis slowly
            noise += jnp.stack([offset] * noise.shape[1], 1)
        return _perturb(self.kernel, batch, noise)

    def _input_width(self) -> int:
        return self.batch.width

    def _losses(self, batch: Batch, draws: Draws, offset: Array | None = None) -> Array:
        return batch.losses(self.loss_fn, self._inputs(batch, draws, offset))

    def _in_chunks(self, function: Callable[[Batch, Draws], Array], draws: Draws) -> Array:
        most = rows_per_chunk(draws.sets.shape[1], self._input_width(), self.chunk_size)
        if self.batch.size <= most:
            return function(self.batch, draws)
        return map_rows(
            lambda index: function(take_rows(self.batch, index), draws.rows(index)),
            self.batch.size,
            most,
        )


@dataclasses.dataclass(frozen=True)
class LinearLandscape(Landscape):
    """For a loss of x @ matrix. As (x + u) @ B = x @ B + u @ B, shared noise is mapped once."""

    kernel: Gaussian
    matrix: Array = dataclasses.field(kw_only=True)

    is_noise_shared = True

    def _input_width(self) -> int:
        return self.matrix.size // len(self.matrix)

    def _inputs(self, batch: Batch, draws: Draws, offset: Array | None) -> Array:
        return _map_then_perturb(self.kernel, self.matrix, batch, draws, offset)


@jax.jit
def _map_then_perturb(
    kernel: Gaussian, matrix: Array, batch: Batch, draws: Draws, offset: Array | None
) -> Array:
    def mapped(flat: Array) -> Array:
        return jnp.tensordot(flat, matrix, 1)

    def moved(noise: Array) -> Array:
        return kernel.displacement(take_rows(batch.x, 0), noise)

    x = batch.flat() if offset is None else batch.flat() + moved(offset)
    outputs = mapped(x)[:, None] + mapped(moved(draws.sets))
    if draws.direction is None or draws.steps is None:
        return outputs
    along = jnp.matmul(draws.direction, draws.sets[0].T, precision="highest")
    lines = mapped(moved(draws.direction))
    return outputs + jnp.einsum("rc,r...->rc...", draws.steps - along, lines)


def make_landscape(
    loss_fn: LossFn, batch: Batch, kernel: Kernel, linear: ArrayLike | None, chunk_size: int | None
) -> Landscape:
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be a dro.Kernel such as dro.Gaussian(0.1), got {kernel!r}.")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, got {chunk_size}.")
    kernel.check(batch.x)
    if linear is None:
        return Landscape(loss_fn, batch, kernel, chunk_size)
    if not isinstance(kernel, Gaussian) or kernel.is_truncated:
        raise ValueError("linear needs a Gaussian kernel without a box; leave it out for others.")
    matrix = as_floats(linear).astype(batch.dtype)
    if matrix.shape[:1] != (batch.width,):
        raise ValueError(f"linear must have {batch.width} rows, one per feature: {matrix.shape}.")
    return LinearLandscape(loss_fn, batch, kernel, chunk_size, matrix=matrix)
