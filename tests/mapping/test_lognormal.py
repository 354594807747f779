"""The lognormal posterior, against exact samplers and a light cone."""

from pathlib import Path

import numpy as np
import pytest
import truths
from astropy.coordinates import SkyCoord
from catalogues import find_sky_peaks, make_map_images
from truths import compute_rms, compute_shear

import massmap
from massmap import InputError, ShearMap, Spectrum, lognormal_posterior
from massmap.simulation.sources import build_stage4_sources
from massmap.study.config.study_file import load_settings
from massmap.study.pipelines.measuring import run_job
from massmap.study.plan import Plan

SPECTRUM = Spectrum([10, 1e5], [1e-7, 1e-12])
SHAPE = 10, 12


def build_circulant(power):
    """Return the covariance between pixels of a field with this power."""
    basis = np.eye(power.size).reshape(-1, *power.shape)
    return np.fft.ifft2(np.fft.fft2(basis) * power).real.reshape(power.size, -1)


def build_small_problem(rng, noise):
    """Return shear with a masked border, the power of kappa, A / sigma and gamma / sigma."""
    mask, sigma = np.zeros(SHAPE, bool), noise * rng.uniform(0.7, 1.5, SHAPE)
    mask[:8, :9] = rng.random((8, 9)) > 0.15
    ell = 21600 * np.hypot(np.fft.fftfreq(SHAPE[0])[:, None], np.fft.fftfreq(SHAPE[1]))
    kappa = np.zeros(SHAPE)
    kappa[4, 5] = 0.06
    shear = ShearMap(compute_shear(kappa) + truths.draw_noise(rng, sigma), sigma, mask, 1.0)
    a = np.array(
        [(compute_shear(b) / sigma)[mask] for b in np.eye(mask.size).reshape(-1, *SHAPE)]
    ).T
    data = (shear.gamma / sigma)[mask]
    power = SPECTRUM(ell) * (ell > 0) / np.radians(1 / 60) ** 2
    return shear, power, np.r_[a.real, a.imag], np.r_[data.real, data.imag]


def assert_moments_match(posterior, mean, std, tolerance):
    errors = (
        compute_rms((posterior.e.ravel() - mean) / std),
        compute_rms(posterior.std.ravel() / std - 1),
    )
    print(f"rms errors of the mean and of std, over std: {np.round(errors, 3)}")
    print(f"mean error of std: {np.mean(posterior.std.ravel() / std) - 1:.4f}")
    assert max(errors) < tolerance
    assert np.mean(posterior.std.ravel() / std) == pytest.approx(1, abs=0.01)
    assert posterior.converged
    assert abs(posterior.variance_bias) < 0.02


def test_a_very_large_shift_gives_the_exact_wiener_mean_and_variance(rng):
    shear, power, a, data = build_small_problem(rng, 0.01)
    s = build_circulant(power)
    gain = s @ a.T @ np.linalg.inv(a @ s @ a.T + np.eye(len(a)))
    posterior = lognormal_posterior(shear, SPECTRUM, rng=rng, steps=20_000, shift=10)
    assert_moments_match(posterior, gain @ data, np.sqrt(np.diag(s - gain @ a @ s)), 0.025)


def test_the_posterior_is_that_of_an_exact_sampler(rng):
    """Compare with preconditioned Crank-Nicolson chains, whose Metropolis test leaves no bias."""
    (shear, power, a, data), shift = build_small_problem(rng, 0.025), 0.015
    variances, axes = np.linalg.eigh(np.log1p(build_circulant(power) / shift**2))
    root = axes * np.sqrt(variances.clip(0))

    def compute_kappa_and_cost(white):
        kappa = shift * np.expm1(white @ root.T - (root[0] ** 2).sum() / 2)
        return kappa, ((kappa @ a.T - data) ** 2).sum(axis=1) / 2

    white, samples = rng.normal(size=(300, power.size)), []
    kappa, cost = compute_kappa_and_cost(white)
    for step in range(1500):
        proposed = 0.96 * white + 0.28 * rng.normal(size=white.shape)
        new, new_cost = compute_kappa_and_cost(proposed)
        accepted = np.log(rng.random(len(white))) < cost - new_cost
        white[accepted], kappa[accepted], cost[accepted] = (
            proposed[accepted],
            new[accepted],
            new_cost[accepted],
        )
        samples += [kappa.copy()] * (step >= 300 and step % 10 == 0)
    posterior = lognormal_posterior(shear, SPECTRUM, rng=rng, steps=20_000, shift=shift)
    assert_moments_match(
        posterior, np.mean(samples, axis=(0, 1)), np.std(samples, axis=(0, 1)), 0.06
    )


