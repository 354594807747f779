"""DES's presets: the layouts of its files, and the selection response of each source bin."""

import h5py
import numpy as np
import pytest
from astropy.table import Table
from catalogues import run_command

from massmap import Catalogue, Fields
from massmap.catalogue.galaxies import GalaxyReader

ROW_COUNT = 4000
SHEARS = {"1p": 0.01, "1m": -0.01, "2p": 0.01j, "2m": -0.01j}
PUBLISHED = np.array([0.0083, 0.0126])  # of those two bins
BIN_EDGES = (0, 1, 2)  # bhat = 1 and 2


@pytest.fixture
def versions(rng):
    """Return the columns by applied shear. Size, weight and bin depend on the sheared shape."""
    ra, dec, size, colour = rng.uniform([30, -30, 0.4, 0], [30.3, -29.7, 1, 3], (ROW_COUNT, 4)).T
    e = rng.normal(0, 0.2, ROW_COUNT) + 1j * rng.normal(0, 0.2, ROW_COUNT)
    result = {}
    for suffix, shear in ({"": 0} | SHEARS).items():
        sheared = e + 0.7 * shear
        result[suffix] = {
            "e_1": sheared.real,
            "e_2": sheared.imag,
            "weight": 1 + abs(sheared) ** 2,
            "size_ratio": size + 0.2 * abs(sheared),
            "bhat": (colour + abs(sheared)).astype(int),
        }
    result[""] |= {"ra": ra, "dec": dec, "R11": 0 * ra + 0.75, "R22": 0 * ra + 0.65}
    return result


def write_y3_files(directory, versions):
    """Write the metacal and sompz files, and an index file that links to both."""
    with (
        h5py.File(directory / "metacal.h5", "w") as metacal,
        h5py.File(directory / "sompz.h5", "w") as sompz,
        h5py.File(directory / "index.h5", "w") as index,
    ):
        for suffix, columns in versions.items():
            group = f"sheared_{suffix}" if suffix else "unsheared"
            metacal.update({f"catalog/{group}/{k}": v for k, v in columns.items() if k != "bhat"})
            sompz[f"catalog/sompz/{group}/bhat"] = columns["bhat"]
            name, is_selected = f"index/select_{suffix}".rstrip("_"), columns["size_ratio"] > 0.5
            index[name] = np.flatnonzero(is_selected)
            for label in range(4):
                index[f"{name}_bin{label + 1}"] = np.flatnonzero(
                    is_selected & (columns["bhat"] == label)
                )
        index["catalog/metacal"] = h5py.ExternalLink("metacal.h5", "catalog")
        index["catalog/sompz"] = h5py.ExternalLink("sompz.h5", "catalog/sompz")


def compute_expected_response(versions, label, is_weighted=True):
    means = {}
    for suffix in SHEARS:
        columns = versions[suffix]
        is_selected = (columns["size_ratio"] > 0.5) & (columns["bhat"] == label)
        weights = is_selected * columns["weight"] ** is_weighted
        means[suffix] = np.average(versions[""][f"e_{suffix[0]}"], weights=weights)
    return 0.7 + (means["1p"] - means["1m"] + means["2p"] - means["2m"]) / 0.04


def get_responses(catalogue):
    return [GalaxyReader(source).calibration.divisor for source in catalogue.source_bins()]


@pytest.mark.parametrize("has_sheared", [True, False])
@pytest.mark.parametrize("layout", ["index rows", "index bhat", "metacal rows", "metacal join"])
def test_each_y3_bin_gets_its_selection_response(versions, tmp_path, layout, has_sheared):
    write_y3_files(tmp_path, versions if has_sheared else {"": versions[""]})
    rows = tuple(f"index/select_bin{number}" for number in (2, 3))
    options = {
        "index rows": {"rows": rows},
        "index bhat": {"columns": {"z": "catalog/sompz/unsheared/bhat"}, "z_edges": BIN_EDGES},
        "metacal rows": {"rows": tuple(f"{tmp_path}/index.h5:{name}" for name in rows)},
        "metacal join": {
            "join": tmp_path / "sompz.h5",
            "columns": {"z": "bhat"},
            "z_edges": BIN_EDGES,
        },
    }[layout]
    expected = [compute_expected_response(versions, label) for label in (1, 2)]
    catalogue = Catalogue(tmp_path / f"{layout.split()[0]}.h5", "des_y3", **options)
    np.testing.assert_allclose(
        get_responses(catalogue), expected if has_sheared else 0.7 + PUBLISHED
    )


def test_the_metacal_file_alone_is_cut_with_a_note(versions, tmp_path):
    write_y3_files(tmp_path, {"": versions[""]})
    notes = "\n".join(Fields(Catalogue(tmp_path / "metacal.h5", "des_y3")).notes)
    assert f"{(versions['']['size_ratio'] > 0.5).sum():,} galaxies" in notes
    assert "0.0100 (the published mean of bins 1, 2, 3, 4)" in notes
    assert "--rows DESY3_indexcat.h5:index/select" in notes


def test_y1_takes_its_selection_response_from_suffixed_columns(versions, tmp_path):
    shapes, bins = Table(versions[""]), Table()
    shapes.rename_columns(["e_1", "e_2"], ["e1", "e2"])
    for suffix, columns in versions.items():
        shapes[f"flags_select_{suffix}".rstrip("_")] = 1 * (columns["size_ratio"] <= 0.5)
        bins[f"zbin_mcal_{suffix}".rstrip("_")] = columns["bhat"]
    shapes.write(path := tmp_path / "y1.fits")
    bins.write(join := tmp_path / "bins.fits")
    catalogue = Catalogue(path, "des_y1", join=join, columns={"z": "zbin_mcal"}, z_edges=BIN_EDGES)
    expected = [compute_expected_response(versions, label, False) for label in (1, 2)]
    np.testing.assert_allclose(get_responses(catalogue), expected)


def test_numeric_responses_are_the_total_of_each_bin(versions, tmp_path):
    write_y3_files(tmp_path, versions)
    path, rows = tmp_path / "index.h5", ("index/select_bin1", "index/select_bin2")
    assert get_responses(Catalogue(path, "des_y3", rows=rows, response=(0.8, 0.6))) == [0.8, 0.6]
    options = "--rows", rows[0], "--rows", rows[1], "--response", "0.8,0.7,0.6"
    assert "response is (0.8, 0.7, 0.6)" in run_command(
        "map", path, "-o", tmp_path / "map.fits", *options
    )
