"""The STD of an MCALens map, against that of repeated observations of one signal."""

import numpy as np
import pytest
import truths

from massmap import ShearMap, Spectrum, mcalens
from massmap.mapping.methods.registry import get_method
from massmap.mapping.noise import measure_noise_std

SPECTRUM = Spectrum([10, 1e5], [1e-7, 1e-12])


def test_the_sampled_std_excludes_the_mean(rng):
    footprint = ShearMap(np.zeros((20, 20), complex), 0.01, np.ones((20, 20)), 1.0).footprint
    e, b = measure_noise_std(
        lambda noise: 5 + 2 * noise.real + 1j * noise.imag, footprint, rng, 400
    )
    assert (e.mean(), b.mean()) == pytest.approx((0.02, 0.01), rel=0.01)


def test_the_map_with_errors_is_the_mean_over_three_thresholds(rng):
    y, x = np.indices((48, 48))
    gamma = truths.compute_shear(0.4 * np.exp(-np.hypot(y - 20, x - 25) / 2))
    for signal in gamma, 0:  # without a signal, the three supports are the same
        shear = ShearMap(signal + truths.draw_noise(rng, np.full(y.shape, 0.06)), 0.06, y >= 0, 1.0)
        expected = np.mean([mcalens(shear, SPECTRUM, threshold=t).complex for t in (4, 5, 6)], 0)
        actual = get_method("mcalens")(shear, SPECTRUM, rng).complex
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_std_matches_the_empirical_std_of_peaks_that_are_only_sometimes_detected(rng):
    y, x = np.indices((64, 64))
    centres = [(row, column) for row in (12, 32, 52) for column in (12, 32, 52)]
    kappa = sum(
        height * np.exp(-np.hypot(y - row, x - column) / 2)
        for height, (row, column) in zip(np.linspace(0.2, 0.4, 9), centres, strict=True)
    )
    sigma, at_peaks = np.full(y.shape, 0.06), tuple(np.transpose(centres))

    def observe_shear(gamma):
        return ShearMap(gamma + truths.draw_noise(rng, sigma), sigma, sigma > 0, 1.0)

    gamma = truths.compute_shear(kappa)
    method = get_method("mcalens")
    empirical_std = np.std(
        [method(observe_shear(gamma), SPECTRUM, rng).e for _ in range(60)], axis=0
    )
    response = method.noise_response(observe_shear(gamma), SPECTRUM)
    std = np.std([response(observe_shear(0)).e for _ in range(60)], axis=0)
    ratio = (std / empirical_std)[at_peaks]
    print(f"STD over the empirical std at nine peaks: {ratio.round(2)}")
    assert np.count_nonzero(abs(ratio - 1) < 0.5) >= 7
    assert np.median(std / empirical_std) == pytest.approx(1, abs=0.15)
