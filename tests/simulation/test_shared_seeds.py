"""Simulations that share random seeds, as found from maps or as declared for arrays."""

import numpy as np
import pytest
import skies
from scipy.ndimage import gaussian_filter
from toys import LinearToy

import massmap
from massmap import HeldOut, InputError, SimulationTable
from massmap.simulation.design import Design
from massmap.simulation.suites import seeds
from massmap.study.config.study_file import load_settings
from massmap.study.infer import build_simulation_table, read_arrays
from massmap.study.plan import Plan

SPECTRUM_SETTINGS = {"methods": ["ks"], "statistics": ["power_spectrum"]}
NODE, INDEX = np.indices((12, 4))
SEED_PATTERNS = {
    "groups of nodes": NODE[:, :1] % 4,
    "one group among independent nodes": NODE[:, :1].clip(5),
    "independent": 100 + NODE[:, :1],
    "by index": INDEX,
    "shifted": NODE + INDEX,
    "within nodes": NODE,
}


def assert_same_partition(actual, expected):
    pairs = set(zip(actual, np.ravel(expected).tolist(), strict=True))
    assert len(pairs) == len(set(actual)) == len(np.unique(expected))


def make_flat_map(seed, amplitude):
    white = np.random.default_rng(seed).normal(size=(40, 51))
    return 0.01 * np.exp(amplitude * gaussian_filter(white, amplitude))


def make_healpix_map(seed, amplitude):
    return 0.01 * np.exp(amplitude * np.random.default_rng(seed).normal(size=12 * 32**2) / 3)


def plan_suite(directory, section, seed_table, tiles=1, **options):
    make_map = make_flat_map if section == "maps" else make_healpix_map
    lines = ["a,file"]
    for node, amplitude in enumerate(np.linspace(0.6, 1.2, len(seed_table))):
        for index, seed in enumerate(seed_table[node]):
            np.save(directory / f"run{node}_{index}.npy", make_map(seed, amplitude))
        lines.append(f"{amplitude},run{node}_*.npy")
    (directory / "nodes.csv").write_text("\n".join(lines))
    options = ({"footprints": 1} if section == "healpix" else {}) | options
    settings = {section: {"table": directory / "nodes.csv", "parameters": ["a"], **options}}
    size = {"pixel_arcmin": 5} if section == "maps" else {}
    settings["survey"] = {"tiles": tiles, **size}
    return Plan.from_settings(load_settings(SPECTRUM_SETTINGS | settings), directory)


def get_sky_labels(plan):
    training = sorted(plan.schedule.training, key=lambda r: (r.values["a"], r.seed))
    return list(map(plan.model.suite.sky_label, training))


@pytest.mark.parametrize("section", ["maps", "healpix"])
@pytest.mark.parametrize("pattern", SEED_PATTERNS)
def test_maps_reveal_their_seeds_whatever_is_declared(tmp_path, section, pattern):
    plan = plan_suite(tmp_path, section, SEED_PATTERNS[pattern], skies="independent")
    assert_same_partition(get_sky_labels(plan), SEED_PATTERNS[pattern])
    assert any("random seeds" in note or "1 random seed" in note for note in plan.priors.notes) == (
        pattern != "independent"
    )


@pytest.mark.parametrize("section", ["maps", "healpix"])
def test_several_maps_a_node_are_assumed_to_share_seeds(tmp_path, section):
    assert_same_partition(get_sky_labels(plan_suite(tmp_path, section, 4 * NODE + INDEX)), INDEX)


def test_a_match_in_the_sample_has_all_maps_compared(tmp_path, monkeypatch):
    monkeypatch.setattr(seeds, "_SAMPLE_SIZE", 24)
    assert_same_partition(get_sky_labels(plan_suite(tmp_path, "maps", NODE + INDEX)), NODE + INDEX)


@pytest.mark.parametrize(("section", "tiles"), [("maps", 1), ("maps", 2), ("healpix", 1)])
def test_a_suite_of_one_seed_is_refused(tmp_path, section, tiles):
    with pytest.raises(InputError, match="one sky"):
        plan_suite(tmp_path, section, INDEX[:, :tiles], tiles)


def test_the_footprints_on_one_whole_sky_are_its_samples(tmp_path):
    plan = plan_suite(tmp_path, "healpix", INDEX[:, :1], footprints=4)
    assert_same_partition(get_sky_labels(plan), INDEX)


@pytest.mark.parametrize("smoothing_pixels", [0, 2, 6])
def test_a_common_mask_and_offset_are_not_a_shared_seed(rng, smoothing_pixels):
    mask = gaussian_filter(rng.normal(size=(64, 64)), 1.5) > -0.1
    maps = gaussian_filter(rng.normal(size=(300, 64, 64)), smoothing_pixels, axes=(1, 2))
    maps[-1] = -maps[0]
    fingerprints = np.array([seeds.compute_flat_fingerprint((m + 10) * mask) for m in maps])
    assert seeds.group_fingerprints(fingerprints).tolist() == [*range(299), 0]


