"""Runs the Python blocks of each page in order, in one namespace."""

import re
from pathlib import Path

import jax
import pytest

import dro_optax

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_samples_run(page):
    namespace = {"__name__": "__main__"}
    with jax.numpy_rank_promotion("allow"):
        for block in blocks(page):
            exec(compile(block, page.name, "exec"), namespace)
    assert "dro" in namespace


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([\w./-]+)[^)]*\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_api_reference_lists_every_public_name():
    listed = re.findall(r"^::: dro_optax\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(dro_optax.__all__)
