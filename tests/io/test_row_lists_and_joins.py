"""Row lists and joined tables must select, and describe, the catalogue's own rows."""

import h5py
import numpy as np
import pytest
from astropy.table import Table

from massmap import Catalogue, InputError
from massmap.catalogue.galaxies import GalaxyReader
from massmap.io.tables import table as table_module

ROW_COUNT = 600
MASK = np.arange(ROW_COUNT) % 3 > 0


@pytest.fixture
def table(rng, monkeypatch):
    monkeypatch.setattr(table_module, "BLOCK_ROWS", 250)
    ra, dec, weight = rng.uniform([150, 2, 1], [150.3, 2.3, 2], (ROW_COUNT, 3)).T
    e1, e2 = rng.normal(0, 0.27, (2, ROW_COUNT))
    return Table({"ra": ra, "dec": dec, "e1": e1, "e2": e2, "weight": weight})


def write_hdf5(path, table, **datasets):
    with h5py.File(path, "w") as file:
        file.update({f"shapes/{name}": table[name] for name in table.colnames} | datasets)
    return path


def read_weights(path, **options):
    return np.concatenate([block.weight for block in GalaxyReader(Catalogue(path, **options))])


@pytest.mark.parametrize(
    "values",
    [
        *(MASK.astype(dtype) for dtype in (bool, "u1", ">i4", "f4")),
        255 * MASK.astype("u1"),
        *(np.flatnonzero(MASK)[::-1].astype(dtype) for dtype in ("u2", ">i8", "f8")),
    ],
)
def test_masks_and_indices_of_any_dtype_select_the_same_rows(table, tmp_path, values):
    path = write_hdf5(tmp_path / "a.h5", table, keep=values)
    np.testing.assert_array_equal(read_weights(path, rows="keep"), table["weight"][MASK])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (MASK[:300], "has 300 entries"),
        (np.r_[MASK, False].astype("u1"), "has 601 entries"),
        (np.arange(1, ROW_COUNT + 1), "reaches index 600"),
        (np.arange(-1, 50), "from -1 to 49"),
        (np.arange(ROW_COUNT) % 4, "596 repeats"),
        (np.linspace(0, 2, ROW_COUNT), "integer indices"),
    ],
)
def test_invalid_row_lists_are_refused(table, tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        read_weights(write_hdf5(tmp_path / "a.h5", table, keep=values), rows="keep")


def test_each_file_needs_its_own_row_list(table, tmp_path):
    first = write_hdf5(tmp_path / "a.h5", table[:200], keep=MASK[:200])
    second = write_hdf5(tmp_path / "b.h5", table[200:], keep=np.flatnonzero(MASK[200:]))
    np.testing.assert_array_equal(read_weights((first, second), rows="keep"), table["weight"][MASK])
    with pytest.raises(InputError, match="rows of one file"):
        read_weights(tmp_path / "*.h5", rows=f"{first}:keep")


def read_joined_weights(directory, first, second, **options):
    first.write(directory / "first.fits", overwrite=True)
    second.write(directory / "second.fits", overwrite=True)
    return read_weights(directory / "first.fits", join=directory / "second.fits", **options)


@pytest.mark.parametrize("key", ["SeqNr", "NUMBER", "name", "mag", "tile", "ra", "position"])
def test_any_shared_column_detects_a_permuted_table(table, rng, tmp_path, key):
    table["SeqNr"] = table["NUMBER"] = np.arange(ROW_COUNT)
    table["name"] = [f"galaxy {index}" for index in range(ROW_COUNT)]
    table["mag"], table["tile"] = rng.normal(23, 1, ROW_COUNT), np.arange(ROW_COUNT) // 100
    table["flux"] = np.ones((ROW_COUNT, 3))
    second = Table({"keep": MASK, "flux": table["flux"]})
    if key == "position":  # other names, another unit and single precision
        second["ALPHA_J2000"] = (table["ra"] / 15).astype("f4")
        second["DELTA_J2000"] = table["dec"].astype("f4")
    else:
        second[key] = table[key].round(3) if key in ("mag", "ra") else table[key]
    actual = read_joined_weights(tmp_path, table, second, cuts=("keep == 1",))
    np.testing.assert_array_equal(actual, table["weight"][MASK])
    with pytest.raises(InputError, match="in the catalogue's order"):
        read_joined_weights(
            tmp_path, table, second[rng.permutation(ROW_COUNT)], cuts=("keep == 1",)
        )


def test_tables_matched_by_position_may_have_their_own_identifiers(table, rng, tmp_path):
    table["id"], table["ra"] = np.arange(ROW_COUNT), table["ra"] + 200
    second = Table({"id": 3 * table["id"], "ra": table["ra"] - 360, "dec": table["dec"]})
    second["dec"] += rng.normal(0, 1e-4, ROW_COUNT)
    second["ra"][0], second["dec"][1], second["keep"] = np.nan, -99, MASK
    assert len(read_joined_weights(tmp_path, table, second, cuts=("keep == 1",))) == MASK.sum()


def test_conflicting_columns_are_refused_until_one_is_chosen(table, tmp_path):
    table["flags"] = np.arange(ROW_COUNT) % 2
    second = Table({"WEIGHT": 5 * table["weight"], "flags": 1 * ~MASK, "e1": table["e1"].round(3)})
    with pytest.raises(InputError, match="main/weight or joined/weight"):
        read_joined_weights(tmp_path, table, second)
    columns = {"weight": "joined/weight"}
    with pytest.raises(InputError, match="main/flags or joined/flags"):
        read_joined_weights(tmp_path, table, second, columns=columns, cuts=("flags == 0",))
    cuts = "main/flags == 0", "joined/flags == 0"
    actual = read_joined_weights(tmp_path, table, second, columns=columns, cuts=cuts)
    np.testing.assert_array_equal(actual, second["WEIGHT"][MASK & (table["flags"] == 0)])


def test_new_flags_with_the_same_count_are_no_evidence_of_a_permutation(table, tmp_path):
    table["flags"], second = 1 * ~MASK[::-1], Table({"flags": 1 * ~MASK})
    actual = read_joined_weights(tmp_path, table, second, cuts=("joined/flags == 0",))
    np.testing.assert_array_equal(actual, table["weight"][MASK])


def test_a_permuted_group_of_the_same_file_is_refused(table, tmp_path):
    table["coadd_object_id"] = identifiers = np.arange(ROW_COUNT)
    group = {"bins/coadd_object_id": identifiers[::-1], "bins/keep": MASK}
    with pytest.raises(InputError, match="coadd_object_id differs"):
        read_weights(write_hdf5(tmp_path / "a.h5", table, **group), cuts=("bins/keep == 1",))
