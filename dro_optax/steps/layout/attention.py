"""Recognises the projections to and from attention's heads."""

import math
import re

from dro_optax.steps.layout.tree import Parameter, Tree

QUERY = re.compile(r"(w_?|to_)?(q|query)(_proj|_b)?")
_ATTENTION = re.compile(r".*(attention|attn).*|mha")
_TO_HEADS = re.compile(r"(w_?|to_)?(q|k|v|kv|qkv|query|key|value)(_proj|_b)?|c_attn")
_FROM_HEADS = re.compile(r"(w_?|to_)?(o|out|output)(_proj)?|attention_output|(c_)?proj|dense")
_ONLY_IN_ATTENTION = ("o_proj", "attention_output")


def is_attention(p: Parameter) -> bool:
    return p.is_inside(_ATTENTION) or p.layer in _ONLY_IN_ATTENTION


def projection_axes(p: Parameter, tree: Tree, output_first: bool) -> tuple[int, int] | None:
    """The numbers of stack axes and of output axes, if this is known to be such a projection.

    The name is not enough: `[layers, in, out]` has as many axes as `[in, heads, size]`.
    """
    queries = tree.layers_beside(p, QUERY)
    is_input = bool(_TO_HEADS.fullmatch(p.layer))
    if not (is_input or (_FROM_HEADS.fullmatch(p.layer) and (queries or is_attention(p)))):
        return None
    window = p.sizes[-2:] if output_first else p.sizes[:2]
    if p.rank > 3 and window == (1, 1):
        return None
    if p.scan_axis is not None:
        is_heads_first = is_input and not output_first and p.sizes[0] < p.sizes[1]
        return None if is_heads_first else (0, p.rank - 1 if is_input else 1)
    if output_first:
        return None
    with_heads, dense = (p.rank - 3, 2 if is_input else 1), (p.rank - 2, 1)
    outputs = tree.layers_beside(p, _FROM_HEADS)
    pairs = [(q.sizes, o.sizes) for q in queries for o in outputs if q.rank == o.rank == p.rank]
    for query, output in pairs[:1]:
        if query[:-3] == output[:-3] and query[-2] == output[-3]:
            return with_heads
        is_transpose = query[:-2] == output[:-2] and query[-2:] == output[:-3:-1]
        return dense if is_transpose and p.rank == 3 else None
    # On its own: a model is wider than it has heads or layers, and its heads add up to its width.
    if is_input:
        is_named = p.is_weight or len(p.layer) > 1 or is_attention(p)
        is_widest = all(size < p.sizes[-3] for size in (*p.sizes[:-3], p.sizes[-2]))
        return with_heads if is_named and is_widest else None
    return with_heads if math.prod(p.sizes[-3:-1]) == p.sizes[-1] else None
