"""Maps and stacks of maps in FITS, HDF5 and .npy files, and their pixel scale."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS

from massmap.core.healpix import compute_unit_vectors
from massmap.io.paths import split_name
from massmap.io.tables import detect_format, wrap_read_errors
from massmap.io.tables.fits import open_fits
from massmap.utils.errors import InputError

_FORMATS = {".npy": "npy", ".fits": "fits", ".h5": "hdf5", ".hdf5": "hdf5", ".hdf": "hdf5"}
_WCS_KEYWORDS = {"CTYPE1", "CDELT2", "CD2_2", "PC1_2"}

# An axis ratio of 1 + x mixes a fraction of order x of the E mode into the B mode. These limits
# admit a gnomonic (TAN) grid of 25 degrees a side, about the largest that is treated as flat.
_MAX_RMS_ELONGATION = 0.02
_MAX_ELONGATION = 0.05
_MAX_SCALE_VARIATION = 0.1
_NOMINAL_SCALE_RTOL = 0.01
_SAMPLES_PER_AXIS = 9  # odd, so that the middle sample is the centre of the grid


@dataclass(frozen=True)
class ArrayGeometry:
    """The shape of an array on disk, and the pixel size that its header states, if any."""

    shape: tuple[int, ...]
    pixel_arcmin: float | None

    def is_compatible(self, other: ArrayGeometry) -> bool:
        """Return whether the shapes are equal, and any two pixel sizes agree to 1%."""
        if self.shape != other.shape:
            return False
        if not (self.pixel_arcmin and other.pixel_arcmin):
            return True
        return bool(np.isclose(self.pixel_arcmin, other.pixel_arcmin, rtol=0.01))

    def __str__(self) -> str:
        pixels = f" and pixels of {self.pixel_arcmin:g}'" if self.pixel_arcmin else ""
        return f"shape {self.shape}{pixels}"


@dataclass(frozen=True)
class ArrayFile:
    """An array on disk: a file and, where it has several, the extension's or dataset's name."""

    path: Path
    name: str | None = None

    @staticmethod
    def from_location(location: str | Path) -> ArrayFile:
        """Parse FILE or FILE:NAME."""
        return ArrayFile(*split_name(location))

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else str(self.path)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array, from the file's metadata."""
        with self.open() as (array, _):
            return tuple(array.shape)

    def read(self) -> np.ndarray:
        """Read the array as float64."""
        with self.open() as (array, _):
            return self._read_values(array, ())

    def read_coordinates(self) -> tuple[float | None, WCS | None]:
        """Read the pixel size in arcminutes and the celestial WCS; None for either if unstated."""
        with self.open() as (array, header):
            return self._parse_wcs(array, header)

    def read_geometry(self) -> ArrayGeometry:
        """Read the shape and any pixel size, but not the values."""
        with self.open() as (array, header):
            return ArrayGeometry(tuple(array.shape), self._parse_wcs(array, header)[0])

    def read_with_geometry(self, expected: ArrayGeometry, index: tuple[int, ...]) -> np.ndarray:
        """Read one entry of the leading axes; raise InputError if the geometry is unexpected."""
        with self.open() as (array, header):
            actual = ArrayGeometry(tuple(array.shape), self._parse_wcs(array, header)[0])
            if not actual.is_compatible(expected):
                raise InputError(
                    f"{self} has {actual}, but the first file of its wildcard has {expected}; give "
                    "maps of one shape and one scale"
                )
            return self._read_values(array, index)

    def _read_values(self, array: Any, index: tuple[int, ...]) -> np.ndarray:
        values = np.asarray(array[index or ...])
        if values.dtype.kind not in "biuf":
            raise InputError(f"{self} holds {values.dtype}; give an array of real numbers")
        return values.astype(float)

    def _parse_wcs(self, array: Any, header: fits.Header) -> tuple[float | None, WCS | None]:
        if _WCS_KEYWORDS.intersection(header):
            wcs = WCS(header)
            if wcs.has_celestial:
                wcs = wcs.celestial
                return _measure_pixel_arcmin(wcs, array.shape[-2:], str(self)), wcs
            if len(array.shape) == 2:
                _require_square_pixels(wcs, str(self))
        if "ANGLE" in header:  # the side of the map in degrees
            return 60 * header["ANGLE"] / array.shape[-1], None
        return None, None

    @contextmanager
    def open(self) -> Iterator[tuple[Any, fits.Header]]:
        """Yield the array, which is read only as it is sliced, and any FITS header."""
        file_format = _FORMATS.get(self.path.suffix.lower()) or detect_format(self.path)
        with wrap_read_errors(self.path):
            if file_format == "npy":
                yield self._memory_map_npy(), fits.Header()
            elif file_format == "hdf5":
                import h5py

                from massmap.io.tables.hdf5 import open_hdf5

                with open_hdf5(self.path) as file:
                    names: list[str] = []
                    file.visit(names.append)
                    datasets = [([n], file[n]) for n in names if isinstance(file[n], h5py.Dataset)]
                    yield self._select_array(datasets), fits.Header()
            elif file_format == "fits":
                with open_fits(self.path) as hdus:
                    named = [([str(i), h.name], h) for i, h in enumerate(hdus)]
                    hdu = self._select_array([(n, h) for n, h in named if h.is_image and h.shape])
                    yield hdu.data, hdu.header
            else:
                raise InputError(f"{self.path} is not FITS, HDF5 or .npy; save the array as one")

    def _memory_map_npy(self) -> np.ndarray:
        try:
            return np.lib.format.open_memmap(self.path, "r")
        except ValueError as error:
            if "Python objects" not in str(error):
                raise
            raise InputError(f"{self} holds Python objects; save an array of numbers") from None

    def _select_array(self, arrays: list[tuple[list[str], Any]]) -> Any:
        """Return the array that `name` selects, or the only one, from (names, array) pairs."""
        requested = (self.name or "").strip("/").lower()
        matches = [a for names, a in arrays if not requested or requested in map(str.lower, names)]
        if len(matches) != 1:
            available = ", ".join(" or ".join(filter(None, names)) for names, _ in arrays[:10])
            raise InputError(
                f"{self} is not one array; write {self.path}:NAME (it has {available or 'none'})"
            )
        return matches[0]


