"""The priors, realisations and bins that a study's settings lead to, before any map is made."""

from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
from astropy.table import Table

import massmap
from massmap import InputError
from massmap.simulation.systematics.registry import SYSTEMATICS
from massmap.study.config.study_file import load_settings
from massmap.study.plan import Plan

SMALL = {"methods": ["ks"], "survey": {"tiles": 1, "side_pixels": 48, "pixel_arcmin": 3}}


def build_plan(directory=Path(), **settings):
    return Plan.from_settings(load_settings(SMALL | settings), directory)


def get_parameters(plan):
    return {parameter.name: parameter for parameter in plan.priors.prior.parameters}


def test_only_nodes_share_their_random_seeds():
    settings = {"survey": {"side_pixels": 32}, "simulations": {"training": 2, "covariance": 12}}
    plan = Plan.from_settings(load_settings(settings), Path())

    def simulate_kappa(realisation):
        """Simulate at the fiducial point, so that only the random numbers matter."""
        return next(plan.model.simulate(replace(realisation, point=()), [0])).kappa.tobytes()

    first, second = plan.schedule.training[:4], plan.schedule.training[4:8]
    assert first[0].point != second[0].point
    assert list(map(simulate_kappa, first)) == list(map(simulate_kappa, second))
    assert len(set(map(simulate_kappa, first + plan.schedule.covariance))) == 4 + 24


def test_the_quick_survey_is_small_and_spreads_its_maps():
    plan = Plan.from_settings(load_settings("quick"), Path())
    assert 25 <= plan.areas_deg2.sum() <= 50
    assert 1000 < sum(len(job.draws) for job in plan.generate_jobs()) <= 1300
    assert len({realisation.point for realisation in plan.schedule.training}) >= 64


def test_the_paper_preset_has_the_papers_size():
    plan = Plan.from_settings(load_settings("paper"), Path())
    assert sum(len(job.draws) for job in plan.generate_jobs()) == 28_500
    assert plan.model.survey.footprints(0)[0].shape == (600, 600)
    assert [p.statistic.smoothing_arcmin for p in plan.products[:3]] == [2, 2, 1]
    assert plan.priors.prior.box.T.tolist()[:2] == [[0.1019, 0.5482], [0.4716, 1.3428]]


def test_a_comparison_has_no_nuisance_and_stage4_has_eleven_at_twice_the_maps():
    plain, marginalised = (
        build_plan(source_bins="each"),
        build_plan(source_bins="each", nuisances="stage4"),
    )
    assert plain.priors.prior.names == ("Omega_m", "sigma_8", "h", "w0")
    assert len(marginalised.priors.nuisances.parameters) == 11
    assert len(marginalised.schedule.training) == 2 * len(plain.schedule.training)
    assert len({r.values["alignment"] for r in marginalised.schedule.training}) > 2500


def test_true_gives_an_effect_its_default_prior_and_only_calibrations_are_linear():
    parameters = get_parameters(
        build_plan(nuisances={"shear_bias": True, "alignment": {"mean": 0, "sigma": 1}})
    )
    assert list(parameters)[4:] == ["alignment", "shear_bias_1"]
    assert (parameters["shear_bias_1"].mean, parameters["shear_bias_1"].sigma) == (0, 0.02)
    assert [parameters[name].is_calibration for name in list(parameters)[4:]] == [False, True]


@pytest.mark.parametrize(
    ("nuisances", "cause"),
    [
        ({"baryon": False}, "is unknown"),
        ({"shear_bias": -1}, "takes its parameter to -1; keep it from -0.9 to 0.9"),
        ({"baryon_scale": [0.1, 0.5]}, "no effect without baryons"),
    ],
)
def test_invalid_nuisances_are_refused(nuisances, cause):
    with pytest.raises(InputError, match=cause):
        build_plan(nuisances=nuisances)


def test_a_cut_widens_every_default_kernel():
    plan = build_plan(statistics=["minkowski_functionals"], inference={"smallest_scale_arcmin": 16})
    assert plan.select_bins(plan.pipelines[0]).all()


def test_a_surveys_own_priors_follow_its_bins_and_its_calibration(rng, tmp_path):
    assert (
        get_parameters(build_plan(source_bins="each", nuisances="des_y3"))["shear_bias_4"].mean
        == -0.0369
    )
    assert get_parameters(build_plan(nuisances="des_y3"))["redshift_shift_1"].sigma == 0.018
    rows = np.c_[rng.uniform([150, 2], [151, 3], (9000, 2)), rng.normal(0, 0.27, (9000, 2))]
    Table(rows, names=["ra", "dec", "e1", "e2"]).write(tmp_path / "galaxies.fits")
    catalogue = {"path": tmp_path / "galaxies.fits", "m": 0.01}
    survey = {"pixel_arcmin": 3, "sources": "des_y1"}
    changes = {"preset": "des_y3", "alignment": 0.5, "baryons": False}
    plan = build_plan(tmp_path, observation=catalogue, survey=survey, nuisances=changes)
    assert get_parameters(plan)["shear_bias_1"].mean == 0
    assert plan.model.fixed["alignment"] == 0.5
    assert not {"baryons", "baryon_scale"} & get_parameters(plan).keys()


