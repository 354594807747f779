"""Source redshift distributions: their tables, and shifts that move n(z) below z = 0."""

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from scipy.stats import norm, truncnorm

import massmap
from massmap import Parameter, Prior, Sources
from massmap.inference.regression import Basis
from massmap.simulation.sources import REDSHIFTS, build_stage4_sources

FINE_Z = np.arange(0, 2, 0.005)


@pytest.mark.parametrize("dz", [0.3, -0.3, -0.8, -1.0])
def test_a_shifted_gaussian_is_truncated_at_zero_and_renormalised(dz):
    shifted = Sources.tabulated(FINE_Z, norm.pdf(FINE_Z, 0.9, 0.2), 5).shifted(dz)
    expected = truncnorm.mean(-(0.9 + dz) / 0.2, np.inf, 0.9 + dz, 0.2)
    assert shifted.shares[0] @ REDSHIFTS == pytest.approx(expected, abs=0.001)
    assert shifted.densities[0] == pytest.approx(5)


def test_a_shift_stops_before_the_bin_is_empty():
    shifted = Sources.tabulated(FINE_Z, norm.pdf(FINE_Z, 0.4, 0.1), 5).shifted(-1)
    cut = norm.isf(0.1)
    expected = 0.1 * (truncnorm.mean(cut, np.inf) - cut)
    assert shifted.shares[0] @ REDSHIFTS == pytest.approx(expected, abs=0.003)


def test_the_emulator_follows_a_wide_shift_among_many_parameters(rng):
    """The power is (z + dz)^2 S_8^2.5 for z = 1, and is damped as the sources move farther."""
    shift = Parameter("dz", -1, 1, 0, is_nuisance=True, is_nonlinear=True)
    cosmology = Parameter("Omega_m", 0.2, 0.4, 0.3), Parameter("sigma_8", 0.6, 1, 0.8)
    prior = Prior((*cosmology, shift, *(Parameter(f"p{i}", 0, 1, 0.5) for i in range(9))))

    def compute_power(points):
        z = 1 + points[:, 2]
        return z**2 / (1 + z**2 / 2) * prior.with_derived(points)[:, -1] ** 2.5

    design = rng.uniform(*prior.box, (1000, 12))
    design[:, 2] = shift.concentrate_design(design[:, 2])
    basis = Basis.from_points(design, prior, 4, 220).add_lensing_terms(4)
    coefficients = np.linalg.lstsq(basis(design), compute_power(design))[0]
    points = np.tile(prior.fiducial, (20, 1))
    points[:, 2] = np.linspace(-0.3, 0.5, 20)
    np.testing.assert_allclose(basis(points) @ coefficients, compute_power(points), rtol=0.02)


def test_stage4_sources():
    (counts,) = build_stage4_sources().merged().counts
    assert sum(counts) == pytest.approx(30)
    assert REDSHIFTS[np.searchsorted(np.cumsum(counts), 15)] == pytest.approx(0.9, abs=0.01)


Z = np.arange(0.05, 1, 0.1)
NZ = np.array([Z * np.exp(-3 * Z), Z**2])


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("", [Z]),
        ("z first second", [Z]),
        ("Z_LOW Z_MID Z_HIGH BIN1 BIN2", [Z - 0.05, Z, Z + 0.05]),
        ("", [Z - 0.05, Z, Z + 0.05]),
        ("", [Z - 0.05, Z + 0.05]),
        ("binstart a b", [Z - 0.05]),
    ],
)
def test_redshifts_are_read_from_text(tmp_path, header, columns):
    np.savetxt(tmp_path / "nz.txt", np.transpose([*columns, *NZ]), header=header)
    z, nz = massmap.read_redshifts(tmp_path / "nz.txt")
    np.testing.assert_allclose(z, Z)
    np.testing.assert_allclose(nz, NZ)


def test_the_redshift_table_of_a_two_point_file_is_selected(tmp_path):
    path, redshifts = tmp_path / "2pt.fits", Table({"Z_MID": Z, "BIN2": NZ[1], "BIN1": NZ[0]})
    xi = fits.BinTableHDU(Table({"BIN1": [1, 1], "BIN2": [1, 2], "VALUE": [0.1, 0.2]}), name="xip")
    fits.HDUList([fits.PrimaryHDU(), xi, fits.BinTableHDU(redshifts, name="source")]).writeto(path)
    np.testing.assert_array_equal(massmap.read_redshifts(path)[1], NZ)
    with pytest.raises(massmap.InputError, match="2 source bins, but density has 1"):
        massmap.Sources.read(path, 1.5)
    fits.append(path, redshifts.as_array(), fits.Header({"EXTNAME": "LENS"}))
    for table in (None, "xip"):
        with pytest.raises(massmap.InputError, match="SOURCE, LENS"):
            massmap.read_redshifts(path, table)
    np.testing.assert_array_equal(massmap.read_redshifts(path, "source")[0], Z)
