"""Imports run one way, and reach no private part of another library."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "dro_optax"
MAY_IMPORT = {
    "_common": set(),
    "linalg": {"_common"},
    "steps": {"_common", "linalg", "optax"},
    "losses": {"_common"},
    "solving": {"_common", "losses", "optax"},
    "__init__": {"linalg", "steps", "losses", "solving"},
    "sklearn": {"_common", "losses", "solving"},
    "demo": {"dro_optax", "optax", "flax", "sklearn"},
}
WATCHED = {*MAY_IMPORT, "dro_optax", "optax", "flax"}


def nodes(part):
    paths = [*PACKAGE.glob(f"{part}/**/*.py"), *PACKAGE.glob(f"{part}.py")]
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def imported(part):
    for node in nodes(part):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_every_part_has_its_rule():
    parts = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} <= set(MAY_IMPORT)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_run_one_way(part):
    roots = {name.removeprefix("dro_optax.").split(".")[0] for name in imported(part)}
    assert (roots & WATCHED) - {part} <= MAY_IMPORT[part]


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_no_private_or_experimental_names(part):
    attributes = [ast.unparse(node) for node in nodes(part) if isinstance(node, ast.Attribute)]
    for name in [*imported(part), *attributes]:
        if re.fullmatch(r"(jax|jnp|lax|optax|flax|nn)[.\w]*", name):
            assert "._" not in name
            assert "experimental" not in name
