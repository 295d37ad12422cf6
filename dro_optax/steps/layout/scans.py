"""Finds the blocks whose parameters all have one more axis, for the layers that are scanned."""

import re

from dro_optax.steps.layout.roles import is_bias, is_embedding, is_norm, is_vector
from dro_optax.steps.layout.tree import Parameter, Parts, Tree

# Linen's lifted modules, Haiku's `layer_stack` and Haliax's `Stacked`.
SCANNED = re.compile(r"(scan|vmap)_.*|.*layer_stack.*|stacked")
CONVOLUTION = re.compile(r"(?!conv_local|.*_conv_local|pw_?conv).*conv(olution|\d_?d)?(_.*)?")
ROUTER = re.compile(r"router|gate")


def find_scans(tree: Tree, declared: int | None) -> dict[str, int]:
    """The scan axis of each leaf that is in a scanned block, by path."""
    axes: dict[str, int] = {}
    for parts, members in tree.subtrees.items():  # Outer blocks come first.
        members = [p for p in members if p.shape is not None]
        if members and members[0].path not in axes:
            axis = _block_axis(parts, members, tree, declared)
            axes |= {} if axis is None else {p.path: axis for p in members}
    return axes


def likely_axis(p: Parameter, tree: Tree) -> int | None:
    """The axis, 0 or 1, that this kernel and those around it agree on, as scanned layers would."""
    deep = [x for x in tree.visible if x.rank > 2 and x.scan_axis is None]
    kernels = [p, *tree.nearest(p, (x for x in deep if not is_vector(x, tree)))]
    first, second = (len({x.sizes[axis] for x in kernels}) == 1 for axis in (0, 1))
    # A model is wider than it is deep.
    if second and (p.sizes[1] < p.sizes[0] or not first) and not CONVOLUTION.fullmatch(p.layer):
        return 1
    return 0 if first else None


def _block_axis(
    parts: Parts, members: list[Parameter], tree: Tree, declared: int | None
) -> int | None:
    """The axis that all `members` share, if it is declared, or a vector or a name confirms it."""
    vectors = [p for p in members if is_vector(p, tree)]
    kernels = [
        p for p in members if p.rank > 2 and not (is_vector(p, tree) or is_embedding(p, tree))
    ]
    if not kernels or any(_is_unscanned(p, tree) for p in members):
        return None

    def layers(axis: int) -> int:
        lengths = {p.sizes[axis] if -p.rank <= axis < p.rank else 0 for p in members}
        return max(lengths) if len(lengths) == 1 and lengths != {1} else 0

    # Convolutions agree on their window, and one layer agrees with itself.
    is_windows = all(p.rank == 4 and p.sizes[0] == p.sizes[1] for p in members)
    is_several = sum(not is_bias(p, tree) for p in members) > 1
    if declared is not None and layers(declared) and is_several and not is_windows:
        return declared
    if is_several and not layers(0) and layers(1):
        has_norm = any(is_norm(p) and p.rank == 2 and p.sizes[0] > layers(1) for p in vectors)
        return 1 if has_norm else None
    is_convolutional = all(CONVOLUTION.fullmatch(p.layer) for p in kernels)
    if not layers(0) or (0 < layers(1) < layers(0) and not is_convolutional):
        return None
    is_named = any(map(SCANNED.fullmatch, members[0].words[: len(parts)])) and not is_windows
    # A bias that ends in 1 is shaped for a channels-first convolution.
    has_stacked_vector = is_several and any(p.sizes[-1] > 1 for p in vectors)
    return 0 if has_stacked_vector or (is_named and not vectors and declared in (None, 0)) else None


def _is_unscanned(p: Parameter, tree: Tree) -> bool:
    if is_vector(p, tree):  # Flax's PReLU has one number, so scanned it has one axis.
        return p.rank < 2 and p.name != "negative_slope"
    return p.rank == 2 and (p.name in ("kernel", "w") or bool(ROUTER.fullmatch(p.layer)))
