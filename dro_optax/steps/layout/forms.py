"""The ways to divide an array's axes into a stack, inputs and outputs."""

from typing import NamedTuple

from dro_optax.steps.layout.tree import Parameter
from dro_optax.steps.layout.view import MatrixAxes, Shape

_WIDEST_WINDOW = 11  # AlexNet's. Wider ones cut images, of at most four channels, into patches.
_MOST_IMAGE_CHANNELS = 4


class Form(NamedTuple):
    """A shape as stack axes, then inputs and outputs. A convolution's window counts as inputs."""

    rank: int
    stack: int
    outputs: int = 1
    transposed: bool = False  # The two channel axes have changed places.

    def axes(self, output_first: bool) -> MatrixAxes:
        output = self._output(output_first)
        reduction = tuple(axis for axis in range(self.stack, self.rank) if axis not in output)
        return MatrixAxes(reduction, output)

    def fits(self, shape: Shape, bias: Shape, output_first: bool) -> bool:
        expected = shape[: self.stack] + tuple(shape[i] for i in self._output(output_first))
        ones = (1,) * (len(bias) - len(expected))
        return bias in (expected + ones, ones + expected)

    @property
    def is_common(self) -> bool:
        inside = self.rank - self.stack
        is_layer = self.outputs == 1 or inside == 3
        return is_layer and not self.transposed and (self.stack < 2 or inside <= 3)

    @property
    def meaning(self) -> str:
        inputs = self.rank - self.stack - self.outputs
        if self.outputs > 1:
            layer = f"projection# from {inputs} axes to {self.outputs}"
            layer = "projection# to heads" if inputs + self.outputs == 3 else layer
        elif inputs == 1:
            layer = "dense layer#"
        else:
            layer = f"{'transposed ' * self.transposed}{inputs - 1}-D convolution#"
            layer += " or projection# from heads" * (inputs == 2 and not self.transposed)
        return f"a {'stack of ' * bool(self.stack)}{layer}".replace("#", "s" * bool(self.stack))

    def _output(self, output_first: bool) -> Shape:
        if output_first:
            start = self.stack + self.transposed
        else:
            start = self.rank - self.outputs - self.transposed
        return tuple(range(start, start + self.outputs))


def all_forms(rank: int) -> list[Form]:
    stacks = range(rank - 1)
    plain = [Form(rank, stack, outputs) for stack in stacks for outputs in range(1, rank - stack)]
    return plain + [Form(rank, stack, transposed=True) for stack in stacks[:-1]]


def forms_that_fit(p: Parameter, bias: Parameter | None, output_first: bool) -> list[Form]:
    if bias is None or bias.shape is None:
        return []
    return [form for form in all_forms(p.rank) if form.fits(p.sizes, bias.shape, output_first)]


def has_usual_window(p: Parameter, output_first: bool) -> bool:
    """Whether the shape is that of an everyday 2-D convolution: k × k, or 1 × k with k odd."""
    if p.rank != 4:
        return False
    _, channels, *window = p.sizes if output_first else p.sizes[::-1]
    short, long = sorted(window)
    if long > _WIDEST_WINDOW:
        return short == long and channels <= _MOST_IMAGE_CHANNELS
    return short == long or (short == 1 and long % 2 == 1)
