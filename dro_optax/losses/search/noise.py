"""Standard normal noise for every sample of every row, stored in factors."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dro_optax._common.meshes import count_devices, replicated
from dro_optax.losses.batch.rows import Rows

# Random numbers cost more than a small model does, so past this many, rows share them.
_ALWAYS_FRESH_NUMBERS = 2**13
_MOST_FRESH_NUMBERS = 2**22
_ROWS_PER_SET = 32
_LEAST_SETS = 8  # signs do not change a square, so rows of one set err alike in a bowl
# The fractional parts of the golden ratio and of √2, in 32 bits.
_IRRATIONAL_STRIDES = np.array([0x9E3779B9, 0x6A09E667], np.uint32)


class Draws(NamedTuple):
    """Noise [rows, count, width], in factors so that it never has to fit in memory.

    Row i starts from set i mod sets, with its own signs: standard normal still, and uncorrelated
    with the other rows. That is multiplied by `scales`, and moved by `steps` along `direction`.
    """

    sets: Array | None  # [sets, count, width]; None is no noise
    signs: Array | None = None  # [rows, width]
    direction: Array | None = None  # [rows, width], of unit length
    steps: Array | None = None  # [rows, count]
    scales: Array | None = None  # [rows, count] or [rows, 1]

    @property
    def per_row(self) -> int:
        counted = self.steps if self.sets is None else self.sets
        assert counted is not None
        return counted.shape[1]

    def columns(self, start: Array | int, count: int) -> "Draws":
        """Some of each row's plain draws."""
        assert self.sets is not None
        return Draws(jax.lax.dynamic_slice_in_dim(self.sets, start, count, 1), self.signs)


def along(direction: Array, steps: Array) -> Draws:
    """Noise that is exactly steps [rows, count] times direction [rows, width]."""
    return Draws(None, None, direction, steps)


def sets_of(sets: Array | None, numbers: Array) -> Array | None:
    """The sets of the rows with these numbers, one each unless all share one."""
    return sets if sets is None or len(sets) == 1 else sets[numbers % len(sets)]


def take_columns(draws: Draws, columns: Array) -> Draws:
    """Each row's own choice [rows, count] among its draws."""
    assert draws.sets is not None
    owners = jnp.arange(len(columns), dtype=columns.dtype)[:, None] % len(draws.sets)
    steps, scales = jax.tree.map(
        lambda factors: jnp.take_along_axis(factors, columns, 1, mode="clip"),
        (draws.steps, draws.scales),
    )
    return draws._replace(sets=draws.sets[owners, columns], steps=steps, scales=scales)


