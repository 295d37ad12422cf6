"""Which axes of which parameters form a matrix."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

import numpy as np

from dro_optax.steps.layout.conventions import Readings, equinox_layers, read_axes
from dro_optax.steps.layout.paths import flatten_by_path, parameter_shape
from dro_optax.steps.layout.view import MatrixAxes, View


@dataclass(frozen=True)
class Layout:
    """Finds the hidden matrices of a model from the paths and shapes of its parameters.

    Dense, convolution and attention kernels are matrices. Embeddings, output heads, biases and
    scales are not: `drosd` gives them to AdamW, and the `scale_by_*` rules take each as one
    column. Any other array is a stack of the matrices in its last two axes.

    Args:
        rules: Overrides, from a glob to `MatrixAxes`, or to None for "not a matrix". A glob
            matches the end of a path such as "blocks/0/mlp/kernel". The first match wins.
        convention: "flax" for `(in, out)` weights, or "equinox" for `(out, in)`. Equinox's own
            layers are recognised under either.

    Examples:
        >>> params = {"embed": np.zeros((50, 8)), "conv": {"kernel": np.zeros((3, 8, 16))}}
        >>> print(Layout({"conv/kernel": MatrixAxes((0, 1), 2)}).describe(params))
        path         shape       matrix   optimizer
        conv/kernel  (3, 8, 16)  24 × 16  drosd
        embed        (50, 8)     -        adamw
    """

    rules: Mapping[str, MatrixAxes | None] = field(default_factory=dict, hash=False)
    convention: Literal["flax", "equinox"] = "flax"

    def __post_init__(self) -> None:
        if self.convention not in ("flax", "equinox"):
            raise ValueError(f"convention must be 'flax' or 'equinox', got {self.convention!r}.")
        for glob, axes in self.rules.items():
            if not isinstance(axes, MatrixAxes | None):
                raise TypeError(f"rules[{glob!r}] must be a MatrixAxes or None, got {axes!r}.")

    def views(self, params: Any) -> tuple[View, ...]:
        """One view per leaf, in order. Raises if a kernel could be read in more than one way."""
        paths, leaves, _ = flatten_by_path(params)
        shapes = dict(zip(paths, map(parameter_shape, paths, leaves), strict=True))
        layers = equinox_layers(params)
        views, questions = [], []
        for path, leaf in zip(paths, leaves, strict=True):
            readings: Readings = {
                glob: axes for glob, axes in self.rules.items() if _matches(glob, path)
            }
            if not readings:
                layer = layers.get(path.rpartition("/")[0])
                readings = read_axes(path, shapes, self.convention, layer)
                if len(readings) > 1:
                    questions.append(_question(path, shapes[path], readings))
            views.append(View.of(path, np.shape(leaf), next(iter(readings.values()))))
        if questions:
            raise ValueError(
                "The layout of these parameters is ambiguous. For each, add the rule that fits to "
                "layout=Layout(rules={...}); a * in a rule matches many paths.\n"
                + "\n".join(questions)
            )
        return tuple(views)

    def describe(self, params: Any) -> str:
        """A table of each parameter's path, shape, matrix (in × out) and optimizer in `drosd`."""
        paths = flatten_by_path(params)[0]
        rows = [("path", "shape", "matrix", "optimizer")]
        for path, view in zip(paths, self.views(params), strict=True):
            matrix = " × ".join(map(str, (*view.stack, view.fan_in, view.fan_out)))
            role = (matrix, "drosd") if view.is_matrix else ("-", "adamw")
            rows.append((path, str(view.shape), *role))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        unused = [glob for glob in self.rules if not any(_matches(glob, path) for path in paths)]
        return "\n".join(lines + [f"The rule {glob!r} matches nothing." for glob in unused])


def check_layout(layout: Any) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, got {layout!r}.")


def label_tree(params: Any, views: tuple[View, ...]) -> Any:
    labels = ["matrix" if view.is_matrix else "adam" for view in views]
    return flatten_by_path(params)[2].unflatten(labels)


def _matches(glob: str, path: str) -> bool:
    return fnmatchcase(path, glob) or fnmatchcase(path, f"*/{glob}")


def _question(path: str, shape: tuple[int, ...], readings: Readings) -> str:
    options = (f'\n    "{path}": {axes},  # {meaning}' for meaning, axes in readings.items())
    return f"  {path}, of shape {shape}:" + "".join(options)
