"""Suites of flat maps and catalogues on disk, and observations."""

import gzip
import tomllib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pyarrow
import pytest
import truths
from astropy.io import fits
from astropy.table import Table
from catalogues import run_command
from pyarrow import csv
from scipy import ndimage, stats

import massmap
from massmap import InputError
from massmap.inference.goodness import run_null_test
from massmap.report.checks import evaluate_checks
from massmap.simulation.design import COSMO_SLICS
from massmap.simulation.realisation import Realisation, Sky, create_rng
from massmap.simulation.suites import slics
from massmap.simulation.suites.builtin import LightConeSuite
from massmap.study.analysis.constraint import analyse_pipeline
from massmap.study.config.study_file import load_settings
from massmap.study.gather import build_analysis_inputs
from massmap.study.pipelines.measuring import run_job
from massmap.study.plan import Plan

KEY = "Omega_m,sigma_8"
SPARSE = {"z": [0.8, 1.2, 1.6], "nz": [[0, 1, 0]], "density": [0.3]}
SMALL = {
    "methods": ["ks"],
    "statistics": ["gaussian_peaks"],
    "kernels_arcmin": {"ks": 3},
    "edges": "paper",
    "survey": {"tiles": 1, "side_pixels": 48, "pixel_arcmin": 3, "fill": 1, "sources": SPARSE},
    "simulations": {"training": 8, "covariance": 100},
    "inference": {"bootstrap": 10},
}
FIDUCIAL = tuple(COSMO_SLICS.fiducial.tolist())


def build_realisation(group, point, cone, tile=0):
    return Realisation(group, tuple(zip(COSMO_SLICS.names, point, strict=True)), cone, tile)


@pytest.fixture(scope="module")
def plan():
    return Plan.from_settings(load_settings(SMALL), Path())


@pytest.fixture(scope="module")
def simulated(plan):
    """The noise-free fields of that study, and its one footprint.

    Their lensing is ten times too strong, so that a catalogue small enough for a test constrains.
    """
    suite, survey, fields = plan.model.suite, plan.model.survey, {}
    for realisation in (job.realisation for job in plan.generate_jobs()):
        rng = create_rng(1, realisation.group, realisation.seed)
        sky = suite.sky(realisation, survey, (), rng)
        fields[realisation] = Sky(10 * sky.kappa, 10 * sky.gamma)
    return fields, survey.footprints(0)[0]


def analyse_in_memory(plan, fields, sky_label):
    """Return the constraint from fields in memory. Their labels determine their shape noise."""

    class InMemorySuite(LightConeSuite):
        def sky(self, realisation, *_):
            return fields[realisation]

        def sky_label(self, realisation):
            return sky_label(realisation)

    plan = replace(plan, model=replace(plan.model, suite=InMemorySuite(plan.model.suite.sources)))
    values = {
        key: value
        for job in plan.generate_jobs()
        for key, value in run_job(plan.model, job).items()
    }
    return analyse_pipeline(
        build_analysis_inputs(plan, plan.pipelines[0], lambda *key: values[key])
    )


def read_slics(suite, realisation):
    return suite.sky(realisation, slics.SlicsTiles(suite), (), None)


def write_slics(suite, realisation, sky, footprint):
    """Write the footprint's galaxies in ten columns, split between four files."""
    counts = np.rint(0.44**2 / 2 / footprint.sigma[footprint.mask] ** 2).astype(int)
    y, x = np.repeat(np.nonzero(footprint.mask), counts, axis=1)
    gamma, kappa, ones = sky.gamma[0][y, x], sky.kappa[0][y, x], np.ones(len(x))
    ra, dec = (47.5 - x) * 3 / 60, (y + 0.5) * 3 / 60
    columns = ra, dec, 0.5 * ones, 0.5 * ones, ones, ones, gamma.real, gamma.imag, kappa, ones
    rows = pyarrow.table(columns, list("0123456789"))
    for b, path in enumerate(suite.list_files(realisation)):
        path.parent.mkdir(parents=True, exist_ok=True)
        options = csv.WriteOptions(include_header=False, delimiter=" ")
        csv.write_csv(rows.take(np.arange(b, len(x), 4)), path, options)


def build_slics_settings(directory):
    directories = {"training": directory / "t", "covariance": directory / "c"}
    return SMALL | {"slics": directories, "survey": {"tiles": 1, "pixel_arcmin": 3}}