def _spread(sets: Array, rows: int, like: Array) -> Array:
    """[rows, ...], or [1, ...] if all rows share one set."""
    if len(sets) in (1, rows):
        return sets
    if count_devices(like) > 1:  # a gather is split over devices at any size, but it is slower
        return sets[jnp.arange(rows) % len(sets)]
    return jnp.tile(sets, (-(-rows // len(sets)),) + (1,) * (sets.ndim - 1))[:rows]


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))
def draw(
    key: Array, rows: Rows, count: int, width: int, extra: int, num_uniforms: int, is_shared: bool
) -> tuple[Draws, Array]:
    """Noise for extra + count samples of each row, and uniforms [rows, num_uniforms].

    A row's draws depend on its place in the whole batch, and not on how that is split.
    """
    total, size, dtype = rows.total_count, len(rows.weights), rows.weights.dtype
    wanted = max(total // _ROWS_PER_SET, _LEAST_SETS, _ALWAYS_FRESH_NUMBERS // (count * width))
    affordable = min(wanted, _MOST_FRESH_NUMBERS // (count * width))
    num_sets = 1 if is_shared else min(total, max(1, affordable))
    sign_words = 0 if is_shared or num_sets == total else -(-width // 32)
    count += extra

    # One call serves all three needs, because each call to the generator is compiled anew.
    sizes = np.cumsum([num_sets * count * width, num_uniforms, total * sign_words])
    bits = replicated(jax.random.bits(key, (int(sizes[-1]),), jnp.uint32), rows)
    normals, uniforms, words = jnp.split(bits, sizes[:-1])
    normals, places = normals.reshape(num_sets, count, width), rows.places()
    if size < total:
        normals = normals[places[:num_sets] % num_sets]
    # Irrational steps leave each row's numbers uniform, and spread the rows' numbers evenly.
    strides = places.astype(jnp.uint32)[:, None] * np.resize(_IRRATIONAL_STRIDES, (1, num_uniforms))
    uniforms = uniforms[None] + strides
    normals, uniforms = (((each >> 9).astype(dtype) + 0.5) / 2**23 for each in (normals, uniforms))
    # XLA would evaluate erf_inv again for every row that shares a set, but it stores a quotient.
    halves = jnp.where(normals < 0.5, -(0.5**0.5), 0.5**0.5).astype(dtype)
    sets = replicated(jax.lax.erf_inv(jnp.abs(2 * normals - 1)) / halves, rows)
    if not sign_words:
        return Draws(sets), uniforms
    words = rows.own(words.reshape(total, sign_words, 1))
    flips = (words >> jnp.arange(32, dtype=jnp.uint32)[None, None]) & 1
    return Draws(sets, 1 / (1 - 2 * flips.reshape(size, -1)[:, :width].astype(dtype))), uniforms


def substream(key: Array, stream: int, step: Array | int = 0) -> Array:
    """A key for each `stream`, and `step` below 2²⁰. Unlike `fold_in`, it compiles no generator.

    JAX's generators are ciphers, so keys need only differ.
    """
    words = jax.random.key_data(key)
    change = (jnp.uint32(stream << 20) + jnp.uint32(step)) * _IRRATIONAL_STRIDES[0]
    words += change * np.eye(len(words), dtype=np.uint32)[0]
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))


def normal_quantile(levels: Array) -> Array:
    return 2**0.5 * jax.lax.erf_inv(jnp.clip(2 * levels - 1, 1e-7 - 1, 1 - 1e-7))


def row_keys(key: Array, rows: Rows) -> Array:
    """A key for each row, by its place in the whole batch."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, rows.places())


@functools.partial(jax.jit, static_argnames="width")
def random_directions(key: Array, rows: Rows, width: int) -> Array:
    """[rows, width], of unit length."""
    normal = functools.partial(jax.random.normal, shape=(width,), dtype=rows.weights.dtype)
    vectors = jax.vmap(normal)(row_keys(key, rows))
    return vectors / jnp.linalg.norm(vectors, axis=-1, keepdims=True)


def components(plain: Draws, direction: Array) -> tuple[Array, Array]:
    """Each plain draw's component along `direction`, and its squared length across it."""
    sets, rows = plain.sets, len(direction)
    assert sets is not None
    signed = direction if plain.signs is None else direction * plain.signs
    if len(sets) == 1:
        lengthwise = jnp.matmul(signed, sets[0].T, precision="highest")
    elif count_devices(direction) > 1:
        lengthwise = jnp.sum(_spread(sets, rows, direction) * signed[:, None], -1)
    else:
        groups = jnp.pad(signed, ((0, -rows % len(sets)), (0, 0))).reshape(-1, *sets.shape[::2])
        lengthwise = jnp.einsum("gsw,scw->gsc", groups, sets, precision="highest")
        lengthwise = lengthwise.reshape(-1, plain.per_row)[:rows]
    squares = _spread(jnp.sum(sets**2, -1), rows, direction)
    return lengthwise, jnp.maximum(squares - lengthwise**2, 0)


def expand(draws: Draws, like: Array) -> Array:
    """The noise itself, for as many rows as `like` has."""
    rows, terms = len(like), []
    if draws.sets is not None:
        noise = _spread(draws.sets, rows, like)
        noise = noise if draws.signs is None else noise * draws.signs[:, None]
        terms.append(noise if draws.scales is None else noise * draws.scales[..., None])
    if draws.direction is not None and draws.steps is not None:
        terms.append(draws.steps[..., None] * draws.direction[:, None])
    noise = functools.reduce(jnp.add, terms)
    return jnp.broadcast_to(noise, (rows, *noise.shape[1:]))
