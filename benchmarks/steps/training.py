"""Training quality of each rule beside Muon, SOAP and AdamW, all tuned by the same search.

It takes about an hour and a half of one core. Finished runs are kept in build/training, so it can
be stopped and resumed.
"""

import argparse

import numpy as np

from benchmarks.steps.tasks import HARD_TASKS, IMAGE_TASKS, SPLIT_TASKS, TEXT_TASKS
from benchmarks.steps.tuning import runs, tuned
from benchmarks.timing import describe_machine, print_table


def summary(losses):
    return f"{losses.mean():.3f} ± {losses.std(ddof=1) / np.sqrt(len(losses)):.3f}"


def print_losses(tasks, optimizers, setting=tuned):
    def row(task):
        return task, *(summary(runs(task, name).final(setting(task, name))) for name in optimizers)

    print_table(["Validation loss", *optimizers], map(row, tasks))


def swap():
    """`drosd` at the arguments that suit Muon best."""
    tasks = TEXT_TASKS | IMAGE_TASKS | HARD_TASKS
    print_losses(tasks, ["Muon", "drosd"], lambda task, _: tuned(task, "Muon"))


def rules():
    tasks = ["width 48, batch 32", "MLP, batch 512"]
    print_losses(tasks, ["Muon", "drosd", "AdamW", "wasserstein", "shrinkage, GradientNoise"])


def radius():
    print_losses(HARD_TASKS, ["Muon", "drosd", "drosd, GradientNoise"])
    # At p = 2 the Wasserstein rule is the shrinkage rule with no radius.
    print_losses(SPLIT_TASKS, ["Muon", "wasserstein", "shrinkage, MicrobatchNoise"])


def main():
    parts = {part.__name__: part for part in (swap, rules, radius)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    part = parser.parse_args().part
    print(describe_machine())
    for name in [part] if part else parts:
        parts[name]()


if __name__ == "__main__":
    main()
