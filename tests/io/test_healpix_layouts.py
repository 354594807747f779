"""The layouts of HEALPix files, against the maps that healpy and healsparse wrote."""

import h5py
import healpy
import healsparse
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from healpix_maps import build_disc_mask, draw_convergence, write_maps
from skies import shear_of

from massmap import Catalogue, HealpixShear, InputError, SphericalFields
from massmap.cli.map_input import identify_source
from massmap.io.healpix import HealpixFile
from massmap.simulation.observation import read_observed_tiles

NSIDE = 16
FOOTPRINT = build_disc_mask(NSIDE, 20, -30, 70)
PIXELS = np.flatnonzero(FOOTPRINT)
NESTED_PIXELS = healpy.ring2nest(NSIDE, PIXELS)
CARDS = {"PIXTYPE": "HEALPIX", "ORDERING": "RING", "NSIDE": NSIDE}


@pytest.fixture
def bins(rng):
    """(Q, U) of two source bins: noise within FOOTPRINT, and 0 outside it."""
    return rng.normal(0, 0.01, (2, 2, FOOTPRINT.size)).astype(np.float32) * FOOTPRINT


def build_table(columns, name=None, **cards):
    table = fits.BinTableHDU(Table(columns), name=name)
    table.header.update(cards)
    return table


def write_tables(path, *tables):
    fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(path)
    return path


def build_sparse_map(values, dtype=np.float32, **options):
    sparse = healsparse.HealSparseMap.make_empty(2, NSIDE, dtype, **options)
    sparse[NESTED_PIXELS] = values[PIXELS].astype(dtype)
    return sparse


def assert_bins_equal(source, expected, mask=FOOTPRINT):
    for actual, (q, u) in zip(SphericalFields(source), expected, strict=True):
        np.testing.assert_array_equal(actual.mask, mask)
        np.testing.assert_allclose(actual.gamma, (-q + 1j * u) * mask, atol=1e-8)


def test_each_table_is_a_source_bin(bins, tmp_path):
    mask = FOOTPRINT & build_disc_mask(NSIDE, 0, 0, 80)
    tables = [build_table({"Q": q, "U": u}, f"SHE{i}", **CARDS) for i, (q, u) in enumerate(bins)]
    path = write_tables(tmp_path / "s.fits", *tables, build_table({"T": mask}, "MASK", **CARDS))
    assert_bins_equal(HealpixShear(path), bins, mask)
    for name in "2", "she1":
        assert_bins_equal(identify_source([f"{path}:{name}"], {}), bins[1:], mask)
    np.testing.assert_array_equal(HealpixFile.from_location(f"{path}:2/U").read(), bins[1, 1])
    for name in "Q", "7":
        with pytest.raises(InputError, match="is not one map"):
            HealpixFile.from_location(f"{path}:{name}").read()
    with pytest.raises(InputError, match="2 source bins"):
        HealpixShear(path).read()
    with pytest.raises(InputError, match="can serve only one"):
        HealpixShear(path, counts=f"{path}:3").source_bins()


def test_an_observation_selects_tables(rng, tmp_path):
    mask = build_disc_mask(128, 20, -30, 5)
    bins = rng.normal(0, 0.01, (2, 2, mask.size)) * mask
    tables = [build_table({"Q": q, "U": u}, PIXTYPE="HEALPIX") for q, u in bins]
    path = write_tables(tmp_path / "s.fits", *tables)
    for suffix, expected in ("", ["1/U", "2/U"]), (":2", ["2/U"]):
        notes = read_observed_tiles(Catalogue(f"{path}{suffix}"), 40, tmp_path).read_notes()
        assert [note.rpartition("e2=")[2] for note in notes] == expected


@pytest.mark.parametrize("layout", ["ring", "nested", "healsparse"])
def test_txpipe_groups_are_source_bins(bins, tmp_path, layout):
    path = tmp_path / "maps.h5"
    for suffix, shear in zip(("2", "10", "2D"), [*bins, bins.mean(axis=0)], strict=True):
        for name, values in zip(("g1", "g2", "count"), [*shear, 3.0 * FOOTPRINT], strict=True):
            location = f"maps/{name}_{suffix}"
            if layout == "healsparse":
                build_sparse_map(values).write(str(path), format="hdf5", hdf5_group=location)
                continue
            with h5py.File(path, "a") as file:
                group = file.create_group(location)
                group["pixel"] = NESTED_PIXELS if layout == "nested" else PIXELS
                group["value"] = values[PIXELS]
                group.attrs.update(nside=NSIDE, pixelization="healpix", nest=layout == "nested")
    assert_bins_equal(identify_source([path], {"frame": "healpix"}), bins)
    assert_bins_equal(identify_source([f"{path}:2D"], {"frame": "healpix"}), [bins.mean(axis=0)])
    (source,) = identify_source(
        [f"{path}:maps/g1_10"], {"g2": f"{path}:maps/g2_10", "frame": "healpix"}
    )
    assert source.files["counts"].name == "maps/count_10"
    assert_bins_equal(source, bins[1:])


