"""How often each data-dependent guard on map input refuses valid mock data."""

import sys
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

import healpy
import numpy as np
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS
from scipy import ndimage
from timing import print_header, print_row

from massmap import Catalogue, Fields, GriddedShear, HealpixShear, InputError, SphericalFields
from massmap.catalogue.counted import CountedCatalogue
from massmap.catalogue.redshift_check import (
    QUARTILES,
    measure_quartile_bounds,
    require_matching_redshifts,
)
from massmap.mapping.coverage import compute_pixel_areas

SKIES = "gaussian", "lognormal", "cluster"
FOOTPRINTS = "full", "holes", "uneven"
NOISES = 0, 0.03, 0.27, 0.44  # per component; the last is truncated at an |e| of 1 to 1.4
CATALOGUES, MAPS = ("catalogue", "binned sphere"), ("grid", "healpix")
# Each guard's name, a substring of its message, and the kinds of input that reach it.
GUARDS = [
    ("Positions in radians", "look like radians", CATALOGUES),
    ("Too few galaxies for the tiles", "are spread over", ("catalogue",)),
    ("Shape scatter", "shapes scatter by", CATALOGUES),
    ("Distortions", "look like distortions", CATALOGUES),
    ("Placeholders and duplicates (rows dropped)", "rows dropped", CATALOGUES),
    ("Near duplicates", "would inflate S/N", CATALOGUES),
    ("Pixel scatter", "pixels scatter", (*CATALOGUES, "grid")),
    ("Noise map", "what the noise map says", MAPS),
    ("One wrong sign (E and B)", "modes are mixed", CATALOGUES + MAPS),
    ("Two wrong signs (skewness)", "upside down", CATALOGUES + MAPS),
    ("Fill values (pixels masked)", "pixels masked", MAPS),
    ("Component of one sign", "has one sign", MAPS),
    ("Grid distortion", "reproject it", ("grid",)),
    ("HEALPix ordering", "order", ("healpix",)),
    ("HEALPix fill fraction", "hold any shear", ("binned sphere", "healpix")),
    ("n(z) against the catalogue", "has quartiles", ("redshifts",)),
]


def draw_shear(rng, sky, size):
    """Return a (size, size) shear map, cut from a periodic field of twice that size."""
    k = np.add.outer(1j * np.fft.fftfreq(2 * size), np.fft.fftfreq(2 * size))
    k[0, 0] = 1
    gain = abs(k) ** -rng.uniform(0.3, 1.2) * np.exp(-((4 * abs(k)) ** 2) / 2)
    field = np.fft.ifft2(gain * np.fft.fft2(rng.normal(size=k.shape))).real
    field /= field.std()
    kappa = 0.02 * (np.exp(0.7 * field) if sky == "lognormal" else field)
    if sky == "cluster":
        offsets = np.indices(k.shape) - size * rng.uniform(0.2, 0.8, (2, 1, 1))
        kappa += 0.5 / np.sqrt(1 + (offsets**2).sum(axis=0) / rng.uniform(1, 4) ** 2)
    return np.fft.ifft2(k / k.conj() * np.fft.fft2(kappa - kappa.mean()))[:size, :size]


