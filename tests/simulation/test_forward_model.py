"""The public forward model, and the design that spreads its maps over the prior."""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest

import massmap
from massmap import InputError
from massmap.study.config.study_file import load_settings
from massmap.study.plan import Plan

SMALL = {"methods": ["ks"], "survey": {"side_pixels": 48, "pixel_arcmin": 2}}


def build_plan(maps, **prior):
    settings = SMALL | {"simulations": {"maps": maps}, "inference": {"prior": prior}}
    return Plan.from_settings(load_settings(settings), Path())


@pytest.fixture(scope="module")
def model():
    return massmap.forward_model(SMALL)


def test_a_seed_gives_one_realisation_at_every_cosmology(model):
    low, high = (model({"sigma_8": sigma_8}, 3).kappa.ravel() for sigma_8 in (0.7, 0.9))
    assert np.corrcoef(low, high)[0, 1] > 0.8
    assert high.std() > 1.15 * low.std()
    for other in (model({"sigma_8": 0.9}, 4), model({"sigma_8": 0.9}, 3, tile=1)):
        assert abs(np.corrcoef(other.kappa.ravel(), high)[0, 1]) < 0.3
    np.testing.assert_array_equal(model({"sigma_8": 0.9}, 3).kappa.ravel(), high)


def test_the_shear_is_that_of_the_convergence_plus_the_stated_noise(model):
    noise, strong = (model({"shear_bias_1": m}, 3) for m in (-1, 99))
    (shear,) = noise.shears
    assert np.std(shear.gamma.real[shear.mask] / shear.sigma[shear.mask]) == pytest.approx(
        1, abs=0.06
    )
    kappa = massmap.kaiser_squires(strong.shears[0]).e[shear.mask] / 100
    expected = strong.kappa[0][shear.mask]
    assert np.corrcoef(kappa, expected)[0, 1] > 0.85
    assert kappa.std() == pytest.approx(expected.std(), rel=0.2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"sigma8": 0.8}, 0), "unknown parameter 'sigma8'; use Omega_m"),
        (({}, -1), "seed must be 0 or more.*got seed=-1"),
        (({}, 0, 2), "tile from 0 to 1, got seed=0 and tile=2"),
        (({"sigma_8": np.nan}, 0), "sigma_8"),
        (({"shear_bias_1": np.inf}, 0), "shear_bias_1"),
    ],
)
def test_invalid_arguments_are_rejected(model, arguments, message):
    with pytest.raises(InputError, match=message):
        model(*arguments)


def test_a_model_can_be_built_from_public_names():
    sources = massmap.Sources.tabulated(z=[0.5, 1], nz=[[1, 0], [0, 1]], density=[5, 20])
    tiles = massmap.MockTiles(1, (40, 48), 2.0, 1.0, (5, 20))
    model = massmap.ForwardModel(massmap.LightConeSuite(sources), tiles, [massmap.ShearBias()])
    assert model.names == ["Omega_m", "sigma_8", "h", "w0", "shear_bias_1", "shear_bias_2"]
    unbiased, biased = model({}, 0), model({"shear_bias_2": 0.1}, 0)
    assert unbiased.kappa.shape == (2, 40, 48)
    near, far = (np.median(shear.sigma[shear.mask]) for shear in unbiased.shears)
    assert near / far == pytest.approx(2, rel=0.1)
    np.testing.assert_array_equal(biased.shears[0].gamma, unbiased.shears[0].gamma)
    signal = unbiased.shears[1].gamma - model({"shear_bias_2": -1}, 0).shears[1].gamma
    assert abs(signal).max() > 0.01
    change = biased.shears[1].gamma - unbiased.shears[1].gamma
    np.testing.assert_allclose(change, 0.1 * signal, atol=1e-7)


def test_a_larger_design_starts_with_the_smaller():
    small, default, large = (build_plan(maps) for maps in (100, 1280, 12_800))
    assert [len(plan.schedule.training) for plan in (small, default, large)] == [100, 1280, 12_800]
    for plan in (small, default):
        assert large.schedule.training[: len(plan.schedule.training)] == plan.schedule.training
        assert plan.list_pilot_jobs() == large.list_pilot_jobs()


def test_each_realisation_is_run_at_two_cosmologies_and_those_fill_the_prior():
    plan, points = build_plan(1280), defaultdict(set)
    for realisation in plan.schedule.training:
        points[plan.model.suite.sky_label(realisation)].add(realisation.point)
    assert Counter(map(len, points.values())) == {2: 640}
    assert Counter(r.tile for r in plan.schedule.training) == {0: 640, 1: 640}
    prior, values = plan.priors.prior, [list(r.values.values()) for r in plan.schedule.training]
    assert prior.contains(np.array(values)).all()
    assert (np.ptp(values, axis=0) > 0.8 * np.ptp(prior.box, axis=0)).all()


@pytest.mark.parametrize(
    ("prior", "is_same"),
    [
        ({"Omega_m": [0.2, 0.4], "S_8": [0.7, 0.88]}, True),
        ({"h": {"mean": 0.68, "sigma": 0.01}}, True),
        ({"h": [0.5, 0.9]}, False),
    ],
)
def test_only_a_wider_prior_needs_new_maps(prior, is_same):
    def collect_map_keys(plan):
        return {plan.model.identity(job.realisation): job.draws for job in plan.generate_jobs()}

    assert (
        collect_map_keys(build_plan(128, **prior)) == collect_map_keys(build_plan(128))
    ) == is_same
