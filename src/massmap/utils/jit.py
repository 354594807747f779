"""Decorators that compile kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba

from massmap.utils.threads import choose_thread_count, run_row_blocks


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` on first use, and cache the machine code if a directory is writable."""
    compile_ = partial(numba.njit, nogil=True, fastmath=True, error_model="numpy")
    try:
        return compile_(cache=True)(function)
    except RuntimeError:
        return compile_()(function)


def row_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Turn ``function(start, stop, out, ...)`` into ``function(out, ...)`` over all rows of out.

    Large maps are split among threads, so the function may write only to its own rows.
    """
    compiled = kernel(function)

    def run_kernel(out: Any, *args: Any) -> None:
        count = choose_thread_count(out.size)
        if count == 1:
            compiled(0, len(out), out, *args)
        else:
            run_row_blocks(lambda start, stop: compiled(start, stop, out, *args), len(out), count)

    return run_kernel
