"""Matches the user's rules to the leaves."""

import difflib
import glob
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from dro_optax.steps.layout.roles import is_vector
from dro_optax.steps.layout.tree import Parameter, Tree, split_path
from dro_optax.steps.layout.view import MatrixAxes

_LEAF = re.compile(r"(.*_)?(kernel|weight|bias|scale|embedding|offset|gamma|beta)|w|b")


def match_rules(
    rules: Mapping[str, MatrixAxes | None], tree: Tree, filtered: tuple[str, ...]
) -> dict[str, MatrixAxes | None]:
    """The axes that the rules give, by path. The tree holds None at the `filtered` paths."""
    found: dict[str, MatrixAxes | None] = {}
    masked = [p for p in tree.parameters if p.shape is None]
    for rule, axes in rules.items():
        taken = [p for p in tree.parameters if _matches_leaf(rule, p)]
        inside = [] if taken else [p for p in tree.parameters if _matches(f"{rule}/*", p.path)]
        taken += [p for p in inside if axes is None or (p.rank > 1 and not is_vector(p, tree))]
        found = {p.path: axes for p in taken} | found
        # A mask on a whole subtree hides its paths too.
        may_be_hidden = any(p in inside or not _LEAF.fullmatch(p.name) for p in masked) or any(
            _matches(pattern, path) for path in filtered for pattern in (rule, f"{rule}/*")
        )
        if not (taken or may_be_hidden) and tree.visible:
            raise ValueError(
                f"The layout's rule {rule!r} matches nothing. The nearest paths are "
                f"{', '.join(map(repr, _nearest_paths(rule, tree)))}."
            )
    return found


def rule_for(p: Parameter, tree: Tree) -> str:
    """A rule that matches this leaf and no other."""
    rule = glob.escape(p.path)
    return f"/{rule}" if sum(_matches_leaf(rule, x) for x in tree.visible) > 1 else rule


def _matches_leaf(rule: str, p: Parameter) -> bool:
    return _matches(rule, p.path) or _matches(rule, "/".join(p.parts))


def _matches(rule: str, path: str) -> bool:
    start = "/" if rule.startswith("/") else "*/"
    return fnmatchcase("/" + "/".join(split_path(path)), start + "/".join(split_path(rule)))


def _nearest_paths(rule: str, tree: Tree, count: int = 3) -> list[str]:
    parts = split_path(rule.lower())

    def likeness(p: Parameter) -> float:
        own = split_path(p.path.lower())
        runs = ("/".join(own[start : start + len(parts)]) for start in range(len(own) or 1))
        return max(difflib.SequenceMatcher(None, "/".join(parts), run).ratio() for run in runs)

    return [p.path for p in sorted(tree.visible, key=likeness, reverse=True)[:count]]
