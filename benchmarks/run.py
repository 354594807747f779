"""Time massmap on an idle machine: ``python benchmarks/run.py [PART ...]``; all by default.

Install what the parts need with ``pip install ".[benchmark]"``.
"""

import sys
from importlib.util import find_spec

if missing := [name for name in ("glass", "healpy", "pyccl", "sklearn") if not find_spec(name)]:
    sys.exit(f'the benchmarks need {", ".join(missing)}; run pip install ".[benchmark]"')

import commands
import constants
import features
import full_sky
import guards
import inference
import information
import maps
import measurement
import posterior
import sbi_lens
import sphere
import studies

PARTS = [
    maps.run_goals,
    maps.run_sizes,
    maps.run_largest,
    maps.run_mcalens_std,
    guards.run_guards,
    posterior.run_lognormal,
    sphere.run_sphere_speed,
    sphere.run_sphere_catalogue,
    full_sky.run_cosmogrid_sky,
    full_sky.run_held_out_skies,
    commands.run_readers,
    commands.run_large_catalogues,
    commands.run_inference,
    commands.run_commands,
    features.run_features,
    inference.run_one_realisation,
    inference.run_one_sky,
    inference.run_cosmo_slics,
    inference.run_intervals,
    constants.run_constants,
    measurement.run_cosmos,
    measurement.run_nuisances,
    measurement.run_large_forecast,
    measurement.run_gaussian_forecast,
    sbi_lens.run_sbi_lens,
    information.run_marginalised,
    information.run_shallow,
    information.run_tomographic,
    studies.run_quick,
    studies.run_scaling,
    studies.run_kills,
]

if __name__ == "__main__":
    by_name = {part.__name__.removeprefix("run_"): part for part in PARTS}
    if unknown := set(sys.argv[1:]) - by_name.keys():
        sys.exit(f"there is no part {unknown.pop()}; choose from {', '.join(by_name)}")
    for name in sys.argv[1:] or by_name:
        by_name[name]()
