"""Timing and reporting shared by the benchmarks."""

import functools
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax


def seconds(run: Callable[[], object]) -> float:
    """Wall time of one call, up to the moment its JAX results are ready."""
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def compiled_call(function: Callable, *arguments: object) -> tuple[Callable, float, float]:
    """The compiled call as a closure, the seconds that compiling took, and its workspace in MB."""
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*arguments).compile()
    elapsed = time.perf_counter() - start
    workspace = compiled.memory_analysis().temp_size_in_bytes / 1e6
    return functools.partial(compiled, *arguments), elapsed, workspace


def median_seconds(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int = 7, turn: float = 0.05
) -> dict[str, float]:
    """Median time of each contender, after a warm-up call.

    They take turns of at least `turn` seconds, so that a drifting machine slows all alike.
    """
    for run in contenders.values():
        seconds(run)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            calls = [seconds(run)]
            while sum(calls) < turn:
                calls.append(seconds(run))
            times[name].append(statistics.median(calls))
    return {name: statistics.median(turns) for name, turns in times.items()}


def describe_machine() -> str:
    return (
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores, "
        f"Python {platform.python_version()}, jax {jax.__version__}"
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a Markdown table, each row as soon as it is ready."""
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
