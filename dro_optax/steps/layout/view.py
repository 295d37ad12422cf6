"""A parameter seen as a stack of matrices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True)
class MatrixAxes:
    """The axes that a layer sums over, and those it outputs. Any others index a stack."""

    reduction_axis: int | Sequence[int] = -2
    output_axis: int | Sequence[int] = -1

    def __post_init__(self) -> None:
        for name in ("reduction_axis", "output_axis"):
            if isinstance(axes := getattr(self, name), Sequence):
                object.__setattr__(self, name, tuple(axes))


@dataclass(frozen=True)
class View:
    """How to fold one leaf into `[*stack, rows, columns]`. A leaf that is no matrix is a column."""

    shape: Shape
    reduction: Shape
    output: Shape
    is_matrix: bool

    @classmethod
    def of(cls, path: str, shape: Shape, axes: MatrixAxes | None) -> "View":
        rank = len(shape)
        if axes is None:
            return cls(shape, tuple(range(rank)), (), is_matrix=False)
        groups = [np.atleast_1d(group) for group in (axes.reduction_axis, axes.output_axis)]
        given = np.concatenate(groups)
        if any(not -rank <= axis < rank for axis in given) or len(set(given % rank)) < len(given):
            raise ValueError(
                f"{axes} does not fit {path!r}, of shape {shape}: its axes must exist and differ."
            )
        reduction, output = (tuple(sorted((group % rank).tolist())) for group in groups)
        return cls(shape, reduction, output, is_matrix=True)

    @property
    def stack(self) -> Shape:
        return self._sizes(self._groups[0])

    @property
    def fan_in(self) -> int:
        return math.prod(self._sizes(self.reduction))

    @property
    def fan_out(self) -> int:
        return math.prod(self._sizes(self.output))

    @property
    def shape_factor(self) -> float:
        """Muon's factor, which gives a layer's outputs the same change at any aspect ratio."""
        return math.sqrt(max(1, self.fan_out / max(1, self.fan_in)))

    def fold(self, x: jax.Array) -> jax.Array:
        rows, columns = (math.prod(self._sizes(group)) for group in self._groups[1:])
        return x.transpose(sum(self._groups, ())).reshape(*self.stack, rows, columns)

    def unfold(self, matrices: jax.Array) -> jax.Array:
        order = sum(self._groups, ())
        return matrices.reshape(self._sizes(order)).transpose(np.argsort(order).tolist())

    @property
    def _groups(self) -> tuple[Shape, ...]:
        """No norm minds a transpose, so rows and columns keep their order in memory."""
        inside = self.reduction + self.output
        stack = tuple(axis for axis in range(len(self.shape)) if axis not in inside)
        return stack, *sorted([self.reduction, self.output])

    def _sizes(self, axes: Shape) -> Shape:
        return tuple(self.shape[axis] for axis in axes)
