"""The thread limit, and parallel loops over maps and their rows."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

from massmap.utils.errors import require_positive

# With fewer pixels per thread, waking a thread costs more than it saves.
_MIN_PIXELS_PER_THREAD = 250_000
# On smaller maps most time is spent in the interpreter, so threads contend for the GIL.
_MIN_PARALLEL_PIXELS = 6000

_max_threads: int | None = None


@cache
def count_available_cores() -> int:
    """Count the cores that this process may use, within a cluster allocation or container quota."""
    from dask.system import cpu_count  # slow to import, and not needed for small maps

    return cpu_count()


def set_threads(count: int | None) -> None:
    """Let one map use at most `count` cores, or all of them if it is None, as by default.

    The results do not depend on the number of threads.
    """
    global _max_threads
    if count is not None:
        require_positive("the thread count", count)
    _max_threads = count


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Limit each map to one core within the block, and then restore the earlier limit."""
    previous = _max_threads
    set_threads(1)
    try:
        yield
    finally:
        set_threads(previous)


def choose_thread_count(pixel_count: int) -> int:
    """Return the number of threads for an array of `pixel_count` pixels."""
    count = pixel_count // _MIN_PIXELS_PER_THREAD
    return 1 if count < 2 else min(count, _max_threads or count_available_cores())


def map_in_parallel[T, R](
    function: Callable[[T], R], items: Iterable[T], pixel_count: int
) -> Iterator[R]:
    """Yield `function(item)` for each item in order; each processes `pixel_count` pixels.

    Items run concurrently on the cores that the threads within one map leave idle.
    """
    if pixel_count < _MIN_PARALLEL_PIXELS:
        yield from map(function, items)
        return
    core_count = _max_threads or count_available_cores()
    with ThreadPoolExecutor(max(1, core_count // choose_thread_count(pixel_count))) as pool:
        yield from pool.map(function, items)


def run_row_blocks(
    function: Callable[[int, int], object], row_count: int, thread_count: int
) -> None:
    """Call ``function(start, stop)`` on consecutive blocks of rows, one block per thread."""
    bounds = [row_count * i // thread_count for i in range(thread_count + 1)]
    futures = [
        _get_pool(os.getpid()).submit(function, *bounds[i : i + 2]) for i in range(1, thread_count)
    ]
    function(bounds[0], bounds[1])
    for future in futures:
        future.result()


@cache
def _get_pool(pid: int) -> ThreadPoolExecutor:
    """Return the pool of process `pid`; a forked child does not inherit its parent's threads."""
    return ThreadPoolExecutor(count_available_cores())
