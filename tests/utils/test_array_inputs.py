"""Masked arrays keep their mask, and Quantities their unit."""

import copy
import pickle

import numpy as np
import pytest
import truths
from astropy import units
from astropy.utils.masked import Masked
from catalogues import build_halo_catalogue

import massmap
from massmap import InputError, ShearMap, Spectrum

SHAPE = (24, 30)
FULL_MASK = np.ones(SHAPE, bool)
SPECTRUM = Spectrum([10, 1e5], [1e-7, 1e-12])
MASKERS = [np.ma.array, Masked, lambda values, mask: Masked(values * units.one, mask)]


@pytest.fixture
def missing(rng):
    return rng.random(SHAPE) < 0.2


@pytest.mark.parametrize("masked", MASKERS)
@pytest.mark.parametrize("name", ["gamma", "sigma", "mask"])
def test_a_pixel_masked_in_any_input_is_not_observed(missing, masked, name):
    inputs = {"gamma": np.full(SHAPE, 0.1j), "sigma": np.full(SHAPE, 0.3), "mask": np.ones(SHAPE)}
    inputs[name] = masked(np.where(missing, 99, inputs[name]), mask=missing)
    shear = ShearMap(**inputs, pixel_arcmin=1.0)
    assert type(shear.gamma) is type(shear.sigma) is type(shear.mask) is np.ndarray
    np.testing.assert_array_equal(shear.mask, ~missing)
    np.testing.assert_allclose(shear.gamma, 0.1j * ~missing)


@pytest.mark.parametrize("masked", MASKERS)
@pytest.mark.parametrize(
    "name",
    ["gaussian_peaks", "starlet_peaks", "minima", "l1_norm", "moments", "minkowski_functionals"],
)
def test_statistics_ignore_masked_pixels(rng, missing, masked, name):
    kappa, statistic = rng.normal(size=SHAPE), getattr(massmap, name)
    masked_kappa = masked(np.where(missing, np.nan, kappa), mask=missing)
    np.testing.assert_array_equal(
        statistic(masked_kappa, 1.0, FULL_MASK), statistic(kappa * ~missing, 1.0, ~missing)
    )


def test_each_map_of_a_list_keeps_its_own_mask(rng, missing):
    first, second = rng.normal(size=(2, *SHAPE))
    actual = massmap.power_spectrum([np.ma.array(first, mask=missing), second], FULL_MASK)
    expected = massmap.power_spectrum([first, second], [~missing, FULL_MASK])
    np.testing.assert_array_equal(actual[1], expected[1])


def test_the_starlet_of_a_masked_array_is_masked(rng, missing):
    image = rng.normal(size=SHAPE)
    planes = massmap.starlet(np.ma.array(image, mask=missing), 2)
    np.testing.assert_array_equal(planes.mask, [missing] * 3)
    np.testing.assert_allclose(planes.data, truths.compute_starlet(image * ~missing, 2), atol=1e-5)


def test_quantities_are_converted(rng):
    kappa, pixel, smoothing = rng.normal(size=SHAPE), 30 * units.arcsec, units.deg / 60
    shear = ShearMap(1j * kappa * units.percent, 30 * units.percent, FULL_MASK, pixel)
    assert shear.pixel_arcmin == pytest.approx(0.5)
    np.testing.assert_allclose(
        [shear.gamma.imag, shear.sigma], [kappa / 100, 0.3 * FULL_MASK], 1e-6
    )
    for statistic in massmap.gaussian_peaks, massmap.minkowski_functionals:
        np.testing.assert_allclose(
            statistic(kappa, 1.0, FULL_MASK, pixel, smoothing_arcmin=smoothing),
            statistic(kappa, 1.0, FULL_MASK, 0.5, smoothing_arcmin=1),
        )
    actual, expected = (massmap.power_spectrum(kappa, FULL_MASK, p) for p in (pixel, 0.5))
    np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected))


def test_the_map_and_its_inputs_take_quantities(rng, tmp_path):
    pixel_size = 30 * units.arcsec
    build_halo_catalogue(rng, count=3000, radius_arcmin=10)[0].write(tmp_path / "a.fits")
    g1, g2, counts = paths = [tmp_path / f"{name}.npy" for name in ("g1", "g2", "counts")]
    for path, image in zip(paths, [*rng.normal(0, 0.1, (2, *SHAPE)), FULL_MASK * 9.0], strict=True):
        np.save(path, image)
    gridded = massmap.GriddedShear(g1, g2, counts=counts, pixel_arcmin=pixel_size)
    for fields in (
        massmap.Fields(massmap.Catalogue(tmp_path / "a.fits"), pixel_size),
        massmap.Fields(gridded),
    ):
        (field,) = fields
        actual = massmap.map_shear(field.shear, rng=rng, smoothing_arcmin=4 * pixel_size)
        assert (actual.pixel_arcmin, actual.smoothing_arcmin) == pytest.approx((0.5, 2))
        assert abs(field.wcs.pixel_scale_matrix).max() in map(pytest.approx, (0.5, 0.5 / 60))


def test_tables_keep_their_units_and_reject_masked_values():
    z, nz = np.arange(4.0), np.array([0.0, 1, 2, 0])
    sources = massmap.Sources.tabulated(z, nz / units.sr, 36_000 / units.deg**2)
    np.testing.assert_allclose(sources.counts, massmap.Sources.tabulated(z, nz, 10).counts)
    incomplete = np.ma.array(z, mask=z == 1)
    for call in (
        lambda: massmap.Sources.tabulated(z, incomplete, 10),
        lambda: massmap.Emulator.fit(incomplete[:, None], np.ones((4, 2, 1))),
        lambda: SPECTRUM(incomplete),
    ):
        with pytest.raises(InputError, match="has masked values"):
            call()


@pytest.mark.parametrize(
    ("sigma", "pixel", "cause"),
    [
        (1.0, 2 * units.kpc, "pixel_arcmin is in kpc"),
        (1.0, [1, 2] * units.arcmin, "one angle"),
        (1.0, np.ma.masked, "masked"),
        (1 * units.deg, 1.0, "sigma is in deg"),
    ],
)
def test_a_unit_that_does_not_convert_is_rejected(sigma, pixel, cause):
    with pytest.raises(InputError, match=cause):
        ShearMap(1j * FULL_MASK, sigma, FULL_MASK, pixel)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_a_shear_map_can_be_sent_to_another_process_after_use(rng, missing, clone):
    shear = ShearMap(truths.draw_noise(rng, np.full(SHAPE, 0.1)), 0.1, ~missing, 2.0)
    before = massmap.wiener(shear, SPECTRUM).e
    ShearMap(shear.gamma, 0.2, FULL_MASK, 1.0)  # replaces the cached footprint
    np.testing.assert_array_equal(massmap.wiener(clone(shear), SPECTRUM).e, before)
