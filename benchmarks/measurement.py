"""Measurements and forecasts with nuisances, against real data and independent answers."""

from dataclasses import replace

import numpy as np
import other_baryons
import pyccl
from scipy.optimize import brentq
from scipy.stats import gamma
from timing import DATA, get_study_directory, print_header, print_row, time_call

import massmap
from massmap.simulation.realisation import Realisation
from massmap.simulation.sources import REDSHIFTS, build_stage4_sources
from massmap.study.cache import Store
from massmap.study.config.study_file import load_settings
from massmap.study.pipelines.measuring import measure_products
from massmap.study.plan import Plan

KEY = "Omega_m,sigma_8"
_WIDE_PRIOR = {"Omega_m": [0.1, 0.6], "sigma_8": [0.25, 1.6], "S_8": [0.3, 1.25]}


def run_cosmos():
    """The real catalogue at the defaults. Its n(z) is assumed: Smail's form with median 1.3."""
    print_header(
        "COSMOS", "Pipeline", "S_8", "Its error", "Likelihood at the bounds of S_8", "Seconds"
    )
    z = np.arange(0, 5, 0.02)
    scale = brentq(lambda z0: gamma(2).cdf((1.3 / z0) ** 1.5) - 0.5, 0.1, 5)
    sources = {"z": z.tolist(), "nz": (z**2 * np.exp(-((z / scale) ** 1.5))).tolist()}
    settings = {
        "observation": {"path": DATA / "cosmos/catalogue.fits"},
        "survey": {"sources": sources},
    }
    directory = get_study_directory("cosmos")
    elapsed = time_call(
        lambda: (massmap.run_study(settings, directory), massmap.write_report(directory))
    )
    for entry in massmap.load_results(directory).constraints:
        posterior, name = entry.observed.posterior, f"{entry.method}, {entry.statistic}"
        print_row(
            name, posterior.mean["S_8"], posterior.std["S_8"], max(entry.edges["S_8"]), elapsed
        )


def _compute_mean_data(plan, model, truth, surveys):
    """The mean data vector of each pipeline over some surveys of this model."""
    fractions, totals = plan.areas_deg2 / plan.areas_deg2.sum(), {}
    for seed, tile in np.ndindex(surveys, model.survey.count):
        realisation = Realisation("mock", tuple(truth.items()), 10_000 + seed, tile)
        (simulation,) = model.simulate(realisation, [0])
        for product, value in measure_products(
            model, realisation, 0, simulation, plan.products
        ).items():
            fraction = 1 if product.statistic.is_additive else fractions[tile]
            totals[product] = totals.get(product, 0) + fraction * value / surveys
    return [np.hstack([totals[product] for product in p.products]) for p in plan.pipelines]


def compute_biases(settings, directory, effect, truth):
    """The bias of S_8 in sigma, for each pipeline, on the mean of 20 surveys with this effect.

    In brackets is its shift from the forecast's mean, which the prior's shape also moves.
    """
    results, plan = (
        massmap.run_study(settings, directory),
        Plan.from_settings(load_settings(settings), directory),
    )
    plan = plan.fit_edges(Store(directory, plan.model, plan.pilots.values()).get_value)
    model = replace(plan.model, systematics=[effect, *plan.model.systematics])
    prior, biases = plan.priors.prior, []
    true_s8 = prior.with_derived(prior.fiducial[None])[0, -1]
    for entry, data in zip(
        results.constraints, _compute_mean_data(plan, model, truth, 20), strict=True
    ):
        log_likelihood = massmap.HeldOut.fit(entry.table, prior).likelihood(data)
        samples = massmap.sample(log_likelihood, prior)
        s8 = prior.with_derived(samples.points)[:, -1]
        mean = samples.weights @ s8
        std = np.sqrt(samples.weights @ (s8 - mean) ** 2)
        forecast_mean = entry.posteriors["held_out"].mean["S_8"]
        biases.append(f"{(mean - true_s8) / std:.2f} ({(mean - forecast_mean) / std:.2f})")
    return results, biases


def run_nuisances():
    """53 deg^2 at Stage-IV depth, with an observation's default priors: coverage, and the bias on
    data that have alignments and another model's baryons."""
    print_header(
        "Nuisances", "Baryons", "Inside 68%", "Inside 95%", "Bias if ignored", "Bias by default"
    )
    settings = {
        "seed": 7,
        "methods": ["ks"],
        "statistics": ["starlet_peaks"],
        "source_bins": "each",
        "survey": {"tiles": 4},
        "inference": {"prior": _WIDE_PRIOR, "bootstrap": 20},
    }
    marginalised = settings | {"nuisances": "cautious", "simulations": {"mocks": 200}}
    known = {"reduced_shear": 1.0, "source_clustering": 1.0}
    ignoring, truth = settings | {"nuisances": known}, known | {"alignment": 1.0}
    for effect, strength in other_baryons.MODELS:
        values = truth | strength
        _, (ignored,) = compute_biases(ignoring, get_study_directory("ignored"), effect, values)
        results, (bias,) = compute_biases(
            marginalised, get_study_directory("marginalised"), effect, values
        )
        coverage = results.constraints[0].coverage
        print_row(effect.name, coverage.inside_68, coverage.inside_95, ignored, bias)


