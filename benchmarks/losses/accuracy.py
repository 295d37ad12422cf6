"""Bias of the estimators, and how often `reliable` is right.

Run `python -m benchmarks.losses.accuracy bias` or `... verdicts`. Errors are in percent of the
robust premium, which is the true value minus the kernel mean.
"""

import argparse
import collections
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

import dro_optax as dro
from benchmarks.losses import networks
from benchmarks.timing import print_table
from references import chains, exact
from references.problems import EPSILON, event_problem, newsvendor_loss, ridge_problems

BUDGETS = [0.1, 1.0, 5.0, 20.0]
# name: the estimator, and how many keys its noise calls for
ESTIMATORS = {
    "default": (dro.ImportanceSampling(), 16),
    "annealed": (dro.Annealed(), 2),
    "unrefined": (dro.ImportanceSampling(refine=False), 16),
    "plain": (dro.MonteCarlo(), 16),
}
# name: (σ, rows) for each batch
NETWORKS = {
    "mlp": [(0.1, 32), (0.1, 32), (0.03, 32)],
    "cnn": [(0.1, 16)],
    "transformer": [(0.2, 8)],
}
PARTS = ["1", "10", "512", *NETWORKS]


class Case(NamedTuple):
    """The loss is `family(choice, x, y)`. The cases of a part share one compiled family."""

    name: str
    choice: Any
    x: np.ndarray
    y: Any
    epsilon: float
    truths: list[exact.Exact]


def closed_forms(width):
    """name: (loss, x, φ, critical temperature)."""
    ridges = ridge_problems(width)
    x = ridges["linear"].x
    rng = np.random.default_rng(1)
    curvatures, matrix = rng.uniform(size=width), 2 * rng.normal(size=(width, 10)) / width**0.5
    margin = 6 * np.eye(1, 10)

    def bowl(x, curvatures=curvatures):
        phi = exact.quadratic(x, curvatures, EPSILON)
        return lambda z: z**2 @ curvatures / 2, x, phi, EPSILON * curvatures.max()

    if width <= 10:
        ridges |= {
            f"0/1 loss, {margin}σ away": event_problem(width, margin) for margin in (2, 5, 9)
        }
    return {name: (p.loss, p.x, p.phi, p.coldest) for name, p in ridges.items()} | {
        "newsvendor, a product per feature": (
            lambda z: newsvendor_loss(-0.5, z).sum(1),
            x,
            exact.newsvendor(-0.5, x, EPSILON**0.5),
            0,
        ),
        "softmax, 10 classes": (
            lambda z: -jax.nn.log_softmax(z @ matrix + margin)[:, 0],
            x,
            exact.cross_entropy(x @ matrix + margin, EPSILON**0.5 * np.linalg.qr(matrix, "r")),
            0,
        ),
        "quadratic": bowl(x),
        "quadratic, near its minimum": bowl(x / 20),
        "round bowl, near its minimum": bowl(x / 20, np.ones(width)),
        "bowl in 16 of the directions": bowl(x / 20, 1.0 * (np.arange(width) < 16)),
        "saddle, near its centre": bowl(x / 20, np.linspace(1, -1, width)),
    }


def closed_form_part(width):
    problems = closed_forms(width)
    losses = [problem[0] for problem in problems.values()]
    return lambda index, z: jax.lax.switch(index, losses, z), [
        Case(name, index, x, None, EPSILON, [exact.minimize_dual(phi, b, coldest) for b in BUDGETS])
        for index, (name, (_, x, phi, coldest)) in enumerate(problems.items())
    ]


def network_part(name):
    network = networks.trained(getattr(networks, name)())
    loss = functools.partial(network.loss, network.params)

    def case(batch, sigma, rows):
        x, y = networks.take(network.test, slice(batch * rows, (batch + 1) * rows))
        x = np.asarray(network.embed(network.params, x))
        # A small premium needs many chains to stand out from their noise, but few steps.
        truths = chains.risks(loss, x, y, sigma, BUDGETS[:1], chains=128)
        truths += chains.risks(loss, x, y, sigma, BUDGETS[1:])
        return Case(f"trained {name}, σ = {sigma}", network.params, x, y, sigma**2, truths)

    return network.loss, [case(batch, *sizes) for batch, sizes in enumerate(NETWORKS[name])]


@functools.cache
def make_part(part):
    return network_part(part) if part in NETWORKS else closed_form_part(int(part))


def runs(part, estimator, keys, is_audited):
    """For each case and budget: its name, the budget, and every key's error and verdict."""
    family, cases = make_part(part)

    @jax.jit
    def examine(choice, key, x, y, epsilon, budget):
        arguments = functools.partial(family, choice), key, x, y
        ball = {"kernel": dro.Gaussian(epsilon), "radius": budget * epsilon, "estimator": estimator}
        if not is_audited:
            return dro.sinkhorn_risk(*arguments, **ball), True
        worst = dro.worst_case(*arguments, **ball)
        return worst.value, worst.reliable

    for name, choice, *data, truths in cases:
        for budget, truth in zip(BUDGETS, truths, strict=True):
            results = [examine(choice, jax.random.key(key), *data, budget) for key in range(keys)]
            values, reliable = np.transpose(results)
            yield name, budget, 100 * (values - truth.value) / truth.premium, reliable == 1


def print_biases(parts, names):
    biases = collections.defaultdict(list)
    for part in parts:
        for estimator in names:
            for name, budget, errors, _ in runs(part, *ESTIMATORS[estimator], is_audited=False):
                biases[name, budget, estimator].append(errors.mean())

    def cell(name, budget):
        return " / ".join(f"{max(biases[name, budget, each], key=abs):.1f}" for each in names)

    header = ["Largest bias: " + " / ".join(names), *(f"{budget:g} nats" for budget in BUDGETS)]
    cases = dict.fromkeys(name for name, *_ in biases)
    print_table(header, ([name, *(cell(name, budget) for budget in BUDGETS)] for name in cases))


def print_verdicts(parts, names, keys):
    def row(name):
        results = [
            each[2:] for part in parts for each in runs(part, ESTIMATORS[name][0], keys, True)
        ]
        errors, reliable = (np.concatenate(each) for each in zip(*results, strict=True))
        classes = np.digitize(np.abs(errors), [5, 10])
        flagged = (f"{np.sum(~reliable[classes == c])} of {np.sum(classes == c)}" for c in range(3))
        return [name, *flagged]

    header = ["Runs flagged", "Within 5%", "5 to 10% off", "Over 10% off"]
    print_table(header, map(row, names))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["bias", "verdicts"])
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=PARTS, help="widths or networks"
    )
    parser.add_argument("--estimators", nargs="+", choices=ESTIMATORS, default=list(ESTIMATORS))
    parser.add_argument("--keys", type=int, default=4, help="for the verdicts")
    args = parser.parse_args()
    if args.table == "bias":
        print_biases(args.parts, args.estimators)
    else:
        print_verdicts(args.parts, args.estimators, args.keys)
