"""Work on sharded matrices: each is factored once, whole, on one device."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from dro_optax._common.meshes import mesh_of


def shared_mesh(arrays: Any) -> AbstractMesh | None:
    """The mesh of these arrays, unless they are on one device or already inside `shard_map`."""
    mesh = mesh_of(arrays)
    return mesh if mesh and mesh.size > 1 and not mesh.manual_axes else None


def shard_over_matrices(function: Callable[..., Any], mesh: AbstractMesh, *stacks: Any) -> Any:
    """`function(*stacks)`, with the leading axis dealt out to all the devices."""
    length = len(jax.tree.leaves(stacks)[0])

    # From this layout one all-to-all deals the matrices. From others, XLA would gather them all.
    def in_strips(x: jax.Array) -> jax.Array:
        spec: list[Any] = [None] * x.ndim
        if x.ndim > 2 and max(x.shape[-2:]) >= mesh.size:
            spec[-2 if x.shape[-2] >= mesh.size else -1] = mesh.axis_names
        return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, PartitionSpec(*spec)))

    def pad(x: jax.Array) -> jax.Array:
        widths = [(0, -length % mesh.size)] + [(0, 0)] * (x.ndim - 1)
        return in_strips(jnp.pad(in_strips(x), widths))

    spec = PartitionSpec(mesh.axis_names)
    dealt = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    results = dealt(*jax.tree.map(pad, stacks))
    return jax.tree.map(lambda x: in_strips(in_strips(x)[:length]), results)


def keeping_sharding(function: Callable[..., Any], like: Any, *arguments: Any) -> Any:
    """`function(*arguments)`, free to reshape and contract, with results sharded as `like` is."""
    mesh = mesh_of(like)
    if mesh is None:
        return function(*arguments)
    if mesh.explicit_axes:
        shardings = jax.tree.map(
            lambda x: jax.NamedSharding(mesh, jax.typeof(x).sharding.spec), like
        )
        return jax.sharding.auto_axes(function, out_sharding=shardings)(*arguments)
    if not shared_mesh(like):
        return function(*arguments)

    # Auto axes hide their sharding, so XLA must infer it: from `old` alone, once `new` has none.
    # The barrier keeps this selection, which changes nothing, until XLA has done so.
    never = lax.optimization_barrier(jnp.bool(False))

    def follow(old: jax.Array, new: jax.Array) -> jax.Array:
        whole = lax.with_sharding_constraint(new, jax.NamedSharding(mesh, PartitionSpec()))
        return jnp.where(never & jnp.isnan(old), jnp.nan, whole)

    return jax.tree.map(follow, like, function(*arguments))


def refuse_slices(gradients: Any) -> None:
    """Raises if, inside `shard_map`, each device holds different gradients."""
    for kind in map(jax.typeof, jax.tree.leaves(gradients)):
        if kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma:
            raise ValueError(
                "Inside shard_map these gradients differ between devices, so each may be only a "
                "slice of its matrix. Update outside shard_map, or after lax.pmean on whole arrays."
            )