def test_the_posterior_beats_mcalens_and_covers_the_truth_on_a_light_cone(rng):
    cosmology, sources, shape = (
        massmap.Cosmology(0.3, 0.8, 0.7, -1),
        build_stage4_sources().merged(),
        (120, 141),
    )
    sky = massmap.LightCone(cosmology, sources, shape, 1.0).sky(rng)
    gamma = sky.gamma[0] + truths.draw_noise(rng, np.full(shape, 0.057))
    arguments = (
        ShearMap(gamma, 0.057, np.ones(shape), 1.0),
        massmap.limber_spectrum(cosmology, sources),
    )
    posterior, truth = lognormal_posterior(*arguments, rng=rng, steps=600), sky.kappa[0]
    assert (posterior.e - truth).std() < 0.99 * (massmap.mcalens(*arguments).e - truth).std()
    truth = truth + np.mean(posterior.e - truth)
    for level in (0.68, 0.95):
        low, high = posterior.interval(level)
        assert np.mean((low < truth) & (truth < high)) == pytest.approx(level, abs=0.05)


def test_a_cluster_at_one_edge_does_not_affect_the_opposite_edge(rng):
    y, x = np.indices((120, 120))
    gamma = compute_shear(0.15 * np.exp(-((y - 60) ** 2 + (x - 40) ** 2) / 18))[40:80, 40:80]
    shear = ShearMap(gamma, 0.03, np.ones((40, 40)), 1.0)
    sampled = lognormal_posterior(shear, SPECTRUM, rng=rng, steps=400).e[17:24]
    periodic = massmap.wiener(shear, SPECTRUM).e[17:24]
    assert sampled[:, 0].mean() > 0.04
    assert abs(sampled[:, -1].mean()) < 0.25 * periodic[:, -1].mean()


def test_a_seed_repeats_on_any_cores_and_short_chains_are_not_converged(rng):
    shear = build_small_problem(rng, 0.01)[0]
    first = lognormal_posterior(shear, SPECTRUM, rng=np.random.default_rng(5), steps=40)
    massmap.set_threads(1)
    second = lognormal_posterior(shear, SPECTRUM, rng=np.random.default_rng(5), steps=40)
    massmap.set_threads(None)
    np.testing.assert_array_equal(first.samples, second.samples)
    assert not first.converged
    with pytest.raises(InputError, match="probability"):
        first.interval(68)


def test_the_command_maps_cosmos(data, tmp_path):
    images = make_map_images(tmp_path, data / "cosmos/catalogue.fits", "--method", "lognormal")
    cluster = SkyCoord(149.917, 2.515, unit="deg")
    assert find_sky_peaks(images, "KAPPA_E")[:5].separation(cluster).arcmin.min() < 2
    assert set(images) == {"KAPPA_E", "STD", "SNR", "PEAK_SNR", "MASK", "WCS"}


def test_the_sampler_is_reproducible_in_a_study():
    settings = {"methods": ["lognormal"], "options": {"lognormal": {"steps": 40}}}
    plan = Plan.from_settings(load_settings(settings | {"survey": {"side_pixels": 40}}), Path())
    first, second = (run_job(plan.model, list(plan.generate_jobs())[1]) for _ in range(2))
    assert all(value.any() and (value == second[key]).all() for key, value in first.items())
