"""Time of a robust gradient, beside `skwdro` and `dro`: `python -m benchmarks.losses.speed`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dro_optax as dro
from benchmarks.timing import compiled_call, describe_machine, median_seconds, print_table

KEY = jax.random.key(0)
BALL = {"kernel": dro.Gaussian(0.1), "radius": 0.1}
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def make_problem(rows, *widths):
    """Parameters of a network with these layer widths, and a batch for it."""
    rng = np.random.default_rng(0)
    shapes = itertools.pairwise(widths)
    params = [(rng.normal(size=(a, b)) / a**0.5, np.zeros((1, b))) for a, b in shapes]
    batch = rng.normal(size=(rows, widths[0])), rng.integers(widths[-1], size=rows)
    return jax.tree.map(jnp.asarray, (params, KEY, *batch))


def after_first_map(params, hidden, labels):
    hidden += params[0][1]
    for matrix, bias in params[1:]:
        hidden = jax.nn.relu(hidden) @ matrix + bias
    return cross_entropy(hidden, labels)


def network(params):
    return lambda x, labels: after_first_map(params, x @ params[0][0], labels)


def plain(params, key, x, y):
    return network(params)(x, y).mean()


def robust(params, key, x, y, **options):
    return dro.sinkhorn_risk(network(params), key, x, y, **BALL | options)


def robust_linear(params, key, x, y, **options):
    rest = functools.partial(after_first_map, params)
    return dro.sinkhorn_risk(rest, key, x, y, linear=params[0][0], **BALL | options)


def our_contenders(problem, samples):
    params, key, *batch = problem
    repeated = params, key, *(leaf.repeat(samples, 0) for leaf in batch)
    calls = {"plain loss": (plain, problem), "plain loss, on as many points": (plain, repeated)}
    for estimator in (dro.MonteCarlo(samples), dro.ImportanceSampling(samples)):
        name = type(estimator).__name__
        calls[name] = functools.partial(robust, estimator=estimator), problem
        calls[f"{name}, `linear=`"] = functools.partial(robust_linear, estimator=estimator), problem
    unrefined = dro.ImportanceSampling(samples, refine=False)
    calls["ImportanceSampling, unrefined"] = functools.partial(robust, estimator=unrefined), problem
    calls["MeanShift"] = functools.partial(robust, estimator=dro.MeanShift()), problem
    return {name: compiled_call(jax.grad(loss), *given) for name, (loss, given) in calls.items()}


def peer_contenders(problem, samples):
    import torch

    from benchmarks import peers

    params, _, x, y = problem
    layers = [[torch.nn.Linear(*matrix.shape), torch.nn.ReLU()] for matrix, _ in params]
    model = torch.nn.Sequential(*[layer for pair in layers for layer in pair][:-1])
    arguments = model, torch.nn.CrossEntropyLoss(reduction="none"), x, y
    options = {"epsilon": 0.1, "multiplier": 1.0, "num_samples": samples}
    objectives = {
        "dro": peers.dro_dual(*arguments, **options),
        "skwdro": peers.skwdro_dual(*arguments, **options, share=0),
        "skwdro, importance sampling": peers.skwdro_dual(*arguments, **options, share=0.5),
    }
    return {name: peers.with_gradient(model, each) for name, each in objectives.items()}


def compare(title, problem, samples):
    ours, theirs = our_contenders(problem, samples), peer_contenders(problem, samples)
    times = median_seconds({name: each[0] for name, each in ours.items()} | theirs, turn=0.15)

    def row(name):
        cells = [name, f"{1e3 * times[name]:.2f}", f"{times[name] / times['plain loss']:.1f}"]
        if name in theirs or name.startswith("plain"):
            return [*cells, "", "", ""]
        peer = min(times["dro"], times["skwdro"])
        if name.startswith("Importance"):
            peer = times["skwdro, importance sampling"]
        return [*cells, f"{peer / times[name]:.1f}", *(f"{cost:.1f}" for cost in ours[name][1:])]

    header = [title, "ms", "× plain loss", "Speed-up over like peer", "Compile, s", "Workspace, MB"]
    print_table(header, map(row, times))


if __name__ == "__main__":
    print(describe_machine())
    compare("MLP 64-64-10, batch 128, 32 samples", make_problem(128, 64, 64, 10), 32)
    compare("Linear 512→200, batch 256, 16 samples", make_problem(256, 512, 200), 16)
