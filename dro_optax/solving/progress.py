"""A progress line that stays out of the way of short runs."""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterator

QUIET_SECONDS = 5.0


@contextlib.contextmanager
def progress_line(label: str, is_enabled: bool) -> Iterator[Callable[[float], None]]:
    """Yields `show(value)`, to call after each piece of work."""
    start = time.monotonic()
    first_due = due = start + QUIET_SECONDS
    counter = itertools.count(1)

    def show(value: float) -> None:
        nonlocal due
        count, now = next(counter), time.monotonic()
        if is_enabled and now >= due:
            due = now + 1
            line = f"{label} {count}: value {value:.6g}, {now - start:.0f} s"
            print(f"\r{line:60}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if due != first_due:
            print(file=sys.stderr)
