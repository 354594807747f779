"""Full-sky suites, written by `skies` in their real layouts."""

from collections import Counter
from unittest import mock

import healpy
import numpy as np
import pytest
import skies
from catalogues import run_command
from healpix_maps import build_disc_mask, compute_halo, write_maps

import massmap
from massmap.simulation.suites.full_sky import ALIGNMENT, LENSING, REDSHIFT_SHIFT, MapSky
from massmap.study.config.study_file import load_settings
from massmap.study.executor import group_jobs, run_task
from massmap.study.plan import Plan

SOURCES = {"z": skies.Z.tolist(), "nz": skies.compute_nz(2).tolist(), "density": [3, 3]}
SPECTRUM_SETTINGS = {"methods": ["ks"], "statistics": ["power_spectrum"], "source_bins": "each"}


def build_plan(directory, **settings):
    return Plan.from_settings(load_settings(SPECTRUM_SETTINGS | settings), directory)


@pytest.fixture
def gower(tmp_path, data, rng):
    """The settings of a few runs, and the cosmology and the shells of the first."""
    first = skies.write_gower_street(tmp_path, data, rng, 32, 8)
    section = {"folder": tmp_path, "table": data / "gower/runs.csv"}
    return {
        "gower_street": section,
        "survey": {"sources": SOURCES},
        "nuisances": "cautious",
    }, *first


def test_shells_sum_to_the_born_convergence(gower, tmp_path):
    settings, (omega_m, _, w0), contrasts = gower
    plan = build_plan(tmp_path, **settings)
    (sky,), *_ = plan.model.suite.skies.values()
    maps = sky.read([LENSING, ALIGNMENT, REDSHIFT_SHIFT], 32)
    lensing, alignment = skies.compute_weights(omega_m, w0, 2)
    slope = (skies.compute_weights(omega_m, w0, 2, 0.01)[0] - lensing) / 0.01
    for actual, weights in zip(maps.values(), (lensing, alignment, slope), strict=True):
        assert (actual - weights @ contrasts).std() < 0.025 * actual.std()
    coarse = sky.read([LENSING], 16)[LENSING]
    np.testing.assert_allclose(coarse, healpy.ud_grade(maps[LENSING], 16), atol=1e-7)
    assert plan.priors.nuisances.left_out.keys() == {"source_clustering", "halo_concentration"}


def test_a_missing_or_truncated_shell_is_named(gower, tmp_path):
    shell = tmp_path / "sim00002/run.00098.lightcone.npy"
    shell.write_bytes(shell.read_bytes()[:5000])
    plan = build_plan(tmp_path, **gower[0])
    failures = [
        f
        for task in group_jobs(plan, plan.generate_jobs())
        for f in run_task(plan.model, task[:2]).failures
    ]
    assert len(failures) == 1 and f"{shell} cannot be read to its end" in failures[0]
    steps = tmp_path / "sim00001/z_values.txt"
    original = steps.read_text()
    steps.write_text("".join(original.splitlines(keepends=True)[:-1]))
    with pytest.raises(massmap.InputError, match="lacks some steps"):
        build_plan(tmp_path, **gower[0])
    steps.write_text(original, "utf-8-sig")
    shell.unlink()
    with pytest.raises(massmap.InputError, match=r"missing: \S+run\.00098\.lightcone\.npy"):
        build_plan(tmp_path, **gower[0])


def write_halo_table(directory, nside, centre, **options):
    """Write three nodes, each with one halo whose amplitude is the parameter."""
    kappa, _ = compute_halo(
        *healpy.pix2ang(nside, np.arange(12 * nside**2), lonlat=True), centre, 1.5
    )
    for amplitude in (1, 2, 3):
        write_maps(directory / f"{amplitude}.fits", {"kappa": amplitude * kappa}, **options)
    (directory / "nodes.csv").write_text("a,file\n1,1.fits\n2,2.fits\n3,3.fits\n")
    return {"table": directory / "nodes.csv", "parameters": ["a"]}


