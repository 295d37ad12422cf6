"""Finds the mesh that arrays are on, and how many devices share them."""

import math

import jax
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from dro_optax._common.arrays import PyTree


def mesh_of(tree: PyTree) -> AbstractMesh | None:
    """The mesh of the first array that has one, be it of one device or inside `shard_map`."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Array))
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((mesh for mesh in meshes if not mesh.empty), None)


def mesh_in_force(tree: PyTree) -> AbstractMesh:
    """The mesh of the context, or else that of the arrays. It may be empty."""
    context = jax.sharding.get_abstract_mesh()
    return (mesh_of(tree) or context) if context.empty else context


def count_devices(tree: PyTree) -> int:
    """How many devices the compiler may spread these arrays over."""
    mesh = mesh_in_force(tree)
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def is_in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def replicated(array: Array, like: PyTree) -> Array:
    """Has every device compute all of `array`, which is cheaper than sending it around."""
    if count_devices(like) == 1:
        return array
    whole = NamedSharding(mesh_in_force(like), PartitionSpec())
    return jax.lax.with_sharding_constraint(array, whole)
