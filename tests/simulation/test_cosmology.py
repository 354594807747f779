"""Cosmological parameters pass by name."""

import numpy as np
import pytest

import massmap
from massmap import Cosmology, InputError
from massmap.simulation.design import Design
from massmap.simulation.realisation import Realisation

VALUES = {"n_s": 0.92, "w0": -0.9, "Omega_m": 0.3, "h": 0.7, "sigma_8": 0.8}
EXPECTED = Cosmology(omega_m=0.3, sigma_8=0.8, h=0.7, w0=-0.9, n_s=0.92)


def test_reordered_and_additional_parameters_reach_their_fields():
    assert Cosmology.from_parameters(VALUES) == EXPECTED
    assert Cosmology.from_parameters({"Omega_b": 0.03} | VALUES).omega_b == 0.03


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (VALUES | {"ns": 0.9}, "unknown cosmological parameter 'ns'; use Omega_m, sigma_8"),
        ({"Omega_m": 0.3, "sigma_8": 0.8, "w0": -1}, "parameter h is missing"),
    ],
)
def test_unknown_and_missing_parameters_are_rejected(values, message):
    with pytest.raises(InputError, match=message):
        Cosmology.from_parameters(values)


def test_the_builtin_suite_passes_a_fifth_parameter_by_name():
    point = np.array(list(VALUES.values()))

    class FiveParameterSuite(massmap.LightConeSuite):
        design = Design(tuple(VALUES), np.outer([0.9, 1.1], point), point)

    sources = massmap.Sources.tabulated(z=[0.5, 1], nz=[[1, 1]], density=[10])
    tiles = massmap.MockTiles(1, (32, 32), 2.0, 1.0, (10,))
    suite = FiveParameterSuite(sources)
    rng = np.random.default_rng
    realisation = Realisation("training", tuple(VALUES.items()), 0, 0)
    expected = massmap.LightCone(EXPECTED, sources, (32, 32), 2.0).sky(rng(0)).kappa
    np.testing.assert_array_equal(suite.sky(realisation, tiles, [], rng(0)).kappa, expected)
    expected_spectrum = massmap.limber_spectrum(EXPECTED, sources)
    np.testing.assert_allclose(suite.spectrum((0,), tiles).cl, expected_spectrum.cl)