def test_slics_file_names_are_the_real_ones(data):
    suite = slics.SlicsSuite(Path(), Path(), 19, 1.0, Path())
    groups = {
        "training": ("training", COSMO_SLICS.nodes.tolist(), 10),
        "fiducial": ("training", [FIDUCIAL], 10),
        "covariance": ("covariance", [FIDUCIAL], 124),
    }
    for name, (group, points, cones) in groups.items():
        realisations = [
            build_realisation(group, tuple(p), c, t)
            for p in points
            for c in range(cones)
            for t in range(19)
        ]
        real = gzip.decompress((data / f"cosmoslics/names_{name}.txt.gz").read_bytes()).decode()
        assert {
            str(path) for realisation in realisations for path in suite.list_files(realisation)
        } == set(real.split())


def test_missing_slics_files_are_all_listed_before_any_work(tmp_path, capsys):
    assert run_command("init", "slics", "-o", tmp_path / "s.toml") is None
    assert "29,184 input files are missing" in run_command(
        "study", tmp_path / "s.toml", "-o", tmp_path / "out"
    )
    assert capsys.readouterr().out.count(".dat\n") == 29_184
    assert not (tmp_path / "out").exists()


def test_slics_files_are_parsed_once_and_checked(simulated, tmp_path, monkeypatch):
    (fields, footprint), parsed = simulated, Counter()
    suite = slics.SlicsSuite(tmp_path, tmp_path, 1, 3.0, tmp_path / "cache")
    realisations = [build_realisation("training", FIDUCIAL, cone, 0) for cone in range(4)]
    for realisation in realisations:
        write_slics(suite, realisation, fields[realisation], footprint)
    read = slics._read_catalogue
    monkeypatch.setattr(slics, "_read_catalogue", lambda path: parsed.update([path]) or read(path))
    suite.prepare(realisations, survey := slics.SlicsTiles(suite))
    suite.spectrum((), survey)
    for realisation in realisations * 2:
        np.testing.assert_allclose(
            read_slics(suite, realisation).gamma,
            fields[realisation].gamma * footprint.mask,
            atol=1e-6,
        )
    assert set(parsed.values()) == {1}

    for path in suite.list_files(realisations[2]):
        np.savetxt(path, np.loadtxt(path) * np.where(np.arange(10) == 7, -1, 1))
    with pytest.raises(InputError, match=r"gamma2 in .* does not match the kappa column"):
        read_slics(suite, realisations[2])
    truncated_path = suite.list_files(realisations[3])[1]
    np.savetxt(truncated_path, np.loadtxt(truncated_path)[:300])
    with pytest.raises(InputError, match=f"{truncated_path.name} has 300 galaxies"):
        read_slics(suite, realisations[3])


def test_slics_files_give_their_four_source_bins(simulated, tmp_path):
    (fields, footprint), realisation = simulated, build_realisation("training", FIDUCIAL, 0, 0)
    suite = slics.SlicsSuite(tmp_path, tmp_path, 1, 3.0, tmp_path / "cache", is_tomographic=True)
    write_slics(suite, realisation, fields[realisation], footprint)
    for b, path in enumerate(suite.list_files(realisation)):
        np.savetxt(path, np.loadtxt(path) * np.where(np.isin(range(10), [6, 7, 8]), b + 1, 1))
    bins = slics.SlicsTiles(suite).footprints(0)
    expected = [(b + 1) * fields[realisation].gamma[0] * f.mask for b, f in enumerate(bins)]
    np.testing.assert_allclose(read_slics(suite, realisation).gamma, expected, atol=1e-5)
    for b, kappa in enumerate(
        read_slics(suite, realisation).kappa
    ):  # also where that bin has no galaxy
        truth = (b + 1) * fields[realisation].kappa[0]
        assert truths.compute_rms(ndimage.gaussian_filter(kappa - truth, 3)) < 0.1 * truth.std()
    depths = [f.precision for f in (footprint, *bins)]
    np.testing.assert_allclose(sum(depths[1:]), depths[0], rtol=1e-5)


def assert_constraints_agree(entry, other):
    ratios = [entry["fom"][recipe][KEY] / other["fom"][recipe][KEY] for recipe in entry["fom"]]
    low, high = other["interval"][KEY]
    assert other["fom"]["in_sample"][KEY] > 90  # the prior alone has 76
    means, expected = entry["node_means"], other["node_means"]
    assert truths.compute_rms(means - expected) < np.sqrt(2 * expected.mean() / 8)  # Poisson noise
    assert low < entry["fom"]["held_out"][KEY] < high
    assert ratios[0] == pytest.approx(1, abs=0.15)


def test_a_suite_in_the_slics_layout_gives_its_constraints_in_memory(
    plan, simulated, client, tmp_path
):
    (fields, footprint), settings = simulated, build_slics_settings(tmp_path)
    suite = slics.SlicsSuite(tmp_path / "t", tmp_path / "c", 1, 3.0, tmp_path / "out/binned")
    for realisation, sky in fields.items():
        write_slics(suite, realisation, sky, footprint)
    (entry,) = massmap.run_study(settings, tmp_path / "out", client=client)["constraints"]
    expected = analyse_in_memory(plan, fields, lambda realisation: (realisation.seed,))
    assert_constraints_agree(entry, expected)
    np.testing.assert_allclose(entry["node_means"], expected["node_means"], atol=0.13)  # one peak


