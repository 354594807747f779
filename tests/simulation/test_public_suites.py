"""Gower Street's light cones and neutrinos, and CosmoGrid's derivative runs and redshift shifts."""

import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pyccl
import pytest
import skies
from test_full_sky import SOURCES, build_plan

import massmap
from massmap.io.node_tables import require_files
from massmap.simulation.realisation import Realisation
from massmap.simulation.sources import REDSHIFTS, build_des_y1_sources
from massmap.simulation.suites import slics
from massmap.simulation.suites.cosmogrid import FIDUCIAL_COSMOLOGY, compute_shift_response
from massmap.simulation.suites.full_sky import LENSING
from massmap.simulation.suites.gower_street import ShellSky, describe_runs, list_runs
from massmap.utils.hashing import hash_source

SHIFT_NAMES = ["redshift_shift_1", "redshift_shift_2"]


def truncate_cone(run, step):
    """Mark `step` as incomplete, and delete the farther steps, which have lower numbers."""
    for path in run.glob("run.*.npy"):
        if int(path.name.split(".")[1]) < step:
            path.unlink()
    return (run / f"run.{step:05}.lightcone.npy").rename(run / f"run.{step:05}.incomplete.npy")


def test_an_early_cone_ends_there_and_reports_its_lost_weight(tmp_path, data, rng):
    (omega_m, _, w0), contrasts = skies.write_gower_street(tmp_path, data, rng, 16, 8)
    truncate_cone(tmp_path / "sim00001", 96)  # z = 0.6
    section = {"folder": tmp_path, "table": data / "gower/runs.csv"}
    plan = build_plan(tmp_path, gower_street=section, survey={"sources": SOURCES})
    (sky,), *_ = plan.model.suite.skies.values()
    weights, _ = skies.compute_weights(omega_m, w0, 2)
    actual = sky.read([LENSING], 16)[LENSING]
    assert (actual - weights[:, :4] @ contrasts[:4]).std() < 0.025 * actual.std()
    expected = weights[:, 4:].sum(axis=1) / weights.sum(axis=1)
    np.testing.assert_allclose(sky.lost_fractions, expected, atol=0.005)
    (note,) = (note for note in plan.priors.notes if "light cone" in note)
    assert "1 of 8" in note and f"{sky.lost_fractions[1]:.1%}" in note


@pytest.mark.parametrize(
    ("number", "present", "incomplete", "expected"),
    [
        (1, range(5), [5], 5),
        (1, range(5), [], 5),  # the step from z = 2 to 2.4 crosses three box lengths
        (1, range(4), [], "missing"),
        (193, range(5), [], "missing"),
        (1, range(4), [5], "missing"),
        (1, [0, 1, 3, 4], [5], "missing"),
        (1, [0, 1, 3, 4], [2, 5], r"00002\.incomplete\.npy is an incomplete shell inside"),
        (1, range(4), [4, 5], r"00004\.incomplete\.npy is an incomplete shell inside"),
        (1, range(1), [1], "ends at z = 0.4, which loses"),
    ],
)
def test_only_the_end_of_a_cone_may_be_absent(tmp_path, number, present, incomplete, expected):
    (run := tmp_path / f"sim{number:05}").mkdir()
    table = tmp_path / "runs.csv"
    header = "Serial Number,Omega_m,sigma_8,w,little_h,n_s,m_nu"
    table.write_text(f"{header}\n{number},0.3,0.8,-1,0.7,0.96,0.06\n")
    steps = [(k, 0.4 * (k + 1), 0.4 * k) for k in range(10)]
    np.savetxt(run / "z_values.txt", steps, delimiter=",")
    for indices, suffix in (present, "lightcone"), (incomplete, "incomplete"):
        for index in indices:
            (run / f"run.{index:05}.{suffix}.npy").touch()
    sources = massmap.Sources.tabulated([1, 2, 3.5], [0, 1, 0], 10)
    ((sky,),) = list_runs(tmp_path, table, sources).values()
    if isinstance(expected, str):
        with pytest.raises(massmap.InputError, match=expected):
            require_files(sky.files)
    else:
        assert len(sky.files) == 1 + expected and all(path.exists() for path in sky.files)


