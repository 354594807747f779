"""How much more than power spectra the joint statistics find, and what each ingredient adds."""

import tomllib
from dataclasses import replace
from importlib import resources

import numpy as np
import other_baryons
from measurement import KEY, compute_biases
from timing import get_study_directory, print_header, print_row

import massmap
from massmap.inference.intervals import compute_interval, run_bootstrap
from massmap.study.analysis.posteriors import compute_figures_of_merit
from massmap.study.cluster import Workers
from massmap.study.config.study_file import load_settings
from massmap.study.executor import measure_all
from massmap.study.gather import build_analysis_inputs
from massmap.study.plan import Plan
from massmap.utils.progress import ignore_progress

_PRESET = tomllib.loads(
    (resources.files("massmap.study.config") / "presets/marginalised.toml").read_text()
)
_BINS = {"power_spectrum": "each", "combined_peaks": "each"}
_BEST = ["power_spectrum", "cross_moments", "l1_norm"]
# Each data vector, and the one that it is compared with.
_COMPARISONS = {
    "spectra": (["power_spectrum"], "spectra"),
    "with the l1-norm of the modes": (["power_spectrum", "l1_norm"], "spectra"),
    "with cross-moments too: the best": (_BEST, "with the l1-norm of the modes"),
    "the best without the l1-norm": (_BEST[:2], "with cross-moments too: the best"),
    **{
        f"the best with {extra}": ([*_BEST, extra], "with cross-moments too: the best")
        for extra in ("joint_l1_norm", "combined_peaks", "minkowski_functionals")
    },
}


def _build_entry(name, statistics):
    bins = {statistic: _BINS.get(statistic, "modes") for statistic in statistics}
    return {"name": name, "method": "ks", "statistic": statistics, "source_bins": bins}


def _build_tables(settings, directory):
    """The prior, and each pipeline's table and layout, after making any maps that are missing."""
    directory.mkdir(exist_ok=True)
    with Workers() as workers:
        plan, store = measure_all(
            Plan.from_settings(load_settings(settings), directory),
            directory,
            workers,
            ignore_progress,
        )
    inputs = {p.name: build_analysis_inputs(plan, p, store.get_value) for p in plan.pipelines}
    return plan.priors.prior, inputs


def _compute_merit(table, prior):
    """The held-out figure of merit, and its replicates, which are paired between tables."""
    estimator = massmap.HeldOut.fit(table, prior)
    forecast = massmap.sample(estimator.forecast(), prior, effective_size=4000)
    value = compute_figures_of_merit(forecast, prior)[KEY]
    changes = run_bootstrap(
        estimator, forecast, lambda s: np.array([compute_figures_of_merit(s, prior)[KEY]]), 30, 0
    )
    return value, value * np.exp(changes[:, 0])


def _format_ratio(item, other):
    low, high = compute_interval(item[0] / other[0], item[1] / other[1], 1000)
    return f"{item[0] / other[0]:.2f} ({low:.2f} to {high:.2f})"


def _score_network(table, prior, rng):
    """The figure of merit if a small network, cross-fitted, compresses the summaries further.

    A network's outputs are no longer Gaussian, which can fake a gain. So the same is done to
    Gaussian summaries of the same mean and covariance, in which there is nothing more to find.
    """
    from sklearn.neural_network import MLPRegressor

    response = massmap.HeldOut.fit(table, prior).response
    rows, scatter = response.training.rows, response.covariance
    root = np.linalg.cholesky(scatter.matrix * len(table.tile_shares))
    shared, independent = rng.normal(size=(2, *rows.values.shape))
    noise = (
        response.correlation**0.5 * shared[table.sky]
        + (1 - response.correlation) ** 0.5 * independent
    )
    gaussian = response.predict(rows.points) + noise @ root.T * scatter.compute_scales(rows.points)
    target_indices = [
        prior.names.index(n) for n in ("Omega_m", "sigma_8", "w0", "alignment", "baryons")
    ]
    targets = response.basis.standardise(rows.points)[:, target_indices]
    for label, summaries in {"simulated": rows.values, "Gaussian": gaussian}.items():
        summaries, outputs = (
            (summaries - summaries.mean(axis=0)) / summaries.std(axis=0),
            targets * 0,
        )
        for fold in (table.sky % 5 == k for k in range(5)):
            network = MLPRegressor(
                hidden_layer_sizes=(64, 64),
                activation="tanh",
                alpha=0.3,
                early_stopping=True,
                random_state=0,
            )
            outputs[fold] = network.fit(summaries[~fold], targets[~fold]).predict(summaries[fold])
        linear, alone, both = (
            _compute_merit(
                replace(table, statistics=values * table.tile_shares[table.tile, None]), prior
            )
            for values in (summaries, outputs, np.c_[summaries, outputs])
        )
        print_row(label, _format_ratio(alone, linear), _format_ratio(both, linear))


