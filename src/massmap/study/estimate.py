"""The time, memory and disk space of a study, estimated from a timed sample of its jobs."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import dropwhile, groupby
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from threadpoolctl import threadpool_limits

from massmap.inference.emulator import Emulator
from massmap.simulation.forward_model import ForwardModel
from massmap.simulation.suites.suite import Suite
from massmap.study.cache import Store
from massmap.study.config.sections import Settings
from massmap.study.config.study_file import load_settings
from massmap.study.executor import count_maps, group_jobs
from massmap.study.infer import read_arrays
from massmap.study.pipelines.measuring import Job, generate_tiles, measure_products, run_job
from massmap.study.plan import Plan
from massmap.utils.threads import limit_to_one_thread

_SAMPLE_SECONDS = 2.0
# Inference and the report are bound by the interpreter. These are their costs, in units of the time
# that `_time_interpreter` takes.
_INFERENCE_UNITS = {"fixed": 60, "bin": 0.6, "replicate": 0.15, "mock": 0.6}
_SERIAL_UNITS = {"fixed": 330, "pipeline": 30}  # starting workers, and the report
_RESULT_BYTES = 6.5e6  # for one pipeline: its results, cached analysis, chains and figures
_CLIENT_BYTES = 350e6
# A worker's memory while it infers: the libraries that it draws with, the float64 copies that it
# makes of a table, and the matrices of the folds.
_DRAWING_BYTES = 250e6
_TABLE_COPIES = 12
_MATRIX_COPIES = 16


@dataclass(frozen=True)
class Estimate:
    """The work that a study has left.

    Attributes:
        maps: The number of noisy maps that each method must reconstruct.
        maps_done: How many of those maps are already stored.
        map_seconds: The time that the remaining maps take on one core.
        inference_seconds: The time of the inference on one core, as if none of it were stored.
        serial_seconds: Starting, and drawing the report, which more cores shorten little.
        worker_bytes: The memory that each worker needs.
        client_bytes: The memory that the command itself needs.
        disk_bytes: The disk space that the study's directory will gain.
    """

    maps: int
    maps_done: int
    map_seconds: float
    inference_seconds: float
    serial_seconds: float
    worker_bytes: float
    client_bytes: float
    disk_bytes: float

    @property
    def core_hours(self) -> float:
        """The processor time of all stages together, in hours."""
        return (self.map_seconds + self.inference_seconds + self.serial_seconds) / 3600

    def seconds_on(self, cores: int) -> float:
        """Return the elapsed time in seconds on this many cores."""
        return (self.map_seconds + self.inference_seconds) / cores + self.serial_seconds


def estimate_study(
    settings: str | Path | dict[str, Any] = "quick",
    folder: str | Path = "massmap-study",
    *,
    simulator: Suite | ForwardModel | None = None,
) -> Estimate:
    """Time a few of a study's jobs in this process. It stores only preprocessed inputs."""
    parsed, directory = load_settings(settings), Path(folder).absolute()
    with limit_to_one_thread(), threadpool_limits(1):
        if parsed.arrays and simulator is None:
            shapes = [i.table.statistics.shape for i in read_arrays(parsed, parsed.arrays)[0]]
            return _estimate_inference(parsed, [count for _, count in shapes], shapes[0][0])
        plan = Plan.from_settings(parsed, directory, simulator)
        # Until the pilot jobs have run, provisional edges are used, which cost the same.
        plan = plan.fit_edges(Store(directory, plan.model, plan.pilots.values()).get_value)
        bin_counts = [len(plan.select_bins(pipeline)) for pipeline in plan.pipelines]
        store = Store(directory, plan.model, plan.all_products)
        tasks = list(group_jobs(plan, store.find_missing(plan.generate_jobs())))
        seconds = _estimate_map_seconds(plan, tasks) if tasks else 0.0
        map_count = count_maps(plan.generate_jobs())
        remaining = sum(map(count_maps, tasks))
        base = _estimate_inference(plan.settings, bin_counts, map_count)
    bytes_per_map = 4 * sum(bin_counts) + 200 * len(plan.products)  # with its bookkeeping
    cached = sum(map(len, tasks)) * plan.model.suite.get_cached_bytes()
    return replace(
        base,
        maps=map_count,
        maps_done=map_count - remaining,
        map_seconds=seconds,
        client_bytes=base.client_bytes + 3 * map_count * bytes_per_map,
        disk_bytes=base.disk_bytes + (remaining + 4 * map_count) * sum(bin_counts) + cached,
    )


