"""Puts the evidence together: every reading that each leaf could have."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dro_optax.steps.layout.forms import forms_that_fit
from dro_optax.steps.layout.kernels import Readings, read_kernel
from dro_optax.steps.layout.orientation import output_first
from dro_optax.steps.layout.roles import is_hidden_matrix
from dro_optax.steps.layout.scans import ROUTER, find_scans
from dro_optax.steps.layout.tree import Parameter, Tree
from dro_optax.steps.layout.view import MatrixAxes, View

OUTPUT_FIRST = "stored as (out, in)"


@dataclass(frozen=True)
class Reader:
    """`ruled` and `typed` hold the axes that the user's rules and the layers' types give."""

    tree: Tree
    ruled: Mapping[str, MatrixAxes | None]
    typed: Mapping[str, MatrixAxes | None]
    convention: str | None
    scan_axis: int | None

    def read(self) -> dict[str, Readings]:
        scans = find_scans(self.tree, self.scan_axis)
        readings = self._read_with(scans)
        if self.scan_axis is not None:
            # A kernel outside any block is scanned too, unless it is plainly one layer.
            for p in self.tree.visible:
                if p.rank > 2 and p.path not in scans and not self._is_settled(p, readings[p.path]):
                    bias = self.tree.bias(p)
                    scanned = [x for x in (p, bias) if x and -x.rank <= self.scan_axis < x.rank]
                    scans |= {x.path: self.scan_axis for x in scanned}
            readings = self._read_with(scans)
        return self._doubt_stacked_vectors(readings, scans)

    def _is_settled(self, p: Parameter, readings: Readings) -> bool:
        first, *others = readings.values()
        has_bias = any(forms_that_fit(p, self.tree.bias(p), order) for order in (False, True))
        return not others and (has_bias or not View.of(p.path, p.sizes, first).stack)

    def _read_with(self, scans: Mapping[str, int]) -> dict[str, Readings]:
        # Types count axes from the end, and so need no help with a scan on the first.
        tree = self.tree.without_axes({k: v for k, v in scans.items() if v or k not in self.typed})
        roles = {p.path: is_hidden_matrix(p, tree) for p in tree.visible}
        untyped = [p for p in tree.visible if p.path not in self.typed]
        matrices = [p for p in untyped if roles[p.path] is not False]
        orders = output_first(matrices, tree, self.convention)

        def read(p: Parameter) -> Readings:
            if p.path in self.ruled:
                return {"a rule": self.ruled[p.path]}
            if roles[p.path] is False:
                return {"no hidden matrix": None}
            if p.path in self.typed:
                found = {"a hidden layer": self.typed[p.path]}
            elif (order := orders[p.path]) is not None:
                found = read_kernel(p, tree, order)
            else:
                turned = read_kernel(p, tree, True).items()
                found = {f"{meaning}, {OUTPUT_FIRST}": axes for meaning, axes in turned}
                found |= read_kernel(p, tree, False)
            found = {meaning: axes and _in_leaf(axes, p) for meaning, axes in found.items()}
            return found if roles[p.path] else found | {"an output head": None}

        return {p.path: read(p) for p in tree.visible}

    def _doubt_stacked_vectors(
        self, readings: dict[str, Readings], scans: Mapping[str, int]
    ) -> dict[str, Readings]:
        """A `[layers, width]` array beside as many matrices of that width may be their vector."""
        views = {
            p.path: View.of(p.path, p.sizes, next(iter(readings[p.path].values())))
            for p in self.tree.visible
            if len(readings[p.path]) == 1
        }
        stacks = [p for p in self.tree.visible if p.path in views and views[p.path].stack]
        for p in self.tree.visible if stacks else ():
            is_told = any(p.path in known for known in (self.ruled, self.typed, scans))
            is_layer = p.name in ("kernel", "w") or ROUTER.fullmatch(p.layer) or self.tree.bias(p)
            has_own_name = bool(p.words and p.words[-1]) and not is_layer
            sizes = [size for size in p.sizes if size > 1]
            if is_told or not (has_own_name and len(sizes) == 2 and any(readings[p.path].values())):
                continue
            layers, width = sizes
            near = (views[x.path] for x in self.tree.nearest(p, stacks))
            if any(x.stack[0] == layers < width and width in (x.fan_in, x.fan_out) for x in near):
                readings[p.path] = {"one vector for each layer": None} | readings[p.path]
        return readings


def _in_leaf(axes: MatrixAxes, p: Parameter) -> MatrixAxes:
    """The same axes, counted in the leaf itself, which still has its scan axis."""
    rank = p.rank + (p.scan_axis is not None)
    kept = np.array([axis for axis in range(rank) if axis != p.scan_axis])
    groups = (kept[np.ravel(group)] for group in (axes.reduction_axis, axes.output_axis))
    reduction, output = (group.squeeze().tolist() for group in groups)
    return MatrixAxes(reduction, output)
