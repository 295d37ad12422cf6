"""Chooses among a kernel's forms by its bias, its name and its shape."""

import re
from typing import TypeAlias

from dro_optax.steps.layout.attention import is_attention, projection_axes
from dro_optax.steps.layout.forms import Form, all_forms, forms_that_fit, has_usual_window
from dro_optax.steps.layout.scans import CONVOLUTION, SCANNED, likely_axis
from dro_optax.steps.layout.tree import Parameter, Tree
from dro_optax.steps.layout.view import MatrixAxes

Readings: TypeAlias = dict[str, MatrixAxes | None]
"""What a leaf could be, with its axes in each case. More than one means that it is ambiguous."""

_DENSE = re.compile(r"((scan|vmap|checkpoint)_)*(dense|linear|fc|conv_local)")
_GENERAL = re.compile(r".*(general|einsum).*")  # Any axes may be inputs or outputs.
_FEED_FORWARD = re.compile(r"w[io]|(gate|up|down|gate_up)_proj")
_FEED_FORWARD_BLOCK = re.compile(r"(.*_)?(mlp|ffn|feed_?forward)(_.*)?")
_EXPERTS = re.compile(r"(?!shared)(.*_)?experts?|(.*_)?moe(_.*)?")
_DIMENSIONS = re.compile(r".*conv[a-z_]*([123])_?d(_transpose)?")  # Haiku's and Keras's names.
_DEPTHWISE = re.compile(r".*(depthwise|dw_?conv).*")
_TRANSPOSED = re.compile(r".*(conv_?transpose|deconv).*")


def read_kernel(p: Parameter, tree: Tree, output_first: bool) -> Readings:
    if p.rank == 2:
        return {"a dense layer": Form(2, 0).axes(output_first)}
    if not output_first and (axes := _library_kernel(p, tree)):
        return {"known by name": axes}
    return {form.meaning: form.axes(output_first) for form in _forms(p, tree, output_first)}


def _forms(p: Parameter, tree: Tree, output_first: bool) -> list[Form]:
    """The bias decides first, and then the name. An array that neither explains is a stack."""
    bias = tree.bias(p)
    named = _form_by_name(p, tree, output_first)
    if fitting := forms_that_fit(p, bias, output_first):
        if named in fitting:
            return [named]
        is_convolution = p.rank > 4 or CONVOLUTION.fullmatch(p.layer)
        usual = [f for f in fitting if not f.transposed and (f.outputs == 1 or not is_convolution)]
        return usual or fitting
    is_general = _GENERAL.fullmatch(p.layer)
    common = [f for f in all_forms(p.rank) if f.is_common or (is_general and not f.transposed)]
    is_layer = p.is_weight and p.name != "w"
    has_unfitting_bias = is_layer and bias is not None and bias.shape is not None
    if has_unfitting_bias or (is_general and p.is_weight):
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
    is_feed_forward = _FEED_FORWARD.fullmatch(p.layer) or p.is_inside(_FEED_FORWARD_BLOCK)
    is_something_else = is_dense or is_attention(p) or is_feed_forward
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
        # MaxText's fused kernels: [in, 2, out] and [in, 3, heads, size].
        fused = {"wi": (3, 2), "qkv_proj": (4, 3)}.get(p.layer)
        if fused == (p.rank, p.sizes[1]) and p.sizes[1] < p.sizes[0]:
            return MatrixAxes(0, tuple(range(2, p.rank)))
    is_depthwise = _DEPTHWISE.fullmatch(p.layer) or _DEPTHWISE.fullmatch(p.name)
    if is_depthwise and p.rank < 5 and p.sizes[-2] > p.sizes[-1]:  # Keras: [*window, in, copies].
        return MatrixAxes(tuple(range(p.rank - 2)), (-2, -1))
    return None