def write_stack(directory, fields):
    """Write the nodes in alternating formats, with a table that lists them."""
    rows = []
    for i, point in enumerate([*map(tuple, COSMO_SLICS.nodes.tolist()), FIDUCIAL]):
        realisations = [
            realisation for realisation in fields if tuple(realisation.values.values()) == point
        ]
        realisations = (
            realisations[:8] + realisations[:7:-1]
        )  # the covariance takes maps from the end
        stack = np.array([fields[realisation].kappa[0] for realisation in realisations])
        if i % 3 == 0:
            np.save(directory / (name := f"{i}.npy"), stack)
        elif i % 3 == 1:
            name = f"{i}_*.fits"
            for k, kappa in enumerate(stack):
                fits.writeto(directory / f"{i}_{k}.fits", kappa, fits.Header({"ANGLE": 2.4}))
        else:
            name = f"{i}.h5:z01/kappa"
            with h5py.File(directory / f"{i}.h5", "w") as file:
                file["z01/kappa"], file["z02/kappa"] = stack, 2 * stack
        rows.append((name, *point))
    Table(rows=rows, names=["file", *COSMO_SLICS.names]).write(directory / "nodes.csv")
    return {"table": directory / "nodes.csv", "parameters": COSMO_SLICS.names}


def test_a_stack_of_maps_gives_its_constraints_in_memory(plan, simulated, client, tmp_path):
    settings = SMALL | {
        "maps": write_stack(tmp_path, simulated[0]),
        "survey": {"fill": 1, "sources": SPARSE},
        "simulations": {},
    }
    results = massmap.run_study(settings, tmp_path / "out", client=client)
    assert results["counts"] == {"training": 8, "cones": 100, "draws": 1, "maps": 200, "skies": 8}
    expected = analyse_in_memory(plan, simulated[0], lambda realisation: (0, realisation.seed, 0))
    assert_constraints_agree(results["constraints"][0], expected)


def test_one_array_with_an_entry_a_row_needs_a_pixel_scale(rng, tmp_path):
    np.save(tmp_path / "all.npy", maps := rng.normal(size=(6, 80, 40, 33)).astype(np.float16))
    (tmp_path / "nodes.txt").write_text("mass\n" + "\n".join("012345"))
    stack = {"table": tmp_path / "nodes.txt", "parameters": ["mass"], "file": tmp_path / "all.npy"}
    settings = {"statistics": ["gaussian_peaks"], "maps": stack}
    stack["fiducial"] = [2]
    with pytest.raises(InputError, match="no pixel scale"):
        Plan.from_settings(load_settings(settings), tmp_path)
    plan = Plan.from_settings(load_settings(settings | {"survey": {"pixel_arcmin": 2}}), tmp_path)
    expected = maps[4, 7].astype(float)
    np.testing.assert_allclose(
        plan.model({"mass": 4}, 7).kappa[0], expected - expected.mean(), atol=1e-6
    )


@pytest.mark.usefixtures("omit_figures")
def test_an_observed_mock_catalogue_recovers_its_parameters(rng, client, tmp_path):
    cosmology, side = massmap.Cosmology(0.27, 0.76, 0.7, -1), 72
    sources = SPARSE | {"density": [30]}
    cone = massmap.LightCone(cosmology, massmap.Sources.tabulated(**sources), (side, side), 3.0)
    x, y = rng.uniform(0, side, (2, 30 * 9 * side**2))
    x, y = (v[np.hypot(x - 20, y - 40) > 6] for v in (x, y))
    e = cone.sky(rng).gamma[0][y.astype(int), x.astype(int)] + truths.draw_noise(
        rng, np.full(len(x), 0.2)
    )
    Table({"x": 3 * x, "y": 3 * y, "e1": e.real, "e2": e.imag}).write(tmp_path / "observed.fits")
    settings = SMALL | {"observation": {"path": tmp_path / "observed.fits"}}
    settings["survey"] = {"sources": sources, "pixel_arcmin": 3}
    settings["simulations"] = {"maps": 320}
    settings |= {"statistics": ["starlet_peaks"], "options": {"starlet_peaks": {"scales": 2}}}
    results = massmap.run_study(settings, tmp_path / "out", client=client)

    posterior = results["constraints"][0]["observed"]["posterior"]
    truth = {"Omega_m": 0.27, "sigma_8": 0.76, "S_8": 0.76 * np.sqrt(0.27 / 0.3)}
    assert all(
        abs(posterior["mean"][n] - value) < 2.5 * posterior["std"][n] for n, value in truth.items()
    )
    assert posterior["std"]["S_8"] < 0.6 * results["prior"]["std"]["S_8"]
    assert not results["example"]["mask"][40, 20]
    assert [c.passed for c in evaluate_checks(results)[:2]] == [True, True]
    assert "the observation gives S₈" in massmap.write_report(tmp_path / "out").read_text("utf-8")


