"""The same galaxies in many file formats and dialects."""

import gzip
import io
import lzma
import subprocess
import sys

import h5py
import numpy as np
import pyarrow
import pytest
from astropy.io import fits
from astropy.table import Table
from catalogues import bin_catalogue, build_halo_catalogue
from pyarrow import parquet

from massmap import Catalogue, Fields, InputError
from massmap.io.tables import table as table_module


@pytest.fixture(scope="module", params=["mock", "cosmos"])
def reference(request):
    if request.param == "mock":
        return build_halo_catalogue(np.random.default_rng(0), count=600, noise=0.3)[0]
    return Table(
        Table.read(request.getfixturevalue("data") / "cosmos/catalogue.fits")[::700],
        dtype=[float] * 5,
    )


@pytest.fixture(scope="module")
def expected(reference, tmp_path_factory):
    return bin_catalogue(tmp_path_factory.mktemp("reference"), reference)


def format_lines(table, separator=","):
    rows = [table.colnames, *([repr(float(v)) for v in row] for row in table)]
    return [separator.join(row) for row in rows]


def join_lines(rows, end="\n"):
    return end.join(rows) + end


def insert_lines(rows, *extra):
    return join_lines([*rows[:5], *extra, *rows[5:]])


TEXT_FORMATS = {
    "commas": lambda t: join_lines(format_lines(t)),
    "padded": lambda t: join_lines(format_lines(t, " , ")),
    "tabs": lambda t: join_lines(format_lines(t, "\t")),
    "bars": lambda t: join_lines(format_lines(t, "|")),
    "spaces": lambda t: "# " + join_lines(format_lines(t, "   "), " \n  "),
    "semicolons and decimal commas": lambda t: join_lines(format_lines(t, ";")).replace(".", ","),
    "spaces and decimal commas": lambda t: join_lines(format_lines(t, " ")).replace(".", ","),
    "capitals": lambda t: join_lines(format_lines(t)).upper(),
    "windows": lambda t: "\ufeff" + join_lines(format_lines(t), "\r\n"),
    "old mac": lambda t: join_lines(format_lines(t), "\r"),
    "quoted": lambda t: '"' + '"\n"'.join(format_lines(t, '","')) + '"',
    "title": lambda t: "Shapes, as of 3 May, v2, all, final\n\n" + join_lines(format_lines(t)),
    "blanks and comments": lambda t: insert_lines(format_lines(t), "", "# 1,2,3,4,5", "  "),
    "repeated header": lambda t: insert_lines(format_lines(t), format_lines(t)[0]),
    "empty cells": lambda t: insert_lines(
        format_lines(t), ",,,,", "150,2,,0.1,1", "150,2,NA,0.1,1"
    ),
    "placeholders": lambda t: insert_lines(format_lines(t), "150,2,-99,-99,1"),
    "units row": lambda t: join_lines([format_lines(t)[0], "deg,deg,-,-,-", *format_lines(t)[1:]]),
    "units in names": lambda t: join_lines(
        ["RA (deg),Dec [deg],e1,e2,weight", *format_lines(t)[1:]]
    ),
    "numbered notes": lambda t: "# 1 First note\n# 2 Second note\n" + join_lines(format_lines(t)),
    "total": lambda t: join_lines([f"a,{row}" for row in format_lines(t)] + ["Total,1,2,3,4,5"]),
    "numbered header": lambda t: join_lines(
        [f"# {k} {name} The {name} of it" for k, name in enumerate(t.colnames, 1)]
        + format_lines(t, " ")[1:]
    ),
    "text column": lambda t: join_lines([f'"a, b",{row}' for row in format_lines(t)]),
}


def write_hdf5_group(table, path):
    with h5py.File(path, "w") as file:
        for name in table.colnames:
            file[f"shear/{name}"] = table[name].astype(">f8")
        file["shear/loop"] = h5py.SoftLink("/shear")


def write_xz(table, path):
    table.write(plain := io.BytesIO(), format="fits")
    path.write_bytes(lzma.compress(plain.getvalue()))


