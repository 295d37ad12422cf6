"""Runs the Python blocks of each page in order, in one namespace."""

import inspect
import re
import subprocess
import sys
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


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "make_mesh" in "".join(blocks(page))],
    ids=lambda page: page.name,
)
def test_samples_with_a_mesh_also_run_on_one_device(page):
    """This process has eight devices. Samples without a mesh use only the first."""
    setup = "import jax; jax.config.update('jax_disable_most_optimizations', True)"
    program = "\n".join([setup, "assert jax.device_count('cpu') == 1", *blocks(page)])
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program], check=True)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([\w./-]+)[^)]*\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_api_reference_lists_every_public_name():
    listed = re.findall(r"^### (\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert set(listed) == {*dro_optax.__all__, "RobustClassifier", "RobustRegressor"}


@pytest.mark.parametrize("name", dro_optax.__all__)
def test_docstrings_give_each_argument_and_the_result(name):
    function = getattr(dro_optax, name)
    text = inspect.getdoc(function)
    assert text
    if inspect.isfunction(function):
        assert "Returns:" in text
        documented = re.findall(r"^    (\w+):", text, re.MULTILINE)
        assert set(inspect.signature(function).parameters) <= set(documented)
