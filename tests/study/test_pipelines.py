"""Source bins, combined statistics, users' functions and systematic errors."""

import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from catalogues import build_halo_catalogue, read_images, run_command

import massmap
from massmap import InputError, ShearMap
from massmap.core.maps import merge_shears
from massmap.study.config.study_file import load_settings
from massmap.study.pipelines.measuring import Job, generate_tiles, run_job
from massmap.study.pipelines.user_functions import UserFunction
from massmap.study.plan import Plan

SMALL_STUDY = {"methods": ["ks"], "survey": {"tiles": 1, "side_pixels": 48, "pixel_arcmin": 3}}


def build_plan(directory=Path(), **settings):
    return Plan.from_settings(load_settings(SMALL_STUDY | settings), directory)


def simulate_tile(plan, realisation):
    return next(generate_tiles(plan.model, Job(realisation, {0: ()})))


def test_merged_bins_are_their_galaxies_gridded_as_one(rng, tmp_path):
    table, _ = build_halo_catalogue(rng, count=6000, noise=0.3)
    table["z"], table["weight"] = rng.uniform(0, 1.5, len(table)), 1.0
    table.write(path := tmp_path / "galaxies.fits")
    (unbinned,) = massmap.Fields(massmap.Catalogue(path, z_range=(0.2, 1.4)), 2)
    bins = list(massmap.Fields(massmap.Catalogue(path, z_edges=(0.2, 0.5, 1.4)), 2))
    merged = merge_shears([field.shear for field in bins], ())
    assert [field.source_bin for field in bins] == [0, 1]
    assert not bins[0].shear.mask[unbinned.shear.mask].all()
    np.testing.assert_array_equal(merged.mask, unbinned.shear.mask)
    np.testing.assert_allclose(merged.gamma, unbinned.shear.gamma, atol=0.015)  # each has a sigma_e
    np.testing.assert_allclose(merged.sigma, unbinned.shear.sigma, rtol=0.03)


def test_the_command_maps_each_source_bin_with_its_own_calibration(rng, tmp_path):
    table, _ = build_halo_catalogue(rng)
    table["z"] = rng.uniform(0, 1, len(table))
    table.write(tmp_path / "in.fits")
    command = "map", tmp_path / "in.fits", "-o", tmp_path / "k.fits", "--z-edges"
    assert "no row" in run_command(*command, "0,1,2")
    assert "rising" in run_command(*command, "1,0")
    assert "one for each" in run_command(*command, "0,0.5,1", "--m", "0,0,0")
    assert run_command(*command, "0,0.5,1", "--m", "0,1") is None
    near, far = (read_images(tmp_path / f"k_bin{b}.fits")["KAPPA_E"] for b in (1, 2))
    assert far.max() / near.max() == pytest.approx(0.5, abs=0.05)


def test_source_bins_share_a_light_cone_and_add_up_to_the_merged_survey():
    plan = build_plan(statistics=["l1_norm"], source_bins=[[1], [3, 4], [4, 3, 2, 1]])
    assert [block.sources for block in plan.pipelines[0].build_layout(3).blocks[::6]] == [
        "1",
        "3+4",
        "",
    ]
    tile = simulate_tile(plan, plan.near_fiducial[0])
    assert (np.diff(tile.kappa.std(axis=(1, 2))) > 0).all()
    assert np.corrcoef(tile.kappa[2:].reshape(2, -1))[0, 1] > 0.85
    merged, plain = merge_shears(tile.shears, ()), build_plan().model.survey.footprints(0)[0]
    np.testing.assert_array_equal(merged.mask, plain.mask)
    assert merged.sigma.mean() == pytest.approx(plain.sigma.mean(), rel=0.01)


