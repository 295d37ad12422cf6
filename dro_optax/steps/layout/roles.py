"""Tells hidden matrices from vectors, embeddings and output heads."""

import re

from dro_optax.steps.layout.attention import QUERY
from dro_optax.steps.layout.tree import Parameter, Tree

# These match the words of a `Parameter`.
_VECTOR = re.compile(
    r"(.*_)?(bias(es)?|scales?|gamma|offset|gain|shift|slope|sinks|lambda)"
    r"|(.*_)?bias_.*|weight_g|a_log|(moving|running)_(mean|var|variance)"
)
_VECTOR_OF_A_LAYER = re.compile(r"alpha|beta")  # On their own, these are a model's coefficients.
_HAIKU_LAYER = re.compile(r"bias|linear|.*conv.*")
_NORM = re.compile(r".*norms?|.*normalization|(.*_)?(ln|bn|gn)(_f)?")
_EMBEDDING = re.compile(
    r".*embed.*|(.*_)?(emb|wte|wpe|cls|tok(ens?)?|pos|positions?|codebook|attention_bias)"
    r"|pos.*_(encoding|ids|table)"
)
_HEAD = re.compile(
    r"(?!pre_)(.*_)?(head|classifier|logits|readout)|logits_.*|output_layer|vocab_proj.*"
)
_HEAD_OUTSIDE_BLOCKS = re.compile(r"outputs?|predictions")
_HEAD_OF_A_TABLE = re.compile(
    r"(w_?|proj_|fc_|linear_)?out(put)?|(out|output|final)_(proj.*|dense|linear|layer)|decoder|fc"
)
_BLOCK = re.compile(r"|.*(attention|attn|mlp|ffn|feed_?forward|layer|block|expert|cell).*")


def is_vector(p: Parameter, tree: Tree) -> bool:
    """Whether its name shows a bias, a scale or the like, however many axes it has."""
    return bool(
        _VECTOR.fullmatch(p.name)
        or (p.module and _VECTOR_OF_A_LAYER.fullmatch(p.name))
        or is_norm(p)
        or is_bias(p, tree)
    )


def is_norm(p: Parameter) -> bool:
    in_norm = p.name not in ("kernel", "w") and _NORM.fullmatch(p.module)
    return bool(p.name in ("scale", "gamma") or _NORM.fullmatch(p.name) or in_norm)


def is_bias(p: Parameter, tree: Tree) -> bool:
    if "bias" in p.name.split("_") or (p.name == "b" and _HAIKU_LAYER.fullmatch(p.module)):
        return True
    if not p.name.startswith("b"):
        return False
    # Elsewhere a "b" could be any array, so it needs a "w" beside it, with more axes.
    weights = (tree.sibling(p, letter + p.parts[-1][1:]) for letter in "wW")
    rank = sum(size > 1 for size in p.sizes)
    return any(w and (w.shape is None or w.rank > rank) for w in weights)


def is_embedding(p: Parameter, tree: Tree) -> bool:
    if any(map(_EMBEDDING.fullmatch, p.words[-2:])) or p.words == ("shared", "weight"):  # T5's.
        return True
    # One of a list of tables, as in "embeddings.0.weight".
    return bool(_EMBEDDING.fullmatch(p.module)) and p.name != "kernel" and not tree.bias(p)


def is_hidden_matrix(p: Parameter, tree: Tree) -> bool | None:
    """None if that depends on an embedding table that a mask hides."""
    if p.rank < 2 or is_vector(p, tree) or is_embedding(p, tree) or _is_named_head(p, tree):
        return False
    if p.rank > 2:  # Unless it is a vector with axes added for broadcasting.
        return sum(size > 1 for size in p.sizes) > 1 or p.is_weight or not p.name
    if not _HEAD_OF_A_TABLE.fullmatch(p.layer) or _is_in_block(p, tree) or len({*p.sizes}) == 1:
        return True
    # Under so common a name, a head is known by sharing its shape with a table and nothing else.
    alike = [x for x in tree.visible if x is not p and x.shape in (p.sizes, p.sizes[::-1])]
    if alike:
        return not all(is_embedding(x, tree) for x in alike)
    return None if any(x.shape is None and is_embedding(x, tree) for x in tree.parameters) else True


def _is_named_head(p: Parameter, tree: Tree) -> bool:
    if any(map(_HEAD.fullmatch, p.words[-2:])):
        return True
    if _HEAD_OUTSIDE_BLOCKS.fullmatch(p.layer) and not _is_in_block(p, tree):
        return True
    # The one layer in a head, as in "classifier.1.weight".
    if not (p.block and _HEAD.fullmatch(p.words[len(p.block) - 1])):
        return False
    return all(x is p or is_vector(x, tree) for x in tree.subtrees[p.block])


def _is_in_block(p: Parameter, tree: Tree) -> bool:
    is_stacked = p.rank > 2 or p.scan_axis is not None
    around = p.words[: len(p.block)]
    return is_stacked or any(map(_BLOCK.fullmatch, around)) or bool(tree.layers_beside(p, QUERY))