def test_one_map_a_node_needs_no_fiducial_node(rng, client, tmp_path):
    """White maps, whose rms is the parameter. The signal is far above the shape noise."""
    amplitudes, side = rng.uniform(0.5, 1.5, 120), 32
    np.save(tmp_path / "all.npy", amplitudes[:, None, None] * rng.normal(size=(120, side, side)))
    Table({"rms": amplitudes}).write(tmp_path / "nodes.csv")
    stack = {"table": tmp_path / "nodes.csv", "parameters": ["rms"], "file": tmp_path / "all.npy"}
    settings = {"maps": stack, "methods": ["ks"], "statistics": ["power_spectrum"]}
    settings |= {"survey": {"pixel_arcmin": 2, "fill": 1}, "inference": {"bootstrap": 10}}
    results = massmap.run_study(settings, tmp_path / "out", client=client)
    assert (results.counts.maps, results.counts.skies, results.counts.cones) == (120, 120, 0)
    # No estimate from n Gaussian pixels beats rms / sqrt(2 n), and the bins leave out some modes.
    best = results.parameters.fiducial[0] / np.sqrt(2 * side**2)
    assert 0.85 < results.constraints[0].posteriors["held_out"].std["rms"] / best < 2


def test_twenty_covariance_realisations_serve_a_longer_data_vector(client, tmp_path):
    settings = SMALL | {"statistics": ["starlet_peaks"], "edges": "quantiles"}
    settings |= {"simulations": {"training": 2, "covariance": 20}}
    settings["survey"] = {"tiles": 1, "side_pixels": 64, "pixel_arcmin": 2}
    results = massmap.run_study(settings, tmp_path, client=client)
    (entry,) = results.constraints
    assert entry.used.sum() > 20
    assert entry.compressed
    assert all(posterior.converged for posterior in entry.posteriors.values())
    assert 0.9 < entry.fom["held_out"][KEY] / results.prior.fom[KEY] < 5


def test_null_test_p_values_are_uniform_and_small_for_an_outlier(rng):
    draws = rng.normal(size=(400, 21, 4))
    assert (
        stats.kstest([run_null_test(d[0], d[1:]).p_value for d in draws], "uniform").pvalue > 0.01
    )
    assert run_null_test(draws[0, 0] + 5, draws[0, 1:]).p_value < 1e-3


@pytest.mark.parametrize("case", ["light-cone", "slics", "maps", "arrays", "observation"])
def test_templates_are_valid_even_with_their_optional_lines(tmp_path, case):
    file = tmp_path / "study.toml"
    assert run_command("init", case, "-o", file) is None
    lines = [
        line.removeprefix("# ") if line.split()[2:3] == ["="] else line
        for line in file.read_text().splitlines()
    ]
    entries = tomllib.loads("\n".join(lines))
    assert load_settings(entries).model_fields_set >= entries.keys() - {"preset"}


def test_a_stack_is_split_as_asked_and_must_have_one_scale(rng, tmp_path):
    (directory := tmp_path / "run[1]").mkdir()
    for a in range(5):
        maps = rng.normal(size=(100 if a == 2 else 60, 32, 32))
        fits.writeto(directory / f"{a}_maps.fits", maps, fits.Header({"ANGLE": 1}))
    table = directory / "nodes.csv"
    table.write_text("a,file\n" + "".join(f"{a},{a}_*.fits\n" for a in range(5)))

    def get_counts(**simulations):
        stack = {"maps": {"table": table, "parameters": ["a"]}, "statistics": ["gaussian_peaks"]}
        settings = Plan.from_settings(
            load_settings(stack | {"simulations": simulations}), tmp_path
        ).settings
        return settings.simulations.training, settings.simulations.covariance

    assert [get_counts(), get_counts(training=55), get_counts(covariance=70)] == [
        (50, 50),
        (55, 45),
        (30, 70),
    ]
    with pytest.raises(InputError, match="the suite has 40"):
        get_counts(training=41, covariance=60)
    fits.setval(directory / "4_maps.fits", "ANGLE", value=2)
    with pytest.raises(InputError, match="one scale"):
        get_counts()
    table.write_text("# nothing yet\n")
    with pytest.raises(InputError, match="is empty"):
        get_counts()
