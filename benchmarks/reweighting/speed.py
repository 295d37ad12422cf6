"""Reweighting beside the mean and `dro`: `python -m benchmarks.reweighting.speed`.

It needs `pip install dro==0.4.3`.
"""

import functools
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from dro.neural_model import GroupNNDRO
from dro.neural_model.fdro_utils import RobustLoss

import dro_optax as dro
from benchmarks.timing import compiled_call, describe_machine, median_seconds, print_table

BATCH, WIDTHS, NUM_GROUPS = 256, (784, 256, 256, 10), 4
LOOPED = 200
SETS = {
    "mean": dro.SampleAverage(),
    "KL": dro.KL(radius=0.5),
    "CVaR": dro.CVaR(tail=0.1),
    "chi-square": dro.ChiSquare(radius=1.0),
    "spectral": dro.Spectral(lambda u: u**4),
    "groups": dro.Groups(NUM_GROUPS),
}


def objective(name, is_online):
    """`value, state = f(losses, ids, state)`, and the first state."""
    if is_online:
        tracker = dro.online(SETS[name])
        return lambda losses, ids, state: tracker.loss(state, losses, ids), tracker.init()
    if name == "mean":
        return lambda losses, ids, state: (losses.mean(), state), ()

    def exact(losses, ids, state):
        return dro.risk(lambda z: z, losses, ambiguity=SETS[name], groups=ids)[0], state

    return exact, ()


def training_step(name, is_online):
    rng, tx = np.random.default_rng(0), optax.adam(1e-3)
    params = [jnp.asarray(rng.normal(size=(a, b)) / a**0.5) for a, b in itertools.pairwise(WIDTHS)]
    batch = rng.normal(size=(BATCH, WIDTHS[0])), *rng.integers(NUM_GROUPS, size=(2, BATCH))
    reduce, state = objective(name, is_online)

    def step(params, tx_state, state, x, labels, ids):
        def loss(params):
            hidden = functools.reduce(lambda h, matrix: jax.nn.relu(h @ matrix), params[:-1], x)
            losses = optax.softmax_cross_entropy_with_integer_labels(hidden @ params[-1], labels)
            return reduce(losses, ids, state)

        gradient, state = jax.grad(loss, has_aux=True)(params)
        updates, tx_state = tx.update(gradient, tx_state)
        return optax.apply_updates(params, updates), tx_state, state

    return compiled_call(step, params, tx.init(params), state, *map(jnp.asarray, batch))[0]


def squared_errors(size):
    rng = np.random.default_rng(0)
    return np.float32(rng.normal(size=size)), np.int32(rng.integers(NUM_GROUPS, size=size))


def ours(name, size, is_online):
    reduce, state = objective(name, is_online)
    function = jax.value_and_grad(lambda errors, *rest: reduce(errors**2, *rest), has_aux=True)
    return compiled_call(function, *map(jnp.asarray, squared_errors(size)), state)


def in_a_loop(name, is_online):
    """Many batches in one call, to leave out the dispatch that a compiled step pays only once."""
    reduce, state = objective(name, is_online)
    gradient = jax.value_and_grad(lambda errors, *rest: reduce(errors**2, *rest), has_aux=True)

    def step(state, batch):
        (value, state), slopes = gradient(*batch, state)
        return state, (value, slopes)

    batches = [jnp.reshape(each, (LOOPED, BATCH)) for each in squared_errors(LOOPED * BATCH)]
    return compiled_call(functools.partial(jax.lax.scan, step), state, batches)[0]


def peers(name, size):
    """The gradient of `dro`'s criterion for networks. Its group DRO is an online form."""
    errors, ids = map(torch.tensor, squared_errors(size))
    targets = torch.zeros_like(errors.requires_grad_())
    if name == "groups":
        fitted = types.SimpleNamespace(
            task_type="regression",
            group_idx=0,
            step_size=0.01,
            current_inputs=ids[:, None],
            adv_probs=torch.ones(NUM_GROUPS) / NUM_GROUPS,
            _group_values_tensor=torch.arange(NUM_GROUPS),
        )
        criterion = functools.partial(GroupNNDRO._criterion, fitted)
    else:
        radius = SETS[name].tail if name == "CVaR" else SETS[name].radius
        criterion = RobustLoss(radius, 0.0, name, is_regression=True)
    return lambda: torch.autograd.grad(criterion(errors, targets), errors)[0].numpy()


def step_rows():
    robust = [name for name in SETS if name != "mean"]
    cases = [("mean", False), *itertools.product(robust, (False, True))]
    times = median_seconds({case: training_step(*case) for case in cases}, rounds=15)
    plain = times["mean", False]
    print(f"\nA step on the mean takes {1e3 * plain:.2f} ms.")
    for name in robust:
        yield name, *(f"{times[name, is_online] / plain - 1:+.0%}" for is_online in (False, True))


def looped_rows():
    for name, is_online in [
        ("CVaR", False),
        ("chi-square", False),
        ("groups", False),
        ("groups", True),
    ]:
        times = median_seconds({"ours": in_a_loop(name, is_online), "peer": peers(name, BATCH)})
        each, peer = 1e6 * times["ours"] / LOOPED, 1e6 * times["peer"]
        yield name + ", online" * is_online, f"{each:.1f}", f"{peer:.0f}", f"{peer / each:.1f}"


def loss_rows():
    cases = [*((name, False) for name in SETS), ("groups", True)]
    for (name, is_online), size in itertools.product(cases, (BATCH, 10**5, 10**6)):
        run, compiling, workspace = ours(name, size, is_online)
        contenders = {"ours": run}
        if name in ("CVaR", "chi-square", "groups"):
            contenders["peer"] = peers(name, size)
        times = median_seconds(contenders, rounds=5, turn=0.02)
        peer = (
            [f"{1e3 * times['peer']:.3g}", f"{times['peer'] / times['ours']:.1f}"]
            if "peer" in times
            else ["", ""]
        )
        yield (
            name + ", online" * is_online,
            size,
            f"{1e3 * times['ours']:.3g}",
            *peer,
            f"{compiling:.2f}",
            f"{workspace:.1f}",
        )


if __name__ == "__main__":
    print(describe_machine())
    print_table(["Added to a step", "Exact", "Online"], step_rows())
    print_table(["In compiled code", "µs", "`dro`, µs", "Ratio"], looped_rows())
    print_table(["Loss", "Losses", "ms", "`dro`, ms", "Ratio", "Compile, s", "MB"], loss_rows())
