"""Running a plan's maps and analyses on Dask workers, storing each as it finishes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path

from massmap.results.constraint import Constraint
from massmap.results.files import load_record, save_record
from massmap.simulation.forward_model import ForwardModel
from massmap.study.analysis.constraint import ANALYSIS_STEP_COUNT, analyse_pipeline
from massmap.study.analysis.inputs import AnalysisInputs
from massmap.study.cache import Store
from massmap.study.cluster import Workers
from massmap.study.pipelines.measuring import Job, ProductValues, run_job
from massmap.study.plan import Plan
from massmap.utils.errors import InputError
from massmap.utils.progress import Progress

# About ten seconds: little is lost in an interruption, and a cosmology's set-up is amortised.
_PIXELS_PER_TASK = 4_000_000
_MAPS_PER_TASK = 100
_MAX_FAILURES_SHOWN = 3


@dataclass
class TaskResult:
    """The values of the jobs that succeeded, and the error message of each that failed."""

    values: ProductValues = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)


def measure_all(
    plan: Plan, directory: Path, workers: Workers, progress: Progress
) -> tuple[Plan, Store]:
    """Measure all missing values; return the plan with its fitted edges, and the full store."""
    if pilots := plan.list_pilot_jobs():
        store = Store(directory, plan.model, plan.pilots.values())
        tasks = [[job] for job in store.find_missing(pilots)]
        if plan.model.suite.reads_full_skies:
            tasks = list(group_jobs(plan, store.find_missing(pilots)))
        _run_tasks(store, plan.model, tasks, workers, partial(progress, "Bin edges"), len(pilots))
        plan = plan.fit_edges(store.get_value)
    store = Store(directory, plan.model, plan.all_products)
    tasks = list(group_jobs(plan, store.find_missing(plan.generate_jobs())))
    map_count = count_maps(plan.generate_jobs())
    _run_tasks(store, plan.model, tasks, workers, partial(progress, "Maps"), map_count)
    return plan, store


def group_jobs(plan: Plan, jobs: Iterable[Job]) -> Iterator[list[Job]]:
    """Group consecutive jobs that have the same parameter names into tasks.

    A task ends with a cosmology once it is a quarter full, so that few are set up twice.
    For a suite that reads full-sky maps, each task is one realisation of the sky.
    """
    if plan.model.suite.reads_full_skies:
        for _, run in groupby(jobs, lambda job: plan.get_setup_key(job.realisation)):
            yield list(run)
        return
    pixel_count = plan.pixel_count * plan.model.source_bins
    max_map_count = min(max(1, _PIXELS_PER_TASK // pixel_count), _MAPS_PER_TASK)
    runs = groupby(jobs, lambda job: (job.realisation.group, list(job.realisation.values)))
    for (group, _), run in runs:
        # The covariance set comes last with one set-up, so small tasks let workers end together.
        limit = max(1, max_map_count // 4) if group == "covariance" else max_map_count
        parts = (part for job in run for part in job.split(2 * max_map_count))
        yield from _pack_jobs(plan, parts, limit)


def _pack_jobs(plan: Plan, jobs: Iterable[Job], max_map_count: int) -> Iterator[list[Job]]:
    """Pack consecutive jobs into tasks of about `max_map_count` maps or fewer."""
    task: list[Job] = []
    for job in jobs:
        if task:
            previous = plan.get_cosmology(task[-1].realisation)
            is_new_cosmology = plan.get_cosmology(job.realisation) != previous
            limit = max_map_count // 4 if is_new_cosmology else max_map_count
            if count_maps(task) + len(job.draws) > limit:
                yield task
                task = []
        task.append(job)
    yield task


def count_maps(jobs: Iterable[Job]) -> int:
    """Count the noisy maps that each method must reconstruct."""
    return sum(len(job.draws) for job in jobs)


def run_task(model: ForwardModel, jobs: list[Job]) -> TaskResult:
    """Run the jobs. An InputError fails only its own job."""
    result = TaskResult()
    for job in jobs:
        try:
            result.values |= run_job(model, job)
        except InputError as error:
            result.failures.append(str(error))
            if model.suite.reads_full_skies:  # the other jobs would fail on the same file
                break
    return result


def _run_tasks(
    store: Store,
    model: ForwardModel,
    tasks: list[list[Job]],
    workers: Workers,
    progress: Callable[[int, int], None],
    total: int,
) -> None:
    """Run the tasks and cache their values; then raise InputError if any failed."""
    done = total - sum(map(count_maps, tasks))
    failures = []
    progress(done, total)
    for i, result in workers.map_unordered(run_task, model, tasks):
        if isinstance(result, Exception):
            first = tasks[i][0].realisation
            failures.append(f"the task that starts at {first.values} raised {result!r}")
        else:
            store.add(result.values)
            failures += result.failures
        done += count_maps(tasks[i])
        progress(done, total)
    if causes := list(dict.fromkeys(failures)):
        shown = causes[:_MAX_FAILURES_SHOWN]
        if len(causes) > _MAX_FAILURES_SHOWN:
            shown.append(f"and {len(causes) - _MAX_FAILURES_SHOWN} more")
        raise InputError(
            f"{' | '.join(shown)}. Nothing was inferred. The other maps are cached; correct this "
            "and run the same command again"
        )


def analyse_all(
    inputs: Sequence[AnalysisInputs], directory: Path, workers: Workers, progress: Progress
) -> list[Constraint]:
    """Return the constraint of each pipeline, reusing the analyses cached in `directory`."""
    paths = [directory / "analyses" / f"{item.compute_key()}.json" for item in inputs]
    constraints: dict[int, Constraint] = {}
    for i, path in enumerate(paths):
        with suppress(InputError):  # it is absent or corrupt
            constraints[i] = load_record(path, Constraint)
    pending = [i for i in range(len(inputs)) if i not in constraints]
    done, total = ANALYSIS_STEP_COUNT * len(constraints), ANALYSIS_STEP_COUNT * len(inputs)

    def advance() -> None:
        nonlocal done
        done = min(done + 1, total - 1)
        progress("Inference", done, total)

    if pending:
        progress("Inference", done, total)
        paths[0].parent.mkdir(exist_ok=True)
        pending_inputs = [inputs[i] for i in pending]
        with workers.subscribe(advance) as step:
            for k, result in workers.map_unordered(_run_analysis, step, pending_inputs):
                i = pending[k]
                if isinstance(result, Exception):
                    cause = result if isinstance(result, InputError) else repr(result)
                    pipeline = f"{inputs[i].names.method} with {inputs[i].names.statistic}"
                    raise InputError(f"for {pipeline}, {cause}") from result
                # The key ignores `blind`, so a blind study may reuse any observation's file.
                save_record(result, paths[i], is_sealed=result.observed is not None)
                constraints[i] = load_record(paths[i], Constraint)
    progress("Inference", total, total)
    return [constraints[i] for i in range(len(inputs))]


def _run_analysis(step: Callable[[], None], inputs: AnalysisInputs) -> Constraint:
    return analyse_pipeline(inputs, step)