def test_a_seed_is_found_under_independent_noise(rng):
    maps = rng.normal(size=(20, 12 * 16**2)) + rng.normal(size=12 * 16**2)  # correlation 0.5
    maps[10:] = rng.normal(size=(10, 12 * 16**2))
    fingerprints = np.array(list(map(seeds.compute_healpix_fingerprint, maps)))
    assert seeds.group_fingerprints(fingerprints).tolist() == [0] * 10 + [*range(10, 20)]


def test_a_healpix_file_cannot_serve_two_nodes(tmp_path):
    plan_suite(tmp_path, "healpix", NODE[:, :1])
    table = tmp_path / "nodes.csv"
    table.write_text(table.read_text().replace("run1_*", "run1*"))
    with pytest.raises(InputError, match=r"more than once, \S+run10_0\.npy"):
        massmap.forward_model({"healpix": {"table": table, "parameters": ["a"]}}, tmp_path)


def test_cosmogrid_permutations_share_a_sky_but_not_their_noise(tmp_path, data, rng):
    skies.write_cosmogrid(tmp_path, data, rng, 32, 10, bins=1, permutations=2)
    section = {"folder": tmp_path, "samples": ["stage3_lensing1"], "footprints": 1}
    plan = Plan.from_settings(load_settings(SPECTRUM_SETTINGS | {"cosmogrid": section}), tmp_path)
    suite, training = plan.model.suite, plan.schedule.training
    assert len(set(map(suite.sky_label, training))) == 10
    assert len(set(map(suite.get_noise_label, training))) == 20


@pytest.mark.parametrize(
    ("nodes", "realisation_count", "declared", "expected"),
    [
        ([0, 1, 2], 1, None, [0, 1, 2]),
        ([0, 1, 2], 1, ["b", "a", "b"], [0, 1, 0]),
        ([0, 1, 2], 2, [7, 900, 7], [0, 1, 2, 3, 0, 1]),
        ([0, 1, 2], 2, [[5, 900], [900, 1], [2, 5]], [0, 1, 1, 2, 3, 0]),
        ([0, 1, 1, 0], 1, "shared", [0, 0, 1, 1]),
        ([0, 1, 1, 0], 1, None, [0, 0, 1, 1]),
        ([0, 1, 1, 0], 1, "independent", [0, 1, 2, 3]),
    ],
)
def test_arrays_take_their_seeds(rng, nodes, realisation_count, declared, expected):
    design = Design(("a",), np.c_[nodes], np.zeros(1))
    training = rng.normal(size=(len(nodes), realisation_count, 3))
    table = build_simulation_table(design, training, rng.normal(size=(2, 3)), declared)
    assert_same_partition(table.sky.tolist(), [*expected, -1, -2])


def test_a_study_file_names_a_column_of_seeds(rng, tmp_path):
    (tmp_path / "nodes.csv").write_text("a,seed\n0,12\n1,7\n2,12\n3,8\n")
    np.save(tmp_path / "training.npy", rng.normal(size=(4, 3)))
    statistic = {"method": "m", "statistic": "s", "training": tmp_path / "training.npy"}
    section = {"table": tmp_path / "nodes.csv", "parameters": ["a"], "fiducial": [1]}
    section |= {"seed_column": "seed", "statistics": [statistic]}
    settings = load_settings({"arrays": section})
    (inputs,), _ = read_arrays(settings, settings.arrays)
    assert_same_partition(inputs.table.sky.tolist(), [0, 1, 0, 2])


def fit_shared_noise(toy, sky, shared_variance=0.99):
    noise = shared_variance**0.5 * toy.draw_noise(len(sky))[sky]
    noise += (1 - shared_variance) ** 0.5 * toy.draw_noise(len(sky))
    table = SimulationTable.of(toy.names, toy.nodes, toy.mean(toy.nodes) + noise, sky=sky)
    return HeldOut.fit(table, toy.prior)


def test_a_few_seeds_cannot_give_the_covariance(rng):
    toy = LinearToy(rng, parameters=2, nodes=100)
    with pytest.raises(InputError, match="covariance set"):
        fit_shared_noise(toy, np.arange(100) % 3)
    assert fit_shared_noise(toy, np.arange(100) % 3, shared_variance=0).response.covariance.dof > 30


def test_a_seed_that_most_nodes_share_does_not_shrink_the_errors(rng):
    ratios = []
    for _ in range(8):
        toy = LinearToy(rng, bins=4, parameters=2, nodes=300)
        likelihood = fit_shared_noise(toy, np.arange(300).clip(max=40)).likelihood(np.zeros(4))
        slopes = (likelihood.mean(0.01 * np.eye(2)) - likelihood.mean(np.zeros((1, 2)))) / 0.01
        information = slopes @ likelihood.precision @ slopes.T
        ratios.append(np.sqrt(np.linalg.det(information @ toy.posterior_covariance)))
    assert 0.6 < np.median(ratios) < 1.3  # 41 skies measure each ratio to about 20%