def test_a_scale_cut_is_the_same_for_every_statistic():
    statistics = ["gaussian_peaks", "l1_norm", "moments", "power_spectrum"]
    plan = build_plan(statistics=statistics, inference={"smallest_scale_arcmin": 12})
    peaks, l1_norm, moments, spectrum = (plan.select_bins(p) for p in plan.pipelines)
    assert plan.products[0].measure.histogram.smoothing_arcmin == 3
    assert peaks.all()
    assert (~l1_norm).sum() == 6  # the 6' band goes, and the 12' one stays
    assert (~moments).sum() == 3
    edges, _ = massmap.power_spectrum(np.zeros((8, 8)), np.ones((8, 8)), 3)
    np.testing.assert_array_equal(spectrum, edges[1:] <= 21600 / 12)
    by_bands = build_plan(statistics=statistics, inference={"bands": ["12", "24", "coarse"]})
    np.testing.assert_array_equal(by_bands.select_bins(by_bands.pipelines[-1]), spectrum)


def test_a_large_survey_is_simulated_mostly_near_its_fiducial_point():
    def omega_m(**survey):
        plan = build_plan(survey=survey, simulations={"maps": 1280})
        return np.array([r.values["Omega_m"] for r in plan.schedule.training])

    small, large = omega_m(), omega_m(area_deg2=14_000)
    is_near = abs(np.log(large / 0.29)) < 0.37
    assert is_near.mean() > 0.75 > 0.55 > np.mean(abs(np.log(small / 0.29)) < 0.37)
    assert np.ptp(large) > 0.7 * np.ptp(small)


def test_a_large_survey_simulates_a_few_tiles():
    plan = build_plan(survey={"area_deg2": 14_000, "pixel_arcmin": 2}, nuisances="stage4")
    assert plan.area_factor * plan.areas_deg2.sum() == pytest.approx(14_000)
    assert sum(len(job.draws) for job in plan.generate_jobs()) < 5200


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"nuisances": "des"}, "choose from none, cautious"),
        ({"nuisances": {"alignments": [0, 1]}}, "nuisances.alignments is unknown"),
        ({"nuisances": {"alignment": [1, 0]}}, "lower bound and then a higher"),
        ({"nuisances": {"shear_bias": {"mean": 0, "sigma": [0.1, 0.1]}}}, "one for each of the 1"),
        ({"nuisances": {"shear_bias": {"mean": 0}}}, "give either sigma or covariance"),
        ({"nuisances": {"baryons": [2, 40]}}, "from 10 to 17"),
        ({"systematics": {"shear": 0.1}}, "systematics.shear is unknown"),
        ({"systematics": {"baryons": 1}}, "from 10 to 17"),
        ({"systematics": {"baryon_scale": 0.1}}, "set nuisances.baryon_scale"),
        ({"blind": True}, "no observation to blind"),
        ({"survey": {"area_deg2": 50_000}}, "area_deg2"),
        ({"survey": {"area_deg2": 500}, "simulations": {"mocks": 5}}, "each mock"),
        ({"inference": {"smallest_scale_arcmin": 500}}, "leaves nothing"),
        (
            {"statistics": [lambda k, s, m: k.std()], "inference": {"smallest_scale_arcmin": 8}},
            "not known",
        ),
    ],
)
def test_settings_that_cannot_apply_are_refused_before_any_map(settings, cause):
    with pytest.raises(InputError, match=cause):
        build_plan(**settings)


def test_systematics_offset_only_their_own_parameters_from_the_fiducial_values():
    offsets = {"alignment_slope": 0.5, "baryons": 14, "shear_bias": 0.1, "redshift_shift": 0}
    nuisances = {"alignment": [0, 3], "alignment_slope": 1}
    plan = build_plan(source_bins="each", nuisances=nuisances, systematics=offsets)
    fiducial = set(plan.schedule.fiducial[0][0].point)
    actual = {
        key: dict(set(surveys[0][0].point) - fiducial)
        for (key, _), surveys in plan.schedule.perturbed.items()
    }
    assert actual == {
        "alignment_slope": {"alignment_slope": 1.5},
        "baryons": {"baryons": 14},
        "shear_bias": {f"shear_bias_{number}": 0.1 for number in (1, 2, 3, 4)},
    }


class AdditiveBias(massmap.Systematic):
    name = "additive_bias"
    default_priors = MappingProxyType({name: (-0.01, 0.03)})
    fiducial_values = MappingProxyType({name: 0.0})

    def parameters(self, source_bins):
        return [self.name]

    def on_sky(self, sky, values):
        return replace(sky, gamma=sky.gamma + values[self.name])


def test_a_registered_effect_needs_no_other_change(monkeypatch):
    monkeypatch.setitem(SYSTEMATICS, AdditiveBias.name, AdditiveBias())
    plan = build_plan(nuisances="cautious", systematics={"additive_bias": 0.02})
    parameter = get_parameters(plan)["additive_bias"]
    assert (parameter.low, parameter.high, parameter.fiducial) == (-0.01, 0.03, 0)
    plain, perturbed = (
        next(plan.model.simulate(surveys[0][0], [0])).shears[0]
        for surveys in (plan.schedule.fiducial, plan.schedule.perturbed["additive_bias", 0.02])
    )
    np.testing.assert_allclose((perturbed.gamma - plain.gamma)[plain.mask > 0], 0.02, atol=1e-6)
