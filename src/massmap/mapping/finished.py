"""A mass map with its noise and its coordinates."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from astropy.wcs import WCS

from massmap.core.healpix import find_pixel_centres, infer_nside
from massmap.core.maps import Cards, MassMap
from massmap.core.peaks import find_distinct_peaks, find_spherical_peaks
from massmap.core.spectrum import Spectrum
from massmap.core.spherical_shear import UNSEEN
from massmap.io.fits_maps import build_healpix_extension, build_image_extensions, write_fits
from massmap.mapping.noise import FalsePeaks
from massmap.utils.errors import InputError
from massmap.utils.files import write_atomically
from massmap.utils.version import __version__


@dataclass(frozen=True)
class Peak:
    """A local maximum of the signal-to-noise ratio.

    Attributes:
        position: The RA and Dec in degrees or, on a map without celestial coordinates, x and y.
        snr: The signal-to-noise ratio of the peak, from the map's `peak_snr`.
        kappa: The E mode of the map at the peak.
        expected_false: The expected number of noise peaks above this one, in the same map.
        search_radius_arcmin: How far the lens may lie from `position`, on a HEALPix map. A shear
            profile is centred on the highest S/N of the galaxies within this radius.
    """

    position: tuple[float, float]
    snr: float
    kappa: float
    expected_false: float
    search_radius_arcmin: float = 0.0


@dataclass(frozen=True, eq=False)
class Finished(MassMap, ABC):
    """A `MassMap` with its noise. This is what flat and HEALPix maps have in common.

    Attributes:
        std, std_b: The standard deviation of shape noise in `e` and `b`, after the method.
            For the lognormal method, the posterior's standard deviation.
        snr, snr_b: Each mode divided by its noise. The lognormal method has no B mode, so its
            `snr_b` is that of the KS map of the same data.
        peak_snr: The detection significance of each pixel, in sigma, which ranks the peaks. It is
            `snr`, except for MCALens and the lognormal method. Their `std` grows with the signal,
            so for them it is the `snr` of the KS map.
        false_peaks: A function from an S/N to the expected number of noise peaks above it.
        mask: True where observed.
        surveyed: True where observed, and in the gaps that the map bridges.
        method: The reconstruction's name.
        smoothing_arcmin: The standard deviation of the Gaussian that the map is smoothed by.
        aperture_arcmin: The radius of the aperture mass, or None for another method.
        pixel_arcmin: The side of a pixel.
        spectrum: The prior of a method that denoises, whether it was given or fitted.
        origin: The cards of its FITS header that say how it was made.
    """

    std: np.ndarray
    std_b: np.ndarray
    snr: np.ndarray
    snr_b: np.ndarray
    peak_snr: np.ndarray
    false_peaks: FalsePeaks
    mask: np.ndarray
    surveyed: np.ndarray
    method: str
    smoothing_arcmin: float
    aperture_arcmin: float | None
    pixel_arcmin: float
    spectrum: Spectrum | None
    origin: Cards

    @property
    def is_on_sky(self) -> bool:
        """Whether the map's positions are RA and Dec, and not x and y."""
        return True

    def peaks(self, count: int | None = 5, least_snr: float = 0.0) -> list[Peak]:
        """Return the `count` highest peaks above `least_snr`, highest first; all if it is None."""
        pixels = self._find_peak_pixels(least_snr, count)
        snr, kappa = (image.take(pixels).tolist() for image in (self.peak_snr, self.e))
        positions = map(tuple, np.transpose(self._compute_positions(pixels)).tolist())
        expected_false = self.false_peaks(snr).tolist()
        rows = zip(positions, snr, kappa, expected_false, strict=True)
        return [Peak(*row, self._search_radius_arcmin) for row in rows]

    @property
    def _search_radius_arcmin(self) -> float:
        return 0.0

    def write(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Save as FITS, with the maps KAPPA_E, STD, SNR, MASK and any KAPPA_B and SNR_B.

        Where `peak_snr` is not `snr`, it is saved as PEAK_SNR. A flat map has an image for each,
        and a HEALPix map has a column. A tile that overlaps others also has CORE. The header
        says how the map was made, and any prior spectrum follows as the table PRIOR.
        """
        if Path(path).exists() and not overwrite:
            raise InputError(f"{path} exists; choose another name, or pass overwrite=True")
        with write_atomically(Path(path)) as (temporary,):
            self.write_directly(temporary)

    def write_directly(self, path: Path) -> None:
        """Write the FITS file straight to this path, for a caller that handles temporary files."""
        maps = {"KAPPA_E": self.e, "STD": self.std, "SNR": self.snr, "MASK": self.mask}
        if self.b is not None:
            maps |= {"KAPPA_B": self.b, "SNR_B": self.snr_b}
        if not np.array_equal(self.peak_snr, self.snr):
            maps["PEAK_SNR"] = self.peak_snr
        cards: Cards = {
            "CREATOR": (f"massmap {__version__}", ""),
            "METHOD": (self.method, "reconstruction"),
            "SMOOTH": (self.smoothing_arcmin, "[arcmin] standard deviation of the Gaussian"),
            "PIXEL": (self.pixel_arcmin, "[arcmin] side of a pixel"),
        }
        if self.aperture_arcmin:
            cards["APERTURE"] = self.aperture_arcmin, "[arcmin] radius"
        write_fits(path, self._build_extensions(maps), cards | self.origin, self.spectrum)

    @abstractmethod
    def _find_peak_pixels(self, min_snr: float, count: int | None) -> np.ndarray:
        """Return the flat indices of the highest peaks above `min_snr`, highest first."""

    @abstractmethod
    def _compute_positions(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the two coordinates of the pixels that have these flat indices."""

    @abstractmethod
    def _build_extensions(self, maps: dict[str, np.ndarray]) -> list:
        """Return the FITS extensions that hold these maps."""


@dataclass(frozen=True, eq=False)
class FinishedMap(Finished):
    """A flat map from `map_shear`. It has all that `Finished` has.

    Attributes:
        core: True for the pixels that this tile owns where tiles overlap. Only those can be peaks.
        wcs: The coordinates of the pixels.
    """

    core: np.ndarray
    wcs: WCS

    @property
    def counted(self) -> np.ndarray:
        """True for the observed pixels that this tile owns where tiles overlap."""
        return self.mask & self.core

    @property
    def is_on_sky(self) -> bool:
        """Whether the map's positions are RA and Dec, and not x and y."""
        return self.wcs.has_celestial

    def _find_peak_pixels(self, min_snr: float, count: int | None) -> np.ndarray:
        return find_distinct_peaks(self.peak_snr, self.surveyed & self.core, min_snr, count)

    def _compute_positions(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y, x = np.unravel_index(pixels, self.e.shape)
        return self.wcs.pixel_to_world_values(x, y)

    def _build_extensions(self, maps: dict[str, np.ndarray]) -> list:
        if not np.array_equal(self.counted, self.mask):
            maps = maps | {"CORE": self.counted}
        return build_image_extensions(maps, self.wcs)


@dataclass(frozen=True, eq=False)
class FinishedSphere(Finished):
    """A HEALPix map in RING order, from `map_sphere`. It has all that `Finished` has.

    Outside `surveyed` its arrays are 0, and the columns of its file are UNSEEN.

    Attributes:
        is_galactic: Whether its pixels are in Galactic coordinates. Peaks are still in RA and Dec.
    """

    is_galactic: bool = False

    @property
    def nside(self) -> int:
        """The HEALPix resolution of the map."""
        return infer_nside(len(self.e)) or 1

    @property
    def _search_radius_arcmin(self) -> float:
        # Binning can move a peak to a pixel next to that of its lens.
        return max(1.5 * self.pixel_arcmin, self.smoothing_arcmin)

    def _find_peak_pixels(self, min_snr: float, count: int | None) -> np.ndarray:
        return find_spherical_peaks(self.peak_snr, self.mask, min_snr)[:count]

    def _compute_positions(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lon, lat = find_pixel_centres(self.nside, pixels)
        if not self.is_galactic:
            return lon, lat
        from astropy.coordinates import SkyCoord  # slow to import

        equatorial = SkyCoord(lon, lat, unit="deg", frame="galactic").icrs
        return equatorial.ra.deg, equatorial.dec.deg

    def _build_extensions(self, maps: dict[str, np.ndarray]) -> list:
        unseen = np.float32(UNSEEN)
        columns = {
            name: values if name == "MASK" else np.where(self.surveyed, values, unseen)
            for name, values in maps.items()
        }
        return [build_healpix_extension(columns, self.is_galactic)]
