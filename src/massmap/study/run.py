"""Running a study from its settings to its stored results."""

from pathlib import Path
from typing import Any

from distributed import Client

from massmap.results.files import require_no_foreign_outputs, save_results
from massmap.results.study import Results
from massmap.simulation.forward_model import ForwardModel
from massmap.simulation.suites.suite import Suite
from massmap.study.analysis.comparison import compare_pipelines
from massmap.study.cluster import Workers
from massmap.study.config.study_file import load_settings
from massmap.study.design.model import build_forward_model
from massmap.study.executor import analyse_all, measure_all
from massmap.study.gather import add_map_results, build_analysis_inputs, summarise_survey
from massmap.study.infer import EXTERNAL_SURVEY, read_arrays
from massmap.study.plan import Plan
from massmap.utils.files import lock_directory
from massmap.utils.progress import Progress, ignore_progress


def run_study(
    settings: str | Path | dict[str, Any] = "quick",
    folder: str | Path = "massmap-study",
    *,
    simulator: Suite | ForwardModel | None = None,
    client: Client | str | None = None,
    workers: int | None = None,
    progress: Progress = ignore_progress,
) -> Results:
    """Simulate, map, measure and infer; store the results in `folder`, and return them.

    Whatever `folder` already holds is not computed again. Local workers are new processes, so
    a script must call this under ``if __name__ == "__main__":``.

    Args:
        settings: A preset's name, a TOML file, or its entries as a dictionary.
        folder: The output directory, which is created if it does not exist.
        simulator: Your own suite or forward model, in place of the one that the settings select.
        client: A Dask client, or a scheduler's address. By default local workers are started.
        workers: The number of local workers; by default there is one for each core.
        progress: It is called with a stage's name, how much of it is done, and its total.
    """
    with Workers(client, workers) as pool:
        return run_on_workers(pool, settings, folder, progress, simulator)


def run_on_workers(
    workers: Workers,
    source: str | Path | dict[str, Any],
    directory: str | Path,
    progress: Progress,
    simulator: Suite | ForwardModel | None = None,
) -> Results:
    """Do the work of `run_study` on `workers`, and leave them running."""
    settings, directory = load_settings(source), Path(directory).absolute()
    require_no_foreign_outputs(directory)
    if settings.arrays and simulator is None:
        inputs, priors = read_arrays(settings, settings.arrays)
        with lock_directory(directory):
            constraints = analyse_all(inputs, directory, workers, progress)
            results = compare_pipelines(
                inputs, constraints, EXTERNAL_SURVEY, settings, priors.notes
            )
            save_results(results, directory)
        return results
    plan = Plan.from_settings(settings, directory, simulator)
    with lock_directory(directory):
        plan, store = measure_all(plan, directory, workers, progress)
        inputs = [
            build_analysis_inputs(plan, pipeline, store.get_value) for pipeline in plan.pipelines
        ]
        constraints = analyse_all(inputs, directory, workers, progress)
        results = compare_pipelines(
            inputs, constraints, summarise_survey(plan), plan.settings, plan.priors.notes
        )
        results = add_map_results(results, plan, store.get_value)
        save_results(results, directory)
    return results


def forward_model(
    settings: str | Path | dict[str, Any] = "quick",
    folder: str | Path = "massmap-study",
    *,
    simulator: Suite | ForwardModel | None = None,
) -> ForwardModel:
    """Build the `ForwardModel` that a study with these settings would use.

    Any catalogue that it reads is cached, binned, in `folder`.
    """
    cache_directory = Path(folder).absolute() / "binned"
    return build_forward_model(load_settings(settings), cache_directory, simulator)[1]
