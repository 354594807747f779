"""Studies of a user's own suite or forward model."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import massmap
from massmap import InputError
from massmap.study.config.study_file import load_settings
from massmap.study.plan import Plan

SIDE = 32
SETTINGS = {
    "methods": ["ks"],
    "statistics": ["power_spectrum"],
    "survey": {"tiles": 1, "side_pixels": SIDE, "pixel_arcmin": 2, "fill": 1},
    "inference": {"bootstrap": 10},
}
GAIN = 1.0


class WhiteSuite(massmap.Suite):
    """White convergence, whose rms is the parameter. It is far above the shape noise."""

    design = massmap.Design(["rms"], nodes=[[0.8], [1.2]], fiducial=[1])
    is_live = True
    scale = 1.0

    def sky(self, realisation, survey, systematics, rng):
        rms = GAIN * self.scale * realisation.values["rms"]
        return massmap.Sky.from_convergence(rms * rng.normal(size=(1, SIDE, SIDE)))


@dataclass
class StoredSuite(massmap.Suite):
    """Constant shear, which is read from a file of shape (nodes, seeds)."""

    directory: Path
    design = massmap.Design(["gamma"], np.c_[np.linspace(-0.02, 0.02, 6)], [0])
    seed_count = 40

    def sky(self, realisation, survey, systematics, rng):
        node = self.design.nodes[:, 0].tolist().index(realisation.values["gamma"])
        value = np.load(self.directory / "shear.npy")[node, realisation.seed]
        return massmap.Sky(np.zeros((1, SIDE, SIDE)), np.full((1, SIDE, SIDE), value + 0j))


@pytest.fixture
def stored_suite(tmp_path, rng):
    scatter = 0.002 * rng.normal(size=StoredSuite.seed_count)
    np.save(tmp_path / "shear.npy", StoredSuite.design.nodes + scatter)
    return StoredSuite(tmp_path)


def compute_key(simulator, directory):
    plan = Plan.from_settings(load_settings(SETTINGS), directory, simulator)
    return plan.model.identity(plan.schedule.training[0])


def test_a_live_suite_gives_the_posterior_of_its_sufficient_statistic(client, tmp_path):
    def white_map(shear):
        return shear.gamma.real

    def rms(kappa, sigma, mask):
        return [kappa[mask].std()]

    class WhiteShear(WhiteSuite):
        def sky(self, realisation, survey, systematics, rng):
            field = realisation.values["rms"] * rng.normal(size=(1, SIDE, SIDE))
            return massmap.Sky(field, field + 0j)

    settings = SETTINGS | {"methods": [white_map], "statistics": [rms]}
    settings["simulations"] = {"maps": 512}
    results = massmap.run_study(settings, tmp_path, simulator=WhiteShear(), client=client)
    model = massmap.forward_model(settings, tmp_path, simulator=WhiteShear())
    pixel_count = model({}, seed=0).shears[0].mask.sum()
    posterior = results.constraints[0].posteriors["held_out"]
    # The 256 seeds measure the scatter to 4.4%.
    assert posterior.std["rms"] == pytest.approx(1 / np.sqrt(2 * pixel_count), rel=0.13)
    assert posterior.mean["rms"] == pytest.approx(1, abs=0.3 * posterior.std["rms"])
    estimate = massmap.estimate_study(settings, tmp_path, simulator=WhiteShear())
    assert estimate.maps_done == estimate.maps


def test_a_forward_model_at_fixed_nodes_gives_the_gaussian_posterior(stored_suite, client):
    def real_part(shear):
        return shear.gamma.real

    def mean(kappa, sigma, mask):
        return [kappa[mask].mean()]

    survey = massmap.MockTiles(1, (SIDE, SIDE), 2, fill=1, densities=(1000,))
    settings = {"methods": [real_part], "statistics": [mean], "inference": {"bootstrap": 10}}
    model, directory = massmap.ForwardModel(stored_suite, survey), stored_suite.directory
    results = massmap.run_study(settings, directory / "study", simulator=model, client=client)
    assert (results.counts.maps, results.counts.skies) == (240, 40)
    expected = np.load(directory / "shear.npy")[0].std(ddof=1)
    actual = results.constraints[0].posteriors["held_out"].std["gamma"]
    assert actual == pytest.approx(expected, rel=0.1)
    estimate = massmap.estimate_study(settings, directory / "study", simulator=model)
    assert estimate.maps_done == estimate.maps


def test_the_cache_key_follows_code_attributes_and_globals(tmp_path, monkeypatch):
    suite = WhiteSuite()
    keys = [compute_key(suite, tmp_path)]
    assert compute_key(suite, tmp_path) == compute_key(WhiteSuite(), tmp_path) == keys[0]
    suite.scale = 2.0
    keys.append(compute_key(suite, tmp_path))
    monkeypatch.setitem(WhiteSuite.sky.__globals__, "GAIN", 2.0)
    keys.append(compute_key(suite, tmp_path))
    monkeypatch.setattr(WhiteSuite, "sky_label", lambda _, r: (r.seed,), raising=False)
    keys.append(compute_key(suite, tmp_path))
    assert len(set(keys)) == 4


def test_the_cache_key_follows_files(stored_suite, tmp_path):
    original = compute_key(stored_suite, tmp_path / "study")
    np.save(tmp_path / "shear.npy", 2 * np.load(tmp_path / "shear.npy"))
    assert compute_key(stored_suite, tmp_path / "study") != original


def test_only_a_users_parts_change_the_key_of_a_built_in_model(tmp_path):
    @dataclass(frozen=True)
    class Offset(massmap.Systematic):
        name = "offset"
        size: float

        def on_sky(self, sky, values):
            return replace(sky, gamma=sky.gamma + self.size)

    model = massmap.forward_model(SETTINGS, tmp_path)
    assert compute_key(model, tmp_path) == compute_key(None, tmp_path)
    models = [replace(model, systematics=[Offset(size)]) for size in (0.1, 0.2)]
    assert compute_key(models[0], tmp_path) != compute_key(models[1], tmp_path)


@pytest.mark.parametrize(
    ("simulator", "changes", "message"),
    [
        (WhiteSuite, {}, "must be an instance of Suite"),
        (WhiteSuite(), {"survey": {"side_pixels": 48}}, r"shape \(1, 32, 32\).*\(1, 48, 48\)"),
        (WhiteSuite(), {"inference": {"prior": {"rms": [0, 3]}}}, "range"),
        (WhiteSuite(), {"slics": {"training": "a", "covariance": "b"}}, "keep one"),
        (StoredSuite(Path("absent")), {}, r"StoredSuite raised FileNotFoundError.*in sky"),
        (StoredSuite(Path("absent")), {"simulations": {"training": 41}}, "the suite has 40"),
        (StoredSuite(Path("absent")), {"simulations": {"maps": 64}}, "needs a live suite"),
        (
            massmap.ForwardModel(WhiteSuite(), massmap.MockTiles(3, (SIDE, SIDE), 2, 1, (9,))),
            {},
            "survey.tiles is 1, but the forward model has 3",
        ),
    ],
)
def test_invalid_simulators_are_rejected_before_any_job(tmp_path, simulator, changes, message):
    with pytest.raises(InputError, match=message):
        massmap.estimate_study(SETTINGS | changes, tmp_path, simulator=simulator)
