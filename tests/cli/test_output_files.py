"""`massmap map` reports stale outputs, and its FITS headers preserve any text."""

import shlex

from astropy.io import fits
from catalogues import build_halo_catalogue, run_command

from massmap.cli.map_paths import OutputPaths
from massmap.io.fits_maps import write_fits


def test_every_output_of_an_earlier_map_run_is_listed(tmp_path):
    runs = [
        OutputPaths(tmp_path / "k[1].fits", profile_count=1),
        OutputPaths(tmp_path / "k[1].fits", "pdf", profile_count=2, bin_count=2),
        OutputPaths(tmp_path / "k[1].fits.gz", bin_count=3, tile_count=2),
    ]
    written = {path for outputs in runs for path in outputs.paths}
    for path in (*written, tmp_path / "k[1]_binary.fits", tmp_path / "k[1].txt"):
        path.touch()
    for outputs in runs:
        assert set(outputs.find_stale_files()) == written - set(outputs.paths)


def test_any_header_text_is_read_back(tmp_path, rng):
    tokens = ["'", "''", " ", "/", "&", "\\", "é", "\n", "=", "a: 1", "x" * 31]
    texts = ["".join(rng.choice(tokens, length)) for length in rng.integers(1, 30, 500)]
    cards = {f"TEXT{index}": (text, "comment" * (index % 2)) for index, text in enumerate(texts)}
    write_fits(tmp_path / "map.fits", [], cards, None)
    header = fits.getheader(tmp_path / "map.fits")
    assert [header[key].encode().decode("unicode_escape") for key in cards] == texts


def test_command_card_splits_into_the_arguments(tmp_path, rng):
    table, _ = build_halo_catalogue(rng, count=2000)
    table.write(path := tmp_path / "Ann's $1 galaxies.fits")
    arguments = ["map", "--cut", "ra != 0", str(path), "-o", str(tmp_path / "k.fits")]
    assert run_command(*arguments) is None
    assert shlex.split(fits.getheader(tmp_path / "k.fits")["COMMAND"]) == ["massmap", *arguments]
