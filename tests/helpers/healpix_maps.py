"""Mock HEALPix maps, made with healpy."""

import healpy
import numpy as np
from astropy.coordinates import SkyCoord

import massmap

ELL = np.arange(1, 2000)
SPECTRUM = massmap.Spectrum(ELL, 2e-7 / (ELL + 10) ** 1.1)


def draw_convergence(rng, nside, skewed=False):
    size = healpy.Alm.getsize(3 * nside - 1)
    modes = rng.normal(size=(size, 2)) @ [1, 1j] / np.sqrt(2)
    kappa = healpy.alm2map(healpy.almxfl(modes, np.sqrt(SPECTRUM(np.arange(3 * nside)))), nside)
    return 0.7 * kappa.std() * np.exp(kappa / kappa.std()) if skewed else kappa


def build_disc_mask(nside, lon, lat, degrees):
    directions = np.array(healpy.pix2vec(nside, np.arange(12 * nside**2)))
    return healpy.ang2vec(lon, lat, lonlat=True) @ directions > np.cos(np.radians(degrees))


def compute_halo(lon, lat, centre, width_degrees):
    """Return the convergence and the west-frame shear of a Gaussian halo, in the flat limit."""
    positions, centre = SkyCoord(lon, lat, unit="deg"), SkyCoord(*centre, unit="deg")
    u = (0.5 * (positions.separation(centre).deg / width_degrees) ** 2).clip(1e-9)
    tangential = 0.1 * (-np.expm1(-u) / u - np.exp(-u))
    from_west = positions.position_angle(centre).radian + np.pi / 2
    return 0.1 * np.exp(-u), -tangential * np.exp(2j * from_west)


def write_maps(path, maps, **options):
    names = list(maps)
    healpy.write_map(path, list(maps.values()), column_names=names, dtype=np.float32, **options)
    return path
