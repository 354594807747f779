"""The tiles of a wide field."""

import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.table import Table, vstack
from catalogues import build_halo_catalogue, find_sky_peaks, read_images, run_command

from massmap import Catalogue, Fields


def draw_uniform_catalogue(rng, galaxy_count, ra, dec):
    sin_dec = rng.uniform(*np.sin(np.radians(dec)), galaxy_count)
    e1, e2 = rng.normal(0, 0.02, (2, galaxy_count))
    columns = (
        rng.uniform(*ra, galaxy_count) % 360,
        np.degrees(np.arcsin(sin_dec)),
        e1,
        e2,
        np.ones(galaxy_count),
    )
    return Table(columns, names=["ra", "dec", "e1", "e2", "weight"])


@pytest.mark.parametrize(("ra", "dec"), [((-15, 15), (-50, -38)), ((0, 360), (78, 90))])
def test_each_galaxy_of_a_wide_field_is_in_one_tile_core(rng, tmp_path, ra, dec):
    draw_uniform_catalogue(rng, 200_000, ra, dec).write(tmp_path / "wide.fits")
    fields = list(Fields(Catalogue(tmp_path / "wide.fits"), 4.0))
    counts = [(0.02 / f.shear.sigma.clip(1e-9)) ** 2 for f in fields]
    core_count = sum(
        n[f.shear.footprint.counted].sum() for n, f in zip(counts, fields, strict=True)
    )
    total_count = sum(n[f.shear.mask].sum() for n, f in zip(counts, fields, strict=True))
    assert len(fields) > 3
    assert core_count == pytest.approx(200_000, rel=0.01)
    assert total_count > 1.2 * core_count
    assert max(max(f.shear.mask.shape) for f in fields) * 4 / 60 < 12.5


def test_a_halo_far_from_a_tiles_centre_keeps_its_position_and_has_no_b_mode(rng, tmp_path, capsys):
    lensed, halo = build_halo_catalogue(rng, 2.0, 71.0)
    vstack([lensed, draw_uniform_catalogue(rng, 90_000, (0, 70), (70, 73))]).write(
        tmp_path / "wide.fits"
    )
    assert (
        run_command("map", tmp_path / "wide.fits", "-o", tmp_path / "map.fits", "--pixel", 2)
        is None
    )
    tiles = [read_images(path) for path in sorted(tmp_path.glob("map_*.fits"))]
    assert len(tiles) == len(list(tmp_path.glob("map_*.png"))) == 3
    images = tiles[0]
    assert abs(images["WCS"].wcs.crval[0] - 2) > 7  # so shears rotate by over 13 degrees
    assert find_sky_peaks(images, "KAPPA_E")[0].separation(halo).arcmin < 1.5
    y, x = np.unravel_index(images["KAPPA_E"].argmax(), images["SNR"].shape)
    assert images["CORE"][y, x]
    assert abs(images["KAPPA_B"][y, x]) < 0.03 * images["KAPPA_E"][y, x]
    printed = capsys.readouterr().out.splitlines()[5].split()[1:3]
    assert SkyCoord(*printed, unit="deg").separation(halo).arcmin < 1.5


def test_positions_in_the_wrong_unit_are_refused(rng, tmp_path):
    draw_uniform_catalogue(rng, 20_000, (0, 300), (0, 85)).write(tmp_path / "pixels.fits")
    assert "--position-unit" in run_command(
        "map", tmp_path / "pixels.fits", "-o", tmp_path / "map.fits"
    )
