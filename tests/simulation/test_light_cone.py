"""The built-in light cone, against pyccl, an N-body map and closed forms."""

import csv
from dataclasses import replace

import numpy as np
import pyccl
import pytest
import truths
from astropy.io import fits
from scipy import fft, integrate, ndimage, stats

from massmap.simulation.cosmology import (
    Cosmology,
    MatterPower,
    compute_comoving_distance,
    compute_growth_factor,
)
from massmap.simulation.design import COSMO_SLICS
from massmap.simulation.light_cone.cone import LightCone, limber_spectrum
from massmap.simulation.light_cone.halos import HaloModel, Halos, paint_halos
from massmap.simulation.sources import (
    REDSHIFTS,
    Sources,
    build_des_y1_sources,
    build_stage4_sources,
)

FIDUCIAL = Cosmology.from_parameters(COSMO_SLICS.fiducial_values)
CORNERS = [
    Cosmology(0.08, 1.6, 0.5, -2),
    Cosmology(0.08, 0.78, 0.95, -0.4),
    Cosmology(0.7, 0.26, 0.5, -0.4),
    Cosmology(0.7, 0.79, 0.95, -2),
]


def build_pyccl_model(c):
    return pyccl.Cosmology(
        Omega_c=c.omega_m - c.omega_b,
        Omega_b=c.omega_b,
        h=c.h,
        sigma8=c.sigma_8,
        n_s=c.n_s,
        w0=c.w0,
        transfer_function="eisenstein_hu",
    )


def compute_pyccl_limber(c, z, nz, ell):
    """Return pyccl's Limber integral."""
    model = build_pyccl_model(c)
    tracer = pyccl.WeakLensingTracer(model, dndz=(z, nz), n_samples=2000)
    table = np.geomspace(100, 6000, 30)
    cl = pyccl.angular_cl(model, tracer, tracer, table)
    return np.exp(np.interp(np.log(ell), np.log(table), np.log(cl)))


@pytest.mark.parametrize(
    ("point", "sources", "tolerance"),
    [
        (COSMO_SLICS.fiducial, build_des_y1_sources, 0.05),
        (COSMO_SLICS.fiducial, build_stage4_sources, 0.05),
        (COSMO_SLICS.nodes[1], build_des_y1_sources, 0.10),
        (COSMO_SLICS.nodes[10], build_des_y1_sources, 0.10),
    ],
    ids=["fiducial-des", "fiducial-stage4", "low-density", "high-density"],
)
def test_power_is_limber_halofit_times_the_pixel_window(rng, point, sources, tolerance):
    cosmology = Cosmology.from_parameters(dict(zip(COSMO_SLICS.names, point, strict=True)))
    sources, n = sources().merged(), 600
    # Rare nearby clusters make the lowest band vary by 20% from one map to the next.
    cone = LightCone(cosmology, sources, (n, n), 1.0)
    taper = np.outer(*[np.sin(np.pi * (np.arange(n, dtype=np.float32) + 0.5) / n) ** 0.5] * 2)
    maps = (taper * cone.sky(rng).kappa[0] for _ in range(70))
    power = sum(abs(fft.rfft2(kappa)) ** 2 for kappa in maps) / 70
    power *= np.radians(1 / 60) ** 2 / (taper**2).sum()
    ky, kx = np.fft.fftfreq(n)[:, None], np.fft.rfftfreq(n)
    ell = 21600 * np.hypot(kx, ky).clip(1e-6)
    expected = compute_pyccl_limber(
        cosmology, REDSHIFTS, sources.counts[0] / np.gradient(REDSHIFTS), ell
    )
    ratio = power / expected / (np.sinc(kx) * np.sinc(ky)) ** 2
    bands = stats.binned_statistic(ell.ravel(), ratio.ravel(), bins=np.geomspace(200, 4000, 7))
    print("power / expected:", bands.statistic.round(3))
    np.testing.assert_allclose(bands.statistic, 1, atol=tolerance)


