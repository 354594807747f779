"""Studies on toy skies in the layouts of CosmoGrid and Gower Street."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import DATA, print_header, print_row, time_call

import massmap
from massmap.study.config.study_file import load_settings
from massmap.study.executor import group_jobs, run_task
from massmap.study.plan import Plan

sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))
import skies

_STUDY = {"methods": ["ks"], "statistics": ["power_spectrum"], "source_bins": "each"}
_TRUTH = 0.3, 0.85, -0.9


def run_cosmogrid_sky():
    """One sky of nside 512 and four source bins, from its file to the l1-norm of KS maps."""
    print_header(
        "A CosmoGrid sky", "Nuisances", "Footprint", "Copies", "Tiles", "Seconds on one core"
    )
    rng = np.random.default_rng(1)
    with tempfile.TemporaryDirectory() as name:
        skies.write_cosmogrid(directory := Path(name), DATA, rng, 512, 3)
        paths = skies.write_observation(directory, rng, 512, _TRUTH, 4, radius_degrees=38)
        suite = _STUDY | {"statistics": ["l1_norm"], "cosmogrid": {"folder": directory}}
        massmap.set_threads(1)
        for nuisances, footprint, survey in (
            ({"shear_bias": True}, "4,400 deg², observed", {"observation": {"path": paths}}),
            ("cautious", "4,400 deg², observed", {"observation": {"path": paths}}),
            ("cautious", "200 deg², mock", {}),
        ):
            if isinstance(nuisances, dict):
                nuisances = nuisances | {"preset": "none"}
            plan = Plan.from_settings(
                load_settings(suite | survey | {"nuisances": nuisances}), directory
            )
            first, second, *_ = group_jobs(plan, plan.generate_jobs())
            run_task(plan.model, first[:2])
            elapsed = time_call(lambda plan=plan, task=second: run_task(plan.model, task))
            label = nuisances if isinstance(nuisances, str) else "no alignments"
            print_row(label, footprint, len(plan.model.suite.placements), len(second), elapsed)
        massmap.set_threads(None)


def run_held_out_skies():
    """Sixty skies of nside 128 in two source bins, and another as the observation."""
    print_header(
        "A held-out sky", "Layout", "True S_8", "S_8", "Its error", "The prior's", "Seconds"
    )
    rng = np.random.default_rng(2)
    sources = {"z": skies.Z.tolist(), "nz": skies.compute_nz(2).tolist()}
    with tempfile.TemporaryDirectory() as name:
        paths = skies.write_observation(directory := Path(name), rng, 128, _TRUTH, 2, 30)
        skies.write_cosmogrid(directory, DATA, rng, 128, 60, bins=2)
        skies.write_gower_street(directory, DATA, rng, 128, 60)
        observation = {"observation": {"path": paths, "true_shear": True}}
        samples = ["stage3_lensing1", "stage3_lensing2"]
        gower_street = {"folder": directory, "table": DATA / "gower/runs.csv", "footprints": 3}
        for layout, suite in {
            "CosmoGrid": {"cosmogrid": {"folder": directory, "samples": samples, "footprints": 3}},
            "Gower Street": {"gower_street": gower_street, "survey": {"sources": sources}},
        }.items():
            settings, output = _STUDY | observation | suite, directory / layout
            elapsed = time_call(lambda s=settings, o=output: massmap.run_study(s, o))
            results = massmap.load_results(output)
            posterior = results.constraints[0].observed.posterior
            widths = posterior.std["S_8"], results.prior.std["S_8"]
            print_row(layout, _TRUTH[1], posterior.mean["S_8"], *widths, elapsed)