@pytest.mark.parametrize("layout", ["axis", "columns"])
def test_a_stack_of_maps_gives_its_source_bins(rng, tmp_path, layout):
    maps = rng.normal(size=(5, 44, 2, 32, 32)).astype("f4")
    for (a, b), _ in np.ndenumerate(maps[:, 0, :, 0, 0]):
        np.save(tmp_path / f"{a}{b}.npy", maps[a, :, b])
        np.save(tmp_path / f"{a}.npy", maps[a])
    rows = "".join(f"{a},{a}.npy,{a}0.npy,{a}1.npy\n" for a in range(5))
    (tmp_path / "nodes.csv").write_text("a,file,near,far\n" + rows)
    stack = {"table": tmp_path / "nodes.csv", "parameters": ["a"], "fiducial": [2]}
    stack |= {"bins_in_array": 2} if layout == "axis" else {"file_columns": ["near", "far"]}
    settings = {"maps": stack, "statistics": ["power_spectrum"], "source_bins": "each"}
    settings["options"] = {"power_spectrum": {"bins": 3}}
    with pytest.raises(InputError, match=r"2 source bins and survey\.sources 4"):
        build_plan(**settings, survey={"pixel_arcmin": 2})
    sources = {"z": [0.5, 1], "nz": [[1, 0], [0, 1]], "density": [5, 20]}
    plan = build_plan(**settings, survey={"pixel_arcmin": 2, "sources": sources})
    kappa = plan.model({"a": 4}, 7).kappa
    np.testing.assert_allclose(
        kappa, maps[4, 7] - maps[4, 7].mean((1, 2), keepdims=True), atol=1e-6
    )
    assert plan.model.spectrum(())(3000) / plan.model.spectrum((1,))(3000) == pytest.approx(
        0.68, 0.2
    )


def test_an_observed_catalogue_gives_its_source_bins(rng, tmp_path):
    table, _ = build_halo_catalogue(rng, count=40_000, noise=0.2)
    table["z"] = rng.uniform(0, 1, len(table))
    table.write(tmp_path / "in.fits")
    sources = {"z": [0, 0.2, 0.21, 1], "nz": [[1, 1, 0, 0], [0, 0, 1, 1]], "density": [4, 16]}
    plan = build_plan(
        tmp_path,
        observation={"path": tmp_path / "in.fits", "z_edges": [0, 0.2, 1]},
        survey={"sources": sources, "pixel_arcmin": 2},
        source_bins="each",
    )
    observed, mock = (
        simulate_tile(plan, r).shears for r in (plan.schedule.observed[0], plan.near_fiducial[0])
    )
    near, far = (np.median(shear.sigma[shear.mask]) for shear in observed)
    assert near / far == pytest.approx(2, rel=0.1)
    assert [shear.footprint for shear in mock] == [shear.footprint for shear in observed]


def test_perturbed_surveys_differ_from_their_fiducial_pairs_by_the_error_alone():
    plan = build_plan(systematics={"shear_bias": 0.1, "redshift_shift": 0.1})
    unperturbed = simulate_tile(plan, plan.schedule.fiducial[0][0])
    biased, shifted = (
        simulate_tile(plan, plan.schedule.perturbed[name, 0.1][0][0])
        for name in ("shear_bias", "redshift_shift")
    )
    without_signal = plan.schedule.fiducial[0][0]
    without_signal = replace(without_signal, point=(*without_signal.point, ("shear_bias_1", -1)))
    signal = unperturbed.shears[0].gamma - simulate_tile(plan, without_signal).shears[0].gamma
    assert abs(signal).max() > 0.01
    np.testing.assert_allclose(
        biased.shears[0].gamma - unperturbed.shears[0].gamma, 0.1 * signal, 0, 1e-7
    )
    assert np.corrcoef(shifted.kappa.ravel(), unperturbed.kappa.ravel())[0, 1] > 0.99
    assert 1.05 < shifted.kappa.std() / unperturbed.kappa.std() < 1.2