@pytest.mark.parametrize("c", [FIDUCIAL, *CORNERS])
def test_distances_growth_power_and_halos_match_pyccl(c):
    # The tolerances allow for radiation, which pyccl includes, and for both codes' interpolation.
    model, power, h = build_pyccl_model(c), MatterPower(c), c.h
    z, k = np.array([0.1, 0.5, 1, 2]), np.geomspace(0.01, 30, 40)
    a = 1 / (1 + z)
    distances = h * model.comoving_radial_distance(a)
    np.testing.assert_allclose(compute_comoving_distance(c, z), distances, rtol=0.003)
    np.testing.assert_allclose(compute_growth_factor(c, z), model.growth_factor(a), rtol=0.005)
    halofit = h**3 * model.nonlin_matter_power(h * k, a)
    np.testing.assert_allclose(power.halofit(np.tile(k, (4, 1)), z), halofit, rtol=0.015)

    halos = HaloModel(c, power).build_halos(z=0.5, distance=1, volume=1)
    mass = halos.contrast[:24] * model.rho_x(1, "matter") / h**3  # up to 3e14 Msun/h, in Msun
    per_dex = pyccl.halos.MassFuncTinker08(mass_def="200m")(model, mass, a[1]) / h**3
    bias = pyccl.halos.HaloBiasTinker10(mass_def="200m")(model, mass, a[1])
    radius = pyccl.halos.MassDef200m.get_radius(model, mass, a[1]) * h / a[1]
    np.testing.assert_allclose(halos.number[:24], per_dex * np.log10(mass[1] / mass[0]), rtol=0.02)
    np.testing.assert_allclose(halos.bias[:24], bias, rtol=0.005)
    np.testing.assert_allclose(halos.radius[:24], radius, rtol=0.001)


Z = np.arange(0, 8, 0.002)


def compute_gaussian(centre, width):
    return np.exp(-0.5 * ((Z - centre) / width) ** 2) / width


@pytest.mark.parametrize(
    "nz",
    [
        compute_gaussian(0.7, 0.2) - 0.03 * compute_gaussian(1.6, 0.1),
        Z * np.exp(-Z),
        compute_gaussian(1.0, 0.002),
        compute_gaussian(0.06, 0.004),
        compute_gaussian(0.51, 0.002) + compute_gaussian(2.0, 0.002),
        compute_gaussian(0.2, 0.05) + 0.02 * compute_gaussian(6, 0.3),
    ],
    ids=["negative dip", "long tail", "thin plane", "near plane", "two planes", "far outliers"],
)
def test_any_redshift_table_gives_pyccls_spectrum(nz):
    ell = np.array([100.0, 1000, 5000])
    actual = limber_spectrum(FIDUCIAL, Sources.tabulated(Z, nz, 1))(ell)
    np.testing.assert_allclose(actual, compute_pyccl_limber(FIDUCIAL, Z, nz, ell), rtol=0.015)


def test_the_same_seed_gives_nearly_the_same_map_in_a_nearby_cosmology():
    nearby = replace(FIDUCIAL, omega_m=1.02 * FIDUCIAL.omega_m, sigma_8=1.02 * FIDUCIAL.sigma_8)
    a, repeated, b, other = (
        LightCone(c, build_des_y1_sources().merged(), (300, 300), 1.0)
        .sky(np.random.default_rng(seed))
        .kappa
        for c, seed in [(FIDUCIAL, 1), (FIDUCIAL, 1), (nearby, 1), (FIDUCIAL, 2)]
    )
    correlation = np.corrcoef([a.ravel(), b.ravel(), other.ravel()])[0]
    print(f"correlation {correlation[1]:.3f}")
    np.testing.assert_array_equal(a, repeated)
    assert correlation[1] > 0.98
    assert abs(correlation[2]) < 0.1


def draw_seeded_kappa(cosmology, pixel_arcmin):
    cone = LightCone(cosmology, build_stage4_sources().merged(), (128, 128), pixel_arcmin)
    return cone.sky(np.random.default_rng(3)).kappa.ravel()


@pytest.mark.parametrize("pixel_arcmin", [1.0, 3.0])
def test_the_same_seed_gives_a_similar_map_in_a_distant_cosmology(pixel_arcmin):
    reference = draw_seeded_kappa(FIDUCIAL, pixel_arcmin)
    for distant in Cosmology(0.15, 1.1, 0.8, -1.5), Cosmology(0.5, 0.6, 0.6, -0.6):
        assert np.corrcoef(reference, draw_seeded_kappa(distant, pixel_arcmin))[0, 1] > 0.8


@pytest.mark.parametrize("c", [FIDUCIAL, *CORNERS])
def test_round_off_in_the_cosmology_does_not_change_the_realisation(c):
    kappa = draw_seeded_kappa(c, 2.0)
    perturbed = draw_seeded_kappa(
        replace(c, omega_m=c.omega_m * (1 + 1e-9), sigma_8=c.sigma_8 + 1e-9), 2.0
    )
    assert truths.compute_rms(perturbed - kappa) < 1e-3 * kappa.std()


