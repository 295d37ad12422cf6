"""The error for a tree that can be read in more than one way, with what would settle it."""

import json
from dataclasses import replace
from typing import Any

from dro_optax.steps.layout.kernels import Readings
from dro_optax.steps.layout.overrides import rule_for
from dro_optax.steps.layout.reading import OUTPUT_FIRST, Reader
from dro_optax.steps.layout.scans import likely_axis
from dro_optax.steps.layout.tree import Parameter


def explain(reader: Reader, readings: dict[str, Readings]) -> str:
    doubtful = [p for p in reader.tree.visible if len(readings[p.path]) > 1]
    lines = ["The layout of these parameters is ambiguous."]
    if any(p.shape is None for p in reader.tree.parameters):
        lines.append(
            "A mask hides the rest of the tree, which may explain them. Call layout.labels(params) "
            "on the whole tree first, and pass that layout: it remembers its reading."
        )
    options = _likely_options(reader, doubtful, readings)
    settled = replace(reader, **options).read()
    answered = [p for p in doubtful if len(settled[p.path]) == 1]
    if answered:
        lines.append(_offer(reader, options, answered[0]))
    # On axis 0 the kernels may only agree on a convolution's window, so the rules are listed too.
    if answered == doubtful and options.get("scan_axis") != 0:
        return "\n".join([*lines, "If not, give each a MatrixAxes in the layout's rules."])
    lines.append(
        f"{'Otherwise, for' if answered else 'For'} each parameter below, add the rule that fits "
        "to the layout's rules. A * in a rule matches many paths."
    )
    scanned = replace(reader, scan_axis=1).read()
    for p in doubtful:
        choices = dict(readings[p.path])
        if p.rank > 2 and reader.scan_axis is None and likely_axis(p, reader.tree) == 1:
            choices |= {f"{k}, scanned on axis 1": v for k, v in scanned[p.path].items()}
        rule = json.dumps(rule_for(p, reader.tree), ensure_ascii=False)
        lines.append(f"  {p.path}, of shape {p.shape}:")
        lines += [f"    {rule}: {axes},  # {meaning}" for meaning, axes in choices.items()]
    return "\n".join(lines)


def _likely_options(
    reader: Reader, doubtful: list[Parameter], readings: dict[str, Readings]
) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if any(meaning.endswith(OUTPUT_FIRST) for p in doubtful for meaning in readings[p.path]):
        options["convention"] = "torch"
        readings = replace(reader, **options).read()
    kernels = [p for p in doubtful if p.rank > 2 and len(readings[p.path]) > 1]
    axes = {likely_axis(p, reader.tree) for p in kernels}
    # One kernel alone agrees with itself on any axis.
    is_several = sum(p.rank > 2 for p in reader.tree.visible) > 1
    if reader.scan_axis is None and is_several and axes in ({0}, {1}):
        options["scan_axis"] = axes.pop()
    return options


def _offer(reader: Reader, options: dict[str, Any], example: Parameter) -> str:
    conditions = {
        "convention": "the weights are stored as (out, in), as PyTorch stores them",
        "scan_axis": f"the layers are scanned on axis {options.get('scan_axis')}",
    }
    given = {"convention": reader.convention, "scan_axis": reader.scan_axis} | options
    keywords = ", ".join(f"{k}={json.dumps(v)}" for k, v in given.items() if v is not None)
    otherwise = '\nFor weights stored as (in, out), the convention is "flax".'
    return (
        f"One is {example.path}, of shape {example.shape}. If "
        f"{' and '.join(conditions[name] for name in options)}, pass\n"
        f"    layout=Layout({keywords}){otherwise if 'convention' in options else ''}"
    )
