"""Which axes of which parameters form a matrix."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np

from dro_optax.steps.layout.layers import axes_by_type
from dro_optax.steps.layout.overrides import match_rules
from dro_optax.steps.layout.paths import Outline, flatten_by_path, outline
from dro_optax.steps.layout.questions import explain
from dro_optax.steps.layout.reading import Reader
from dro_optax.steps.layout.tree import Tree
from dro_optax.steps.layout.view import MatrixAxes, View

Convention = Literal["flax", "equinox", "torch"]
AxesByName = tuple[tuple[str, MatrixAxes | None], ...]


@dataclass(frozen=True)
class Layout:
    """Finds the hidden matrices of a model from the paths and shapes of its parameters.

    Dense, convolution and attention kernels are matrices. Embeddings, output heads, biases and
    scales are not: `drosd` gives them to AdamW, and the `scale_by_*` rules take each as one
    column. Any other array is a stack of the matrices in its last two axes. A parameter that
    could be read in two ways raises an error, which prints the option that settles it.

    Args:
        rules: Overrides, from a glob to `MatrixAxes`, or to None for "not a matrix". A glob
            matches the end of a path such as "blocks/0/mlp/kernel", or else a whole layer. Dots
            and slashes are alike. The first match wins, and a rule with no match is an error.
        convention: "flax" for `(in, out)` weights, and "torch" or "equinox" for `(out, in)`. It
            decides where neither a layer's type nor its bias does.
        scan_axis: The axis that scanned layers are stacked on, where their biases and norms do
            not show it. MaxText's is 1.

    Examples:
        >>> params = {"embed": np.zeros((50, 8)), "mix": {"kernel": np.zeros((3, 8, 16))}}
        >>> print(Layout({"mix": MatrixAxes((0, 1), 2)}).describe(params))
        path        shape       matrix   optimizer
        embed       (50, 8)     -        adamw
        mix/kernel  (3, 8, 16)  24 × 16  drosd
    """

    rules: Mapping[str, MatrixAxes | None] = field(default_factory=dict, hash=False)
    convention: Convention | None = None
    scan_axis: int | None = None
    _labelled: dict[str, View] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.convention not in (None, *get_args(Convention)):
            raise ValueError(
                f"convention must be 'flax', 'equinox' or 'torch', got {self.convention!r}."
            )
        if not isinstance(self.scan_axis, int | np.integer | None):
            raise TypeError(f"scan_axis must be an integer, got {self.scan_axis!r}.")
        if not isinstance(self.rules, Mapping):
            raise TypeError(
                "rules must map paths to MatrixAxes or None, such as {'Dense_1': None}, got "
                f"{self.rules!r}."
            )
        for glob, axes in self.rules.items():
            if not (isinstance(glob, str) and isinstance(axes, MatrixAxes | None)):
                raise TypeError(
                    f"rules must map a string to a MatrixAxes or None, got {glob!r}: {axes!r}."
                )

    def labels(self, params: Any) -> Any:
        """A tree like `params`, of "matrix" and "adam", for `optax.partition`.

        A partition hides the biases from the rule that steps the matrices. So this layout
        remembers how it read `params`, and reads any masked copy of them in the same way.

        Examples:
            >>> Layout().labels({"kernel": np.zeros((4, 8)), "bias": np.zeros(8)})
            {'bias': 'adam', 'kernel': 'matrix'}
        """
        views = self.views(params)
        if None not in dict(outline(params).shapes).values():
            self._labelled.clear()
            self._labelled.update(zip(flatten_by_path(params)[0], views, strict=True))
        return label_tree(params, views)

    def describe(self, params: Any) -> str:
        """A table of each parameter's path, shape, matrix (in × out) and optimizer in `drosd`."""
        paths = flatten_by_path(params)[0]
        rows = [("path", "shape", "matrix", "optimizer")]
        for path, view in zip(paths, self.views(params), strict=True):
            outputs = " + ".join(str(piece.fan_out) for piece in view.pieces)
            sizes = *view.stack, view.fan_in, f"({outputs})" if view.split else outputs
            role = (" × ".join(map(str, sizes)), "drosd") if view.is_matrix else ("-", "adamw")
            rows.append((path, str(view.shape), *role))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def views(self, params: Any) -> tuple[View, ...]:
        """One view per leaf, in order. Raises if a leaf could be read in more than one way."""
        tree = outline(params)
        visible = [(path, shape) for path, shape in tree.shapes if shape is not None]
        known = {(path, view.shape) for path, view in self._labelled.items()}
        if len(visible) < len(tree.shapes) and known.issuperset(visible):
            return tuple(self._labelled[path] for path, _ in visible)
        rules, typed = tuple(self.rules.items()), tuple(axes_by_type(params))
        return _read(tree, rules, typed, self.convention, self.scan_axis)


def check_layout(layout: Any) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, got {layout!r}.")


def label_tree(params: Any, views: tuple[View, ...]) -> Any:
    labels = ["matrix" if view.is_matrix else "adam" for view in views]
    return flatten_by_path(params)[2].unflatten(labels)


@functools.lru_cache(maxsize=32)  # Without `jit`, every update reads the tree.
def _read(
    found: Outline,
    rules: AxesByName,
    typed: AxesByName,
    convention: str | None,
    scan_axis: int | None,
) -> tuple[View, ...]:
    tree = Tree.of(dict(found.shapes))
    ruled = match_rules(dict(rules), tree, found.filtered)
    reader = Reader(tree, ruled, dict(typed), convention, scan_axis)
    readings = reader.read()
    if any(len(choices) > 1 for choices in readings.values()):
        raise ValueError(explain(reader, readings))
    return tuple(View.of(p.path, p.sizes, *readings[p.path].values()) for p in tree.visible)
