"""Lets the losses run on Explicit meshes."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, cast

import jax
from jax import Array
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from dro_optax._common.arrays import Function, PyTree
from dro_optax._common.meshes import mesh_in_force, mesh_of


def as_auto(array: Array) -> tuple[Array, Callable[[Array], Array]]:
    """Inside `on_any_mesh`: an Explicit array made Auto, and the way back. Others stay as is."""
    mesh = mesh_of(array)
    if mesh is None or not mesh.explicit_axes:
        return array, lambda same: same
    sharding = jax.typeof(array).sharding

    def restore(auto: Array) -> Array:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.reshard(auto, sharding)

    return _move(array, jax.sharding.get_abstract_mesh()), restore


def _move(tree: PyTree, mesh: AbstractMesh, row_axes: Any = None) -> PyTree:
    """Retypes arrays for `mesh`, with their rows split over `row_axes` where they divide."""
    names = (row_axes,) if isinstance(row_axes, str) else row_axes or ()
    parts = math.prod(mesh.shape[name] for name in names)

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, Array):
            return leaf
        spec = [row_axes] if leaf.ndim and len(leaf) % parts == 0 else []
        return jax.sharding.reshard(leaf, NamedSharding(mesh, PartitionSpec(*spec)))

    return jax.tree.map(move, tree)


def on_any_mesh(batch_argument: str, split_results: bool = True) -> Callable[[Function], Function]:
    """Runs a loss with Explicit axes made Auto, so that it is free to reshape and index.

    The user's functions close over explicitly sharded parameters, so they run with the axes
    Explicit again. Their inputs have their rows split like `batch_argument`, and so have our
    results if `split_results`.
    """

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=callable)
            explicit = mesh_in_force(leaves)
            if not explicit.explicit_axes:
                return function(*args, **kwargs)
            auto = explicit.update_axis_types(dict.fromkeys(explicit.explicit_axes, AxisType.Auto))
            batch = inspect.signature(function).bind(*args, **kwargs).arguments[batch_argument]
            specs = (jax.typeof(a).sharding.spec for a in jax.tree.leaves(batch) if mesh_of(a))
            row_axes = next((spec[0] for spec in specs if len(spec) and spec[0]), None)

            def call_back(users_function: Callable[..., Any], *inputs: Any) -> Any:
                with jax.sharding.use_abstract_mesh(explicit):
                    outputs = users_function(*_move(inputs, explicit, row_axes))
                return _move(outputs, auto)

            def run(arrays: dict[int, Array]) -> Any:
                with jax.sharding.use_abstract_mesh(auto):
                    arrays = _move(arrays, auto)
                    args, kwargs = jax.tree.unflatten(
                        structure,
                        (
                            functools.partial(call_back, leaf)
                            if callable(leaf)
                            else arrays.get(i, leaf)
                            for i, leaf in enumerate(leaves)
                        ),
                    )
                    results = function(*args, **kwargs)
                with jax.sharding.use_abstract_mesh(explicit):
                    return _move(results, explicit, row_axes if split_results else None)

            # Only `jit` can tell which devices are meant where no mesh has been set.
            return jax.jit(run)({i: leaf for i, leaf in enumerate(leaves) if mesh_of(leaf)})

        return cast(Function, wrapper)

    return decorate
