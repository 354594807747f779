"""Tables of nodes, and the maps that they list."""

from unittest import mock

import numpy as np
import pytest
from astropy.io import fits

from massmap import InputError
from massmap.io.arrays import ArrayFile
from massmap.io.node_tables import list_maps, read_nodes
from massmap.study.config.study_file import load_settings
from massmap.study.plan import Plan


def test_node_tables_are_read_as_spreadsheets_save_them(tmp_path):
    for text in ("a;b\n1;2\n3;4", "a,b,\n1,2,\n,,\n3,4,\n", "a b\n1 2\n# 5 6\n3 4"):
        (path := tmp_path / "nodes.csv").write_text(text)
        assert read_nodes(path, ["a", "b"]).tolist() == [[1, 2], [3, 4]]
    path.write_text("a,b\n#DIV/0!,2\n3,4")
    with pytest.raises(InputError, match="starts with #DIV/0!"):
        read_nodes(path, ["a", "b"])


@pytest.mark.parametrize(
    "text",
    [
        "# a and b of my runs\n# a b\n1 2\n3 4",
        "My 2 runs\na,b\n1,2\n3,4",
        ",Varied,,\nrun number,a,b,note\n1,1,2,\n2,3,4,a first try",
        ",a,b\n0,1,2\n1,3,4",
        "run name\ta\tb\nrun 1\t1\t2\nrun 2\t3\t4",
        "run,a,b\n#1,1,2\nrun2,3,4",
        "run a b\n#x 1 2\n#y 3 4",
        "run,a,b\nrun1,1,2\n# run2,5,6\nrun3,3,4",
        "a,b\n1,2\n#5,6\n3,4",
        'a,b,note\n1,2,"two\nlines"\n3,4,',
        "a;b\n1,0;2,0\n3,0;4,0",
        "| a | b |\n|---|---|\n| 1 | 2 |\n| 3 | 4 |",
    ],
)
def test_node_tables_keep_every_row_and_no_comment(tmp_path, text):
    (path := tmp_path / "nodes.txt").write_text(text)
    assert read_nodes(path, ["a", "b"]).tolist() == [[1, 2], [3, 4]]


def test_ambiguous_node_tables_are_not_guessed(tmp_path):
    (path := tmp_path / "nodes.csv").write_text("run,a\nrun1,1\n#run2,2")
    with pytest.raises(InputError, match="could be a comment"):
        read_nodes(path, ["a"])
    path.write_text('run,a\nrun1,900\nrun2,"1,300"')
    with pytest.raises(InputError, match="decimals or thousands"):
        read_nodes(path, ["a"])


def test_the_real_gower_street_table_is_read(data):
    path = data / "gower/runs.csv"
    expected = np.loadtxt(path, delimiter=",", skiprows=2, usecols=(3, 4, 5))
    np.testing.assert_array_equal(read_nodes(path, ["Omega_m", "sigma_8", "w"]), expected)


def test_observed_pixels_are_put_back_with_each_maps_labels(rng, tmp_path):
    mask = rng.random((60, 33)) < 0.7
    maps = rng.normal(size=(6, 80, *mask.shape)).astype(np.float16)
    labels = rng.normal(size=(6, 80, 3))
    labels[..., 0] = np.arange(6)[:, None]
    for name, array in {"file": maps[..., mask], "table": labels, "mask": mask}.items():
        np.save(tmp_path / name, array)
    stack = {name: tmp_path / f"{name}.npy" for name in ("file", "table")}
    stack |= {"parameters": ["mass"], "labels": ["mass", "heat", "dz"], "fiducial": [2]}
    settings = {"statistics": ["gaussian_peaks"], "maps": stack, "survey": {"pixel_arcmin": 2}}
    with pytest.raises(InputError, match=r"maps\.mask"):
        Plan.from_settings(load_settings(settings), tmp_path)
    stack["mask"] = tmp_path / "mask.npy"
    plan = Plan.from_settings(load_settings(settings), tmp_path)
    expected = maps[4, 7].astype(float)
    expected = (expected - expected[mask].mean()) * mask
    np.testing.assert_allclose(plan.model({"mass": 4}, 7).kappa[0], expected, atol=1e-6)
    assert plan.model.suite.maps[4.0,][7][0].labels["dz"] == labels[4, 7, 2]
    observed = plan.model.survey.footprints(0)[0].mask
    assert not observed[~mask].any()
    assert observed[mask].mean() > 0.9


def test_listing_a_folder_of_maps_opens_only_its_first(rng, tmp_path):
    (folder := tmp_path / "z:1").mkdir()
    for k in range(12):
        header = fits.Header({"ANGLE": 2 if k == 11 else 1})
        fits.writeto(folder / f"map{k}.fits", rng.normal(size=(8, 8)), header)
    (table := tmp_path / "nodes.csv").write_text("a,file\n1,z:1/*.fits")
    stack = load_settings({"maps": {"table": table, "parameters": ["a"]}}).maps
    with mock.patch.object(ArrayFile, "open", autospec=True, side_effect=ArrayFile.open) as opens:
        skies = list_maps(stack).stacks[1.0,]
    assert opens.call_count == 1
    tenth = fits.getdata(folder / "map10.fits")
    np.testing.assert_allclose(skies[10][0].read(), tenth - tenth.mean(), atol=1e-6)
    with pytest.raises(InputError, match="one scale"):
        skies[11][0].read()


def test_an_observations_files_all_start_from_the_study_file(tmp_path):
    for entries, expected in (
        ('path = ["a.h5", "b.h5"]', ["a.h5", "b.h5"]),
        ('path = "a.h5"\nrows = "index.h5:select"', ["a.h5", "index.h5"]),
    ):
        (file := tmp_path / "study.toml").write_text(f"[observation]\n{entries}")
        catalogue = load_settings(file).observation
        assert [*catalogue.files, *catalogue.other_files] == [tmp_path / name for name in expected]
