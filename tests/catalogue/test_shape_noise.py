"""The noise of each galaxy given its weight, and the measurement noise of distortions."""

import numpy as np
import pytest
import truths
from astropy.table import Table
from catalogues import bin_catalogue

import massmap
from massmap.catalogue.shape_noise import WeightClasses

GALAXY_COUNT = 40_000


def draw_weights_and_sigmas(rng, case):
    u = rng.random(GALAXY_COUNT)
    sigma = np.hypot(0.2, 0.45 * u**2)
    return {
        "inverse variance": (sigma**-2, sigma),
        "three samples": np.array([[1.5, 3, 6], [0.45, 0.28, 0.17]])[
            :, np.digitize(u, [0.05, 0.4])
        ],
        "within one octave": (1.9 - 0.8 * u, sigma),
        "weak dependence": (1 + 7 * u, 0.3 - 0.05 * u),
        "not monotonic": (1 + 7 * u, np.where(abs(u - 0.5) < 0.1, 0.4, 0.25)),
        "outlying": (np.where(u < 0.008, 100.0, 1), np.where(u < 0.008, 0.03, 0.3)),
    }[case]


@pytest.mark.parametrize(
    "case",
    [
        "inverse variance",
        "three samples",
        "within one octave",
        "weak dependence",
        "not monotonic",
        "outlying",
    ],
)
def test_each_galaxy_gets_the_noise_of_its_weight(rng, case):
    weight, sigma = draw_weights_and_sigmas(rng, case)
    classes = WeightClasses()
    for rows in np.array_split(np.argsort(weight), 3):
        classes.add_galaxies(weight[rows], truths.draw_noise(rng, sigma[rows]))
    error = np.sqrt(classes.compute_noise_model(weight)[1]) / sigma - 1
    assert truths.compute_rms(error) < 0.03
    # The sampling error of 2,000 galaxies is 1.1%.
    assert abs(error[np.argsort(weight)].reshape(20, -1).mean(axis=1)).max() < 0.045


def test_heavy_tails_do_not_split_a_uniform_sample(rng):
    weight = rng.lognormal(0, 1, GALAXY_COUNT)
    classes = WeightClasses()
    classes.add_galaxies(weight, 0.1 * rng.standard_t(3, (GALAXY_COUNT, 2)) @ [1, 1j])
    assert np.ptp(classes.compute_noise_model(weight)[1]) == 0


def test_errors_follow_weights_that_vary_across_the_field(rng, tmp_path):
    x, y = rng.uniform(0, 40, (2, GALAXY_COUNT))
    weight, sigma = np.where(x < 20, [[1.1], [0.3]], [[1.6], [0.25]])
    e = truths.draw_noise(rng, sigma)
    table = Table({"x": x, "y": y, "gamma1": e.real, "gamma2": e.imag, "weight": weight})
    shear = bin_catalogue(tmp_path, table)
    per_galaxy = shear.sigma * np.sqrt(shear.counts)
    assert np.median(per_galaxy[:, :18]) == pytest.approx(0.3, rel=0.015)
    assert np.median(per_galaxy[:, 22:]) == pytest.approx(0.25, rel=0.015)
    catalogue = massmap.Catalogue(tmp_path / "catalogue.fits")
    (ring,) = massmap.shear_profile(catalogue, (10, 20), [1, 9])
    assert ring["gt_err"] == pytest.approx(0.3 / np.sqrt(ring["n_src"]), rel=0.015)


@pytest.mark.parametrize("population", ["gaussian", "uniform axis ratio"])
@pytest.mark.parametrize("noise_range", [(0, 0), (0.25, 0.25), (0.05, 0.4)])
def test_measurement_noise_does_not_raise_the_shear_of_distortions(
    rng, tmp_path, population, noise_range
):
    axis_ratio = rng.uniform(0.2, 1, GALAXY_COUNT // 2)
    intrinsic = (
        (1 - axis_ratio) / (1 + axis_ratio) * np.exp(2j * np.pi * rng.random(len(axis_ratio)))
    )
    if population == "gaussian":
        intrinsic = truths.draw_noise(rng, np.full(len(intrinsic), 0.22))
    error = truths.draw_noise(rng, rng.uniform(*noise_range, len(intrinsic)))
    intrinsic, g = np.r_[intrinsic, -intrinsic], 0.03  # opposite pairs cancel the shape noise
    ellipticity = (intrinsic + g) / (1 + g * intrinsic)
    chi = 2 * ellipticity / (1 + abs(ellipticity) ** 2) + np.r_[error, -error]
    x, y = rng.uniform(0, 30, (2, GALAXY_COUNT))
    table = Table({"x": x, "y": y, "e1": chi.real, "e2": chi.imag})
    shear = bin_catalogue(tmp_path, table, shapes="distortion")
    # Counting this noise as intrinsic scatter would add 7% or more.
    assert np.average(shear.gamma, weights=shear.counts) == pytest.approx(g, rel=0.02)
