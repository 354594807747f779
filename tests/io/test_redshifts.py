"""The layouts in which surveys publish n(z)."""

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

import massmap

LOWER = np.arange(0, 3, 0.05)
Z, UPPER = LOWER + 0.025, LOWER + 0.05
MEANS = np.array([0.6, 1.1])


def compute_nz(z):
    return np.exp(-0.5 * ((z - MEANS[:, None]) / 0.12) ** 2)


def compute_means(z, nz):
    return np.trapezoid(z * nz, z) / np.trapezoid(nz, z)


def write_text(path, header, columns, delimiter=" "):
    np.savetxt(path, np.transpose(columns), header=header, comments="", delimiter=delimiter)
    return path


NZ = compute_nz(Z)
ERROR = 0.01 + 0.1 * np.sqrt(NZ[0])


@pytest.mark.parametrize(
    ("header", "columns", "delimiter", "bin_count"),
    [
        ("# # binstart, density", [LOWER, NZ[0]], " ", 1),
        ("# lower bin edge, counts", [LOWER, NZ[0]], " ", 1),
        ("# source redshift\n# z_max n(z)\n# two words", [UPPER, NZ[0]], " ", 1),
        ("zmin,zmax,nz_2,nz_1", [LOWER, UPPER, NZ[1], NZ[0]], ",", 2),
        ("# z0 z1 a b", [LOWER, UPPER, *NZ], " ", 2),
        ("# DES Y3", [Z, NZ[0]], " ", 1),
        ("Forecast,,", [Z, *NZ], ",", 2),
        ("0,1", [Z, NZ[0]], ",", 1),
        ("0,1,2", [Z, *NZ], ",", 2),
        (",0,1", [np.arange(60), Z, NZ[0]], ",", 1),
        ("# z N(z) err_N(z)", [Z, NZ[0], ERROR], " ", 1),
        ("z nz1 dnz1 nz2 dnz2", [Z, NZ[0], ERROR, NZ[1], ERROR], " ", 2),
        ("# z, sigma, p(z)", [Z, ERROR, NZ[0]], " ", 1),
        ("near z far", [NZ[0], Z, NZ[1]], " ", 2),
        ("z bin1 depth", [Z, NZ[0], ERROR], " ", 1),
        ("z low high", [Z, *NZ], " ", 2),
        ("z lens_0 source_0 source_1 total", [Z, ERROR, *NZ, NZ.sum(0)], " ", 2),
    ],
)
def test_header_determines_the_columns(tmp_path, header, columns, delimiter, bin_count):
    z, nz = massmap.read_redshifts(write_text(tmp_path / "nz.asc", header, columns, delimiter))
    np.testing.assert_allclose(z, Z)
    np.testing.assert_allclose(nz, NZ[:bin_count])


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("# inicio densidad", [LOWER, NZ[0]]),
        ("# column 1 is z_low and column 2 the density", [LOWER, NZ[0]]),
        ("# z is the lower edge\n# z nz", [LOWER, NZ[0]]),
        ("# the redshift and the density and its error", [Z, NZ[0], ERROR]),
        ("# photo z", [Z, NZ[0]]),
        ("about0.01 0.5", [Z, NZ[0]]),
        ("z nz jackknife", [Z, NZ[0], ERROR]),
        ("# bin start and density", [LOWER, NZ[0]]),
    ],
)
def test_ambiguous_header_is_refused(tmp_path, header, columns):
    with pytest.raises(massmap.InputError, match="BIN1, BIN2"):
        massmap.read_redshifts(write_text(tmp_path / "nz.asc", header, columns))


def test_counts_in_unequal_steps_become_a_density(tmp_path):
    columns = [[0, 0.1, 0.3], [0.1, 0.3, 0.7], [1, 2, 4]]
    _, nz = massmap.read_redshifts(write_text(tmp_path / "nz.txt", "z_low z_high counts", columns))
    np.testing.assert_allclose(nz, 10)


def test_files_with_different_grids_are_bins_in_numeric_order(tmp_path):
    fine = np.arange(0.3, 2, 0.013)
    paths = [
        write_text(tmp_path / "nz9.txt", "# # binstart, density", [LOWER, NZ[0]]),
        write_text(tmp_path / "nz10.txt", "", [fine, compute_nz(fine)[1]]),
    ]
    for path in (paths, tmp_path / "nz*.txt"):
        np.testing.assert_allclose(compute_means(*massmap.read_redshifts(path)), MEANS, atol=1e-5)
    survey = {"tiles": 1, "side_pixels": 32, "sources": {"file": paths, "density": [1, 2, 3]}}
    with pytest.raises(massmap.InputError, match=r"have shape \(3, "):
        massmap.forward_model({"survey": survey})


def test_sacc_tracers_are_selected_by_list_or_wildcard(tmp_path):
    path, tracers = tmp_path / "sacc.fits", {"lens0": ERROR, "src1": NZ[1], "src0": NZ[0]}
    tables = [
        fits.BinTableHDU(Table({"z": Z, "nz": nz, "draw": ERROR}), name=f"tracer:NZ:{name}")
        for name, nz in tracers.items()
    ]
    fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(path)
    for table in (["tracer:NZ:src0", "tracer:NZ:src1"], ["src0", "src1"], "src*"):
        np.testing.assert_array_equal(massmap.read_redshifts(path, table)[1], NZ)
    assert massmap.Sources.read(path, [1, 2], "src?") == massmap.Sources.tabulated(Z, NZ, [1, 2])
    with pytest.raises(massmap.InputError, match="list or wildcard"):
        massmap.read_redshifts(path)


def test_vector_rows_are_bins(tmp_path):
    path, nz = tmp_path / "nz.fits", compute_nz(np.arange(0.001, 6, 0.002))
    Table({"BIN_ID": [2, 1], "MEAN_REDSHIFT": MEANS[::-1], "N_Z": nz[::-1]}).write(path)
    np.testing.assert_allclose(compute_means(*massmap.read_redshifts(path)), MEANS, atol=1e-5)
    table = Table({"MEAN_REDSHIFT": MEANS, "N_Z": NZ})  # spans z = 0 to 3
    table.write(path, overwrite=True)
    with pytest.raises(massmap.InputError, match="add a vector column Z"):
        massmap.read_redshifts(path)
    table["Z"] = [Z, Z]
    table.write(path, overwrite=True)
    np.testing.assert_allclose(compute_means(*massmap.read_redshifts(path)), MEANS, atol=1e-5)
