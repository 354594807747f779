"""Flat maps: COSMOS, haloes anywhere on the sky, the noise level, and invalid input."""

import numpy as np
import pytest
import truths
from astropy.coordinates import SkyCoord
from astropy.table import Table
from catalogues import build_halo_catalogue, find_sky_peaks, make_map_images, run_command
from scipy import ndimage
from truths import compute_rms, compute_shear

from massmap import ShearMap, Spectrum, map_shear
from massmap.mapping.fitted_spectrum import fit_spectrum
from massmap.simulation.light_cone.cone import LightCone, limber_spectrum
from massmap.simulation.light_cone.slices import Cosmology
from massmap.simulation.sources import build_stage4_sources

METHODS = ["ks", "iks", "wiener", "mcalens"]
SPECTRUM = Spectrum([10, 1e5], [1e-7, 1e-12])


@pytest.mark.parametrize("method", METHODS)
def test_cosmos_shows_its_cluster_and_no_false_peaks_at_edges(data, tmp_path, capsys, method):
    images = make_map_images(tmp_path, data / "cosmos/catalogue.fits", "--method", method)
    cluster = SkyCoord(149.917, 2.515, unit="deg")
    assert find_sky_peaks(images, "KAPPA_E")[:5].separation(cluster).arcmin.min() < 2
    if method == "ks":
        assert find_sky_peaks(images, "SNR")[0].separation(cluster).arcmin < 2
    ra, dec, snr = map(float, capsys.readouterr().out.split("\n   1 ")[1].split()[:3])
    assert SkyCoord(ra, dec, unit="deg").separation(cluster).arcmin < 1.5
    assert snr == pytest.approx(7.2, abs=0.8)
    np.testing.assert_allclose(images["SNR"] * images["STD"], images["KAPPA_E"], atol=1e-6)
    assert compute_rms(images["SNR_B"][images["MASK"] > 0]) == pytest.approx(1, abs=0.15)
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")
    mask = images["MASK"] > 0
    highest = truths.find_peaks(images.get("PEAK_SNR", images["SNR"]).astype(float), mask)[:5]
    assert ndimage.distance_transform_edt(np.pad(mask, 1))[tuple(highest.T + 1)].min() > 2
    groups = Table.read(data / "cosmos/xray_groups.csv")
    x, y = images["WCS"].world_to_pixel_values(groups["ra"], groups["dec"])
    at_groups = ndimage.map_coordinates(images["SNR"].astype(float), [y, x], order=0)
    assert at_groups.mean() > images["SNR"][mask].mean() + 0.3


@pytest.mark.parametrize("centre", [(150, 0), (150, 60), (150, 89), (0, -30), (10, 90)])
def test_a_halo_is_circular_and_at_its_position_anywhere_on_the_sky(rng, tmp_path, centre):
    table, halo = build_halo_catalogue(rng, *centre)
    images = make_map_images(tmp_path, table)
    assert max(images["SNR"].shape) <= 52
    assert find_sky_peaks(images, "KAPPA_E")[0].separation(halo).arcmin < 0.8
    distance = images["WCS"].pixel_to_world(*np.indices(images["SNR"].shape)[::-1]).separation(halo)
    variance = 4 + 1  # of the halo and of the smoothing
    expected = 0.3 * 4 / variance * np.exp(-(distance.arcmin**2) / 2 / variance)
    near = distance.arcmin < 10
    assert (images["KAPPA_E"] - expected)[near].std() < 0.004
    assert compute_rms(images["KAPPA_B"][near]) < 0.003


def test_an_isolated_galaxy_at_an_edge_makes_no_peak(rng):
    counts = np.full((40, 40), 60.0)
    counts[:, 30], counts[:, 31:] = 1, 0
    sigma = 0.3 / np.sqrt(counts.clip(1))
    result = map_shear(ShearMap(truths.draw_noise(rng, sigma), sigma, counts > 0, 1.0), rng=rng)
    assert result.std[:, 27:31].max() < 1.1 * result.std[20, 15]
    assert abs(result.e[:, 27:31]).max() < 4 * result.std[20, 15]


@pytest.mark.parametrize("method", ["ks", "iks", "wiener"])
def test_std_is_that_of_repeated_observations(rng, skip_noise_draws, method):
    cosmology, sources = Cosmology(0.3, 0.85, 0.7, -1), build_stage4_sources().merged()
    realisation = LightCone(cosmology, sources, (45, 49), 1.0).sky(rng)
    spectrum = limber_spectrum(cosmology, sources)
    y, x = np.indices(realisation.kappa[0].shape)
    sigma, mask = np.where(x < 20, 0.07, 0.055), np.hypot(y - 25, x - 10) > 3

    def map_observation():
        shear = ShearMap(realisation.gamma[0] + truths.draw_noise(rng, sigma), sigma, mask, 1.0)
        return map_shear(shear, method, spectrum=spectrum, rng=rng)

    first = map_observation()
    skip_noise_draws()
    ratio = first.std / np.std([map_observation().e for _ in range(200)], axis=0)
    print(f"STD / empirical std: median {np.median(ratio[mask]):.3f}, rms {ratio[mask].std():.3f}")
    assert compute_rms(ratio[mask] - 1) < 0.1


def test_the_fitted_spectrum_is_near_the_true_one(rng):
    shape = (256, 300)
    sigma, mask = rng.uniform(0.04, 0.08, shape), rng.random(shape) > 0.05
    gamma = compute_shear(truths.draw_gaussian_field(rng, shape, SPECTRUM)) + truths.draw_noise(
        rng, sigma
    )
    ell = [300, 1000, 3000]
    fitted = fit_spectrum(ShearMap(gamma, sigma, mask, 1.0))
    np.testing.assert_allclose(fitted(ell), SPECTRUM(ell), rtol=0.25)


@pytest.mark.parametrize(
    ("corrupt", "options", "cause"),
    [
        (None, [], "does not exist"),
        (lambda t: t.remove_column("e2"), [], "e2"),
        (lambda t: t["weight"].fill(0), [], "every pixel is masked"),
        (lambda t: None, ["--method", "best"], "choose from ks"),
        (lambda t: None, ["--pixel", "0"], "pixel size"),
        (lambda t: None, ["--pixel", "0.0001"], "past the limit"),
        (lambda t: None, ["--smoothing", "-1"], "smoothing"),
    ],
)
def test_bad_input_gives_one_line_and_no_output(rng, tmp_path, corrupt, options, cause):
    if corrupt:
        table, _ = build_halo_catalogue(rng, count=2000)
        corrupt(table)
        table.write(tmp_path / "in.fits")
    assert cause in run_command("map", tmp_path / "in.fits", "-o", tmp_path / "out.fits", *options)
    assert {path.name for path in tmp_path.iterdir()} <= {"in.fits"}