def draw_depth(rng, footprint, size):
    """Return the relative galaxy density, (size, size), which is 0 where masked."""
    first, second = ndimage.gaussian_filter(rng.normal(size=(2, size, size)), (0, 2, 2))
    depth = np.ones((size, size)) if footprint == "full" else 1.0 * (first > -0.7 * first.std())
    if footprint == "uneven":
        depth *= np.exp(0.5 * second / second.std())
        depth[: size // 3, : size // 2] *= 10
    return depth / depth[depth > 0].mean()


def draw_noise(rng, sigma):
    return sigma * (rng.normal(size=(*np.shape(sigma), 2)) @ [1, 1j])


def draw_sphere(rng, sky, footprint, nside):
    """Return healpy's Q + iU, and the relative galaxy density."""
    ell = np.arange(3 * nside).clip(1)
    modes = draw_noise(rng, np.ones(healpy.Alm.getsize(ell[-1])))
    field = healpy.alm2map(healpy.almxfl(modes, (ell + 3.0) ** -rng.uniform(0.3, 1.2)), nside)
    field /= field.std()
    kappa = 0.01 * (field if sky == "gaussian" else np.exp(0.7 * field))
    modes = healpy.map2alm(kappa - kappa.mean(), iter=0)
    q, u = healpy.alm2map_spin([modes, 0 * modes], nside, 2, ell[-1])
    x, _, z = healpy.pix2vec(nside, np.arange(len(q)))
    depth = 1.0 * (x > rng.uniform(0.3, 0.8))
    if footprint != "full":
        depth *= rng.random(len(q)) > 0.25
    if footprint == "uneven":
        depth *= rng.lognormal(0, 0.5, len(q)) * np.where(z > 0.3, 10, 1)
    return q + 1j * u, depth / depth[depth > 0].mean()


def write_catalogue(rng, path, ra, dec, shear, noise):
    """Write galaxies with shape noise and weights, and return their count."""
    shape = shear + draw_noise(rng, np.full(len(ra), noise))
    columns = {"ra": ra % 360, "dec": dec, "e1": shape.real, "e2": shape.imag}
    table = Table(columns | {"weight": rng.uniform(0.5, 1.5, len(ra))})
    table = table[abs(shape) < rng.uniform(1, 1.4)]
    table.write(path, overwrite=True)
    return len(table)


def require_all_rows(fields, row_count):
    if fields.catalogues[0].scan.used_count != row_count:
        raise InputError("rows dropped")


def require_all_pixels(shear, counts):
    if shear.mask.sum() != np.count_nonzero(counts):
        raise InputError("pixels masked")


def check_catalogue(rng, path, sky, footprint, noise, density):
    size = int(np.clip(np.sqrt(20_000 / density), 16, 128) * rng.uniform(0.6, 1))
    counts = rng.poisson(density * draw_depth(rng, footprint, size))
    y, x = np.repeat(np.indices(counts.shape).reshape(2, -1), counts.ravel(), axis=1)
    y, x = np.array([y, x]) + rng.uniform(-0.5, 0.5, (2, len(x)))
    shear = ndimage.map_coordinates(draw_shear(rng, sky, size), [y, x], order=1, mode="nearest")
    ra = rng.choice([1, 150]) - x / 60  # the radians guard applies only near RA = 0
    row_count = write_catalogue(rng, path, ra, y / 60 - 1, shear, noise)
    fields = Fields(Catalogue(path), rng.choice([None, None, 1.0, size / 12]))
    list(fields)
    require_all_rows(fields, row_count)


def check_grid(rng, path, sky, footprint, noise, density):
    size = rng.integers(24, 128)
    counts = rng.poisson(density * draw_depth(rng, footprint, size))
    shear = draw_shear(rng, sky, size) + draw_noise(rng, noise / np.sqrt(counts.clip(1)))
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crpix = ["RA---TAN", "DEC--TAN"], [size / 2] * 2
    wcs.wcs.crval = rng.uniform([0, -89], [360, 89])
    wcs.wcs.cdelt = np.array([-1, 1]) * rng.uniform(0.2, 20) / size
    # A noise-free simulation comes with the noise map of the survey that it imitates.
    sigma = (noise or 0.27) / np.sqrt(counts.clip(1))
    images = {"G1": shear.real, "G2": shear.imag, "SIGMA": sigma, "COUNTS": counts}
    hdus = [fits.ImageHDU(v * (counts > 0), wcs.to_header(), name) for name, v in images.items()]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(path, overwrite=True)
    g1, g2, sigma_path, counts_path = (Path(f"{path}:{name}") for name in images)
    options = rng.choice([{"counts": counts_path}, {"sigma": sigma_path, "components": "one"}])
    (field,) = Fields(GriddedShear(g1, g2, **options))
    require_all_pixels(field.shear, counts)


def check_binned_sphere(rng, path, sky, footprint, noise, density):
    shear, depth = draw_sphere(rng, sky, footprint, 32)
    pixels = np.repeat(np.arange(len(depth)), rng.poisson(min(density, 30) * depth))
    children = 4**20 * healpy.ring2nest(32, pixels) + rng.integers(4**20, size=len(pixels))
    ra, dec = healpy.pix2ang(32 * 2**20, children, nest=True, lonlat=True)
    row_count = write_catalogue(rng, path, ra, dec, -shear[pixels].conj(), noise)
    fields = SphericalFields(Catalogue(path), 32)
    compute_pixel_areas(*fields)
    require_all_rows(fields, row_count)


def check_healpix(rng, path, sky, footprint, noise, density):
    shear, depth = draw_sphere(rng, sky, footprint, 32)
    counts = rng.poisson(density * depth)
    shear += draw_noise(rng, noise / np.sqrt(counts.clip(1)))
    sigma = (noise or 0.27) / np.sqrt(counts.clip(1))
    name, values = [("COUNTS", counts), ("SIGMA", sigma)][rng.integers(2)]
    maps = np.array([shear.real, shear.imag, values]) * (counts > 0)
    healpy.write_map(path, maps, column_names=["Q", "U", name], dtype=np.float32, overwrite=True)
    (actual,) = SphericalFields(HealpixShear(path, components="one"))
    compute_pixel_areas(actual)
    require_all_pixels(actual, counts)


def check_redshifts(rng, path, sky, footprint, noise, density):
    """Bin by photometric redshifts with up to 10% outliers, and state the true n(z)."""
    row_count = int(np.clip(1000 * density, 500, 20_000))
    true_z = rng.uniform(0.4, 0.7) * rng.gamma(2, size=row_count) ** (2 / 3)
    scatter = 0.08 * noise / max(NOISES) * (1 + true_z)
    z = abs(true_z + scatter * rng.normal(size=row_count))
    is_outlier = rng.random(row_count) < 0.1 * noise / max(NOISES)
    z[is_outlier] = rng.uniform(0, 2, is_outlier.sum())
    columns = [*rng.uniform(0, 30, (2, row_count)), *rng.normal(0, 0.27, (2, row_count)), z]
    Table(columns, names=["x", "y", "e1", "e2", "z"]).write(path, overwrite=True)
    bins = Catalogue(path, z_edges=(0.2, 0.5, 0.9, 1.3)).source_bins()
    stated = [
        np.quantile(true_z[(z > b.z_range[0]) & (z <= b.z_range[1])], QUARTILES) for b in bins
    ]
    bounds = [measure_quartile_bounds(CountedCatalogue(one)) for one in bins]
    require_matching_redshifts(np.array(stated), np.array(bounds))


def run_trials(seed):
    """Yield each trial's kind of input, its parameters, and its error message or None."""
    densities = 0.3, 3, 30, 300  # galaxies in a pixel, which is 1' wide for a flat catalogue
    checks = [
        ("catalogue", check_catalogue, SKIES, FOOTPRINTS, 2),
        ("grid", check_grid, SKIES, FOOTPRINTS, 2),
        ("binned sphere", check_binned_sphere, SKIES[:2], FOOTPRINTS, 1),
        ("healpix", check_healpix, SKIES[:2], FOOTPRINTS, 1),
        ("redshifts", check_redshifts, [None], [None], 2),
    ]
    with tempfile.TemporaryDirectory() as directory:
        for index, (kind, check, skies, footprints, repeat_count) in enumerate(checks):
            cases = list(product(skies, footprints, NOISES, densities))
            for trial, case in enumerate(cases * repeat_count):
                rng = np.random.default_rng([seed, index, trial])
                path = Path(directory, f"{index}_{trial}.fits")
                yield kind, case, get_error_message(check, rng, path, *case)
                path.unlink()


def get_error_message(check, *arguments):
    try:
        check(*arguments)
    except InputError as error:
        return str(error)
    return None


def run_guards(seed=2028):
    """The thresholds were chosen on other seeds."""
    trial_counts, refusal_counts = Counter(), Counter()
    for kind, case, message in run_trials(seed):
        trial_counts[kind] += 1
        if message:
            print(f"{kind} {case}: {message}", file=sys.stderr)
            refusal_counts[next((name for name, key, _ in GUARDS if key in message), message)] += 1
    print_header("False refusals of valid input", "Guard", "Inputs", "False refusals")
    for name, _, kinds in GUARDS:
        print_row(
            name, f"{sum(trial_counts[kind] for kind in kinds):,}", refusal_counts.pop(name, 0)
        )
    for message, count in refusal_counts.items():
        print_row(message, "", count)
