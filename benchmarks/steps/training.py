"""Training quality of each rule beside AdamW and Muon, all tuned by the same search.

It takes about half an hour on two cores. Finished runs are kept, so it can be stopped and resumed.
"""

import argparse
import functools
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

from benchmarks.steps.tasks import HARD_TASKS, SPLIT_TASK, TASKS, WIDE_TASK
from benchmarks.steps.tuning import FINAL_SEEDS, MOMENTA, Runs
from benchmarks.timing import describe_machine, median_seconds, print_table

GOOD = 1.04  # A good rate comes within this factor of the best loss on Muon's curve.
COMPARED = ("AdamW", "Muon", "drosd", "wasserstein", "shrinkage, GradientNoise")
SHARES = (0.8, 0.9, 1.0, 1.1)


class Study:
    """Every optimizer on one task, with the Adam rate for the other parameters that suits Muon."""

    def __init__(self, folder, name, task):
        self.name, self.task = name, task
        self.runs = functools.cache(functools.partial(Runs, folder, name, task))
        self.rest_rate = self.runs("Muon").best_rest_rate()

    def curve(self, optimizer):
        return self.runs(optimizer).curve(self.rest_rate)

    def setting(self, optimizer, momenta=MOMENTA):
        return self.runs(optimizer).tune(self.rest_rate, momenta)

    def final(self, optimizer, momenta=MOMENTA, steps=None):
        return self.runs(optimizer).over(FINAL_SEEDS, self.setting(optimizer, momenta), steps)

    def good_span(self, optimizer):
        """The highest good rate over the lowest, interpolated in the logarithm of the rate."""
        rates, losses = np.array(list(self.curve(optimizer).items())).T
        fine = np.geomspace(rates[0], rates[-1], 2000)
        losses = np.interp(np.log(fine), np.log(rates), np.minimum(losses, 10))
        good = fine[losses <= GOOD * min(self.curve("Muon").values())]
        return good[-1] / good[0] if len(good) else 0.0

    def share_to_match_muon(self):
        """The share of Muon's steps in which drosd, on a schedule that short, ends as low."""
        losses = [
            self.final("drosd", MOMENTA[:1], round(share * self.task.steps)).mean()
            for share in SHARES
        ]
        best_so_far = np.minimum.accumulate(losses)
        return np.interp(self.final("Muon").mean(), best_so_far[::-1], SHARES[::-1], left=np.inf)


def summary(losses):
    return f"{losses.mean():.3f} ± {losses.std(ddof=1) / np.sqrt(len(losses)):.3f}"


def loss_rows(studies, optimizers):
    for optimizer in optimizers:
        yield optimizer, *(summary(study.final(optimizer)) for study in studies)
        if optimizer == "drosd":
            yield "drosd, rate alone", *(summary(s.final("drosd", MOMENTA[:1])) for s in studies)
        jax.clear_caches()


def plot(studies, path):
    figure, grid = plt.subplots(2, 3, figsize=(12, 7), layout="constrained")
    for axes, study in zip(grid.T.flat, studies, strict=True):
        for optimizer in COMPARED:
            rates, losses = zip(*study.curve(optimizer).items(), strict=True)
            width = 2.5 if optimizer in ("Muon", "drosd") else 1
            axes.semilogx(rates, np.minimum(losses, 10), ".-", linewidth=width, label=optimizer)
        best = min(study.curve("Muon").values())
        axes.axhline(GOOD * best, color="grey", linestyle=":", label="within 4% of Muon's best")
        axes.set(title=study.name, ylim=(0.95 * best, 1.35 * best))
    figure.supxlabel("learning rate of the hidden matrices")
    figure.supylabel("validation loss")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(path, dpi=80)


def rules(folder):
    studies = [Study(folder, *item) for item in TASKS.items()]
    print_table(["validation loss", *TASKS], loss_rows(studies, COMPARED))
    spans = ([name, *(f"{s.good_span(name):.1f}" for s in studies)] for name in COMPARED)
    print_table(["span of good rates", *TASKS], spans)
    plot(studies, folder / "loss-against-rate.png")


def steps(folder):
    studies = (Study(folder, name, task) for name, task in TASKS.items() if "transformer" in name)
    rows = (
        (s.name, f"{s.share_to_match_muon():.2f}", f"{s.good_span('drosd, p=3'):.1f}")
        for s in studies
    )
    print_table(["task", "share of Muon's steps", "span of good rates at p=3"], rows)


def radius(folder):
    studies = [Study(folder, *item) for item in HARD_TASKS.items()]
    optimizers = ["Muon", "drosd", "drosd, GradientNoise"]
    print_table(["validation loss", *HARD_TASKS], loss_rows(studies, optimizers))
    # At p = 2 the Wasserstein rule is the shrinkage rule with no radius.
    split = Study(folder, "heavy-tailed microbatches", SPLIT_TASK)
    optimizers = ["Muon", "wasserstein", "shrinkage, MicrobatchNoise"]
    print_table(["validation loss", split.name], loss_rows([split], optimizers))


def wall_time(folder):
    study = Study(folder, "wide MLP", WIDE_TASK)
    share = min(study.share_to_match_muon(), SHARES[-1])
    lengths = {"Muon": WIDE_TASK.steps, "drosd": int(np.ceil(share * WIDE_TASK.steps))}
    momenta = {"Muon": MOMENTA, "drosd": MOMENTA[:1]}

    def whole_run(name):
        rate, momentum, rest_rate = study.setting(name, momenta[name])
        options = {"rate": rate, "momentum": momentum, "rest_rate": rest_rate}
        return functools.partial(study.runs(name).train, 0, lengths[name], **options)

    times = median_seconds({name: whole_run(name) for name in lengths}, rounds=3)
    rows = (
        (name, length, summary(study.final(name, momenta[name], length)), f"{times[name]:.1f}")
        for name, length in lengths.items()
    )
    print_table(["wide MLP", "steps", "validation loss", "seconds"], rows)


def main():
    parts = {"rules": rules, "steps": steps, "radius": radius, "time": wall_time}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    parser.add_argument("--folder", type=Path, default=Path("build/training"))
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    print(describe_machine())
    for name in [args.part] if args.part else parts:
        parts[name](args.folder)


if __name__ == "__main__":
    main()