USER_CODE = """
import numpy as np
import helper
from abc import ABC
from astropy import units
WIDTH = 2 * units.arcmin
LEVELS = np.array([1, 2])
UNUSED = 3
class Scale(ABC):
    def of(self, x): return 2 * x * WIDTH.value * inner.gain
def inner(x): return Scale().of(x) if x is not None else inner(0)
inner.gain = 5
def statistic(kappa, sigma, mask, power=2):
    assert "a" in {"a", "b", "c"}
    return [inner(kappa[mask] ** power).mean() + helper.offset() + level for level in LEVELS]
"""


def compute_fingerprint(directory, code=USER_CODE, offset=0):
    (directory / "mine.py").write_text(code)
    (directory / "helper.py").write_text(f"def offset(): return {offset}")
    return UserFunction.load(f"{directory / 'mine.py'}:statistic").fingerprint


def test_a_users_function_has_a_new_key_exactly_when_its_code_changes(tmp_path):
    first = compute_fingerprint(tmp_path)
    load = UserFunction.load
    code = f"from {load.__module__} import *; print({load.__qualname__}(sys.argv[1]).fingerprint)"
    command = sys.executable, "-c", code, f"{tmp_path / 'mine.py'}:statistic"
    assert subprocess.check_output(command, text=True).strip() == first
    assert compute_fingerprint(tmp_path, "# moved\n" + USER_CODE.replace("= 3", "= 4")) == first
    edits = ("[1, 2]", "[1, 3]"), ("2 * x", "3 * x"), ("power=2", "power=3"), (".mean", ".std")
    edits += ("arcmin", "deg"), ("= 5", "= 6")
    others = [compute_fingerprint(tmp_path, USER_CODE.replace(*edit)) for edit in edits]
    assert len({first, *others, compute_fingerprint(tmp_path, offset=100)}) == 8
    with pytest.raises(InputError, match="import that at the top"):
        compute_fingerprint(tmp_path, "def statistic(): import helper")


@pytest.mark.parametrize(
    ("kind", "function", "cause"),
    [
        ("statistics", lambda k, s, m: 1 / 0, r"ZeroDivisionError.*line \d+, in <lambda>"),
        ("statistics", lambda k, s, m: [np.nan], "none NaN"),
        ("statistics", lambda k, s, m: "text", "real numbers"),
        ("statistics", lambda k, s, m: k[k > 0], "the same bins for every map"),
        ("statistics", lambda k: k, "takes 1 positional argument"),
        ("methods", lambda shear: shear.gamma.real[1:], re.escape("a map of (48, 48)")),
        ("methods", "absent.py:f", "No such file"),
        ("methods", "numpy:absent", "numpy has no function absent"),
        ("methods", massmap.wiener, "already a method named wiener"),
    ],
)
def test_a_faulty_function_is_named_in_one_line(kind, function, cause):
    def measure_first_map():
        plan = build_plan(**{kind: [function]})
        run_job(plan.model, next(plan.generate_jobs()))

    with pytest.raises(InputError, match=cause):
        measure_first_map()


def test_a_cached_helper_is_sent_to_a_new_process(tmp_path):
    code = "from functools import cache\n@cache\ndef f(n): return n * f(n - 1) if n else 1\n"
    (tmp_path / "mine.py").write_text(code + "def statistic(): return f(5)")
    pickled = UserFunction.load(f"{tmp_path / 'mine.py'}:statistic").pickled
    command = sys.executable, "-c", "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"
    assert subprocess.check_output(command, input=pickled).strip() == b"120"


def test_a_users_function_cannot_modify_shared_inputs():
    def mutating_method(shear: ShearMap, spectrum):
        shear.gamma[:] = shear.footprint.weight[:] = 0
        with suppress(AttributeError):
            spectrum.cl = 100 * spectrum.cl
        return shear.gamma.real

    plans = build_plan(methods=["wiener"]), build_plan(methods=[mutating_method, "wiener"])
    alone, after = (run_job(p.model, Job(p.near_fiducial[0], {0: p.products})) for p in plans)
    assert all(np.array_equal(after[key], value) for key, value in alone.items())
