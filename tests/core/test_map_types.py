"""Input validation and copying of `ShearMap` and `Spectrum`."""

import numpy as np
import pytest
import truths

import massmap
from massmap import InputError, ShearMap, Spectrum

SPECTRUM = Spectrum([10, 1e5], [1e-7, 1e-12])


def test_inputs_are_copied_in_any_byte_order_and_masked_values_ignored(rng):
    sigma = rng.uniform(0.04, 0.07, (20, 30))
    shear = ShearMap(truths.draw_noise(rng, sigma), sigma, rng.random(sigma.shape) > 0.1, 1.0)
    gamma = np.asfortranarray(np.where(shear.mask, shear.gamma, np.nan)).astype(">c16")
    sigma = np.where(shear.mask, shear.sigma, np.inf).astype(">f8")
    converted = ShearMap(gamma, sigma, shear.mask.astype(">i2"), 1.0)
    gamma[:] = 0
    np.testing.assert_array_equal(
        massmap.wiener(converted, SPECTRUM).e, massmap.wiener(shear, SPECTRUM).e
    )
    assert converted.footprint is shear.footprint


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": np.zeros((8, 8), bool)}, "every pixel is masked"),
        ({"mask": np.full((8, 8), 0.5)}, "other than 0 and 1"),
        ({"sigma": 0.0}, "sigma is zero"),
        ({"sigma": np.ones((8, 7))}, "sigma has shape"),
        ({"gamma": np.ones((8, 8))}, "gamma is real"),
        ({"gamma": np.full((8, 8), np.nan * 1j)}, "NaN"),
        ({"pixel_arcmin": -1}, "pixel_arcmin"),
    ],
)
def test_invalid_shear_is_rejected(change, message):
    ones = np.ones((8, 8))
    with pytest.raises(InputError, match=message):
        ShearMap(**{"gamma": 1j * ones, "sigma": 1, "mask": ones, "pixel_arcmin": 1} | change)


def test_spectrum_is_a_power_law_between_rows():
    assert Spectrum([0, 10, 1000], [0, 1e-6, 1e-10])(100) == pytest.approx(1e-8, rel=1e-9, abs=0)
    with pytest.raises(InputError, match="above zero"):
        Spectrum([10, 100], [1e-8, -1])
