"""The names and shapes of a model's parameters, which are all that the reading may use."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from dro_optax.steps.layout.view import Shape

Parts = tuple[str, ...]

_WEIGHT = re.compile(r"(.*_)?(kernel|weight)|weight_.*|w")
# The only child of a wrapper: Haliax's named arrays, and NNX variables as Orbax restores them.
_WRAPPED = ("0", "array", "value")


def split_path(path: str) -> Parts:
    """A flat name such as "mlp.up.weight" has the same parts as the nested one."""
    return tuple(part for part in re.split(r"[/.]", path) if part)


@dataclass(frozen=True)
class Parameter:
    """One leaf. Its `shape` is None if a mask hides it, and lacks `scan_axis` if that is known."""

    path: str
    parts: Parts
    shape: Shape | None
    scan_axis: int | None = None

    @property
    def sizes(self) -> Shape:
        return self.shape or ()

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @cached_property
    def words(self) -> Parts:
        """The parts in snake case, less any number at their end, so that an index is empty."""
        snake = (re.sub(r"(?<=[a-z])(?=[A-Z])", "_", part).lower() for part in self.parts)
        return tuple(word.rstrip("_0123456789") for word in snake)

    @cached_property
    def name(self) -> str:
        return ["", *filter(None, self.words)][-1]

    @cached_property
    def module(self) -> str:
        return ["", "", *filter(None, self.words)][-2]

    @cached_property
    def is_weight(self) -> bool:
        """Whether it is called a layer's kernel or weight, and has no name of its own."""
        return bool(_WEIGHT.fullmatch(self.name))

    @property
    def layer(self) -> str:
        """What the linear map is called: "query", in both "query/kernel" and "attention/query"."""
        return self.module if self.is_weight else self.name

    @property
    def block(self) -> Parts:
        """The path of whatever holds that layer."""
        return self.parts[: -2 if self.is_weight else -1]

    def is_inside(self, pattern: re.Pattern[str]) -> bool:
        """Whether any part of the path but the last matches."""
        return any(map(pattern.fullmatch, self.words[:-1]))

    def without_axis(self, axis: int) -> "Parameter":
        axis %= self.rank
        return replace(self, shape=self.sizes[:axis] + self.sizes[axis + 1 :], scan_axis=axis)


class Tree:
    """Parameters, with their relatives at hand."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self.parameters = list(parameters)
        self.visible = [p for p in self.parameters if p.shape is not None]
        self._by_parts = {p.parts: p for p in self.parameters}
        self.subtrees: dict[Parts, list[Parameter]] = defaultdict(list)
        for p in self.parameters:
            for depth in range(max(1, len(p.parts))):
                self.subtrees[p.parts[:depth]].append(p)

    @classmethod
    def of(cls, shapes: Mapping[str, Shape | None]) -> "Tree":
        paths = {path: split_path(path) for path in shapes}
        nodes = {parts[: depth + 1] for parts in paths.values() for depth in range(len(parts))}
        children = Counter(node[:-1] for node in nodes)

        def unwrapped(parts: Parts) -> Parts:
            is_wrapped = len(parts) > 1 and parts[-1] in _WRAPPED and children[parts[:-1]] == 1
            return parts[:-1] if is_wrapped else parts

        return cls(Parameter(path, unwrapped(paths[path]), shapes[path]) for path in shapes)

    def without_axes(self, axes: Mapping[str, int]) -> "Tree":
        return Tree(p.without_axis(axes[p.path]) if p.path in axes else p for p in self.parameters)

    def sibling(self, p: Parameter, name: str) -> Parameter | None:
        found = self._by_parts.get((*p.parts[:-1], name))
        return None if found is p else found

    def bias(self, p: Parameter) -> Parameter | None:
        """The bias of a "kernel", a "weight_ih" or a "w1" is "bias", "bias_ih" or "b1"."""
        last = "".join(p.parts[-1:])
        name, count = re.subn("kernel|weight(_v$)?", "bias", last)
        return self.sibling(p, name if count else re.sub("^[wW]", "b", last))

    def layers_beside(self, p: Parameter, pattern: re.Pattern[str]) -> list[Parameter]:
        """The weights of the layers with such a name in the same block."""
        return [
            other
            for other in self.subtrees[p.block]
            if other.block == p.block and pattern.fullmatch(other.layer)
        ]

    def nearest(self, p: Parameter, others: Iterable[Parameter]) -> list[Parameter]:
        """Those of `others` in the smallest subtree around `p` that holds any."""
        paths = {other.path for other in others} - {p.path}
        for depth in reversed(range(len(p.parts))):
            if found := [x for x in self.subtrees[p.parts[:depth]] if x.path in paths]:
                return found
        return []
