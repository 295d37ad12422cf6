"""The runs whose states `format_1/` holds, as Orbax files written by commit 9adeeab.

That commit's package, first on the path, wrote them with `python tests/steps/released_runs.py`.
Never write them again with a later one: a new format gets a new folder.
"""

from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import dro_optax as dro

FOLDER = Path(__file__).resolve().with_name("format_1")
STEPS = 3
SHAPES = {
    "dense": {"kernel": (4, 6), "bias": (6,)},
    # Format 1 stepped these as one matrix, as nine, as a matrix, and with AdamW.
    "experts": {"kernel": (3, 2, 4, 6), "bias": (3, 2, 6)},
    "conv2_d": {"w": (3, 3, 4, 6)},
    "output": {"kernel": (4, 6)},
    "pre_logits": {"kernel": (4, 6)},
}


def zeros(shapes):
    return jax.tree.map(
        lambda x: np.zeros(x, np.float32), shapes, is_leaf=lambda x: isinstance(x, tuple)
    )


def gradient(params, step):
    rng = np.random.default_rng(step)
    return jax.tree.map(lambda x: 1 + rng.standard_normal(x.shape, np.float32), params)


def runs():
    """Each optimizer with its parameters."""
    params, plain = zeros(SHAPES), zeros(SHAPES["dense"])
    linear = eqx.nn.WeightNorm(eqx.nn.Linear(4, 6, key=jax.random.key(0)))
    return {
        "drosd": (dro.drosd(0.02), params),
        "wrapped": (optax.MultiSteps(optax.chain(optax.clip(9), dro.drosd(0.02)), 1), params),
        "no momentum": (dro.drosd(0.02, momentum=0), params),
        "rule": (dro.scale_by_running_norm(momentum=0.9), params),
        "equinox": (dro.drosd(0.02), eqx.filter(linear, eqx.is_array)),
        "unchanged": (dro.drosd(0.02, momentum_dtype="bfloat16"), plain),
        "injected": (optax.inject_hyperparams(dro.drosd)(0.02), plain),
    }


def nnx_optimizer():
    rngs = nnx.Rngs(0)
    model = nnx.Module()
    model.hidden, model.output = nnx.Linear(4, 6, rngs=rngs), nnx.Linear(4, 6, rngs=rngs)
    return model, nnx.Optimizer(model, dro.drosd(0.02), wrt=nnx.Param)


def save():
    states = {}
    for name, (tx, params) in runs().items():
        states[name] = tx.init(params)
        for step in range(STEPS):
            _, states[name] = tx.update(gradient(params, step), states[name], params)
    model, optimizer = nnx_optimizer()
    for step in range(STEPS):
        optimizer.update(model, gradient(nnx.state(model), step))
    unchanged = {name: states.pop(name) for name in ("unchanged", "injected")}
    with ocp.StandardCheckpointer() as checkpointer:
        # NumPy arrays name no device, so the files restore anywhere.
        checkpointer.save(FOLDER / "unchanged", jax.device_get(unchanged))
        checkpointer.save(
            FOLDER / "changed", jax.device_get(states | {"nnx": nnx.state(optimizer)})
        )
    for marker in FOLDER.glob("*/commit_success.txt"):  # It names the folder that was written to.
        marker.write_text("")


if __name__ == "__main__":
    save()