def test_skewness_and_high_peaks_are_those_of_an_n_body_map(data, rng):
    mice = fits.getdata(data / "mice/kappa.fits").astype(float)
    mask = fits.getdata(data / "mice/variance.fits") < 1e10
    nz = np.exp(-0.5 * ((REDSHIFTS - 0.75) / 0.3) ** 2) * (abs(REDSHIFTS - 0.9) < 0.3)
    cosmology = Cosmology(0.25, 0.8, 0.7, -1, omega_b=0.044, n_s=0.95)
    cone = LightCone(cosmology, Sources.tabulated(REDSHIFTS, nz, 1), mice.shape, 4.5)

    def measure_non_gaussianity(kappa):
        snr = (kappa - kappa[mask].mean()) / kappa[mask].std()
        return stats.skew(snr[mask]), (snr[tuple(truths.find_peaks(snr, mask).T)] > 5).sum()

    actual, expected = (
        np.mean([measure_non_gaussianity(cone.sky(rng).kappa[0]) for _ in range(8)], 0),
        measure_non_gaussianity(mice),
    )
    print(f"skewness, 5-sigma peaks: {actual.round(2)} against {np.round(expected, 2)}")
    assert actual[0] == pytest.approx(expected[0], rel=0.25)
    assert actual[1] == pytest.approx(expected[1], rel=0.30)


def test_shear_belongs_to_the_convergence_and_is_not_periodic(rng):
    sky = LightCone(FIDUCIAL, build_stage4_sources().merged(), (150, 201), 1.0).sky(rng)
    error = truths.invert_shear(sky.gamma[0]).real - sky.kappa[0]
    inner = error[40:-40, 40:-40]
    assert inner.std() < 0.15 * sky.kappa.std()
    assert error[:3].std() > 3 * inner.std()


def test_source_bins_share_their_structures():
    bins, merged = (
        LightCone(FIDUCIAL, s, (64, 64), 1.0).sky(np.random.default_rng(0)).kappa
        for s in (build_des_y1_sources(), build_des_y1_sources().merged())
    )
    assert (np.diff(bins.std(axis=(1, 2))) > 0).all()
    average = np.average(bins, 0, build_des_y1_sources().densities)
    assert truths.compute_rms(average - merged[0]) < 0.05 * merged.std()


def test_a_painted_halo_has_the_projected_nfw_profile_and_keeps_its_mass():
    n, radius, c = 128, 30.0, 6.0
    halos = Halos(*np.array([[1 / n**2], [5.0], [radius], [c], [0.0]]))
    for seed in range(20):  # until the Poisson draw is exactly one halo
        image = np.zeros((n, n), np.float32)
        paint_halos(image, halos, image.copy(), 1.0, 1.0, np.random.default_rng(seed))
        if image.sum() == pytest.approx(5, rel=1e-4):
            break
    image = np.roll(image, 64 - np.array(np.unravel_index(image.argmax(), image.shape)), (0, 1))
    distance = np.hypot(*(np.indices(image.shape).T - ndimage.center_of_mass(image)).T)

    def integrate_cylinder(edge):
        def compute_integrand(r):
            return r / (radius / c + r) ** 2 * (1 - np.sqrt(max(0, 1 - (edge / r) ** 2)))

        return integrate.quad(compute_integrand, 0, radius, points=[min(edge, radius)])[0]

    for edge in (4, 10, 20, 31):
        inside = distance < edge  # whole pixels, so the expected value uses a circle of their area
        expected = (
            5 * integrate_cylinder(np.sqrt(inside.sum() / np.pi)) / integrate_cylinder(radius)
        )
        assert image[inside].sum() == pytest.approx(expected, rel=0.015)


@pytest.mark.parametrize("cell", [1, 2])
def test_halos_follow_the_capped_exponential_of_their_field(rng, cell):
    n, count, strength = 64, 200_000, 0.6
    profile = np.linspace(-2, 4, n // cell, dtype=np.float32)
    points = Halos(*np.array([[count / n**2], [1.0], [1e-3], [5.0], [strength]]))
    image = np.zeros((n, n), np.float32)
    paint_halos(image, points, np.tile(profile, (n // cell, 1)), 1.0, 1.0, rng)

    # A cell is centred on its first pixel, so the two grids are compared in half pixels.
    density = np.exp(strength * profile.clip(max=2.5))
    halves = np.roll(density.repeat(2 * cell), 1 - cell)
    expected = count * halves.reshape(n, 2).sum(axis=1) / halves.sum()
    assert abs((image.sum(axis=0) - expected) / np.sqrt(expected)).max() < 4


def test_nodes_are_those_of_cosmo_slics(data):
    rows = csv.DictReader((data / "cosmoslics/nodes.csv").read_text().splitlines())
    published = [[float(row[name]) for name in COSMO_SLICS.names] for row in rows]
    np.testing.assert_array_equal([*COSMO_SLICS.nodes, COSMO_SLICS.fiducial], published)
