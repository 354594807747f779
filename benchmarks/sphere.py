"""HEALPix maps: their speed, and their accuracy on a sky from GLASS."""

import tempfile
from pathlib import Path

import glass
import healpy
import numpy as np
from astropy.io import fits
from matplotlib.path import Path as Outline
from timing import DATA, MASSMAP, print_header, print_row, time_best, time_call, time_process

import massmap
from massmap.catalogue.spherical_tiles import cover_with_tiles
from massmap.core.harmonics import compute_inverse_shear_factor
from massmap.core.healpix import dilate_mask
from massmap.simulation.sources import build_des_y1_sources

NSIDE = 512
_GALAXIES, _BLOCK, _SHAPE_NOISE = 100_000_000, 2_000_000, 0.26
_COLUMNS = np.dtype([("ra", ">f8"), ("dec", ">f8"), ("e1", ">f4"), ("e2", ">f4")])


def simulate_glass_map(seed):
    """A lognormal convergence, its shear in the east frame, its spectrum and the DES footprint."""

    spectrum = massmap.limber_spectrum(massmap.Cosmology(0.3, 0.8, 0.7, -1), build_des_y1_sources())
    power = spectrum(np.arange(3 * NSIDE))
    fields = [glass.grf.Lognormal(0.02)]
    gaussian = [component.clip(0) for component in glass.solve_gaussian_spectra(fields, [power])]
    (kappa,) = glass.generate(fields, gaussian, NSIDE, rng=np.random.default_rng(seed))
    (gamma,) = glass.from_convergence(kappa, shear=True, discretized=False)
    ra, dec = healpy.pix2ang(NSIDE, np.arange(len(kappa)), lonlat=True)
    outline = Outline(np.loadtxt(DATA / "surveys/des_footprint.txt"))
    return kappa, gamma, spectrum, outline.contains_points(np.c_[(ra + 180) % 360 - 180, dec])


def run_sphere_speed():
    """One core, at the depth of DES Y3. healpy makes the same single pass."""

    _, gamma, spectrum, footprint = simulate_glass_map(1)
    rng = np.random.default_rng(1)
    sigma = _SHAPE_NOISE / np.sqrt(rng.poisson(280, len(gamma)))
    noisy = gamma + sigma * (rng.normal(size=(len(gamma), 2)) @ [1, 1j])
    shear = massmap.SphericalShear(noisy, sigma, footprint, frame="east")

    def map_with_healpy():
        modes = healpy.map2alm_spin([-shear.gamma.real, shear.gamma.imag], 2)
        gain = compute_inverse_shear_factor(3 * NSIDE - 1)
        return [healpy.alm2map(healpy.almxfl(mode, gain), NSIDE) for mode in modes]

    massmap.set_threads(1)
    print_header(f"nside {NSIDE}, with OMP_NUM_THREADS=1", "Work", "Seconds")
    print_row("KS", time_best(lambda: massmap.spherical_kaiser_squires(shear))[0])
    print_row("KS with healpy", time_best(map_with_healpy)[0])
    print_row("Wiener", time_call(lambda: massmap.spherical_wiener(shear, spectrum)))
    massmap.set_threads(None)


def _write_catalogue(path, reduced_shear, footprint):
    """Galaxies at random positions in the footprint, each with the shear of its pixel."""

    rng, fine = np.random.default_rng(2), 64
    pixels = healpy.ring2nest(NSIDE, np.flatnonzero(footprint))
    shears = reduced_shear[footprint].astype(np.complex64)
    table = fits.BinTableHDU(np.zeros(1, _COLUMNS))
    table.header["NAXIS2"] = _GALAXIES
    with path.open("wb") as file:
        file.write((fits.PrimaryHDU().header.tostring() + table.header.tostring()).encode())
        for _ in range(_GALAXIES // _BLOCK):
            chosen, rows = rng.integers(len(pixels), size=_BLOCK), np.empty(_BLOCK, _COLUMNS)
            fine_pixels = pixels[chosen] * fine**2 + rng.integers(fine**2, size=_BLOCK)
            rows["ra"], rows["dec"] = healpy.pix2ang(
                NSIDE * fine, fine_pixels, nest=True, lonlat=True
            )
            noise = _SHAPE_NOISE * rng.standard_normal((2, _BLOCK), np.float32)
            rows["e1"], rows["e2"] = shears[chosen].real + noise[0], shears[chosen].imag + noise[1]
            file.write(rows.tobytes())
        file.write(bytes(-file.tell() % 2880))


def _find_border_pixels(footprint):
    """True within half a degree of the border between two tiles' cores."""

    near = np.zeros_like(footprint)
    for tile in cover_with_tiles(dilate_mask(footprint, 4), 8.0):
        outside = tile.compute_distance(*healpy.pix2ang(NSIDE, tile.pixels, lonlat=True))
        near[tile.pixels[abs(outside) < 0.5]] = True
    return near


def run_sphere_catalogue(methods=("ks", "wiener", "iks", "mcalens")):
    """`massmap map --nside 512` on 100 million galaxies in the DES footprint."""

    kappa, gamma, _, footprint = simulate_glass_map(2)
    near = _find_border_pixels(footprint)
    columns = "Seconds", "MB", "Slope", "RMSE", "Error at borders over elsewhere", "SNR_B"
    print_header("100 million galaxies", "Method", *columns)
    with tempfile.TemporaryDirectory() as name:
        catalogue, output = Path(name) / "galaxies.fits", Path(name) / "map.fits"
        _write_catalogue(catalogue, gamma / (1 - kappa), footprint)
        for method in methods:
            options = "--nside", NSIDE, "--frame", "east", "--method", method, "--overwrite"
            cost = time_process(*MASSMAP, "map", catalogue, "-o", output, *options)
            maps, smoothing = fits.getdata(output), fits.getval(output, "SMOOTH")
            e = maps["KAPPA_E"].astype(float)
            # The stated smoothing includes the blur of a pixel, which the true map already has.
            width = np.sqrt(max(smoothing**2 - healpy.nside2resol(NSIDE, True) ** 2 / 12, 0))
            smoothed = healpy.smoothing(kappa, sigma=np.radians(width / 60), iter=0)
            error = e - kappa - np.mean((e - kappa)[footprint])
            print_row(
                method,
                *cost,
                np.polyfit(smoothed[footprint], e[footprint], 1)[0],
                error[footprint].std(),
                error[footprint & near].std() / error[footprint & ~near].std(),
                maps["SNR_B"][footprint].std(dtype=float),
            )
