"""What the names and shapes of Flax and Equinox parameters say about their axes."""

import re
from collections.abc import Mapping
from typing import Any

import jax

from dro_optax.steps.layout.paths import path_name
from dro_optax.steps.layout.view import MatrixAxes, Shape

Readings = dict[str, MatrixAxes | None]
"""What a leaf could be, with its axes in each case. More than one means that it is ambiguous."""

_NO_MATRIX: Readings = {"not a hidden matrix": None}

# These match a name in snake case, less any number at its end.
_VECTOR = re.compile(r"(.*_)?(bias|scale)")
_NORM_LAYER = re.compile(r".*norm|(.*_)?ln(_f)?")
_EMBEDDING = re.compile(r".*embed.*|(.*_)?(emb|wte|wpe|cls|token|pos|positions?|pos.*_encoding)")
_HEAD = re.compile(r"(.*_)?(head|classifier|logits|readout)|logits_.*|output_layer")
_QUERY_KEY_VALUE = ("query", "key", "value")


def read_axes(path: str, shapes: Mapping[str, Shape], convention: str, layer: Any) -> Readings:
    """`shapes` holds every leaf by path; `layer` is the Equinox layer that owns it, if any."""
    *_, module, name = map(_snake_case, f"/{path}".split("/"))
    rank = len(shapes[path])
    if (
        rank < 2
        or _VECTOR.fullmatch(name)
        or (name == "weight" and _NORM_LAYER.fullmatch(module))
        or any(_EMBEDDING.fullmatch(word) or _HEAD.fullmatch(word) for word in (module, name))
    ):
        return _NO_MATRIX
    if layer is not None:
        return _equinox_layer(layer, name, rank)
    if convention == "equinox":
        return _output_first(name, rank)
    if name == "kernel" and rank > 2:
        return _flax_kernel(path, module, shapes)
    return {"dense": MatrixAxes(-2, -1)}


def equinox_layers(params: Any) -> dict[str, Any]:
    """Equinox's own layers by path. Their types tell an embedding from a linear map."""

    def is_layer(node: Any) -> bool:
        from_equinox = any(base.__module__.startswith("equinox.nn") for base in type(node).__mro__)
        return from_equinox and any(name.startswith("weight") for name in vars(node))

    nodes = jax.tree.leaves_with_path(params, is_leaf=is_layer)
    return {path_name(path): node for path, node in nodes if is_layer(node)}


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().rstrip("_0123456789")


def _flax_kernel(path: str, module: str, shapes: Mapping[str, Shape]) -> Readings:
    shape = shapes[path]
    rank = len(shape)
    if _is_attention(path, module, shapes):
        axes = MatrixAxes((-3, -2), -1) if module == "out" else MatrixAxes(-3, (-2, -1))
        return {"attention": axes}
    # Each reading comes with the shape of its bias: the stack's axes, then the output's.
    options = {
        "a stack of dense layers": (MatrixAxes(-2, -1), shape[:-2] + shape[-1:]),
        "a convolution": (MatrixAxes(tuple(range(rank - 1)), -1), shape[-1:]),
    }
    if rank > 3:
        stacked = MatrixAxes(tuple(range(1, rank - 1)), -1)
        options["a stack of convolutions"] = stacked, (shape[0], shape[-1])
    else:
        options["a projection to heads"] = MatrixAxes(0, (1, 2)), shape[1:]
    bias = shapes.get(path.removesuffix("kernel") + "bias")
    if rank == 4 and len(bias or ()) <= 1:
        bias = shape[-1:]
    fitting = [meaning for meaning, (_, expected) in options.items() if expected == bias]
    return {meaning: options[meaning][0] for meaning in fitting or options}


def _is_attention(path: str, module: str, shapes: Mapping[str, Shape]) -> bool:
    """The name decides, unless the shapes around it show a convolution or a stack by that name."""
    if module not in (*_QUERY_KEY_VALUE, "out"):
        return False
    shape, owner = shapes[path], "".join(f"{part}/" for part in path.split("/")[:-2])
    query, out = (shapes.get(f"{owner}{name}/kernel") for name in ("query", "out"))
    bias = shapes.get(path.removesuffix("kernel") + "bias")
    if bias not in (None, shape[:-3] + (shape[-1:] if module == "out" else shape[-2:])):
        return False
    if query is not None and out is not None:
        return query[-2] == out[-3] if len(out) > 2 else False
    return len(shape) != 4 or shape[0] != shape[1]


def _equinox_layer(layer: Any, name: str, rank: int) -> Readings:
    if not name.startswith("weight") or type(layer).__name__.endswith(("Embedding", "Norm")):
        return _NO_MATRIX
    inside = 2 + getattr(layer, "num_spatial_dims", 0)
    return {"a layer": MatrixAxes(tuple(range(1 - inside, 0)), -inside)}


def _output_first(name: str, rank: int) -> Readings:
    dense = MatrixAxes(-1, -2)
    if name != "weight" or rank == 2:
        return {"dense": dense}
    readings: Readings = {"a convolution": MatrixAxes(tuple(range(1, rank)), 0)}
    return readings if rank == 4 else readings | {"a stack of linear layers": dense}
