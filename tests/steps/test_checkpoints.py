"""State that an earlier release saved must restore whole and carry on as it would have.

`checkpoints.json` holds each optimizer's state after three steps, and its parameters after three
and after six. Never rewrite an entry: a new format needs a migration and a new entry.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.steps.test_contracts import PARAMS, build, train

SAVED = json.loads(Path(__file__).with_name("checkpoints.json").read_text())


def by_path(tree):
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}


def restore(target, saved):
    fresh = by_path(target)
    assert {path: x.shape for path, x in fresh.items()} == {
        k: np.shape(v) for k, v in saved.items()
    }
    leaves = [np.asarray(saved[path], x.dtype) for path, x in fresh.items()]
    return jax.tree.unflatten(jax.tree.structure(target), leaves)


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.quick
def test_saved_state_restores_and_continues(name):
    tx, saved = build(name), SAVED[name]
    state = restore(tx.init(PARAMS), saved["state"])
    params, _ = train(tx, restore(PARAMS, saved["params"]), range(3, 6), state)
    for path, x in by_path(params).items():
        np.testing.assert_allclose(x, saved["later params"][path], rtol=1e-3, atol=1e-3)
