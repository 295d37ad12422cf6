"""A parameter seen as a stack of matrices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True, repr=False)
class MatrixAxes:
    """How to read one parameter as matrices. Axes that are not named here index a stack of them.

    Args:
        reduction_axis: The axis or axes that the layer sums over.
        output_axis: The axis or axes that it outputs.
        split: For a fused kernel, the separate matrices that lie side by side along the output:
            their sizes, or their number if they are equal. With several output axes the sizes
            count either all the outputs, or the entries of one such axis, such as the heads.

    Examples:
        >>> MatrixAxes(0, 1, split=(4096, 1024, 1024))  # Query, key and value.
        MatrixAxes(0, 1, split=(4096, 1024, 1024))
    """

    reduction_axis: int | Sequence[int] = -2
    output_axis: int | Sequence[int] = -1
    split: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        for name in ("reduction_axis", "output_axis", "split"):
            if (given := getattr(self, name)) is None and name == "split":
                continue
            numbers = np.asarray(given)
            if numbers.ndim > 1 or (numbers.size and numbers.dtype.kind not in "iu"):
                raise TypeError(f"{name} must be an integer or a sequence of them, got {given!r}.")
            if name == "split" and not (numbers.size and np.all(numbers > 0)):
                raise ValueError(f"split must be a positive number or sizes, got {given!r}.")
            plain = tuple(numbers.tolist()) if numbers.ndim else numbers.item()
            object.__setattr__(self, name, plain)

    def __repr__(self) -> str:
        split = "" if self.split is None else f", split={self.split}"
        return f"MatrixAxes({self.reduction_axis}, {self.output_axis}{split})"


@dataclass(frozen=True)
class View:
    """How to fold one leaf into `[*stack, rows, columns]`. A leaf that is no matrix is a column.

    A fused leaf is first cut along `split_axis` into `pieces`, whose lengths are `split`.
    """

    shape: Shape
    reduction: Shape
    output: Shape
    is_matrix: bool
    split: Shape = ()
    split_axis: int = 0

    @classmethod
    def of(cls, path: str, shape: Shape, axes: MatrixAxes | None) -> "View":
        rank = len(shape)
        if axes is None:
            return cls(shape, tuple(range(rank)), (), is_matrix=False)
        misfit = f"{axes} does not fit {path!r}, of shape {shape}"
        groups = [
            np.array(group, int, ndmin=1) for group in (axes.reduction_axis, axes.output_axis)
        ]
        given = np.concatenate(groups)
        if any(not -rank <= axis < rank for axis in given) or len(set(given % rank)) < len(given):
            raise ValueError(f"{misfit}: its axes must exist and differ.")
        reduction, output = (tuple(sorted((group % rank).tolist())) for group in groups)
        view = cls(shape, reduction, output, is_matrix=True)
        if axes.split is None:
            return view
        cuts = view._cuts(axes.split)
        if len(cuts) != 1:
            raise ValueError(
                f"{misfit}: split must divide the {view.fan_out} outputs along exactly one axis."
            )
        ((axis, sizes),) = cuts.items()
        return replace(view, split=sizes, split_axis=axis)

    @property
    def pieces(self) -> tuple["View", ...]:
        """The views of the separate matrices in a fused leaf. Any other leaf is its one piece."""
        before, after = self.shape[: self.split_axis], self.shape[self.split_axis + 1 :]
        shapes = ((*before, size, *after) for size in self.split)
        return tuple(View(shape, self.reduction, self.output, True) for shape in shapes) or (self,)

    @property
    def grid(self) -> Shape:
        """The shape of an array with one number for each matrix."""
        return (*self.stack, len(self.split)) if self.split else self.stack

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

    def _cuts(self, split: int | Sequence[int]) -> dict[int, Shape]:
        """Each output axis that `split` could mean, with the pieces' lengths along it."""
        if not self.output:
            return {}
        first, length = self.output[0], self.shape[self.output[0]]
        if isinstance(split, int):
            return {} if length % split else {first: (length // split,) * split}
        inner = math.prod(self._sizes(self.output[1:]))
        if sum(split) == self.fan_out and not any(size % inner for size in split):
            return {first: tuple(size // inner for size in split)}
        return {axis: tuple(split) for axis in self.output if self.shape[axis] == sum(split)}

    def _sizes(self, axes: Shape) -> Shape:
        return tuple(self.shape[axis] for axis in axes)
