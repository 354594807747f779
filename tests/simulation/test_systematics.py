"""Systematic effects, against pyccl and direct sums."""

import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyccl
import pytest
from astropy import units
from astropy.io import fits
from scipy import fft

import massmap
from massmap.simulation.cosmology import compute_comoving_distance
from massmap.simulation.light_cone import cone as light_cone
from massmap.simulation.light_cone.clustered_sources import ClusteredSources
from massmap.simulation.light_cone.shells import build_shells, compute_power_ratio
from massmap.simulation.light_cone.slices import ELL, build_slices
from massmap.simulation.realisation import Realisation, Sky
from massmap.simulation.sources import build_des_y1_sources
from massmap.simulation.systematics.registry import SYSTEMATICS, select_file_systematics

COSMOLOGY = massmap.Cosmology(0.3, 0.8, 0.7, -1, omega_b=0.05, n_s=0.96)
EFFECTS = list(SYSTEMATICS.values())
OTHER_BARYONS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/other_baryons.py"))
ALL_VALUES = {
    "redshift_shift_2": 0.02,
    "baryons": 14,
    "baryon_scale": 0.3,
    "halo_concentration": -0.3,
    "alignment": 1,
    "alignment_slope": 2,
    "source_clustering": 1,
    "reduced_shear": 1,
    "shear_bias_1": 0.01,
}
SIDE, PIXEL = 256, 2.5
SMALL_MAP_COUNT, LARGE_MAP_COUNT = (
    3,
    64,
)  # alignments vary by 6% between maps, as few shells dominate
BANDS = np.geomspace(300, 3000, 5)
PAIRS = np.triu_indices(4)


def build_pyccl_model(**options):
    parameters = {"Omega_c": 0.25, "Omega_b": 0.05, "h": 0.7, "n_s": 0.96, "sigma8": 0.8}
    return pyccl.Cosmology(**parameters, transfer_function="eisenstein_hu", **options)


def build_band_matrix():
    """Return the ell of each mode, and the matrix that averages the modes in each of `BANDS`."""
    k = np.fft.fftfreq(SIDE, np.radians(PIXEL / 60))
    ell = 2 * np.pi * np.hypot(k[:, None], k).ravel()
    is_inside = np.digitize(ell, BANDS)[:, None] == np.arange(1, len(BANDS))
    return ell.clip(1), (is_inside / is_inside.sum(axis=0)).astype(np.float32)


MODE_ELL, BAND_MATRIX = build_band_matrix()


def measure_spectra(sky):
    """Return the band powers of the shear, for each pair of source bins."""
    taper = np.sin(np.pi * (np.arange(SIDE, dtype=np.float32) + 0.5) / SIDE) ** 0.5
    modes = fft.fft2(sky.gamma * np.outer(taper, taper)).reshape(4, -1)
    return (modes[PAIRS[0]] * modes[PAIRS[1]].conj()).real @ BAND_MATRIX


def compute_pyccl_spectra(z, nz, values):
    baryons = None
    if "baryons" in values:
        baryons = pyccl.BaryonsSchneider15(values["baryons"], values.get("baryon_scale", 0.5))
    model, table = build_pyccl_model(baryonic_effects=baryons), np.geomspace(290, 3100, 12)
    amplitude = values.get("alignment", 0) * ((1 + z) / 1.62) ** values.get("alignment_slope", 0)
    tracers = [pyccl.WeakLensingTracer(model, dndz=(z, n), ia_bias=(z, amplitude)) for n in nz]
    spectra = [
        pyccl.angular_cl(model, tracers[i], tracers[j], table) for i, j in np.transpose(PAIRS)
    ]
    return (
        np.array([np.interp(MODE_ELL, table, cl * table) / MODE_ELL for cl in spectra])
        @ BAND_MATRIX
    )


@pytest.fixture(scope="module")
def des(data):
    """DES Y3's n(z) as astropy reads it, with a light cone and its spectra without systematics."""
    path = data / "surveys/nz_des_y3_kids_1000.fits"
    table = fits.getdata(path, "nz_source_des")
    z, nz = table["Z_MID"].astype(float), [table[f"BIN{b}"].astype(float) for b in range(1, 5)]
    sources = massmap.Sources.read(path, [1.5] * 4, "nz_source_des")
    cone = massmap.LightCone(COSMOLOGY, sources, (SIDE, SIDE), PIXEL)
    baseline = [
        measure_spectra(cone.sky(np.random.default_rng(seed))) for seed in range(LARGE_MAP_COUNT)
    ]
    theory = compute_pyccl_spectra(z, nz, {})
    return SimpleNamespace(z=z, nz=nz, sources=sources, cone=cone, baseline=baseline, theory=theory)