@pytest.mark.parametrize("file_format", ["fits", "hdf5"])
def test_healsparse_maps_are_expanded(bins, tmp_path, file_format):
    q, u = bins[0]
    cases = [
        (q, np.float32, {}),
        (q, np.float64, {"sentinel": -9999.0}),
        (np.arange(q.size), np.int32, {}),
        (FOOTPRINT, bool, {}),
        (FOOTPRINT, bool, {"bit_packed": True}),
    ]
    for index, (values, dtype, options) in enumerate(cases):
        path = tmp_path / f"{index}.hsp"
        build_sparse_map(values, dtype, **options).write(str(path), format=file_format)
        np.testing.assert_array_equal(HealpixFile(path).read(), np.where(FOOTPRINT, values, np.nan))
    records = np.rec.fromarrays([q, u], names="Q,U")
    path = tmp_path / "records.hsp"
    build_sparse_map(records, records.dtype, primary="Q").write(str(path), format=file_format)
    assert_bins_equal(identify_source([path], {}), bins[:1])


@pytest.mark.parametrize(
    ("row_length", "cards"),
    [
        (1, {}),
        (1024, {}),
        (1, {"NSIDE": "16", "ORDERING": "NESTED"}),
        (1, {"NSIDE": 16.0, "INDXSCHM": "EXPLICIT"}),
        (1, CARDS | {"OBJECT": "PARTIAL", "ORDERING": "NESTED"}),
    ],
)
def test_tables_are_read_as_by_healpy(bins, tmp_path, row_length, cards):
    columns = {"Q": bins[0, 0], "U": bins[0, 1]}
    pixels = PIXELS
    if cards.get("ORDERING") == "NESTED":
        columns = {name: healpy.reorder(values, r2n=True) for name, values in columns.items()}
        pixels = NESTED_PIXELS
    if cards.keys() & {"INDXSCHM", "OBJECT"}:
        columns = {"HPX": pixels} | {name: values[pixels] for name, values in columns.items()}
    columns = {name: values.reshape(-1, row_length).squeeze() for name, values in columns.items()}
    path = write_tables(tmp_path / "s.fits", build_table(columns, **cards))
    q, u = healpy.ma(healpy.read_map(path, None)).filled(0)
    (source,) = identify_source([path], {})
    np.testing.assert_allclose(source.read().gamma, -q + 1j * u, atol=1e-8)


@pytest.mark.parametrize("bad_value", [-999.9, 0.5, healpy.UNSEEN])
def test_bad_data_is_masked(bins, tmp_path, bad_value):
    values = np.where(FOOTPRINT, bins[0, 0], np.float32(bad_value))
    path = write_tables(tmp_path / "s.fits", build_table({"T": values}, BAD_DATA=bad_value))
    np.testing.assert_array_equal(np.isfinite(HealpixFile(path).read()), FOOTPRINT)


@pytest.mark.parametrize("names", [("ra", "dec"), ("first", "second")])
def test_a_catalogue_is_not_detected_as_maps(bins, tmp_path, names):
    columns = dict(zip((*names, "e1", "e2"), bins.reshape(4, -1), strict=True))
    path = write_tables(tmp_path / "alone.fits", build_table(columns))
    assert isinstance(identify_source([path], {}), Catalogue)
    mask = build_table({"MASK": FOOTPRINT}, **CARDS)
    path = write_tables(tmp_path / "masked.fits", build_table(columns), mask)
    roles = {} if "ra" in names else {"ra": "first", "dec": "second"}
    assert isinstance(identify_source([path], {"columns": roles}), Catalogue)


@pytest.mark.parametrize("scale", [1e-3, 1, 40])
@pytest.mark.parametrize("is_inverse_variance", [False, True])
def test_a_mask_of_weights_sets_the_footprint_and_noise(
    rng, bins, tmp_path, scale, is_inverse_variance
):
    weights = rng.uniform(0.05, 1, FOOTPRINT.size)
    sigma = 0.01 / np.sqrt(weights if is_inverse_variance else np.ones_like(weights))
    g1, g2 = rng.normal(0, sigma, (2, sigma.size))
    path = write_maps(
        tmp_path / "s.fits", {"g1": g1, "g2": g2, "mask": scale * weights * FOOTPRINT}
    )
    actual = HealpixShear(path).read()
    np.testing.assert_array_equal(actual.mask, FOOTPRINT)
    # 2,000 values measure the level to 1.6%.
    np.testing.assert_allclose(actual.sigma[FOOTPRINT], sigma[FOOTPRINT], rtol=0.06)


@pytest.mark.parametrize("u_sign", [1, -1])
@pytest.mark.parametrize("order", ["kqu", "quk", "0qu", "nqu"])
def test_convergence_is_found_among_default_names(rng, tmp_path, order, u_sign):
    kappa = draw_convergence(rng, NSIDE)
    q, u = shear_of(kappa) + rng.normal(0, kappa.std() / 2, (2, kappa.size))
    maps = {"k": kappa, "q": q, "u": u_sign * u, "0": 0 * kappa, "n": draw_convergence(rng, NSIDE)}
    columns = [maps[key] * FOOTPRINT for key in order]
    healpy.write_map(tmp_path / "s.fits", columns, dtype=np.float32)
    source = HealpixShear(tmp_path / "s.fits", frame="healpix", flip_e2=u_sign < 0)
    np.testing.assert_allclose(source.read().gamma, (-q + 1j * u) * FOOTPRINT, atol=1e-8)


def test_pure_noise_needs_no_frame(bins, tmp_path):
    healpy.write_map(tmp_path / "s.fits", bins[0], dtype=np.float32)
    source = HealpixShear(tmp_path / "s.fits")
    assert "frame was assumed" in SphericalFields(source).notes[-1]
    assert_bins_equal(source, bins[:1])
