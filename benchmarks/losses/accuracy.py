"""Bias of the estimators, and how often `reliable` is right.

Run `python -m benchmarks.losses.accuracy`. Errors are in percent of the robust premium, which is
the true value minus the kernel mean.
"""

import functools
import itertools

import jax
import numpy as np

import dro_optax as dro
from benchmarks.timing import print_table
from references import exact
from references.problems import EPSILON, newsvendor_loss, ridge_problems

BUDGETS = [0.1, 1.0, 5.0, 20.0]
WIDTHS = [1, 8, 512]
KEYS = jax.random.split(jax.random.key(0), 24)
ESTIMATORS = [dro.ImportanceSampling(32), dro.MonteCarlo(32)]


def cases(width):
    """name: (loss, x, φ, critical temperature). The last seven change in many directions."""
    ridges = ridge_problems(width)
    x = ridges["linear"].x
    rng = np.random.default_rng(1)
    curvatures, matrix = rng.uniform(size=width), 2 * rng.normal(size=(width, 10)) / width**0.5
    margin = 6 * np.eye(1, 10)

    def bowl(x, curvatures=curvatures):
        phi = exact.quadratic(x, curvatures, EPSILON)
        return lambda z: z**2 @ curvatures / 2, x, phi, EPSILON * curvatures.max()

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


def run(estimator, width):
    """(name, budget): the errors and the verdicts over all keys."""
    problems = cases(width)
    losses = [problem[0] for problem in problems.values()]

    @jax.jit
    def examine(index, key, x, budget):
        loss = functools.partial(jax.lax.switch, index, losses)
        options = {"kernel": dro.Gaussian(EPSILON), "estimator": estimator}
        worst = dro.worst_case(loss, key, x, radius=budget * EPSILON, **options)
        return worst.value, worst.reliable

    results = {}
    for index, (name, (_, x, phi, coldest)) in enumerate(problems.items()):
        for budget in BUDGETS:
            truth = exact.minimize_dual(phi, budget, coldest)
            value, reliable = np.transpose([examine(index, key, x, budget) for key in KEYS])
            results[name, budget] = 100 * (value - truth.value) / truth.premium, reliable == 1
    return results


def main():
    runs = {(e, width): run(e, width) for e, width in itertools.product(ESTIMATORS, WIDTHS)}

    def worst_bias(estimator, name, budget):
        return max((runs[estimator, width][name, budget][0].mean() for width in WIDTHS), key=abs)

    print_table(
        ["Largest bias over widths: default / plain", *(f"{budget:g} nats" for budget in BUDGETS)],
        (
            [
                name,
                *(" / ".join(f"{worst_bias(e, name, b):.1f}" for e in ESTIMATORS) for b in BUDGETS),
            ]
            for name in cases(1)
        ),
    )

    def verdicts(estimator):
        results = [each for width in WIDTHS for each in runs[estimator, width].values()]
        errors, reliable = (np.array(each) for each in zip(*results, strict=True))
        noise = errors.std(1, keepdims=True) / len(KEYS) ** 0.5
        is_good = np.abs(errors.mean(1, keepdims=True)) <= 10 + 2 * noise
        counts = [np.sum(a & b) for a in (is_good, ~is_good) for b in (reliable, ~reliable)]
        return [type(estimator).__name__, *counts, f"{np.mean(is_good == reliable):.1%}"]

    print("\nA value is bad if the bias of its case is clearly over 10% of the premium.")
    header = [
        "Estimator",
        "Good, trusted",
        "Good, flagged",
        "Bad, trusted",
        "Bad, flagged",
        "Right",
    ]
    print_table(header, map(verdicts, ESTIMATORS))


if __name__ == "__main__":
    main()
