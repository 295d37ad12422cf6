"""Worst-class accuracy when one class is rare: `python -m benchmarks.reweighting.rare_group`.

Fashion-MNIST at half resolution, with only 300 of the 6,000 training shirts. Every method has the
same batches and optimizer, and nothing is tuned. Accuracies are on the balanced test set.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dro_optax as dro
from benchmarks.datasets import fashion_mnist
from benchmarks.timing import print_table

SEEDS, STEPS, BATCH = 3, 3000, 256
RARE_CLASS, RARE_COUNT = 6, 300
MODELS = {"Linear": (196, 10), "MLP": (196, 64, 10)}
TX = optax.adamw(optax.linear_schedule(5e-3, 0, STEPS), weight_decay=0.1)
# The set, and whether the rows are weighted to balance the classes.
METHODS = {
    "Plain": (dro.SampleAverage(), False),
    "Group-balanced": (dro.SampleAverage(), True),
    "`online(Groups(10))`": (dro.Groups(10), False),
    "`online(CVaR(0.2))`, no groups": (dro.CVaR(0.2), False),
    "`online(ChiSquare(1.0))`, no groups": (dro.ChiSquare(1.0), False),
}


def load(split):
    images, labels = fashion_mnist(split)
    return images.reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, 196) - 0.3, labels


def predict(params, x):
    for matrix, bias in params[:-1]:
        x = jax.nn.relu(x @ matrix + bias)
    return x @ params[-1][0] + params[-1][1]


@jax.jit
def train(ambiguity, params, x, labels, weights, batches):
    tracker = dro.online(ambiguity)

    def objective(params, state, rows):
        losses = optax.softmax_cross_entropy_with_integer_labels(
            predict(params, x[rows]), labels[rows]
        )
        return tracker.loss(state, losses, labels[rows], weights=weights[rows])

    def step(carry, rows):
        params, tx_state, state = carry
        gradient, state = jax.grad(objective, has_aux=True)(params, state, rows)
        updates, tx_state = TX.update(gradient, tx_state, params)
        return (optax.apply_updates(params, updates), tx_state, state), None

    return jax.lax.scan(step, (params, TX.init(params), tracker.init()), batches)[0][0]


def accuracies(data, widths, ambiguity, is_balanced, seed):
    """The worst class's and the mean, in percent."""
    (x, labels), (test_x, test_labels), rng = *data, np.random.default_rng(seed)
    dropped = rng.permutation(np.flatnonzero(labels == RARE_CLASS))[RARE_COUNT:]
    kept = np.delete(np.arange(len(labels)), dropped)
    weights = 1 / np.bincount(labels[kept])[labels] if is_balanced else np.ones(len(labels))
    params = [
        (rng.normal(size=(a, b)) / a**0.5, np.zeros(b)) for a, b in itertools.pairwise(widths)
    ]
    params = train(ambiguity, params, x, labels, weights, rng.choice(kept, (STEPS, BATCH)))
    is_right = np.asarray(jnp.argmax(predict(params, test_x), 1)) == test_labels
    by_class = 100 * np.bincount(test_labels, is_right) / np.bincount(test_labels)
    return by_class.min(), by_class.mean()


def rows():
    data = load("train"), load("t10k")
    for name, method in METHODS.items():
        runs = [
            list(map(functools.partial(accuracies, data, widths, *method), range(SEEDS)))
            for widths in MODELS.values()
        ]
        means, errors = np.mean(runs, 1).ravel(), np.std(runs, 1, ddof=1).ravel() / SEEDS**0.5
        yield (
            name,
            *(f"{mean:.1f} ± {error:.1f}" for mean, error in zip(means, errors, strict=True)),
        )


if __name__ == "__main__":
    print_table(
        ["Training", *(f"{model}: {kind}" for model in MODELS for kind in ("worst class", "mean"))],
        rows(),
    )
