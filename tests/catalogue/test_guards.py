"""The guards on map input: valid data pass, and invalid data raise the expected message."""

import healpy
import numpy as np
import pytest
import truths
from astropy.table import Table, vstack
from catalogues import bin_catalogue
from skies import shear_of

from massmap import Catalogue, Fields, HealpixShear, InputError, ShearMap, SphericalFields
from massmap.catalogue import duplicates
from massmap.io.tables import table as table_module
from massmap.mapping.noise_check import require_consistent_noise
from massmap.mapping.sign_check import FLIPS, SignEvidence


def create_table(rng, shapes, width=20):
    x, y = rng.uniform(0, width, (2, len(shapes)))
    return Table({"x": x, "y": y, "e1": shapes.real, "e2": shapes.imag})


@pytest.mark.parametrize(
    ("duplicate_count", "source_count", "max_stored_rows"),
    [(1, 1, 10_000), (150, 3000, 10_000), (9000, 3000, 1000), (2000, 1, 1000)],
)
def test_exact_duplicates_count_once_across_files(
    rng, tmp_path, monkeypatch, duplicate_count, source_count, max_stored_rows
):
    monkeypatch.setattr(duplicates, "_MAX_STORED_ROWS", max_stored_rows)
    monkeypatch.setattr(table_module, "BLOCK_ROWS", 700)
    table = create_table(rng, truths.draw_noise(rng, np.full(3000, 0.27)))
    table["R"] = rng.uniform(0.5, 1, len(table))
    options = {"response": "R", "subtract_mean": True}
    expected = bin_catalogue(tmp_path, table, **options)
    failed_fits = create_table(rng, np.full(200, 1j))
    failed_fits["R"] = 0.0
    rows = vstack([table, failed_fits, table[rng.integers(source_count, size=duplicate_count)]])
    for index, part in enumerate(np.array_split(rng.permutation(len(rows)), 2)):
        rows[part].write(tmp_path / f"part{index}.fits")
    fields = Fields(Catalogue(tmp_path / "part*.fits", **options), 1.0)
    (actual,) = fields
    assert fields.notes[1].endswith(f"; {duplicate_count:,} dropped as exact duplicates")
    np.testing.assert_array_equal(actual.shear.counts, expected.counts)
    np.testing.assert_allclose(actual.shear.gamma, expected.gamma, atol=1e-6)
    np.testing.assert_allclose(actual.shear.sigma, expected.sigma, rtol=1e-5)


def test_rows_that_share_only_a_position_or_a_shape_are_kept(rng, tmp_path):
    table = create_table(rng, truths.draw_noise(rng, np.full(2000, 0.27)))
    rotated, moved = table.copy(), table.copy()
    rotated["e1"], rotated["e2"] = -table["e1"], -table["e2"]
    moved["x"], moved["y"] = table["y"], table["x"]
    assert bin_catalogue(tmp_path, vstack([table, rotated, moved])).counts.sum() == 6000


@pytest.mark.parametrize("cut_range", [(1, 1), (1.15, 1.15), (1, 1.3)])
@pytest.mark.parametrize("row_count", [1000, 30_000])
def test_wide_truncated_ellipticities_are_not_refused(rng, tmp_path, cut_range, row_count):
    shapes = truths.draw_noise(rng, np.full(row_count, 0.47))
    shapes = shapes[abs(shapes) < rng.uniform(*cut_range, row_count)]
    create_table(rng, shapes).write(tmp_path / "wide.fits")
    fields = Fields(Catalogue(tmp_path / "wide.fits"))
    assert any("taken as ellipticities" in note for note in fields.notes)


@pytest.mark.parametrize(("component", "option"), [("e1", "--flip-e1,"), ("e2", "--flip-e2 ")])
@pytest.mark.parametrize("pixel_arcmin", [1.0, 2.0])
def test_a_wrong_sign_without_noise_names_its_option(
    rng, tmp_path, component, option, pixel_arcmin
):
    table = create_table(rng, np.zeros(30_000), width=80)
    centres = rng.uniform(5, 75, (25, 2)) @ [1, 1j]
    offsets = np.asarray(table["x"] + 1j * table["y"]) - centres[:, None]
    shear = (-0.1 * offsets**2 / (abs(offsets) ** 2 + 0.5) ** 2).sum(axis=0)
    table["e1"], table["e2"] = shear.real, shear.imag
    table[component] *= -1
    with pytest.raises(InputError, match=f"give {option}"):
        bin_catalogue(tmp_path, table, pixel_arcmin)
    assert bin_catalogue(tmp_path, table, pixel_arcmin, frame="west").counts.sum() == len(table)


@pytest.mark.parametrize("observed_fraction", [0.4, 1])
def test_lensing_that_uneven_depth_leaks_into_b_is_not_noise(rng, observed_fraction):
    mask = rng.random((100, 100)) < observed_fraction
    sigma = 0.01 * rng.lognormal(0, 0.6, mask.shape)
    shear = truths.compute_shear(rng.normal(0, 0.05, mask.shape))
    require_consistent_noise(ShearMap(shear, sigma, mask, 1.0), has_noise_map=True)
    too_noisy = 0.1 * shear + truths.draw_noise(rng, 1.4 * sigma)
    with pytest.raises(InputError, match="times what the noise map says"):
        require_consistent_noise(ShearMap(too_noisy, sigma, mask, 1.0), has_noise_map=True)


def test_noise_free_healpix_shear_is_checked_for_signs_and_not_for_noise(rng, tmp_path):
    kappa = 0.01 * rng.lognormal(0, 0.7, healpy.nside2npix(32))
    q, u = shear_of(kappa)
    sigma = 0.001 * rng.lognormal(0, 0.5, len(q)) * (rng.random(len(q)) < 0.7)
    names = ["Q", "U", "SIGMA"]
    healpy.write_map(tmp_path / "right.fits", [q, u, sigma], column_names=names, dtype=np.float32)
    healpy.write_map(tmp_path / "wrong.fits", [q, -u, sigma], column_names=names, dtype=np.float32)
    (actual,) = SphericalFields(HealpixShear(tmp_path / "right.fits", components="one"))
    np.testing.assert_array_equal(actual.mask, sigma > 0)
    with pytest.raises(InputError, match="give --flip-e2"):
        list(SphericalFields(HealpixShear(tmp_path / "wrong.fits", components="one")))


def test_the_skewness_threshold_rises_where_lensing_dominates_the_noise():
    excess, skewness = np.array([[50.0], [10.0]]), np.array([-4.2, 0])
    SignEvidence(excess, skewness, signal_fraction=0.8).require_consistent(FLIPS)
    with pytest.raises(InputError, match="--flip-e1 --flip-e2"):
        SignEvidence(excess, skewness, signal_fraction=0.1).require_consistent(FLIPS)


def test_an_excess_of_e_that_both_signs_share_is_no_sign_error():
    SignEvidence(np.array([[86.0], [92.0]]), np.zeros(2), 0.9).require_consistent(FLIPS)
    with pytest.raises(InputError, match="E and B modes are mixed"):
        SignEvidence(np.array([[10.0], [92.0]]), np.zeros(2), 0.1).require_consistent(FLIPS)
