"""Progress callbacks and their display."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Called with a stage's name, its completed count and its total count.
Progress = Callable[[str, int, int], None]


def ignore_progress(stage: str, done: int, total: int) -> None:
    """Discard a progress update."""


@contextmanager
def show_progress(delay_seconds: float = 0.0) -> Iterator[Progress]:
    """Yield a callback that draws bars on a terminal, or else logs every 10% of a stage.

    Nothing is shown for the first `delay_seconds`, so that short jobs print nothing.
    """
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    start_time = time.monotonic() + delay_seconds
    columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
    bars = progress.Progress(*columns, console=console, disable=not console.is_terminal)
    task_ids: dict[str, progress.TaskID] = {}
    logged_deciles: dict[str, int] = {}

    def update(stage: str, done: int, total: int) -> None:
        if time.monotonic() < start_time:
            return
        if stage not in task_ids:
            bars.start()
            task_ids[stage] = bars.add_task(stage, total=total, completed=done)
        bars.update(task_ids[stage], completed=done)
        if not bars.disable:
            return
        decile = 10 * done // total
        if logged_deciles.get(stage) != decile:
            logged_deciles[stage] = decile
            console.print(f"{stage}: {done} of {total}")

    try:
        yield update
    finally:
        if not bars.disable:
            bars.stop()