def _measure_pixel_arcmin(wcs: WCS, shape: tuple[int, ...], name: str) -> float:
    """Return the side of the central pixel on the sky, from the Jacobian of a celestial WCS.

    Raise InputError unless the pixels are square and of one size over the whole (ny, nx) grid.
    """
    fractions = (np.arange(_SAMPLES_PER_AXIS) + 0.5) / _SAMPLES_PER_AXIS
    x, y = np.reshape(np.meshgrid(fractions * shape[-1], fractions * shape[0]), (2, -1)) - 0.5

    def compute_directions(dx: float, dy: float) -> np.ndarray:
        world = wcs.all_pix2world(x + dx, y + dy, 0)
        return compute_unit_vectors(world[wcs.wcs.lng], world[wcs.wcs.lat]).T

    steps = [compute_directions(*d) - compute_directions(*-d) for d in np.eye(2) / 2]
    jacobians = 60 * np.degrees(np.stack(steps, axis=-1))
    remedy = (
        "reproject it to a TAN grid of at most 25 degrees, or give its pixels as a catalogue with "
        "columns ra, dec, gamma1, gamma2 and weight"
    )
    if not np.isfinite(jacobians).all():
        raise InputError(f"the WCS of {name} has pixels with no position on the sky; {remedy}")
    major, minor = np.linalg.svd(jacobians, compute_uv=False).T
    elongation, sides = major / minor - 1, np.sqrt(major * minor)
    subject = f"the pixels of {name} ({wcs.wcs.ctype[0]})"
    if elongation.max() > _MAX_ELONGATION or np.mean(elongation**2) > _MAX_RMS_ELONGATION**2:
        raise InputError(
            f"{subject} are not square on the sky: their axis ratio reaches "
            f"{1 + elongation.max():.3g}; {remedy}"
        )
    central = sides[len(sides) // 2]
    if abs(sides / central - 1).max() > _MAX_SCALE_VARIATION:
        raise InputError(f"{subject} vary from {sides.min():.3g}' to {sides.max():.3g}'; {remedy}")
    nominal = np.mean([side.to_value("arcmin") for side in wcs.proj_plane_pixel_scales()])
    is_nominal = np.isclose(central, nominal, rtol=_NOMINAL_SCALE_RTOL, atol=0)
    return round(float(nominal if is_nominal else central), 9)


def _require_square_pixels(wcs: WCS, name: str) -> None:
    """Raise InputError if the first two axes of a linear WCS are skewed or of unequal scale."""
    major, minor = np.linalg.svd(wcs.pixel_scale_matrix[:2, :2], compute_uv=False)
    if major > (1 + _MAX_RMS_ELONGATION) * minor:
        raise InputError(
            f"the pixels of {name} are not square: its WCS gives them sides of {major:.3g} and "
            f"{minor:.3g}; regrid it"
        )