def _estimate_inference(settings: Settings, bin_counts: list[int], row_count: int) -> Estimate:
    """Estimate the cost of inference from tables of `row_count` rows, one for each bin count."""
    unit = _time_interpreter()
    cost = _INFERENCE_UNITS
    size = max(1, row_count / 1000) ** 0.7
    per_pipeline = size * (cost["fixed"] + cost["replicate"] * settings.inference.bootstrap)
    per_pipeline += cost["mock"] * settings.simulations.mocks
    inference = unit * (per_pipeline * len(bin_counts) + cost["bin"] * sum(bin_counts))
    arrays = 8 * max(bin_counts) * (_TABLE_COPIES * row_count + _MATRIX_COPIES * max(bin_counts))
    memory = psutil.Process().memory_info().rss + _DRAWING_BYTES + arrays
    serial = unit * (_SERIAL_UNITS["fixed"] + _SERIAL_UNITS["pipeline"] * len(bin_counts))
    disk_bytes = _RESULT_BYTES * len(bin_counts)
    return Estimate(0, 0, 0, inference, serial, memory, _CLIENT_BYTES, disk_bytes)


def _time_interpreter() -> float:
    """Time a small emulator fit, which measures how fast this machine runs Python."""
    nodes = np.random.default_rng(0).normal(size=(25, 4))
    samples = np.sin(nodes @ np.arange(80).reshape(4, 20) / 80)[:, None]
    return float(np.median([_time_call(Emulator.fit, nodes, samples)[0] for _ in range(5)]))


def _estimate_map_seconds(plan: Plan, tasks: list[list[Job]]) -> float:
    """Estimate the core-seconds of the tasks: simulations, products, and point and tile set-up."""
    jobs = [job for task in tasks for job in task]
    run_job(plan.model, jobs[0].split(1)[0])  # loads the kernels
    draw_counts = Counter(products for job in jobs for products in job.draws.values())
    ((commonest, _),) = draw_counts.most_common(1)

    def time_job(job: Job, products: tuple[Any, ...]) -> tuple[float, float]:
        """Return the seconds to simulate the job, and to measure `products` on it."""
        seconds, tile = _time_call(next, generate_tiles(plan.model, job))
        arguments = plan.model, job.realisation, 0, tile, products
        return seconds, _time_call(measure_products, *arguments)[0]

    def get_key(job: Job) -> tuple[float, ...]:
        return plan.get_setup_key(job.realisation)

    sample = []
    started = time.perf_counter()
    first_key = get_key(jobs[0])
    for job in list(dropwhile(lambda job: get_key(job) == first_key, jobs)) or jobs:
        sample.append(time_job(job, commonest))
        if len(sample) > 3 and time.perf_counter() - started > _SAMPLE_SECONDS:
            break
    # Only the first job of the sample includes a set-up, so its excess measures that cost.
    simulation, measurement = median = np.median(sample[1:] or sample, axis=0)
    point_setup, tile_setup = (sample[0] - median).clip(0)
    cost = {p: measurement if p == commonest else time_job(job, p)[1] for p in draw_counts}
    point_count = sum(1 for _ in groupby(jobs, get_key))
    tile_count = sum(1 for _ in groupby(job.realisation.tile for job in jobs))
    setup = point_count * point_setup + tile_count * tile_setup
    return float(len(jobs) * simulation + sum(n * cost[p] for p, n in draw_counts.items()) + setup)


def _time_call(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - started, result
