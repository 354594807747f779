"""Header detection, irregular rows and Unicode in text input."""

import numpy as np
import pytest

from massmap import InputError
from massmap.catalogue.selection import Cut
from massmap.io.small_tables import read_columns
from massmap.io.tables import open_tables
from massmap.io.tables.table import ColumnRequest
from massmap.study.config.study_file import load_settings


def read_last_table(tmp_path, text, names=()):
    (path := tmp_path / "table.txt").write_text(text, "utf-8")
    table = open_tables(path, names)[-1]
    indices = [k for k, name in enumerate(table.columns) if name]
    rows = np.transpose(table.read([ColumnRequest(k) for k in indices]))
    return [table.columns[k] for k in indices], rows


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# # binstart, density\n0.1 2.0\n0.2 3.0", ["binstart", "density"]),
        ("# lower edge,density\n0.1 2.0\n0.2 3.0", ["lower edge", "density"]),
        ("z_low,1\n0.1,2.0\n0.2,3.0", ["z_low", "1"]),
        ("0,1\n0.1,2.0\n0.2,3.0", ["col1", "col2"]),
        (",0,1\n0,0.1,2.0\n1,0.2,3.0", ["col2", "col3"]),
    ],
)
def test_a_header_is_neither_skipped_nor_read_as_a_row(tmp_path, text, expected):
    columns, rows = read_last_table(tmp_path, text)
    assert columns == expected
    assert rows.tolist() == [[0.1, 2], [0.2, 3]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0,1\n0.5,0.6\n1,0.4", [[0, 1], [0.5, 0.6], [1, 0.4]]),
        ("0 1\n1 5\n2 7", [[0, 1], [1, 5], [2, 7]]),
        ("0.1 nan\n0.2 3\n0.3 4", [[0.1, np.nan], [0.2, 3], [0.3, 4]]),
    ],
)
def test_the_first_row_of_a_table_without_a_header_is_kept(tmp_path, text, expected):
    np.testing.assert_array_equal(read_last_table(tmp_path, text)[1], expected)


@pytest.mark.parametrize(
    "text",
    [
        "a,b,note\n1,2\n3,4,first try\n5,6",
        "a,b\n1,2,\n3,4,\n5,6,",
        "a,b\n1,2\n3,4,,\n5,6",
        'note,  a,  b,  more\nx,  1,  2,  "y, z"\nx,  3,  4,  y\nx,  5,  6,  y',
        'note,a,b\n5" telescope,1,2\nx,3,4\ny,5,6',
    ],
)
def test_irregular_rows_are_read(tmp_path, text):
    (path := tmp_path / "nodes.csv").write_text(text)
    columns = read_columns(path, ["a", "b"])
    assert [columns["a"].tolist(), columns["b"].tolist()] == [[1, 3, 5], [2, 4, 6]]


def test_a_text_cut_matches_equivalent_unicode():
    values = np.array(["caf\u00e9", "cafe\u0301", "\uff43af\u00e9", "cafe"])
    assert Cut.parse("field == cafe\u0301").evaluate_column(values).tolist() == [True] * 3 + [False]


def test_an_empty_study_file_does_not_run_the_default_preset(tmp_path):
    (path := tmp_path / "study.toml").touch()
    with pytest.raises(InputError, match="holds no settings"):
        load_settings(path)
