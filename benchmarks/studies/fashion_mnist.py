"""Multinomial logistic regression under shifts: `python -m benchmarks.studies.fashion_mnist`.

Each seed trains on 4,000 images of its own, and picks its radius on 2,000 others, by the mean error
over all the shifts. Errors are on the 10,000 test images.
"""

import jax
import numpy as np
import optax

import dro_optax as dro
from benchmarks.datasets import fashion_mnist
from benchmarks.studies import study
from benchmarks.timing import print_table

SEEDS, STEPS = 3, 300
NOISES, ATTACKS = [0, 0.2, 0.4, 0.6, 0.8], [0, 0.25, 0.5, 1.0, 1.5]
GRIDS = study.grids(
    blurs=[0.15, 0.4],
    budgets=[0.5, 8.0],
    distances=[0.1, 0.3, 0.6, 1.2],
    nats=[0.001, 0.01, 0.1],
    estimator=dro.ImportanceSampling(8, refine=False),
)
OPTIMIZER = optax.adam(optax.cosine_decay_schedule(0.01, STEPS))
START = {"matrix": np.zeros((784, 10)), "bias": np.zeros((1, 10))}


def matrix_of(params):
    return params["matrix"]


def loss_of_scores(params, scores, labels):
    return optax.softmax_cross_entropy_with_integer_labels(scores + params["bias"], labels)


def loss_of_images(params, images, labels):
    return loss_of_scores(params, images @ params["matrix"], labels)


def train(key, images, labels, ambiguity):
    kernel = getattr(ambiguity, "kernel", None)
    loss, linear = (
        (loss_of_images, None) if isinstance(kernel, dro.Laplace) else (loss_of_scores, matrix_of)
    )
    options = {"optimizer": OPTIMIZER, "batch_size": 128, "steps": STEPS, "progress": False}
    ball = {"ambiguity": ambiguity, "audit": False}
    solution = dro.solve(loss, START, key, images, labels, linear=linear, **ball, **options)
    return jax.tree.map(np.asarray, solution.params)


def errors(params, images, labels):
    """Percent wrong under each noise, then under the exact ℓ₂ attack of each length."""
    matrix, scores = params["matrix"], images @ params["matrix"] + params["bias"]
    noise = np.random.default_rng(0).standard_normal(images.shape, np.float32) @ matrix
    separations = np.linalg.norm(matrix[:, :, None] - matrix[:, None], axis=0)[labels]
    shifted = [scores + size * noise for size in NOISES]
    shifted += [scores + size * separations for size in ATTACKS]
    return [100 * np.mean(each.argmax(1) != labels) for each in shifted]


def main():
    (images, labels), (test_images, test_labels) = fashion_mnist(), fashion_mnist("t10k")
    mean = images.mean(0)
    images, test_images = ((each - mean).reshape(-1, 784) for each in (images, test_images))

    def trial(seed, grid):
        rows = 6000 * seed + np.arange(6000)
        training, validation = ((images[part], labels[part]) for part in np.split(rows, [4000]))
        fits = [train(jax.random.key(seed), *training, ambiguity) for ambiguity in grid]
        best = min(fits, key=lambda params: np.mean(errors(params, *validation)))
        return errors(best, test_images, test_labels)

    def row(method):
        trials = np.array([trial(seed, GRIDS[method]) for seed in range(SEEDS)])
        return [method, *(study.cell(trials[:, column]) for column in (0, 2, 4, 7, 8))]

    header = ["Test error, %", "Clean", "Noise 0.4", "Noise 0.8", "Attack 0.5", "Attack 1.0"]
    print_table(header, map(row, GRIDS))


if __name__ == "__main__":
    main()