def assert_ratio_matches_pyccl(des, realisations, values):
    spectra = [measure_spectra(sky) for sky in realisations]
    ratio = np.sum(spectra, axis=0) / np.sum(des.baseline[: len(spectra)], axis=0)
    error = ratio / (compute_pyccl_spectra(des.z, des.nz, values) / des.theory) - 1
    print(values, "largest error in each band:", abs(error).max(axis=0).round(4))
    np.testing.assert_allclose(error, 0, atol=0.03)


@pytest.mark.parametrize(
    ("values", "count"),
    [
        ({"alignment": 1}, LARGE_MAP_COUNT),
        ({"alignment": -1, "alignment_slope": 3}, LARGE_MAP_COUNT // 4),
        ({"baryons": 14.5}, SMALL_MAP_COUNT),
        ({"baryons": 14, "baryon_scale": 0.2}, SMALL_MAP_COUNT),
    ],
    ids=str,
)
def test_spectra_change_as_in_pyccl(des, values, count):
    realisations = (
        des.cone.sky(np.random.default_rng(seed), EFFECTS, values) for seed in range(count)
    )
    assert_ratio_matches_pyccl(des, realisations, values)


def test_a_filter_of_maps_gives_pyccls_baryons(des):
    values, effect = {"baryons": 14.5}, select_file_systematics(des.sources, PIXEL)[0]
    baseline = (des.cone.sky(np.random.default_rng(seed)) for seed in range(2 * SMALL_MAP_COUNT))
    assert_ratio_matches_pyccl(des, (effect.on_sky(sky, values) for sky in baseline), values)


@pytest.mark.parametrize("table", OTHER_BARYONS["SUPPRESSIONS"].values())
def test_the_baryon_model_comes_close_to_hydrodynamic_suppressions(table):
    k, baryons = np.array([1.0, 3, 10]), massmap.Baryons()
    ratios = [
        baryons.power_ratio(k, np.zeros(1), {"baryons": mass, "baryon_scale": scale})
        for mass in np.linspace(12, 15, 31)
        for scale in np.linspace(0.1, 0.5, 17)
    ]
    assert (np.min(ratios, axis=0) < table).all()
    assert (np.max(ratios, axis=0) >= 1).all()
    assert abs(np.array(ratios) - table).max(axis=1).min() < 0.03


@pytest.mark.parametrize(
    ("z", "ell", "suppression"),
    [
        (1.034, [1000, 3000, 10000], [0.989, 0.945, 0.840]),
        (0.506, [1000, 3000, 10000], [0.977, 0.902, 0.813]),
        (0.33, [300, 500, 1000], [0.959, 0.920, 0.838]),
    ],
    ids=["kappatng-far", "kappatng-near", "cosmogrid"],
)
def test_the_recommended_baryon_range_spans_lensing_suppressions(z, ell, suppression):
    slices = build_slices(COSMOLOGY, massmap.Sources.tabulated([z - 0.01, z + 0.01], [1, 1], 1))
    dark_matter_power = np.array([slice_.weights[0] ** 2 * slice_.power for slice_ in slices])

    def compute_ratio(log_mass):
        changes = [compute_power_ratio(slice_, EFFECTS, {"baryons": log_mass}) for slice_ in slices]
        return np.interp(ell, ELL, np.average(changes, axis=0, weights=dark_matter_power))

    assert (compute_ratio(15) < suppression).all()
    assert (compute_ratio(12) >= 1).all()


def build_model(effects):
    sources = build_des_y1_sources()
    tiles = massmap.MockTiles(1, (48, 60), 2.0, 1, tuple(sources.densities))
    return massmap.ForwardModel(massmap.LightConeSuite(sources), tiles, effects)


def stack_shears(simulation):
    return np.array([shear.gamma for shear in simulation.shears])


def test_effects_without_values_change_nothing():
    without_effects, with_effects = build_model([]), build_model(EFFECTS)
    np.testing.assert_array_equal(
        stack_shears(with_effects({}, 3)), stack_shears(without_effects({}, 3))
    )
    realisation = Realisation("training", (), 3, 0)
    assert with_effects.identity(realisation) == without_effects.identity(realisation)


def test_each_nuisance_acts_and_none_rebuilds_the_light_cone():
    model = build_model(EFFECTS)
    all_effects_shear = stack_shears(model(ALL_VALUES, 0))
    with mock.patch.object(light_cone, "solve_filters", side_effect=AssertionError):
        for name in ALL_VALUES:
            others = {other: value for other, value in ALL_VALUES.items() if other != name}
            assert abs(stack_shears(model(others, 0)) - all_effects_shear).max() > 1e-5, name


@pytest.mark.parametrize("values", [{"baryons": 1}, {"reduced_shear": 0.5}], ids=str)
def test_invalid_values_are_rejected(values):
    with pytest.raises(massmap.InputError, match=next(iter(values))):
        build_model(EFFECTS)(values, 0)


def test_alignments_do_not_change_the_true_convergence():
    model = build_model(EFFECTS)
    np.testing.assert_array_equal(model({"alignment": 2}, 0).kappa, model({}, 0).kappa)


def test_a_redshift_shift_gives_the_convergence_of_shifted_sources():
    def draw_kappa(sources, *effects):
        cone = massmap.LightCone(COSMOLOGY, sources, (48, 48), 2 * units.arcmin)
        return cone.sky(np.random.default_rng(0), *effects).kappa

    sources = build_des_y1_sources()
    shifted = draw_kappa(sources, EFFECTS, {"redshift_shift_2": 0.05})
    expected = draw_kappa(sources.shifted([0, 0.05, 0, 0]))
    assert (shifted - expected)[1].std() < 0.1 * (draw_kappa(sources) - expected)[1].std()


def test_reduced_shear_is_inverted_inside_critical_curves():
    sky = Sky(np.array([[[0.2, 0.9, 1.0, 1.5]]]), np.full((1, 1, 4), 0.12 + 0.16j))
    g = massmap.ReducedShear().on_sky(sky, {"reduced_shear": 1}).gamma.ravel()
    np.testing.assert_allclose(g, [0.15 + 0.2j, 1 / (1.2 - 1.6j), 0, -0.24 - 0.32j])


def test_clustered_sources_measure_the_weighted_mean_of_their_shells():
    # Each shell is a plane wave along x, whose shear is its convergence. The reference is a loop.
    sources, x = build_des_y1_sources(), 2 * np.pi * np.arange(32) / 32
    slices = build_slices(COSMOLOGY, sources)
    shells = build_shells(slices, COSMOLOGY, sources, EFFECTS, {"source_clustering": 1.5})
    waves = [np.tile(0.5 * np.cos(x + index), (8, 1)) for index in range(len(slices))]
    clustered = ClusteredSources(COSMOLOGY, (4, 8, 32), (8, 32))
    gamma, excess, density = 0, 0, 1
    for index, (slice_, shell, wave) in enumerate(zip(slices, shells, waves, strict=True)):
        clustered.add(wave.astype(np.float32), slice_, shell)
        gamma += shell.lensing[:, None, None] * wave
        galaxies = shell.shares[:, None, None] * 1.5 * wave
        density += galaxies
        for lens, lens_wave in zip(slices[:index], waves, strict=False):
            z = np.linspace(*lens.steps.edges[[0, -1]], 200)
            chi = compute_comoving_distance(COSMOLOGY, z)
            q = 1.5 * 0.3 / 2997.92458**2 * chi * (1 + z) * (1 - chi / slice_.distance)
            excess += galaxies * np.trapezoid(q, chi) * lens_wave
    sky = clustered.observe(Sky(gamma, gamma + 0j))
    np.testing.assert_allclose(sky.density, density, rtol=1e-5)
    np.testing.assert_allclose(sky.gamma * density - gamma, excess, atol=0.002 * abs(excess).max())


def test_overdense_pixels_have_less_noise():
    model, values = build_model(EFFECTS), (("source_clustering", 1.0),)

    def draw_noise(point):
        first, second = model.simulate(Realisation("training", point, 0, 0), [0, 1])
        return stack_shears(first)[0] - stack_shears(second)[0], first.kappa[-1]

    (baseline, kappa), (clustered, _) = draw_noise(()), draw_noise(values)
    density = abs(baseline[baseline != 0] / clustered[baseline != 0]) ** 2
    assert density.mean() == pytest.approx(1, abs=0.05)
    assert np.corrcoef(density, kappa[baseline != 0])[0, 1] > 0.5


@pytest.mark.parametrize("values", [{"swelling": 0.5}, {"halo_concentration": -0.6}], ids=str)
def test_flatter_halos_lower_the_peaks_and_keep_the_large_scales(values):
    model = build_model([OTHER_BARYONS["SwollenHalos"](), massmap.HaloConcentration()])
    baseline, swollen = model({}, 0).kappa[-1], model(values, 0).kappa[-1]
    assert swollen.max() < 0.95 * baseline.max()
    blocks = [kappa.reshape(4, 12, 5, 12).mean(axis=(1, 3)) for kappa in (baseline, swollen)]
    assert (blocks[1] - blocks[0]).std() < 0.1 * blocks[0].std()
