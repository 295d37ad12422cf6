"""Layers that are part of the tree, as in Equinox and Haliax, and so are known by their type."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.tree_util import KeyPath

from dro_optax.steps.layout.paths import path_name
from dro_optax.steps.layout.view import MatrixAxes

_LINEAR = {"Linear", "MoELinear", "Conv", "ConvTranspose", "GRUCell", "LSTMCell"}
_OTHER = {"Embedding", "PReLU", "StateIndex", "WeightNorm", "SpectralNorm"}
_NORMS = {"BatchNorm", "GroupNorm", "LayerNorm", "RMSNorm", "RmsNorm"}


def axes_by_type(tree: Any, prefix: KeyPath = ()) -> Iterator[tuple[str, MatrixAxes | None]]:
    """The path and the axes, counted from the end, of each leaf that such a layer owns."""
    kinds = _kinds(tree)
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is not tree and bool(_kinds(x)))
    for path, node in nodes:
        if _kinds(node):
            yield from axes_by_type(node, prefix + path)
        elif kinds and not (kinds & _LINEAR and path_name(path).startswith("weight")):
            # What a wrapper holds in `layer` may be the user's own.
            if path_name(path[:1]) != "layer":
                yield path_name(prefix + path), None
        elif kinds:
            yield path_name(prefix + path), _weight_axes(tree)


def _kinds(node: Any) -> set[str]:
    bases = (x for x in type(node).__mro__ if x.__module__.startswith(("equinox.nn", "haliax.nn")))
    return {base.__name__ for base in bases} & (_LINEAR | _OTHER | _NORMS)


def _weight_axes(layer: Any) -> MatrixAxes:
    if not hasattr(layer, "Out"):
        inside = 2 + getattr(layer, "num_spatial_dims", 0)
        return MatrixAxes(tuple(range(1 - inside, 0)), -inside)
    names = _axis_names(layer.weight.axes)
    inputs = _axis_names(layer.In) + _axis_names(getattr(layer, "Spatial", ()))
    groups = inputs, _axis_names(layer.Out)
    reduction, output = ([names.index(name) - len(names) for name in group] for group in groups)
    return MatrixAxes(reduction, output)


def _axis_names(axes: Any) -> list[str]:
    """Haliax takes an axis or its name, alone or in a collection."""
    axes = [axes] if isinstance(axes, str) or hasattr(axes, "name") else axes
    return [getattr(axis, "name", axis) for axis in axes]
