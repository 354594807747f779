"""Each kind of map, through the command and through Python, on a small and a large input."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from astropy.table import Table
from timing import MASSMAP, print_header, print_row, time_call, time_process

import massmap
from massmap.simulation.sources import build_stage4_sources

SIDES_ARCMIN = {"small": 43, "large": 310}
_DENSITY = 27  # galaxies in a square arcminute
_CENTRE = 211.0, 48.0


def _write_catalogue(path, side):
    """Galaxies in a square of this side, lensed by a built-in light cone."""
    rng, cosmology = np.random.default_rng(side), massmap.Cosmology(0.28, 0.85, 0.7, -1)
    shear = (
        massmap.LightCone(cosmology, build_stage4_sources().merged(), (side, side), 1.0)
        .sky(rng)
        .gamma[0]
    )
    x, y = rng.uniform(0, side, (2, _DENSITY * side**2))
    e = shear[y.astype(int), x.astype(int)] + rng.normal(0, 0.27, (len(x), 2)) @ [1, 1j]
    dec = _CENTRE[1] + (y - side / 2) / 60
    ra = _CENTRE[0] - (x - side / 2) / 60 / np.cos(np.radians(dec))
    Table({"ra": ra, "dec": dec, "e1": e.real, "e2": e.imag}).write(path)


def _map_flat(method, path):
    aperture = "usual" if method == "aperture_mass" else None
    (field,) = massmap.Fields(massmap.Catalogue(path), aperture_arcmin=aperture)
    return massmap.map_shear(field.shear, method, rng=np.random.default_rng(0), wcs=field.wcs)


def _map_healpix(path):
    (shear,) = massmap.SphericalFields(massmap.Catalogue(path), 1024)
    return massmap.map_sphere(shear, rng=np.random.default_rng(0))


def _measure_profile(path):
    return massmap.shear_profile(massmap.Catalogue(path), _map_flat("ks", path).peaks()[0])


# The options of the command, and the same work in Python, short of writing and drawing.
FEATURES = {
    **{
        method: (("--method", method), partial(_map_flat, method))
        for method in ("ks", "iks", "wiener", "mcalens", "lognormal", "aperture_mass")
    },
    "ks with a profile": (("--profile", 1), _measure_profile),
    "ks at nside 1024": (("--nside", 1024), _map_healpix),
}


def run_features():
    """50,000 galaxies, and 2.6 million."""
    columns = [
        f"{size}: {interface}" for size in SIDES_ARCMIN for interface in ("command", "Python")
    ]
    print_header("Seconds for each feature", "Feature", *columns)
    with tempfile.TemporaryDirectory() as name:
        paths = [Path(name) / f"{size}.fits" for size in SIDES_ARCMIN]
        for path, side in zip(paths, SIDES_ARCMIN.values(), strict=True):
            _write_catalogue(path, side)
        for feature, (options, in_python) in FEATURES.items():
            in_python(paths[0])  # loads the kernels
            times = []
            for path in paths:
                command = "map", path, "-o", path.with_name("map.fits"), "--overwrite", *options
                times += [time_process(*MASSMAP, *command)[0], time_call(partial(in_python, path))]
            print_row(feature, *times)
