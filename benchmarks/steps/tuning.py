"""The optimizers of the training benchmark, and the one search that tunes them all."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optax

import dro_optax as dro
from benchmarks.steps.soap import soap
from benchmarks.steps.speed import muon
from benchmarks.steps.tasks import (
    HARD_TASKS,
    HELD_OUT_TASKS,
    IMAGE_TASKS,
    SPLIT_TASKS,
    TEXT_TASKS,
    trainer,
)

FOLDER = Path("build/training")
TASKS = TEXT_TASKS | HELD_OUT_TASKS | IMAGE_TASKS | HARD_TASKS | SPLIT_TASKS
TUNING_SEEDS, FINAL_SEEDS = (0, 1), (3, 4, 5)
# A sweep that gains less than this share of the loss is the last. Seeds differ by more.
LEAST_GAIN = 0.003


class Setting(NamedTuple):
    """A point of the search's grid, in whole steps along each axis. The grid has no edge."""

    rate: int
    adam_rate: int
    weight_decay: int
    momentum: int

    def options(self):
        return {
            "rate": 0.02 * 2 ** (self.rate / 2),
            "adam_rate": 0.02 * 2.0**self.adam_rate,
            "weight_decay": 0.1 * 2.0**self.weight_decay,
            "momentum": 1 / (1 + 2.0**-self.momentum / 9),  # 0.69, 0.82, 0.9, 0.95, 0.97
        }

    def moved(self, axis, distance):
        return self._replace(**{axis: getattr(self, axis) + distance})


def on_hidden_matrices(build):
    """Leaves the other parameters to the Adam that `drosd` gives them to."""

    def optimizer(schedule, rate, adam_rate, weight_decay, momentum):
        rest = optax.adam(schedule(adam_rate), nesterov=True)
        hidden = build(schedule(rate), momentum, weight_decay)
        return optax.partition({"matrix": hidden, "adam": rest}, dro.Layout().labels)

    return optimizer


def rule(factory, *numbers):
    return on_hidden_matrices(
        lambda rate, momentum, decay: optax.chain(
            factory(*numbers, momentum=momentum, nesterov=True),
            optax.add_decayed_weights(decay),
            optax.scale_by_learning_rate(rate),
        )
    )


def drosd(**fixed):
    return lambda schedule, rate, adam_rate, **options: dro.drosd(
        schedule(rate), adam_learning_rate=schedule(adam_rate), **options, **fixed
    )


OPTIMIZERS = {
    "AdamW": on_hidden_matrices(lambda rate, b1, decay: optax.adamw(rate, b1, weight_decay=decay)),
    "Muon": on_hidden_matrices(lambda rate, b1, decay: muon(rate, beta=b1, weight_decay=decay)),
    "SOAP": on_hidden_matrices(soap),
    "drosd": drosd(),
    "whitened": drosd(whitening=dro.Kronecker()),
    "wide blocks": drosd(whitening=dro.Kronecker(block_ratio=4)),
    "drosd, GradientNoise": drosd(radius=dro.GradientNoise()),
    "wasserstein": rule(dro.scale_by_wasserstein),
    "shrinkage, GradientNoise": rule(dro.scale_by_shrinkage, dro.GradientNoise(), 0.5),
    "shrinkage, MicrobatchNoise": rule(dro.scale_by_shrinkage, dro.MicrobatchNoise(0.5), 0.5),
}

# Where Muon's search starts, and how many steps of the rate from Muon's best the others' do.
MUON_STARTS = dict.fromkeys(TEXT_TASKS, Setting(2, 0, 0, 0)) | {
    "width 48, 2,000 steps": Setting(1, -1, -1, 0)
}
RATE_OFFSETS = {
    "AdamW": -6,
    "SOAP": -4,
    "wasserstein": 4,
    "shrinkage, GradientNoise": 6,
    "shrinkage, MicrobatchNoise": 6,
}


class Runs:
    """The validation losses of one optimizer on one task, kept in `FOLDER` as they come."""

    def __init__(self, task_name: str, optimizer: str):
        self.task, self.optimizer = TASKS[task_name], optimizer
        self.path = FOLDER / f"{task_name}; {optimizer}.json"
        self.losses = json.loads(self.path.read_text()) if self.path.exists() else {}

    @functools.cached_property
    def train(self):
        return trainer(self.task, OPTIMIZERS[self.optimizer])

    def loss(self, setting):
        return np.mean([self.run(setting, seed) for seed in TUNING_SEEDS])

    def run(self, setting, seed, share=1.0):
        """At the end of a schedule that takes this share of the task's steps."""
        steps = round(share * self.task.steps)
        key = " ".join(map(str, (*setting, seed, steps)))
        if key not in self.losses:
            self.losses[key] = self.train(seed, steps, **setting.options())
            FOLDER.mkdir(parents=True, exist_ok=True)
            self.path.write_text(json.dumps(self.losses))
        return self.losses[key]

    def final(self, setting, share=1.0):
        return np.array([self.run(setting, seed, share) for seed in FINAL_SEEDS])

    def tune(self, setting):
        """Walks along each axis in turn until both neighbours are worse, and sweeps again."""
        while self.loss(setting) == np.inf:
            setting = setting.moved("rate", -4)
        while True:
            before = self.loss(setting)
            for axis in Setting._fields:
                for way in (1, -1):
                    while self.loss(setting.moved(axis, way)) < self.loss(setting):
                        setting = setting.moved(axis, way)
            if self.loss(setting) >= (1 - LEAST_GAIN) * before:
                return setting


runs = functools.lru_cache(maxsize=4)(Runs)  # Each holds a compiled program.


def tuned(task_name: str, optimizer: str) -> Setting:
    """The search's result. Muon starts from a guess, and every other optimizer from Muon's best."""
    if task_name in HELD_OUT_TASKS:
        return tuned("width 48, batch 32", optimizer)
    if optimizer == "Muon":
        start = MUON_STARTS.get(task_name, Setting(-1, -2, 0, 0))
    else:
        start = tuned(task_name, "Muon").moved("rate", RATE_OFFSETS.get(optimizer, 0))
    return runs(task_name, optimizer).tune(start)