def test_neutrinos_are_subtracted_from_run_193(tmp_path, data, rng):
    skies.write_gower_street(tmp_path, data, rng, 8, 2, first_run=192)
    sources = massmap.Sources.tabulated(**SOURCES)
    (early,), (late,) = list_runs(tmp_path, data / "gower/runs.csv", sources).values()
    cosmology = pyccl.Cosmology(
        Omega_c=0.4, Omega_b=0.05, h=0.69169, n_s=0.96, sigma8=0.5, m_nu=0.068484
    )
    for sky, fraction in (early, 0), (late, cosmology["Omega_nu_mass"] / 0.46102):
        massless = ShellSky(sky.directory, sky.cosmology, sources).read([LENSING], 8)[LENSING]
        ratio = sky.read([LENSING], 8)[LENSING].std() / massless.std()
        assert 1 - ratio == pytest.approx(fraction, rel=0.01, abs=1e-7)
    assert "1 of 2 Gower Street runs the shells exclude" in next(describe_runs([early, late]))


@pytest.fixture(scope="module")
def grid_directory(tmp_path_factory, data):
    directory = tmp_path_factory.mktemp("cosmogrid")
    skies.write_cosmogrid(directory, data, np.random.default_rng(0), 16, 12, bins=2, version=1.1)
    return directory


@pytest.fixture
def cosmogrid(tmp_path, grid_directory):
    """The settings of 12 grid nodes of V1.1, whose files all have the same n(z)."""
    shutil.copytree(grid_directory, tmp_path, dirs_exist_ok=True)
    section = {"folder": tmp_path, "samples": ["metacal1", "metacal2"], "footprints": 2}
    return {"cosmogrid": section, "survey": {"sources": SOURCES}}


def add_fiducial_runs(root):
    """Add the fiducial directory, one that varies Omega_m and one that varies only M_c."""
    source = min(root.glob("*/grid/cosmo_*"))
    changes = {"fiducial": (0, 1), "delta_Om_p": (0.01, 1), "delta_bary_Mc_p": (0, 1.26)}
    with h5py.File(root / "CosmoGridV1_metainfo.h5", "a") as file:
        rows = []
        for name, (step, factor) in changes.items():
            shutil.copytree(source, source.parents[1] / f"fiducial/cosmo_{name}")
            values = 0.26 + step, 0.84, -1, 67.36, 0.9649, 0.0493, 6.6e13 * factor, 0
            rows.append((*np.float32(values), f"CosmoGrid/raw/fiducial/cosmo_{name}/"))
        file["parameters/fiducial"] = np.array(rows, file["parameters/grid"].dtype)


def record_shifts(root, rng):
    """Shift the n(z) of each grid file, and return the shifts, (files, source bins)."""
    paths = sorted(root.glob("*/grid/*/*/*.h5"))
    shifts = rng.normal(0, 0.015, (len(paths), 2))
    for path, row in zip(paths, shifts, strict=True):
        with h5py.File(path, "a") as file:
            for number, shift in enumerate(row, 1):
                file[f"nz/metacal{number}"][:, 0] = skies.Z + shift
    return shifts


@pytest.mark.parametrize(("ending", "fiducial_count"), [("v11dmb", 2), ("v11dmo", 1)])
def test_delta_directories_are_nodes_of_the_fiducial_sky(
    cosmogrid, tmp_path, ending, fiducial_count
):
    add_fiducial_runs(tmp_path)
    for path in list(tmp_path.rglob("projected*.h5")):
        path.rename(path.with_name(f"projected_probes_maps_{ending}.h5"))
    plan = build_plan(tmp_path, **cosmogrid)
    suite = plan.model.suite
    fiducial, delta = suite.design.nodes[:2]
    np.testing.assert_allclose(delta - fiducial, [0.01, 0, 0, 0, 0, 0], rtol=1e-5)
    assert len(suite.skies) == 14 and len(suite.skies[tuple(fiducial)]) == fiducial_count
    assert len(set(map(suite.sky_label, plan.schedule.training))) == 13


