"""A progress line that stays out of the way of short runs."""

import contextlib
from collections.abc import Callable, Iterator

from tqdm import tqdm

QUIET_SECONDS = 5.0

Show = Callable[[float], None]


@contextlib.contextmanager
def progress_line(label: str, unit: str, is_enabled: bool) -> Iterator[Show]:
    """Yields `show(value)`, to call after each piece of work."""
    with tqdm(desc=label, unit=f" {unit}", delay=QUIET_SECONDS, disable=not is_enabled) as line:

        def show(value: float) -> None:
            line.set_postfix_str(f"value {value:.6g}", refresh=False)
            line.update()

        yield show
