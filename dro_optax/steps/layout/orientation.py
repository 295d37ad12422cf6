"""Whether a weight is stored as (in, out), as in Flax, or as (out, in), as in PyTorch."""

import re

from dro_optax.steps.layout.attention import is_attention
from dro_optax.steps.layout.forms import forms_that_fit, has_usual_window
from dro_optax.steps.layout.roles import is_embedding
from dro_optax.steps.layout.tree import Parameter, Tree

# GPT-2's layers are stored either way, by the library. They widen or narrow, which tells.
_WIDENS = {"c_attn": True, "c_fc": True, "c_proj": False}
_READS_THE_WIDTH = re.compile(r"(q|k|v|up|gate)_proj|wi")


def output_first(
    matrices: list[Parameter], tree: Tree, convention: str | None
) -> dict[str, bool | None]:
    """For each path, whether its outputs come first; None if that matters and nothing says."""
    shown = {p.path: _shown_by_layer(p, tree) for p in matrices}
    widths = {x.sizes[-1] for x in tree.visible if x.rank == 2 and is_embedding(x, tree)}
    weights = [p for p in matrices if "weight" in p.name and p.is_weight]
    votes = {shown[p.path] for p in weights} - {None}
    votes = votes or {_shown_by_width(p, widths) for p in weights} - {None}

    def decide(p: Parameter) -> bool | None:
        if shown[p.path] is not None:
            return shown[p.path]
        if convention is not None:
            return convention == "equinox" or (convention == "torch" and p.name != "kernel")
        if not ("weight" in p.name and p.is_weight):
            return False
        if len(votes) == 1:
            return next(iter(votes))
        return False if p.rank == 2 and p.sizes[0] == p.sizes[1] else None

    return {p.path: decide(p) for p in matrices}


def _shown_by_layer(p: Parameter, tree: Tree) -> bool | None:
    if p.rank > 2 and "weight" not in p.name:
        return None
    fits = [bool(forms_that_fit(p, tree.bias(p), first)) for first in (False, True)]
    windows = [has_usual_window(p, first) and not is_attention(p) for first in (False, True)]
    for last, first in (fits, windows):
        if last != first:
            return first
    if p.name == "weight" and p.layer in _WIDENS and p.rank == 2 and p.sizes[0] != p.sizes[1]:
        return (p.sizes[0] > p.sizes[1]) == _WIDENS[p.layer]
    return None


def _shown_by_width(p: Parameter, widths: set[int]) -> bool | None:
    """These layers take what the embedding gives, so the side of that length is their input."""
    if not (p.rank == 2 and _READS_THE_WIDTH.fullmatch(p.layer)):
        return None
    first, last = (size in widths for size in p.sizes)
    return None if first == last else last