BINARY_WRITERS = {
    "a.fits.xz": write_xz,
    "a.fits.gz": lambda t, path: t.write(path),
    "table.h5": lambda t, path: Table(t.as_array()).write(path, path="data/shapes"),
    "group.hdf5": write_hdf5_group,
    "a.parquet": lambda t, path: parquet.write_table(
        pyarrow.table({n: np.array(t[n], float) for n in t.colnames}), path
    ),
    "a.csv.gz": lambda t, path: path.write_bytes(
        gzip.compress(join_lines(format_lines(t)).encode())
    ),
    "ldac.cat": lambda t, path: fits.HDUList(
        [fits.PrimaryHDU(), fits.BinTableHDU(Table({"card": [1]})), fits.BinTableHDU(t)]
    ).writeto(path),
}


@pytest.mark.parametrize("file_format", [*TEXT_FORMATS, *BINARY_WRITERS])
def test_every_format_gives_the_reference_map(
    reference, expected, tmp_path, monkeypatch, file_format
):
    monkeypatch.setattr(table_module, "BLOCK_ROWS", 170)  # as for a file larger than memory
    if file_format in TEXT_FORMATS:
        (path := tmp_path / "a.txt").write_bytes(TEXT_FORMATS[file_format](reference).encode())
    else:
        BINARY_WRITERS[file_format](reference, path := tmp_path / file_format)
    shear = bin_catalogue(tmp_path, path)
    np.testing.assert_allclose(
        [shear.gamma, shear.sigma], [expected.gamma, expected.sigma], atol=1e-6
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            lambda t: insert_lines(format_lines(t, " "), "150 2 0.1 1").encode(),
            "0.1 1' of .* does not have 5 cells",
        ),
        (lambda t: insert_lines(format_lines(t), "150,2,oops,0.1,1").encode(), "oops"),
        (
            lambda t: insert_lines(
                [r.replace(".", ",") for r in format_lines(t, ";")], "150;2;0;0;1.000"
            ).encode(),
            "mixes",
        ),
        (lambda t: join_lines(format_lines(t)[1:]).encode(), "no line above the rows has a name"),
        (lambda t: join_lines(format_lines(t)).encode("utf-16"), "UTF-8"),
        (lambda t: b"", "no row of four numbers"),
        (lambda t: b"PAR1 and no more", "cannot be read"),
    ],
)
def test_an_unreadable_file_reports_its_cause(reference, tmp_path, content, cause):
    (tmp_path / "a.txt").write_bytes(content(reference))
    with pytest.raises(InputError, match=cause):
        bin_catalogue(tmp_path, tmp_path / "a.txt")


def test_a_truncated_fits_file_is_refused(reference, tmp_path):
    reference.write(path := tmp_path / "a.fits")
    path.write_bytes(path.read_bytes()[:12_000])
    with pytest.raises(InputError, match="cannot be read"):
        bin_catalogue(tmp_path, path)


def test_several_catalogues_in_a_file_need_a_choice(reference, expected, tmp_path):
    tables = [fits.BinTableHDU(reference[:100]), fits.BinTableHDU(reference)]
    fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(path := tmp_path / "two.fits")
    with pytest.raises(InputError, match=r"several catalogues \(1, 2\)"):
        bin_catalogue(tmp_path, path)
    np.testing.assert_array_equal(bin_catalogue(tmp_path, path, table="2").gamma, expected.gamma)


def test_incomplete_rows_at_the_top_are_counted(reference, tmp_path):
    header, *rows = format_lines(reference["ra", "dec", "e1", "e2"])
    (tmp_path / "a.csv").write_text(join_lines([header, "150,2,nan,0.1", "150,2,,", *rows]))
    assert "2 dropped" in Fields(Catalogue(tmp_path / "a.csv")).notes[1]


def write_hdf5_attributes(table, path):
    with h5py.File(path, "w") as file:
        for column in table.itercols():
            file[column.name] = column
            file[column.name].attrs["units"] = str(column.unit or "")