def test_every_copy_of_an_observation_sees_the_shear_in_its_own_axes(tmp_path, rng):
    mask = build_disc_mask(128, 200, 75, 13)
    noise = 1e-6 * rng.normal(size=(2, len(mask))) * mask
    path = write_maps(tmp_path / "observed.fits", {"Q": noise[0], "U": noise[1]})
    settings = {"observation": {"path": path}, "nuisances": "none", "source_bins": "merged"}
    section = write_halo_table(tmp_path, 128, (0, 0))
    placements = build_plan(tmp_path, healpix=section, **settings).model.suite.placements
    centres = np.array([np.mean([p.axes[:, 2] for p in patches], axis=0) for patches in placements])
    centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    min_separation_degrees = np.degrees(np.arccos(np.triu(centres @ centres.T, 1).max()))
    assert len(placements) > 25 and min_separation_degrees > 20
    for copy in (0, 7):
        patch, directory = placements[copy][0], tmp_path / str(copy)
        directory.mkdir()
        centre = np.ravel(healpy.vec2ang(patch.axes[:, 2], lonlat=True))
        model = build_plan(
            tmp_path, healpix=write_halo_table(directory, 128, centre), **settings
        ).model
        (shear,) = model({"a": 1}, copy).shears
        y, x = np.indices(shear.mask.shape)
        offset = (x - patch.origin[0] + 1j * (y - patch.origin[1])) * shear.pixel_arcmin / 60
        variance = 1.5**2 + (shear.pixel_arcmin / 60) ** 2 / 12
        u = (abs(offset) ** 2 / 2 / variance).clip(1e-9)
        tangential = 0.1 * 1.5**2 / variance * (-np.expm1(-u) / u - np.exp(-u))
        expected = -tangential * np.exp(2j * np.angle(offset)) * shear.mask
        assert abs(shear.gamma - expected).max() < 0.04 * abs(expected).max()


def test_a_table_in_the_wrong_ordering_is_refused(tmp_path):
    section = write_halo_table(tmp_path, 32, (0, 0))
    for amplitude in (1, 2, 3):
        kappa = skies.draw_shells(np.random.default_rng(amplitude), 32, 0.3, 0.8, -1)[0]
        write_maps(tmp_path / f"{amplitude}.fits", {"kappa": kappa}, nest=True, overwrite=True)
    with pytest.raises(massmap.InputError, match="lie in RING order"):
        build_plan(tmp_path, healpix=section, source_bins="merged")


def test_each_cosmogrid_sky_is_read_once_and_each_node_counts_as_one(tmp_path, data, rng):
    table = skies.write_cosmogrid(tmp_path, data, rng, 32, 4, version=1.1, permutations=2)
    assert run_command("init", "cosmogrid", "-o", tmp_path / "study.toml") is None
    text = (tmp_path / "study.toml").read_text().replace('"CosmoGrid"', '"."\nfootprints = 3')
    (tmp_path / "study.toml").write_text(text.replace('"l1_norm", ', ""))
    plan = Plan.from_settings(load_settings(tmp_path / "study.toml"), tmp_path)
    suite, tasks = plan.model.suite, list(group_jobs(plan, plan.generate_jobs()))
    np.testing.assert_allclose(suite.design.nodes[:, 3], table["H0"] / 100)
    assert suite.nuisance_ranges["baryons"][1] == pytest.approx(np.log10(table["bary_Mc"].max()))
    assert set(Counter(map(suite.sky_label, plan.schedule.training)).values()) == {12}
    with mock.patch.object(MapSky, "read", autospec=True, side_effect=MapSky.read) as read:
        values = run_task(plan.model, tasks[-1]).values
    assert (len(tasks), read.call_count) == (8, 1)
    assert len({value.tobytes() for value in values.values()}) == len(values)


def test_a_held_out_sky_recovers_its_cosmology(tmp_path, data, rng, client):
    skies.write_cosmogrid(tmp_path, data, rng, 64, 16, bins=2)
    paths = skies.write_observation(tmp_path, rng, 64, (0.3, 0.85, -1, 13.5), 2, 40)
    samples = ["stage3_lensing1", "stage3_lensing2"]
    settings = SPECTRUM_SETTINGS | {
        "cosmogrid": {"folder": tmp_path, "samples": samples, "footprints": 1},
        "observation": {"path": paths, "true_shear": True},
        "inference": {"bootstrap": 10},
    }
    results = massmap.run_study(settings, tmp_path / "study", client=client)
    posterior = results.constraints[0].observed.posterior
    assert {"alignment", "baryons", "shear_bias"} <= results.effects.modelled.keys()
    assert abs(posterior.mean["S_8"] - 0.85) < 2.5 * posterior.std["S_8"]
    assert posterior.std["S_8"] < 0.5 * results.prior.std["S_8"]
