"""Whole studies: their time, their scaling, and killing them."""

import os
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from timing import MASSMAP, print_header, print_row, time_call, time_process

import massmap
from massmap.study.cluster import Workers

SMALL = """
methods = ["ks", "mcalens"]
statistics = ["gaussian_peaks"]
[survey]
tiles = 1
side_pixels = {side}
[simulations]
training = {training}
covariance = {covariance}
[inference]
bootstrap = 10
"""


class _MapsDone(Exception):
    pass


def _write_small_study(directory, side=240, factor=1):
    text = SMALL.format(side=side, training=2 * factor, covariance=30 * factor)
    (file := Path(directory) / f"{side}-{factor}.toml").write_text(text)
    return file


def run_quick(directory=None):
    """The default study, beside its dry run."""
    print_header("The quick study", "Work", "Seconds", "MB, all processes")
    with tempfile.TemporaryDirectory() as name:
        directory = directory or name
        estimate = massmap.estimate_study("quick", directory)
        memory = (2 * estimate.worker_bytes + estimate.client_bytes) / 1e6
        print_row("Dry run's estimate", estimate.seconds_on(2), memory)
        print_row(
            "`massmap study`", *time_process(*MASSMAP, "study", "-o", directory, "--workers", 2)
        )
        print_row("`massmap report`", *time_process(*MASSMAP, "report", directory))


def _time_map_stage(file, directory, workers):
    """Seconds from the first task's start to the last one's end, on workers that are warm."""

    def stop_after_maps(stage, done, total):
        if stage == "Maps" and done == total:
            raise _MapsDone

    def run(settings, output):
        try:
            massmap.run_study(
                settings, Path(directory) / output, client=client, progress=stop_after_maps
            )
        except _MapsDone:
            return

    with Workers(count=workers) as pool:
        client = pool.client
        client.run(massmap.estimate_study, _write_small_study(directory, 32))
        return time_call(lambda: run(file, f"out-{workers}"))


def run_scaling():
    """One worker against two, ten times the realisations, and the scheduler's own cost."""
    print_header("Scaling", "Work", "Seconds", "MB, all processes")
    with tempfile.TemporaryDirectory() as directory:
        for workers in (1, 2):
            print_row(
                f"164 maps on {workers} workers",
                _time_map_stage(_write_small_study(directory, 240, 2), directory, workers),
                "",
            )
        for factor in (1, 10):
            study = (
                *MASSMAP,
                "study",
                _write_small_study(directory, 128, factor),
                "-o",
                Path(directory) / f"x{factor}",
            )
            print_row(f"A whole study of {82 * factor} maps", *time_process(*study))
    with Workers() as pool:
        elapsed = [
            time_call(lambda n=n: list(pool.map_unordered(max, 0, range(n)))) for n in (10, 1000)
        ]
    print_row("1,000 empty tasks", elapsed[1], "")


def run_kills():
    """SIGKILL at 20 random moments, each followed by the same command until a study ends."""
    print_header("Kills", "Studies", "Kills after the maps", "Longest wait (s)", "Same results")
    rng, devnull = np.random.default_rng(0), subprocess.DEVNULL
    with tempfile.TemporaryDirectory() as name:
        directory, after_maps, study_index = Path(name), [], 0
        study = [*MASSMAP, "study", _write_small_study(name, 96, 2), "-o"]
        time_process(*study, directory / "whole")
        arrivals = sorted(p.stat().st_mtime for p in (directory / "whole/statistics").iterdir())
        while len(after_maps) < 20:
            output = directory / str(study_index)
            run = subprocess.Popen(
                [*study, output], stdout=devnull, stderr=devnull, start_new_session=True
            )
            try:
                run.wait(rng.uniform(2, 12))
                study_index += 1
            except subprocess.TimeoutExpired:
                os.killpg(run.pid, signal.SIGKILL)
                run.wait()
                after_maps.append(len(list(output.glob("statistics/[0-9a-f]*"))) >= len(arrivals))
        time_process(*study, output)
        outputs = ["whole", *map(str, range(study_index + 1))]
        results = {(directory / out / "results.json").read_bytes() for out in outputs}
        print_row(study_index + 1, sum(after_maps), np.diff(arrivals).max(), len(results) == 1)
