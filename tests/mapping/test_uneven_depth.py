"""A deep or a shallow sub-field changes nothing that lies elsewhere."""

import numpy as np
import pytest
import truths

import massmap
from massmap import InputError, ShearMap, Spectrum
from massmap.core.depth import is_uneven
from massmap.mapping.fitted_spectrum import fit_spectrum
from massmap.mapping.sign_check import require_consistent_signs

SPECTRUM = Spectrum([10, 1e5], [5e-8, 1e-12])
SIGMA = 0.04
Y, X = np.indices((80, 90))
RADIUS = np.hypot(Y - 35, X - 55)
METHODS = {
    "iks": massmap.inpainted_kaiser_squires,
    "wiener": lambda shear: massmap.wiener(shear, SPECTRUM),
    "mcalens": lambda shear: massmap.mcalens(shear, SPECTRUM),
}


def compute_cluster_shear(y=35, x=55):
    return truths.compute_shear(0.3 / (1 + ((Y - y) ** 2 + (X - x) ** 2) / 9) ** 1.5)


def observe_shear(gamma, sigma):
    """Add one fixed noise realisation, scaled to `sigma`."""
    sigma = np.broadcast_to(sigma, X.shape)
    noise = truths.draw_noise(np.random.default_rng(3), sigma)
    return ShearMap(gamma + noise, sigma, np.hypot(Y - 60, X - 8) > 4, 1.0)


def measure_peak_height(method, sigma):
    return METHODS[method](observe_shear(compute_cluster_shear(), sigma)).e[RADIUS < 3].mean()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("ratio", [3, 10, 1e4])
@pytest.mark.parametrize("layout", ["deep strip", "deep around", "shallow strip", "deep inside"])
def test_a_cluster_is_as_high_as_on_a_map_of_its_own_depth(method, ratio, layout):
    sigma = {
        "deep strip": np.where(X < 15, SIGMA / ratio, SIGMA),
        "deep around": np.where(RADIUS > 25, SIGMA / ratio, SIGMA),
        "shallow strip": np.where(X < 15, SIGMA * ratio, SIGMA),
        "deep inside": np.where(RADIUS < 20, SIGMA / ratio, SIGMA),
    }[layout]
    expected = measure_peak_height(method, sigma[35, 55])
    assert measure_peak_height(method, sigma) == pytest.approx(expected, rel=0.05)


def test_noise_beside_a_deep_sub_field_is_not_detected():
    sigma = np.where(X < 30, SIGMA / 1000, SIGMA)
    assert not massmap.mcalens(observe_shear(0j, sigma), SPECTRUM, threshold=6).support.any()


@pytest.mark.parametrize("density", [1.4, 5, 30])
def test_poisson_counts_count_as_uniform_depth(rng, density):
    counts = rng.poisson(density, (600, 600))
    sigma = 0.3 / np.sqrt(counts.clip(1))
    assert not is_uneven(ShearMap(0j * sigma, sigma, counts > 0, 1.0).footprint)


@pytest.mark.parametrize("ratio", [3, 10, 1000])
def test_the_fitted_spectrum_is_that_of_the_full_field(ratio):
    ell = [300, 1000, 3000]
    uniform = fit_spectrum(observe_shear(compute_cluster_shear(), SIGMA))
    nonuniform = fit_spectrum(
        observe_shear(compute_cluster_shear(), np.where(X < 15, SIGMA / ratio, SIGMA))
    )
    np.testing.assert_allclose(nonuniform(ell), uniform(ell), rtol=0.25)


@pytest.mark.parametrize("ratio", [10, 1000])
def test_the_sign_check_rejects_only_the_wrong_sign(rng, ratio):
    for _ in range(30):
        gamma = compute_cluster_shear(*rng.uniform(20, 60, 2))
        is_deep = np.hypot(Y - rng.uniform(0, 80), X - rng.uniform(0, 90)) < rng.uniform(8, 40)
        sigma = np.where(is_deep, SIGMA / ratio, SIGMA)
        require_consistent_signs(observe_shear(gamma, sigma))
        with pytest.raises(InputError, match="signs look wrong"):
            require_consistent_signs(observe_shear(gamma.conj(), sigma))


@pytest.mark.parametrize("iterations", [50, 200])
def test_mcalens_equals_the_wiener_filter_if_nothing_is_detected(iterations):
    shear = observe_shear(0, np.where(X < 45, SIGMA, 5 * SIGMA))
    assert is_uneven(shear.footprint)
    actual = massmap.mcalens(shear, SPECTRUM, iterations)
    expected = massmap.wiener(shear, SPECTRUM).e
    assert not actual.support.any()
    assert truths.compute_rms(actual.e - expected) < 1e-3 * truths.compute_rms(expected)


def test_a_spectrum_fitted_to_small_scale_power_does_not_rise(rng):
    kappa = truths.draw_gaussian_field(rng, X.shape, lambda ell: 1e-6 * (ell / 1000) ** 2)
    spectrum = fit_spectrum(ShearMap(truths.compute_shear(kappa), 1e-4, X >= 0, 1.0))
    assert spectrum(1000) <= spectrum(100)
