"""Mock catalogues, and helpers that run the command on them."""

import sys

import numpy as np
import truths
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS

from massmap import Catalogue, Fields
from massmap.cli import main


def run_command(*arguments):
    """Run the command in this process; return its one-line error, or None."""
    original_argv, sys.argv = sys.argv, ["massmap", *map(str, arguments)]
    try:
        main()
    except SystemExit as stop:
        assert not stop.code or len(stop.code.splitlines()) == 1
        return stop.code or None
    finally:
        sys.argv = original_argv


def build_halo_catalogue(rng, ra=150.0, dec=2.0, count=20_000, noise=0.02, radius_arcmin=25):
    """Return a disc of galaxies lensed by an off-centre Gaussian halo, and the halo's position.

    The reduced shear is tangential on the sphere, in the west frame, and uses no projection.
    """
    centre = SkyCoord(ra, dec, unit="deg")
    halo = centre.directional_offset_by(60 * units.deg, 8 * units.arcmin)
    distance = radius_arcmin * np.sqrt(rng.random(count)) * units.arcmin
    galaxies = centre.directional_offset_by(rng.uniform(0, 360, count) * units.deg, distance)
    u = 0.5 * (galaxies.separation(halo).arcmin / 2) ** 2
    tangential = 0.3 * (-np.expm1(-u) / u - np.exp(-u)) / (1 - 0.3 * np.exp(-u))
    from_west = galaxies.position_angle(halo).radian + np.pi / 2
    e = -tangential * np.exp(2j * from_west) + truths.draw_noise(rng, np.full(count, noise))
    columns = {"ra": galaxies.ra.deg, "dec": galaxies.dec.deg, "e1": e.real, "e2": e.imag}
    return Table(columns | {"weight": rng.uniform(0.5, 1.5, count)}), halo


def _ensure_file(directory, table):
    """Return the path of a catalogue, after writing it if it is a table in memory."""
    if not isinstance(table, Table):
        return table
    table.write(directory / "catalogue.fits", overwrite=True)
    return directory / "catalogue.fits"


def make_map_images(directory, table, *options):
    """Return the images that `massmap map` makes of a table, or of a file."""
    path = _ensure_file(directory, table)
    assert run_command("map", path, "-o", directory / "map.fits", "--overwrite", *options) is None
    return read_images(directory / "map.fits")


def read_images(path):
    with fits.open(path, memmap=False) as hdus:
        return {hdu.name: hdu.data for hdu in hdus[1:] if hdu.is_image} | {
            "WCS": WCS(hdus["SNR"].header)
        }


def find_sky_peaks(images, name):
    """Return the observed peaks of an image, highest first, through its WCS."""
    y, x = truths.find_peaks(images[name].astype(float), images["MASK"] > 0).T
    return images["WCS"].pixel_to_world(x, y)


def bin_catalogue(directory, table, pixel_arcmin=1.0, /, **options):
    """Return the only `ShearMap` of a table, or of a file."""
    path = _ensure_file(directory, table)
    (field,) = Fields(Catalogue(path, **options), pixel_arcmin)
    return field.shear