def write_parquet_fields(table, path):
    fields = [
        pyarrow.field(c.name, pyarrow.float64(), metadata={"unit": str(c.unit or "")})
        for c in table.itercols()
    ]
    columns = [np.array(c, float) for c in table.itercols()]
    parquet.write_table(pyarrow.table(columns, schema=pyarrow.schema(fields)), path)


WRITERS_WITH_UNITS = {
    "a.ecsv": lambda t, path: t.write(path),
    "commas.ecsv": lambda t, path: t.write(path, delimiter=","),
    "a.tbl": lambda t, path: t.write(path, format="ipac"),
    "a.vot": lambda t, path: t.write(path, format="votable"),
    "a.h5": lambda t, path: t.write(path, path="shapes", serialize_meta=True),
    "attributes.h5": write_hdf5_attributes,
    "fields.parquet": write_parquet_fields,
    "a.csv": lambda t, path: path.write_text(
        join_lines([format_lines(t)[0], "rad,rad,,,", *format_lines(t)[1:]])
    ),
    "a.cat": lambda t, path: path.write_text(
        "# 1 X_WORLD RA [rad]\n# 2 Y_WORLD Dec [rad]\n# 3 e1\n# 4 e2\n# 5 weight\n"
        + join_lines(format_lines(t, " ")[1:])
    ),
}


@pytest.mark.parametrize("reference", ["mock"], indirect=True)
@pytest.mark.parametrize("name", WRITERS_WITH_UNITS)
def test_stated_units_are_applied(reference, expected, tmp_path, name):
    table = reference.copy()
    for role in ("ra", "dec"):
        table[role] = np.radians(table[role])
        table[role].unit = "rad"
    WRITERS_WITH_UNITS[name](table, tmp_path / name)
    np.testing.assert_allclose(
        bin_catalogue(tmp_path, tmp_path / name).gamma, expected.gamma, atol=1e-6
    )


@pytest.mark.parametrize("name", ["a.fits", "a.csv", "a.ecsv", "a.h5", "a.parquet"])
def test_text_and_boolean_columns_can_be_cut(rng, tmp_path, name):
    table = build_halo_catalogue(rng, count=900)[0]
    expected = bin_catalogue(tmp_path, table[::3])
    table["step"] = ["noshear", "1p", "1 m"] * 300
    table["good"] = table["step"] == "noshear"
    if name == "a.parquet":
        columns = pyarrow.table({n: table[n].tolist() for n in table.colnames})
        parquet.write_table(columns, tmp_path / name)
    else:
        table.write(tmp_path / name, **{"path": "shapes"} if name == "a.h5" else {})
    for cuts in (
        ["step == noshear"],
        ["step=='noshear'"],
        ["step != 1p", 'step != "1 m"'],
        ["good == True"],
    ):
        shear = bin_catalogue(tmp_path, tmp_path / name, cuts=cuts)
        np.testing.assert_allclose(shear.gamma, expected.gamma, atol=1e-6)


def test_one_huge_line_is_refused_before_it_is_read(tmp_path):
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"1," * 500_000) * 2000)  # 2 GB
    with pytest.raises(InputError, match="has a line of over"):
        bin_catalogue(tmp_path, path)


def test_hdf5_is_read_without_a_lock_and_while_the_caller_holds_it(rng, tmp_path):
    table = build_halo_catalogue(rng, count=600)[0]
    expected = bin_catalogue(tmp_path, table).gamma
    write_hdf5_group(table, path := tmp_path / "a.h5")
    with h5py.File(path) as open_file:
        np.testing.assert_allclose(bin_catalogue(tmp_path, path).gamma, expected)
        assert len(open_file["shear/ra"]) == 600
    # While another process has the only lock, asking for one fails, as it does on Lustre.
    script = "import h5py, sys; f = h5py.File(sys.argv[1], 'r+'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, path], **pipes) as process:
        process.stdout.readline()
        np.testing.assert_allclose(bin_catalogue(tmp_path, path).gamma, expected)
        process.communicate(b"\n")
