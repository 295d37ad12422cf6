"""Training quality of each rule beside Muon, SOAP and AdamW, all tuned by the same search.

All its parts take about two hours of one core. Finished runs are kept in build/training, so it can
be stopped and resumed.
"""

import argparse
import functools

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.plots import save
from benchmarks.steps.tasks import HARD_TASKS, HELD_OUT_TASKS, IMAGE_TASKS, SPLIT_TASKS, TEXT_TASKS
from benchmarks.steps.tuning import runs, tuned
from benchmarks.timing import describe_machine, median_seconds, print_table

PEERS = ("Muon", "whitened", "wide blocks", "SOAP")
# SOAP's search is the slowest by far, so it leaves out the two dearest tasks.
TASKS_WITHOUT_SOAP = ("width 96, batch 32", "width 48, 2,000 steps")
SWEPT_TASKS = ("width 48, batch 32", "MLP, batch 32")
GOOD = 1.04  # A good rate comes within this factor of Muon's best loss.
TIMED_STEPS = 100


def summary(losses):
    return f"{losses.mean():.3f} ± {losses.std(ddof=1) / np.sqrt(len(losses)):.3f}"


def entrants(task, optimizers=PEERS):
    return [name for name in optimizers if name != "SOAP" or task not in TASKS_WITHOUT_SOAP]


def print_losses(tasks, optimizers, setting=tuned):
    def row(task):
        names = entrants(task, optimizers)
        return task, *(summary(runs(task, name).final(setting(task, name))) for name in names)

    print_table(["Validation loss", *optimizers], map(row, tasks))


def losses_by_share(task, optimizer):
    """Mean losses on ever shorter schedules, to the first that is no better than Muon's."""
    setting, target = tuned(task, optimizer), runs(task, "Muon").final(tuned(task, "Muon")).mean()
    losses = {}
    for share in np.arange(10, 0, -1) / 10:
        losses[share] = runs(task, optimizer).final(setting, share).mean()
        if losses[share] >= target:
            break
    return losses


def share_of_steps(task, optimizer):
    """Of Muon's, to end as low as it does. Infinite if as many steps are not enough."""
    shares, losses = zip(*losses_by_share(task, optimizer).items(), strict=True)
    return np.interp(losses_by_share(task, "Muon")[1.0], losses[-2:], shares[-2:], left=np.inf)


def seconds_per_step(task):
    """With the forward and backward passes."""
    settings = {name: tuned(task, name).options() for name in entrants(task)}
    calls = {
        name: functools.partial(runs(task, name).train, 0, TIMED_STEPS, **options)
        for name, options in settings.items()
    }
    return {name: time / TIMED_STEPS for name, time in median_seconds(calls, rounds=3).items()}


def losses_by_rate(task, optimizer):
    """From Muon's best setting, by factors of two each way, to the first rate that is not good."""
    best = tuned(task, "Muon")
    limit, losses = GOOD * runs(task, "Muon").loss(best), {}
    for way in (-2, 2):
        setting, loss = best, 0
        while loss <= limit or setting == best.moved("rate", way):
            loss = losses[setting.options()["rate"]] = runs(task, optimizer).loss(setting)
            setting = setting.moved("rate", way)
    return *np.array(sorted(losses.items())).T, limit


def whitening():
    print_losses(TEXT_TASKS | HELD_OUT_TASKS | IMAGE_TASKS, PEERS)
    rows = (
        (task, name, *(f"{value:.2g}" for value in tuned(task, name).options().values()))
        for task in TEXT_TASKS | IMAGE_TASKS
        for name in entrants(task)
    )
    print_table(["Task", "Optimizer", "Rate", "Adam's rate", "Weight decay", "Momentum"], rows)


def gains():
    tasks, rows = TEXT_TASKS | HELD_OUT_TASKS, []
    figure, grid = plt.subplots(2, len(tasks), figsize=(15, 6), sharey="col", layout="constrained")
    for (by_steps, by_time), (task, details) in zip(grid.T, tasks.items(), strict=True):
        pace = seconds_per_step(task)
        for name in pace:
            shares, losses = np.array(list(losses_by_share(task, name).items())).T
            by_steps.plot(details.steps * shares, losses, "o-", label=name)
            by_time.plot(details.steps * shares * pace[name], losses, "o-")
        for axes in by_steps, by_time:
            axes.axhline(losses_by_share(task, "Muon")[1.0], color="grey", linestyle=":")
        by_steps.set(title=task, xlabel="steps")
        by_time.set(xlabel="seconds")
        for name in entrants(task)[1:]:
            share, cost = share_of_steps(task, name), pace[name] / pace["Muon"]
            rows.append((task, name, *(f"{x:.2f}" for x in (share, cost, share * cost))))
    print_table(["Over Muon's", "Optimizer", "Steps", "Time a step", "Time to its loss"], rows)
    figure.supylabel("validation loss at the end of the schedule")
    grid[0, 0].legend()
    save(figure, "loss-against-steps-and-time")


def rates():
    names, rows = ("Muon", "drosd", "whitened"), []
    figure, grid = plt.subplots(1, len(SWEPT_TASKS), figsize=(9, 3.4), layout="constrained")
    for axes, task in zip(grid, SWEPT_TASKS, strict=True):
        spans = []
        for name in names:
            tried, losses, limit = losses_by_rate(task, name)
            axes.semilogx(tried, losses, ".-", label=name)
            fine = np.geomspace(tried[0], tried[-1], 2000)
            good = fine[np.interp(np.log(fine), np.log(tried), np.minimum(losses, 10)) <= limit]
            spans.append(f"{good[-1] / good[0]:.1f}" if len(good) else "none")
        axes.axhline(limit, color="grey", linestyle=":")
        axes.set(title=task, xlabel="rate of the hidden matrices", ylim=(None, 1.03 * limit))
        axes.tick_params(which="minor", labelbottom=False)
        rows.append((task, *spans))
    print_table(["Span of good rates", *names], rows)
    grid[0].set(ylabel="validation loss")
    grid[0].legend()
    save(figure, "loss-against-rate")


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
    parts = {part.__name__: part for part in (whitening, gains, rates, swap, rules, radius)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    part = parser.parse_args().part
    print(describe_machine())
    for name in [part] if part else parts:
        parts[name]()


if __name__ == "__main__":
    main()
