"""A report replaces only its own files, and users' files survive it."""

import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

import massmap
from massmap.results.files import require_no_foreign_outputs, save_results
from massmap.results.report_files import install_report

USER_FILES = dict.fromkeys(
    [
        *("chains/planck.paramnames", "chains/planck.txt", "chains/planck_1.txt"),
        *("chains/des_observed.txt", "tables/mine.csv", "figures/contours_mine.pdf"),
    ],
    "user",
)


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_report_files(directory):
    paths = [*directory.glob("report.html"), *directory.glob("[cft]*/*")]
    return {str(path.relative_to(directory)): path.read_text() for path in paths}


def install_files(directory, contents, is_blind=False):
    write_files(directory.parent / "draft", contents)
    install_report(directory.parent / "draft", directory, is_blind)


@pytest.fixture
def study_directory(tmp_path):
    directory = shutil.copytree(Path(__file__).parents[1] / "released/format_1", tmp_path / "study")
    write_files(directory, USER_FILES)
    return directory


def test_report_replaces_only_its_own_files(study_directory):
    install_files(study_directory, {"report.html": "old", "tables/outdated.csv": "old"})
    install_files(study_directory, {"report.html": "new"})
    assert read_report_files(study_directory) == USER_FILES | {"report.html": "new"}
    assert not (study_directory / "earlier").exists()


def test_edited_and_colliding_files_are_archived_and_logged(study_directory, caplog):
    caplog.set_level("WARNING")  # a running Dask cluster raises the level of every log handler
    report = {"report.html": "report", "tables/mine.csv": "report"}
    install_files(study_directory, report)
    write_files(study_directory, {"tables/mine.csv": "edited"})
    install_files(study_directory, report)
    archived = sorted(path.read_text() for path in study_directory.glob("earlier/*/tables/*"))
    assert archived == ["edited", "user"]
    assert caplog.text.count("tables/mine.csv") == 2
    assert read_report_files(study_directory) == USER_FILES | report


def test_report_without_manifest_is_archived_with_its_split_chains(study_directory):
    names = "report.html", "tables/gains.csv", "chains/ks_gaussian_peaks_held_out_2.txt"
    write_files(study_directory, previous := dict.fromkeys(names, "old"))
    install_files(study_directory, {"report.html": "new"})
    assert read_report_files(study_directory) == USER_FILES | {"report.html": "new"}
    assert read_report_files(study_directory / "earlier/replaced") == previous


def test_blind_report_compresses_a_report_without_manifest(study_directory):
    write_files(study_directory, {"report.html": "unblinded"})
    install_files(study_directory, {"report.html": "blind"}, is_blind=True)
    (archive,) = study_directory.glob("earlier/replaced/*")
    assert zipfile.Path(archive, "report.html").read_text() == "unblinded"


@pytest.mark.parametrize("write_report", [install_files, write_files])
def test_new_results_archive_the_report_and_no_user_file(study_directory, write_report):
    write_report(study_directory, report := {"report.html": "old", "figures/maps.pdf": "old"})
    save_results(replace(massmap.load_results(study_directory), notes=["new"]), study_directory)
    (archive,) = (study_directory / "earlier").iterdir()
    assert read_report_files(archive) == report
    assert read_report_files(study_directory) == USER_FILES


def test_study_accepts_user_chains_but_not_user_results(tmp_path):
    write_files(tmp_path, USER_FILES)
    require_no_foreign_outputs(tmp_path)
    write_files(tmp_path, {"results.json": "{}"})
    with pytest.raises(massmap.InputError, match="not from a study"):
        require_no_foreign_outputs(tmp_path)
