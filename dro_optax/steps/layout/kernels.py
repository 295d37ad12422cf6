"""The ways to read an array of three or more axes, narrowed by its bias, its name and its shape."""

import re
from typing import NamedTuple, TypeAlias

from dro_optax.steps.layout.attention import is_attention, projection_axes
from dro_optax.steps.layout.scans import CONVOLUTION, SCANNED, likely_axis
from dro_optax.steps.layout.tree import Parameter, Tree
from dro_optax.steps.layout.view import MatrixAxes, Shape

Readings: TypeAlias = dict[str, MatrixAxes | None]
"""What a leaf could be, with its axes in each case. More than one means that it is ambiguous."""

_DENSE = re.compile(r"((scan|vmap|checkpoint)_)*(dense|linear|fc|conv_local)")
_FEED_FORWARD = re.compile(r"w[io]|(gate|up|down|gate_up)_proj")
_EXPERTS = re.compile(r"(?!shared)(.*_)?experts?|(.*_)?moe(_.*)?")
_DIMENSIONS = re.compile(r".*conv[a-z_]*([123])_?d(_transpose)?")  # Haiku's and Keras's names.
_DEPTHWISE = re.compile(r".*(depthwise|dw_?conv).*")
_TRANSPOSED = re.compile(r".*(conv_?transpose|deconv).*")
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


def read_kernel(p: Parameter, tree: Tree, output_first: bool) -> Readings:
    if p.rank == 2:
        return {"dense": Form(2, 0).axes(output_first)}
    if not output_first and (axes := _library_kernel(p, tree)):
        return {"known by name": axes}
    return {form.meaning: form.axes(output_first) for form in _forms(p, tree, output_first)}


def _forms(p: Parameter, tree: Tree, output_first: bool) -> list[Form]:
    bias = tree.bias(p)
    named = _form_by_name(p, tree, output_first)
    if fitting := forms_that_fit(p, bias, output_first):
        if named in fitting:
            return [named]
        is_convolution = p.rank > 4 or CONVOLUTION.fullmatch(p.layer)
        usual = [f for f in fitting if not f.transposed and (f.outputs == 1 or not is_convolution)]
        return usual or fitting
    common = [form for form in all_forms(p.rank) if form.is_common]
    is_layer = p.is_weight and p.name != "w"
    if is_layer and bias is not None and bias.shape is not None:
        return common
    if named is not None:
        # PyTorch transposes all such kernels and Flax few, which only their biases show.
        is_unknown = _TRANSPOSED.fullmatch(p.layer) and (output_first or bias is not None)
        return [named, named._replace(transposed=True)] if is_unknown else [named]
    if is_layer or _may_be_a_layer(p, tree, output_first):
        return common
    return [Form(p.rank, p.rank - 2)]


def _form_by_name(p: Parameter, tree: Tree, output_first: bool) -> Form | None:
    if (match := _DIMENSIONS.fullmatch(p.layer)) and p.rank >= int(match[1]) + 2:
        return Form(p.rank, p.rank - int(match[1]) - 2, transposed=bool(match[2]))
    if counts := projection_axes(p, tree, output_first):
        return Form(p.rank, *counts)
    is_convolution = CONVOLUTION.fullmatch(p.layer) and not _EXPERTS.fullmatch(p.layer)
    if is_convolution and (p.rank == 3 or p.scan_axis is not None):
        return Form(p.rank, 0)
    is_dense = not is_convolution and (
        (_DENSE.fullmatch(p.layer) and not is_attention(p))
        or (_FEED_FORWARD.fullmatch(p.layer) and p.scan_axis is not None)
        or p.is_inside(_EXPERTS)
    )
    if is_dense and (output_first or p.scan_axis is not None or likely_axis(p, tree) != 1):
        return Form(p.rank, p.rank - 2)
    if not (has_usual_window(p, output_first) and (is_convolution or _is_in_layer(p))):
        return None
    is_pointwise = (p.sizes[2:] if output_first else p.sizes[:2]) == (1, 1)
    is_something_else = is_dense or is_attention(p) or _FEED_FORWARD.fullmatch(p.layer)
    may_be_scanned = p.scan_axis is None and p.is_inside(SCANNED)
    is_doubtful = may_be_scanned or (is_something_else and not is_convolution)
    return Form(4, 0) if is_pointwise or not is_doubtful else None


def _is_in_layer(p: Parameter) -> bool:
    return p.is_weight and (p.name != "w" or bool(p.module))


def _may_be_a_layer(p: Parameter, tree: Tree, output_first: bool) -> bool:
    """Whether anything speaks against a stack, for an array that is not called a kernel."""
    if not p.parts:
        return False
    if p.parts[-1].isdigit():  # In a list of arrays, a layer's bias follows its kernel.
        following = tree.sibling(p, str(int(p.parts[-1]) + 1))
        if any(form.stack < p.rank - 2 for form in forms_that_fit(p, following, output_first)):
            return True
    window = p.sizes[-1] if output_first else p.sizes[0]
    has_odd_window = has_usual_window(p, output_first) and window in (3, 5, 7)
    may_have_heads = is_attention(p) and (p.rank > 3 or p.sizes[0] > p.sizes[1])
    return has_odd_window or may_have_heads or bool(CONVOLUTION.fullmatch(p.layer))


def _library_kernel(p: Parameter, tree: Tree) -> MatrixAxes | None:
    """Kernels whose axes come in an order of their own."""
    if p.layer in ("q_einsum", "kv_einsum", "qkv_einsum"):  # Gemma: [parts, heads, in, size].
        return MatrixAxes(-2, (-3, -1))
    if p.layer == "attn_vec_einsum":
        return MatrixAxes((-3, -2), -1)
    if p.layer == "gating_einsum":  # Gemma: [2, in, out] or [2, out, in], by its version.
        down = [x.sizes for x in tree.layers_beside(p, re.compile("linear")) if x.shape]
        hidden = down[0][-2] if down else max(p.sizes[-2:])
        return MatrixAxes(-2, -1) if p.sizes[-1] == hidden else MatrixAxes(-1, -2)
    if p.name == "kernel" and not forms_that_fit(p, tree.bias(p), output_first=False):
        if (
            p.layer == "wi" and p.rank == 3 and p.sizes[1] == 2 < p.sizes[0]
        ):  # MaxText: [in, 2, out].
            return MatrixAxes(0, 2)
        if p.layer == "qkv_proj" and p.rank == 4 and p.sizes[1] == 3 < p.sizes[0]:
            return MatrixAxes(0, (2, 3))
    is_depthwise = _DEPTHWISE.fullmatch(p.layer) or _DEPTHWISE.fullmatch(p.name)
    if is_depthwise and p.rank < 5 and p.sizes[-2] > p.sizes[-1]:  # Keras: [*window, in, copies].
        return MatrixAxes(tuple(range(p.rank - 2)), (-2, -1))
    return None
