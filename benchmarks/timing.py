"""Timing in FFTs, a unit that hides most of a shared machine's noise."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import scipy.fft

_UNIT_INPUT = np.ones((600, 600), np.complex64)
DATA = Path(__file__).parents[2] / "shared/data"
MASSMAP = [sys.executable, "-m", "massmap"]


def get_study_directory(study):
    """Return a directory under MASSMAP_BENCHMARKS if it is set, so that a study can resume."""
    return Path(os.environ.get("MASSMAP_BENCHMARKS") or tempfile.mkdtemp()) / study


def time_call(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def time_best(work, budget_seconds=1.5, min_runs=2):
    """Return the minimum time of several runs, in seconds and in FFTs. The first run may compile.

    An FFT is the best of 40 or more timings of scipy.fft.fft2 at 600x600, taken between the runs.
    """
    runs, units = [], []
    while len(runs) < min_runs or (sum(runs) < budget_seconds and len(runs) < 30):
        units += [
            time_call(lambda: scipy.fft.fft2(_UNIT_INPUT)) for _ in range(max(2, 40 - len(units)))
        ]
        runs.append(time_call(work))
    return min(runs), min(runs) / min(units)


def time_process(*arguments, status=0):
    """Return the wall seconds of a command, and the peak megabytes of it and its children."""
    started, peak = time.perf_counter(), 0
    child = psutil.Popen(
        list(map(str, arguments)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
        try:
            peak = max(peak, sum(p.memory_info().rss for p in [child, *child.children(True)]))
        except psutil.Error:
            continue
        time.sleep(min(0.5, 0.005 + (time.perf_counter() - started) / 100))
    if os.waitstatus_to_exitcode(ended[1]) != status:
        raise RuntimeError(f"{arguments} failed")
    return time.perf_counter() - started, peak / 1e6


def print_row(*cells):
    """Print a row of a Markdown table."""
    print(
        "|",
        " | ".join(
            f"{c:,.0f}"
            if isinstance(c, float) and c >= 100
            else f"{c:.3g}"
            if isinstance(c, float)
            else str(c)
            for c in cells
        ),
        "|",
        flush=True,
    )


def print_header(title, *cells):
    print(f"\n## {title}\n")
    print_row(*cells)
    print_row(*["---"] * len(cells))