def _compute_gaussian_errors(prior, area_deg2, edges):
    """The errors of a Gaussian forecast from pyccl's spectra, under the same prior."""
    sources, ell = build_stage4_sources(), np.sqrt((edges[1:] ** 2 + edges[:-1] ** 2) / 2)
    noise = 0.44**2 / 2 / (sources.densities * (10800 / np.pi) ** 2)

    def compute_spectra(point):
        omega_m, sigma_8, h, w0 = prior.from_inputs(point[None])[0][0]
        model = pyccl.Cosmology(
            Omega_c=omega_m - 0.0473,
            Omega_b=0.0473,
            h=h,
            sigma8=sigma_8,
            n_s=0.969,
            w0=w0,
            transfer_function="eisenstein_hu",
        )
        kept = REDSHIFTS < 4.1
        densities = (np.array(sources.counts) / np.gradient(REDSHIFTS))[:, kept]
        tracers = [pyccl.WeakLensingTracer(model, dndz=(REDSHIFTS[kept], nz)) for nz in densities]
        return np.array([[pyccl.angular_cl(model, a, b, ell) for a in tracers] for b in tracers]).T

    (centre,) = prior.inputs(prior.fiducial[None])
    inverse = np.linalg.inv(compute_spectra(centre) + np.diag(noise))
    slopes = [
        inverse @ (compute_spectra(centre + s) - compute_spectra(centre - s)) / 0.04
        for s in 0.02 * np.eye(4)
    ]
    modes = np.diff(edges**2) * area_deg2 / 41_253
    fisher = np.einsum("l,alij,blji->ab", modes / 2, slopes, slopes)

    def log_likelihood(points):
        offsets = prior.inputs(points) - centre
        return -np.einsum("na,ab,nb->n", offsets, fisher, offsets) / 2

    samples = massmap.sample(log_likelihood, prior)
    points = prior.with_derived(samples.points)
    return dict(
        zip(
            prior.all_names,
            np.sqrt(np.diag(np.cov(points.T, aweights=samples.weights))),
            strict=True,
        )
    )


_LARGE = {
    "methods": ["ks"],
    "statistics": ["l1_norm", "power_spectrum"],
    "source_bins": "each",
    "survey": {"area_deg2": 14_000, "pixel_arcmin": 2},
    "inference": {"bootstrap": 50},
}


def run_large_forecast():
    """14,000 deg^2 with every nuisance, on two seeds."""
    print_header(
        "A marginalised forecast", "Seed", "Pipeline", "Merit", "S_8", "Placebo", "Seconds"
    )
    for seed in (1, 2):
        settings, directory = (
            _LARGE | {"seed": seed, "nuisances": "stage4"},
            get_study_directory(f"large-{seed}"),
        )
        elapsed = time_call(
            lambda settings=settings, directory=directory: massmap.run_study(settings, directory)
        )
        for entry in massmap.load_results(directory).constraints:
            posterior = entry.posteriors["held_out"]
            print_row(
                seed,
                entry.statistic,
                posterior.fom[KEY],
                posterior.std["S_8"],
                entry.placebo_width,
                elapsed,
            )


def run_gaussian_forecast():
    """The same area's power spectra on large scales and without nuisances, beside pyccl."""
    print_header("Large scales", "Parameter", "massmap", "pyccl, Gaussian")
    inference = {"smallest_scale_arcmin": 50, "bootstrap": 20}
    settings = _LARGE | {"statistics": ["power_spectrum"], "inference": inference}
    settings["survey"] = {"area_deg2": 14_000, "pixel_arcmin": 6, "side_pixels": 128}
    (entry,) = massmap.run_study(settings, directory := get_study_directory("gaussian")).constraints
    edges, _ = massmap.power_spectrum(np.zeros((8, 8)), np.ones((8, 8)), 6)
    prior = Plan.from_settings(load_settings(settings), directory).priors.prior
    expected = _compute_gaussian_errors(prior, 14_000, edges[: entry.used[:8].sum() + 1])
    for name in ("S_8", "Omega_m", "w0"):
        print_row(name, entry.posteriors["held_out"].std[name], expected[name])