@pytest.mark.parametrize("has_fiducial", [True, False])
def test_recorded_shifts_label_the_maps_and_are_not_applied_again(
    cosmogrid, tmp_path, rng, has_fiducial
):
    if has_fiducial:
        add_fiducial_runs(tmp_path)
    shifts = record_shifts(tmp_path, rng)
    origin = 0 if has_fiducial else shifts.mean(axis=0)
    plan = build_plan(tmp_path, **cosmogrid, nuisances="none")
    by_node = {plan.get_cosmology(r): r for r in plan.schedule.training}
    actual = [[r.values[name] for name in SHIFT_NAMES] for r in by_node.values()]
    np.testing.assert_allclose(actual[-12:], shifts - origin, atol=2e-6)
    assert not np.any(actual[:-12])
    means = plan.model.suite.sources.shares @ REDSHIFTS
    np.testing.assert_allclose(means, skies.compute_nz(2) @ skies.Z + origin, atol=2e-4)
    sigmas = [p.sigma for p in plan.priors.prior.parameters if p.name in SHIFT_NAMES]
    np.testing.assert_allclose(sigmas, np.sqrt(((shifts - origin) ** 2).mean(axis=0)), atol=2e-6)
    plan = build_plan(
        tmp_path, **cosmogrid, nuisances={"redshift_shift": {"mean": 0, "sigma": 0.02}}
    )
    assert [p.sigma for p in plan.priors.prior.parameters if p.name in SHIFT_NAMES] == [0.02] * 2
    assert plan.model.suite.kinds == (LENSING,)
    for prior, message in (0.0, "cannot be fixed"), ([-0.5, 0.5], "far beyond"):
        with pytest.raises(massmap.InputError, match=message):
            build_plan(tmp_path, **cosmogrid, nuisances={"redshift_shift": prior})


def test_unrecorded_shifts_add_only_the_variance_that_the_scatter_lacks(cosmogrid, tmp_path):
    nuisances = {"redshift_shift": {"mean": 0, "sigma": 0.02}}
    cosmogrid["survey"]["tiles"] = 4
    plan = build_plan(tmp_path, **cosmogrid, nuisances=nuisances)
    model, suite = plan.model, plan.model.suite
    assert any("25% of their variance" in note for note in plan.priors.notes)
    node = dict(zip(suite.design.names, suite.design.nodes[0].tolist(), strict=True))
    unshifted = Realisation("training", tuple(node.items()), 0, 0)
    lensing = suite.sky(unshifted, model.survey, (), None).gamma
    before, after = (model(node | {"redshift_shift_1": dz}, 0).shears[0] for dz in (0, 0.1))
    response = compute_shift_response(suite.sources, FIDUCIAL_COSMOLOGY)[0]
    expected = 0.1 * np.sqrt(0.75) * np.tensordot(response, lensing, 1) * before.mask
    assert abs(after.gamma - before.gamma - expected).max() < 1e-3 * abs(expected).max()


def test_the_shift_response_gives_the_spectra_of_pyccl():
    sources, step = build_des_y1_sources(), 0.01
    cosmology = pyccl.Cosmology(
        Omega_c=0.2107, Omega_b=0.0493, h=0.6736, n_s=0.9649, sigma8=0.84,
        transfer_function="eisenstein_hu",
    )  # fmt: skip
    z = np.linspace(0, 4, 400)
    densities = sources.shares / np.gradient(REDSHIFTS)
    nearer, tracers, farther = (
        [
            pyccl.WeakLensingTracer(cosmology, dndz=(z, np.interp(z - dz, REDSHIFTS, row)))
            for row in densities
        ]
        for dz in (-step, 0, step)
    )

    def compute_spectra(rows):
        ell = [100, 300, 1000]
        return np.array([[pyccl.angular_cl(cosmology, a, b, ell) for b in tracers] for a in rows])

    expected = (compute_spectra(farther) - compute_spectra(nearer)) / (2 * step)
    response = compute_shift_response(sources, FIDUCIAL_COSMOLOGY)
    actual = np.tensordot(response, compute_spectra(tracers), 1)
    # One matrix serves all multipoles. An error of 2% in it is one of 2% in the prior's width.
    np.testing.assert_allclose(actual, expected, rtol=0.02)


def test_the_slics_cache_key_depends_on_files_and_version_but_not_on_code(tmp_path, monkeypatch):
    suite = slics.SlicsSuite(tmp_path, tmp_path, 1, 3.0, tmp_path / "cache")
    point = tuple(zip(suite.design.names, suite.design.fiducial.tolist(), strict=True))
    realisations = [Realisation("training", point, seed, 0) for seed in range(10)]
    for path in (path for realisation in realisations for path in suite.list_files(realisation)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    original = suite.identity(realisations[0])
    hash_source.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", lambda _: b"refactored")
        assert replace(suite).identity(realisations[0]) == original
    suite.list_files(realisations[0])[0].write_text("modified")
    modified = replace(suite).identity(realisations[0])
    monkeypatch.setattr(slics, "BINNING_VERSION", slics.BINNING_VERSION + 1)
    assert len({original, modified, replace(suite).identity(realisations[0])}) == 3
