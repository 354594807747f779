"""A narrower prior changes the analysis, and none of the simulations."""

import numpy as np
import pytest
from astropy.table import Table

import massmap
from massmap.study.config.study_file import load_settings
from massmap.study.plan import Plan


@pytest.fixture(scope="module")
def list_map_keys(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("observation"), np.random.default_rng(0)
    rows = np.c_[rng.uniform([150, 2], [151, 3], (9000, 2)), rng.normal(0, 0.27, (9000, 2))]
    Table(rows, names=["ra", "dec", "e1", "e2"]).write(directory / "c.fits")
    base = {"methods": ["ks"], "statistics": ["starlet_peaks"], "simulations": {"maps": 64}}
    base |= {"observation": {"path": directory / "c.fits"}}
    base |= {"survey": {"pixel_arcmin": 1.5, "sources": "des_y1"}}

    def list_keys(changes):
        plan = Plan.from_settings(load_settings(base | changes), directory)
        jobs = [*plan.list_pilot_jobs(), *plan.generate_jobs()]
        return [plan.model.identity(job.realisation) for job in jobs]

    return list_keys


@pytest.mark.parametrize(
    "prior",
    [
        {"Omega_m": [0.35, 0.5]},
        {"Omega_m": {"mean": 0.3, "sigma": 0.06}},
        {"S_8": [0.6, 1.0]},
        {"w0": -0.9},
        {"Omega_m": 0.32},
    ],
)
def test_narrower_prior_needs_no_new_map(list_map_keys, prior):
    assert list_map_keys({"inference": {"prior": prior}}) == list_map_keys({})


def test_narrower_nuisance_prior_needs_no_new_map(list_map_keys):
    nuisances = {"alignment": [0, 0.8], "shear_bias": {"mean": 0.01, "sigma": 0.01}}
    assert list_map_keys({"nuisances": nuisances}) == list_map_keys({})


def test_wider_prior_changes_the_simulations(list_map_keys):
    assert list_map_keys({"inference": {"prior": {"h": [0.5, 0.9]}}}) != list_map_keys({})


def test_fixed_parameter_gives_the_conditional_posterior(rng):
    nodes, slopes = rng.uniform(-1, 1, (600, 2)), np.array([[20.0, 10, 0], [15, 10, 3]])
    table = massmap.SimulationTable.of(
        ["a", "b"], nodes, nodes @ slopes + rng.normal(size=(600, 3))
    )
    prior = massmap.Prior(
        (massmap.Parameter("a", -0.9, 0.9, 0), massmap.Parameter("b", 0.3, 0.3, 0.3))
    )
    likelihood = massmap.HeldOut.fit(table, prior).likelihood(np.array([0.1, 0.3]) @ slopes)
    samples = massmap.sample(likelihood, prior)
    np.testing.assert_allclose(samples.mean, [0.1, 0.3], atol=0.01)
    # 600 simulations fix a standard deviation to 3%.
    assert samples.covariance[0, 0] ** 0.5 == pytest.approx(1 / np.linalg.norm(slopes[0]), rel=0.1)
