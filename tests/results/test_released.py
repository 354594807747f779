"""Directories that earlier releases wrote still load completely."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from catalogues import run_command

import massmap
from massmap.report.tables import build_tables

# A sample of each format as released. These files never change.
RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"
FORMATS = "format_1", "format_2", "format_3"


@pytest.fixture(params=FORMATS)
def directory(request, tmp_path):
    return shutil.copytree(RELEASED_DIRECTORY / request.param, tmp_path / "copy")


def iter_leaves(stored, path=()):
    """Yield the path of subscripts to each scalar or array reference, and that value."""
    if isinstance(stored, dict) and stored and "$array" not in stored:
        for key, item in stored.items():
            yield from iter_leaves(item, (*path, key))
    elif isinstance(stored, list) and stored:
        for index, item in enumerate(stored):
            yield from iter_leaves(item, (*path, index))
    else:
        yield path, stored


def test_every_stored_result_loads_unchanged(directory):
    results = massmap.load_results(directory)
    stored = json.loads((directory / "results.json").read_text())
    del stored["format"]  # loading upgrades it to the current format
    with np.load(directory / "results.npz") as file:
        arrays = dict(file)
    for path, expected in iter_leaves(stored):
        actual = results
        for subscript in path:
            is_table = isinstance(actual, massmap.SimulationTable)
            actual = getattr(actual, subscript) if is_table else actual[subscript]
        if isinstance(expected, dict) and expected:
            expected = arrays.pop(expected["$array"])
            assert actual.dtype == expected.dtype
        np.testing.assert_equal(actual, expected, err_msg=str(path))
    assert not arrays


def test_released_posteriors_agree_with_their_figures(directory):
    results = massmap.load_results(directory)
    (constraint,) = results.constraints
    samples = constraint.posteriors["held_out"].to_getdist()
    fom = np.linalg.det(samples.cov(["Omega_m", "sigma_8"])) ** -0.5
    assert fom == pytest.approx(constraint.fom["held_out"]["Omega_m,sigma_8"], rel=1e-4)
    assert {"summary", "merits", "accuracy", "simulated_data"} <= build_tables(results).keys()


def test_reports_build_without_dask_or_a_simulator(tmp_path):
    directories = [shutil.copytree(RELEASED_DIRECTORY / name, tmp_path / name) for name in FORMATS]
    code = "import sys, massmap; list(map(massmap.write_report, sys.argv[1:])); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, *directories], text=True).split()
    assert not {"dask", "distributed", "pyccl", "massmap.simulation"} & set(modules)
    for directory in directories:
        assert "KS, single-scale peaks" in (directory / "report.html").read_text("utf-8")


def test_every_stored_statistic_loads_unchanged(directory):
    loaded = massmap.load_statistics(directory)
    for path in sorted(directory.glob("statistics/*.npz")):
        with np.load(path) as file:
            arrays = dict(file)
        keys = [name.removesuffix("_about") for name in arrays if name.endswith("_about")]
        columns = [name for name in arrays if not name.startswith((*keys, "format", "names"))]
        for key in keys:
            stored = loaded.pop(0)
            assert (stored.product, stored.about) == (key, arrays[f"{key}_about"])
            np.testing.assert_array_equal(stored.values, arrays[key])
            assert (stored.names or []) == list(arrays.get("names", []))
            for name in columns:
                expected = arrays[name][arrays[f"{key}_rows"]]
                np.testing.assert_array_equal(getattr(stored, name), expected)
    assert not loaded


@pytest.mark.parametrize("key", ["format", "constraints", "prior", "headline", "fom", "layout"])
def test_results_that_lack_a_key_are_rejected_in_one_line(directory, key):
    stored = json.loads((path := directory / "results.json").read_text())
    del (stored if key in stored else stored["constraints"][0])[key]
    path.write_text(json.dumps(stored))
    assert "are damaged" in run_command("report", directory)
    assert not (directory / "report.html").exists()
