"""Compiles the user's functions for solvers on the host, which know only flat vectors."""

import contextlib
import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from dro_optax._common.arrays import PyTree

# Most problems spend longer compiling than running, and these run no slower at the lower levels.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})
jit_for_one_use = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@contextlib.contextmanager
def _enable_x64_globally(is_enabled: bool) -> Iterator[None]:
    before = jax.config.read("jax_enable_x64")
    jax.config.update("jax_enable_x64", is_enabled)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)


_enable_x64 = getattr(jax, "enable_x64", _enable_x64_globally)  # public from jax 0.8


@contextlib.contextmanager
def arithmetic(dtype: DTypeLike) -> Iterator[None]:
    """Makes `dtype` JAX's default, with products that no accelerator rounds any further."""
    with _enable_x64(dtype == np.float64), jax.default_matmul_precision("highest"):
        yield


def cast_floats(tree: PyTree, dtype: DTypeLike) -> PyTree:
    def cast(leaf: Any) -> Any:
        is_float = jnp.issubdtype(np.asarray(leaf).dtype, jnp.floating)
        return np.asarray(leaf, dtype) if is_float else leaf

    return jax.tree.map(cast, tree)


def flatten(tree: PyTree) -> np.ndarray:
    return np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])


def ravel(tree: PyTree) -> jax.Array:
    """`flatten`, under `jit`."""
    return jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(tree)])


class TreeShape(NamedTuple):
    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tree: PyTree) -> "TreeShape":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(np.shape(leaf) for leaf in leaves))

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    def unflatten(self, vector: Any) -> PyTree:
        ends = np.cumsum(self.sizes)
        leaves = [
            vector[end - size : end].reshape(shape)
            for end, size, shape in zip(ends, self.sizes, self.shapes, strict=True)
        ]
        return jax.tree.unflatten(self.structure, leaves)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class UserFunction:
    """A function of the parameters. Equal ones share their compiled programs."""

    function: Any = dataclasses.field(hash=False)
    shape: TreeShape
    fingerprint: bytes = b""

    def __call__(self, position: jax.Array) -> jax.Array:
        return ravel(self.function(self.shape.unflatten(position)))


def fingerprint(function: Callable[..., PyTree], *arguments: PyTree) -> tuple[bytes, PyTree]:
    """A digest that changes with what a function closes over, and the shapes of its results.

    It is part of each compilation's key, so that a changed global never meets a stale program.
    """
    try:
        program = jax.jit(lambda *inputs: function(*inputs)).lower(*arguments)
    except jax.errors.JAXTypeError as error:
        error.add_note(
            "solve traces your functions: write them with jax.numpy and jnp.where, and call "
            ".to_numpy() on any frame or Series that they close over."
        )
        raise
    return hashlib.sha256(program.as_text().encode()).digest(), program.out_info


@functools.partial(jit, static_argnums=(0, 1))
def _call(function: Callable[..., Any], structure: Any, leaves: Any, *vectors: Any) -> PyTree:
    return function(*jax.tree.unflatten(structure, leaves), *vectors)


def bind(
    function: Callable[..., Any], *fixed: PyTree, sharding: jax.NamedSharding | None = None
) -> Callable[..., list[np.ndarray]]:
    """Compiles `function(*fixed, *vectors)`, for many quick calls with new vectors."""
    leaves, structure = jax.tree.flatten(fixed)
    dtype = jax.dtypes.canonicalize_dtype(float)

    def call(*vectors: np.ndarray) -> list[np.ndarray]:
        inputs = [np.asarray(vector, dtype) for vector in vectors]
        inputs = jax.device_put(inputs, sharding) if sharding else inputs
        results = _call(function, structure, leaves, *inputs)
        return [np.asarray(result, np.float64) for result in results]

    return call
