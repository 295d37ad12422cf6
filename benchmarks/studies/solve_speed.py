"""Time to come within 0.1% of the optimum, beside the peers.

`solve` runs to its own end, without its audit. Each peer gets the best of several settings of its
own optimizer, and is stopped the moment that the exact objective shows it close enough.
Any arguments are LIBSVM regression files, which are solved as in the Sinkhorn DRO authors' study.
"""

import functools
import itertools
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import torch
from scipy import optimize, special
from sklearn import datasets

import dro_optax as dro
from benchmarks import peers
from benchmarks.timing import describe_machine, median_seconds, print_table, seconds
from references import exact
from references.problems import squared_loss

EPSILON, GAP, PATIENCE = 0.1, 1e-3, 2.0


class Task(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    multiplier: float
    is_logistic: bool = False

    def logistic_value_and_gradient(self, theta):
        nodes, temperature = np.linspace(-12, 12, 97)[None], self.multiplier * EPSILON
        width = np.sqrt(EPSILON * theta @ theta + 1e-300)
        margins = (self.y * (self.x @ theta))[:, None] + width * nodes
        logits = np.logaddexp(0, -margins) / temperature + special.log_softmax(-(nodes**2) / 2)
        slopes = -special.softmax(logits, 1) * special.expit(-margins) / len(self.y)
        gradient = (slopes.sum(1) * self.y) @ self.x + np.sum(
            slopes * nodes
        ) * EPSILON * theta / width
        return temperature * special.logsumexp(logits, 1).mean(), gradient

    def objective(self, theta) -> float:
        if self.is_logistic:
            return self.logistic_value_and_gradient(np.asarray(theta, float))[0]
        return exact.regression_objective(theta, self.x, self.y, EPSILON, self.multiplier)

    def optimum(self) -> float:
        if self.is_logistic:
            start = np.zeros(self.x.shape[1])
            return optimize.minimize(self.logistic_value_and_gradient, start, jac=True).fun
        return exact.regression_optimum(self.x, self.y, EPSILON, self.multiplier)

    def torch_loss(self, outputs, y):
        scores = outputs[:, 0]
        return torch.nn.functional.softplus(-y * scores) if self.is_logistic else (scores - y) ** 2


def logistic_loss(theta, x, y):
    return jax.nn.softplus(-y * (x @ theta))


def with_ones(x):
    return np.c_[x, np.ones(len(x))]


def tasks():
    for path in sys.argv[1:]:
        x, y = datasets.load_svmlight_file(path)
        yield Path(path).stem, Task(with_ones(x.toarray()), y, 1000.0)
    x, y = datasets.load_diabetes(return_X_y=True)
    yield "diabetes", Task(with_ones(x / x.std(0)), y / 10, 1000.0)
    x, y = datasets.load_breast_cancer(return_X_y=True)
    for multiplier in (10.0, 1.0):
        task = Task(with_ones((x - x.mean(0)) / x.std(0)), 2.0 * y - 1, multiplier, True)
        yield f"breast cancer, λ = {multiplier:g}", task


def race(task, goal, peer, samples, rate):
    """Seconds until the peer reaches the goal, or infinity. Checks are not on its clock."""
    torch.manual_seed(0)
    model = torch.nn.Linear(task.x.shape[1], 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    arguments = model, task.torch_loss, task.x, task.y
    options = {"epsilon": EPSILON, "multiplier": task.multiplier, "num_samples": samples}
    if peer == "dro":
        objective = peers.dro_dual(*arguments, **options)
        optimizer = torch.optim.Adam(model.parameters(), rate)
    else:
        objective = peers.skwdro_dual(*arguments, **options, share=0, is_fixed=True)
        optimizer = torch.optim.LBFGS(model.parameters(), rate, max_iter=1, history_size=30)
    elapsed = 0.0
    while elapsed < PATIENCE:
        start = time.perf_counter()
        batches = (
            [[rows] for rows in torch.randperm(len(task.y)).split(64)] if peer == "dro" else [[]]
        )
        for batch in batches:
            optimizer.step(peers.with_gradient(model, functools.partial(objective, *batch)))
        elapsed += time.perf_counter() - start
        if task.objective(model.weight.detach()[0]) <= goal:
            return elapsed
    return np.inf


def row(name, task):
    optimum = task.optimum()
    loss = logistic_loss if task.is_logistic else squared_loss
    problem = loss, np.zeros(task.x.shape[1]), jax.random.key(0), task.x, task.y
    ours = functools.partial(
        dro.solve, *problem, kernel=dro.Gaussian(EPSILON), multiplier=task.multiplier, audit=False
    )
    jax.clear_caches()
    first, again, solution = seconds(ours), median_seconds({"ours": ours}, rounds=5)["ours"], ours()
    gaps = [
        f"{100 * (v / optimum - 1):.4f}" for v in (task.objective(solution.params), solution.value)
    ]

    settings = {"dro": ([32, 256], [0.01, 0.1]), "skwdro": ([32, 256, 2048], [1.0])}
    cells = []
    for peer, grid in settings.items():
        times = {s: race(task, optimum * (1 + GAP), peer, *s) for s in itertools.product(*grid)}
        best = min(times, key=times.get)
        cells.append(
            f"{times[best]:.2f} ({best[0]} samples)"
            if times[best] < np.inf
            else f"over {PATIENCE:g}"
        )
    return [name, f"{optimum:.6g}", *gaps, f"{first:.1f}", f"{again:.2f}", *cells]


if __name__ == "__main__":
    print(describe_machine())
    header = ["Data", "Optimum", "Gap, %", "Value's error, %", "First call, s", "Later, s"]
    print_table([*header, "dro, s", "skwdro, s"], itertools.starmap(row, tasks()))
