"""Inference on models with a known answer, and on real N-body statistics."""

import sys
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits
from timing import DATA, get_study_directory, print_header, print_row, time_call

import massmap
from massmap.inference.validation import credible_levels
from massmap.simulation.design import Design
from massmap.study.config.sections import InferenceSection
from massmap.study.design.priors import build_priors
from massmap.study.infer import build_simulation_table

sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))
from toys import CurvedToy, LinearToy


def _format_coverage(levels):
    return [f"{np.mean(np.less(levels, level)):.1%}" for level in (0.68, 0.95)]


def _score_curved_toy(nodes, rng):
    toy = CurvedToy(rng, bins=500, parameters=8, strength=0.7, nodes=nodes)
    data, training, results = toy.observe(rng.uniform(-0.5, 0.5, 8)), toy.observe(toy.nodes), []
    options = {"names": toy.names, "fiducial": toy.fiducial, "observed": data}
    elapsed = time_call(lambda: results.append(massmap.infer(toy.nodes, training, None, **options)))
    exact = massmap.sample(lambda x: -((toy.mean(x) - data) ** 2).sum(axis=1) / 2, toy.prior)
    posterior, std = (
        results[0].constraints[0].observed.posterior,
        np.sqrt(np.diag(exact.covariance)),
    )
    shifts = (list(posterior.mean.values()) - exact.mean) / std
    return elapsed, abs(shifts).max(), abs(list(posterior.std.values()) / std - 1).max()


def run_one_realisation():
    """`infer` on one core, for 8 parameters and 500 bins of a curved model."""
    print_header("One realisation a node", "Nodes", "Seconds", "Worst shift (sigma)", "Worst width")
    rng = np.random.default_rng(2)
    with threadpool_limits(1):
        for nodes in (250, 250, 2500, 2500, 2500):
            print_row(nodes, *_score_curved_toy(nodes, rng))


def run_one_sky():
    """Coverage where 19 tiles show one sky, with 10 training cones, over 100 such studies."""
    print_header("Tiles of one sky", "Mocks", "Inside 68%", "Inside 95%")
    rng, levels = np.random.default_rng(2), []
    for _ in range(100):
        toy, truths = LinearToy(rng, 30, 2, 1.5), rng.uniform(-1, 1, (5, 2))
        estimator = massmap.HeldOut.fit(toy.build_tiled_table(19, 10, 124), toy.prior)
        levels += [*credible_levels(estimator, toy.prior, truths, toy.observe(truths))[0]]
    print_row(len(levels), *_format_coverage(levels))


def run_cosmo_slics():
    """Each inner node of the real l1-norm is left out, and each of its cones observed in turn.

    All nodes share their cones, so the observed cone leaves the training set too.
    """
    print_header("cosmo-SLICS", "Nodes", "Posteriors", "Inside 68%", "Inside 95%")
    file, names = np.load(DATA / "cosmoslics/l1_norm.npz"), ("Omega_m", "sigma_8", "h", "w0")
    nodes, l1, levels = file["params"], file["l1"], []
    bounds = np.c_[nodes, nodes[:, 1] * np.sqrt(nodes[:, 0])]
    inner = np.flatnonzero(((bounds > bounds.min(0)) & (bounds < bounds.max(0))).all(axis=1))
    for node in inner:
        design = Design(names, np.delete(nodes, node, 0), np.array([0.29, 0.83, 0.69, -1]))
        prior = build_priors(design, InferenceSection()).prior
        for cone in range(node % 3, 10, 3):
            table = build_simulation_table(
                design, np.delete(np.delete(l1, node, 0), cone, 1), None, None
            )
            estimator = massmap.HeldOut.fit(table, prior)
            levels += [*credible_levels(estimator, prior, nodes[[node]], l1[node, [cone]])[0]]
    print_row(len(inner), len(levels), *_format_coverage(levels))


def _compute_gains(name, settings):
    entries = massmap.run_study(settings, get_study_directory(name)).constraints
    return {(c.method, c.statistic): c.gain.held_out["Omega_m,sigma_8"] for c in entries if c.gain}


def run_intervals():
    """The default study's gains on five seeds, beside those of a run ten times as large."""
    print_header("Intervals of gains", "Gains", "Widest", "Median", "Hold the large run's value")
    statistics = ["gaussian_peaks", "starlet_peaks", "l1_norm"]
    large = _compute_gains(
        "large", {"seed": 11, "statistics": statistics, "simulations": {"maps": 12_800}}
    )
    for seed in range(2, 7):
        gains = _compute_gains(f"quick-{seed}", {"seed": seed})
        widths = [gain.high / gain.ratio - 1 for gain in gains.values()]
        covered_count = sum(
            gain.low <= large[key].ratio <= gain.high for key, gain in gains.items()
        )
        print_row(
            f"Seed {seed}",
            len(gains),
            f"{max(widths):.1%}",
            f"{np.median(widths):.1%}",
            covered_count,
        )