def run_marginalised():
    """The preset, each of its ingredients, a cut at 8', a network, and another model's baryons."""
    directory, entries = (
        get_study_directory("preset"),
        [_build_entry(n, s) for n, (s, _) in _COMPARISONS.items()],
    )
    prior, inputs = _build_tables(
        _PRESET | {"pipelines": _PRESET["pipelines"][:1] + entries}, directory
    )
    print_header(
        "The preset", "Pipeline", "Merit", "Over the one before", "Inside 68%, 95%", "Placebo"
    )
    for entry in massmap.run_study("marginalised", directory).constraints:
        gain = (entry.statistic_gain or entry.gain) and (
            entry.statistic_gain or entry.gain
        ).held_out[KEY]
        print_row(
            entry.statistic,
            entry.fom["held_out"][KEY],
            gain and f"{gain.ratio:.2f} ({gain.low:.2f} to {gain.high:.2f})",
            f"{entry.coverage.inside_68:.1%}, {entry.coverage.inside_95:.1%}",
            entry.placebo_width,
        )
    print_header("Ingredients", "Data vector", "Bins", "Merit", "Gain")
    merits_by_name = {}
    for name, (_, baseline) in _COMPARISONS.items():
        merits_by_name[name] = _compute_merit(inputs[name].table, prior)
        print_row(
            name,
            len(inputs[name].layout.scales_arcmin),
            merits_by_name[name][0],
            _format_ratio(merits_by_name[name], merits_by_name[baseline]),
        )
    spectra, best = inputs["spectra"], inputs["with cross-moments too: the best"]
    cut = [
        _compute_merit(item.table.select(item.layout.select_above(8)), prior)
        for item in (best, spectra)
    ]
    print_row("the best over spectra, both above 8'", "", cut[0][0], _format_ratio(*cut))
    print_header("A network's gain", "Numbers", "In their place", "Beside them")
    _score_network(best.table, prior, np.random.default_rng(0))
    print_header("Bias of S_8 in sigma", "Baryons", "The paper's pipeline", "Spectra", "The best")
    truth = {"alignment": 1.0, "reduced_shear": 1.0, "source_clustering": 1.0}
    for effect, strength in other_baryons.MODELS:
        print_row(
            effect.name, *compute_biases("marginalised", directory, effect, truth | strength)[1]
        )


def run_shallow():
    """The same two pipelines at the depth of DES Y1, with half the maps."""
    pipelines = [_build_entry("best", _BEST), _build_entry("spectra", ["power_spectrum"])]
    changes = {"survey": {"tiles": 4, "sources": "des_y1"}, "simulations": {"maps": 5120}}
    prior, inputs = _build_tables(
        _PRESET | changes | {"pipelines": pipelines}, get_study_directory("shallow")
    )
    best, spectra = (_compute_merit(item.table, prior) for item in inputs.values())
    print_header("At DES depth", "The best", "Spectra", "Ratio")
    print_row(best[0], spectra[0], _format_ratio(best, spectra))


def run_tomographic():
    """The preset of that name."""
    print_header(
        "tomographic", "Pipeline", "Held out", "Its interval", "In sample", "Inside 68%, 95%"
    )
    for entry in massmap.run_study("tomographic", get_study_directory("tomographic")).constraints:
        print_row(
            f"{entry.method}, {entry.statistic}",
            entry.fom["held_out"][KEY],
            "{:.0f} to {:.0f}".format(*entry.interval[KEY]),
            entry.fom["in_sample"][KEY],
            f"{entry.coverage.inside_68:.1%}, {entry.coverage.inside_95:.1%}",
        )
