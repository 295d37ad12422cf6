"""Error against time for the three estimators and both peers: `python -m benchmarks.losses.error`.

Everyone is handed the true λ, and computes the value and its gradient on 128 rows of 64 features.
"""

import functools

import jax
import matplotlib.pyplot as plt
import numpy as np
import torch

import dro_optax as dro
from benchmarks import peers, plots
from benchmarks.timing import describe_machine, median_seconds
from references import exact
from references.problems import EPSILON, ridge_problems

PROBLEM = ridge_problems(64, rows=128)["logistic"]
CURVATURES = np.random.default_rng(1).uniform(size=64)
COUNTS = [8, 32, 128, 512]
REPEATS = 12
SHARES = [0.1, 0.25, 0.5]


class Model(torch.nn.Module):
    def __init__(self, theta, is_quadratic):
        super().__init__()
        self.theta, self.is_quadratic = torch.nn.Parameter(peers.as_tensor(theta)), is_quadratic

    def forward(self, z):
        logistic = torch.nn.functional.softplus
        losses = z**2 @ self.theta / 2 if self.is_quadratic else logistic(-z @ self.theta - 2)
        return losses[..., None]


@functools.partial(jax.jit, static_argnames=("is_quadratic", "estimator"))
@jax.value_and_grad
def ours(theta, key, x, multiplier, is_quadratic, estimator):
    def loss(z):
        return z**2 @ theta / 2 if is_quadratic else PROBLEM.link(z @ theta)

    kernel = dro.Gaussian(EPSILON)
    return dro.sinkhorn_risk(
        loss, key, x, kernel=kernel, multiplier=multiplier, estimator=estimator
    )


def contenders(theta, is_quadratic, multiplier, count):
    """name: a function that returns a fresh estimate each time."""
    model, keys = Model(theta, is_quadratic), list(jax.random.split(jax.random.key(0), REPEATS))
    theta, x = jax.numpy.asarray(theta), jax.numpy.asarray(PROBLEM.x)

    def run(estimator):
        keys.append(keys.pop(0))
        return ours(theta, keys[0], x, multiplier, is_quadratic, estimator)[0]

    estimators = dro.ImportanceSampling(count).smooth(), dro.MonteCarlo(count)
    estimators += (dro.Multilevel(int(np.log2(count))),)
    arguments = model, lambda outputs, _: outputs[:, 0], PROBLEM.x, np.zeros(128)
    options = {"epsilon": EPSILON, "multiplier": multiplier, "num_samples": count}
    theirs = {"dro": peers.dro_dual(*arguments, **options)} | {
        f"skwdro {share}": peers.skwdro_dual(*arguments, **options, share=share)
        for share in [0, *SHARES]
    }
    return {type(each).__name__: functools.partial(run, each) for each in estimators} | {
        name: peers.with_gradient(model, objective) for name, objective in theirs.items()
    }


def panel(axes, title, theta, is_quadratic, phi, budget):
    truth = exact.minimize_dual(phi, budget, EPSILON * theta.max() if is_quadratic else 0)
    curves = {}
    for count in COUNTS:
        runs = contenders(theta, is_quadratic, float(truth.temperature / EPSILON), count)
        errors = {}
        for name, run in runs.items():
            misses = np.array([run() for _ in range(REPEATS)]) - phi(truth.temperature)
            errors[name] = 100 * np.sqrt(np.mean(misses**2)) / truth.premium
        labels = {name: name for name in runs if not name.startswith("skwdro")}
        best_share = min((f"skwdro {share}" for share in SHARES), key=errors.get)
        labels |= {"skwdro 0": "skwdro", best_share: "skwdro, importance sampling"}
        times = median_seconds({name: runs[name] for name in labels}, rounds=3, turn=0.02)
        for name, label in labels.items():
            curves.setdefault(label, []).append((1e3 * times[name], errors[name]))
    for label, points in curves.items():
        print(title, label, np.round(points, 2).tolist())
        axes.loglog(*np.transpose(points), "s--" if "dro" in label else "o-", label=label)
    axes.set(title=title, xlabel="ms for value and gradient")
    axes.grid(alpha=0.3)


if __name__ == "__main__":
    print(describe_machine())
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.8), sharey=True, layout="constrained")
    panel(axes[0], "Logistic, 1 nat", PROBLEM.theta, False, PROBLEM.phi, 1.0)
    panel(axes[1], "Logistic, 10 nats", PROBLEM.theta, False, PROBLEM.phi, 10.0)
    bowl = exact.quadratic(PROBLEM.x, CURVATURES, EPSILON)
    panel(axes[2], "Quadratic in 64 directions, 10 nats", CURVATURES, True, bowl, 10.0)
    axes[0].set_ylabel("RMS error, % of the robust premium")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    plots.save(figure, "losses-error-against-time")
