"""The optimizers of the training benchmark, and the one search that tunes them all."""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import optax

import dro_optax as dro
from benchmarks.steps.speed import muon
from benchmarks.steps.tasks import Task, trainer

RATES = 8  # Spaced by factors of two.
MOMENTA = (0.9, 0.8, 0.95)  # The first is drosd's default.
REST_RATES = (0.003, 0.01, 0.03)
TUNING_SEEDS = (0, 1, 2)
FINAL_SEEDS = (3, 4, 5)


def on_hidden_matrices(build):
    """Leaves the other parameters to the Adam that `drosd` gives them to."""

    def label(params):
        flags = [view.is_matrix for view in dro.Layout().views(params)]
        return jax.tree.unflatten(jax.tree.structure(params), flags)

    def optimizer(schedule, rate, momentum, rest_rate):
        rest = optax.adam(schedule(rest_rate), nesterov=True)
        return optax.partition({True: build(schedule(rate), momentum), False: rest}, label)

    return optimizer


def rule(factory, *numbers):
    return on_hidden_matrices(
        lambda rate, momentum: optax.chain(
            factory(*numbers, momentum=momentum, nesterov=True), optax.scale_by_learning_rate(rate)
        )
    )


def drosd(**options):
    return lambda schedule, rate, momentum, rest_rate: dro.drosd(
        schedule(rate), momentum=momentum, adam_learning_rate=schedule(rest_rate), **options
    )


# Each with the rate that its search starts from.
OPTIMIZERS = {
    "AdamW": (on_hidden_matrices(optax.adamw), 0.005),
    "Muon": (on_hidden_matrices(lambda rate, momentum: muon(rate, beta=momentum)), 0.02),
    "drosd": (drosd(), 0.02),
    "drosd, p=3": (drosd(p=3), 0.02),
    "drosd, GradientNoise": (drosd(radius=dro.GradientNoise()), 0.08),
    "wasserstein": (rule(dro.scale_by_wasserstein), 0.08),
    "shrinkage, GradientNoise": (rule(dro.scale_by_shrinkage, dro.GradientNoise(), 0.5), 0.16),
    "shrinkage, MicrobatchNoise": (
        rule(dro.scale_by_shrinkage, dro.MicrobatchNoise(0.5), 0.5),
        0.16,
    ),
}


class Runs:
    """The validation losses of one optimizer on one task, kept in a folder as they come."""

    def __init__(self, folder: Path, task_name: str, task: Task, optimizer: str):
        self.task, self.optimizer = task, optimizer
        self.path = folder / f"{task_name}; {optimizer}.json"
        self.losses = json.loads(self.path.read_text()) if self.path.exists() else {}

    @functools.cached_property
    def train(self):
        return trainer(self.task, OPTIMIZERS[self.optimizer][0])

    def loss(self, rate, momentum, rest_rate, seed=0, steps=None):
        steps = steps or self.task.steps
        key = f"{rate:g} {momentum} {rest_rate} {seed} {steps}"
        if key not in self.losses:
            options = {"rate": rate, "momentum": momentum, "rest_rate": rest_rate}
            self.losses[key] = self.train(seed, steps, **options)
            self.path.write_text(json.dumps(self.losses))
        return self.losses[key]

    def best_rest_rate(self):
        return min(REST_RATES, key=lambda rest: self.loss(OPTIMIZERS["Muon"][1], MOMENTA[0], rest))

    def curve(self, rest_rate):
        """Loss by rate. The grid grows from its start towards whichever end is better."""
        loss = functools.partial(self.loss, momentum=MOMENTA[0], rest_rate=rest_rate)
        start = OPTIMIZERS[self.optimizer][1]
        rates = [start, 2 * start]
        while len(rates) < RATES:
            lower = loss(rates[0]) <= loss(rates[-1])
            rates = [rates[0] / 2, *rates] if lower else [*rates, 2 * rates[-1]]
        return {rate: loss(rate) for rate in rates}

    def tune(self, rest_rate, momenta=MOMENTA):
        """The best rate and momentum.

        One seed tries each momentum at the best three rates, and all three seeds judge between
        the best two settings.
        """
        curve = self.curve(rest_rate)
        rates = sorted(curve, key=curve.get)[:3]
        settings = [(rate, momentum, rest_rate) for rate in rates for momentum in momenta]
        finalists = sorted(settings, key=lambda setting: self.loss(*setting))[:2]
        return min(finalists, key=lambda setting: self.over(TUNING_SEEDS, setting).mean())

    def over(self, seeds, setting, steps=None):
        return np.array([self.loss(*setting, seed, steps) for seed in seeds])
