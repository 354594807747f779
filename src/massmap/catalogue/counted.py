"""A counted and validated catalogue, with its default resolution."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from massmap.catalogue.calibration import require_ellipticity_distribution
from massmap.catalogue.catalogue import Catalogue
from massmap.catalogue.galaxies import Galaxies, GalaxyReader
from massmap.catalogue.scan import RowScan
from massmap.utils.errors import InputError

_DEFAULT_ARCMIN = 1.0  # about the size of a distant cluster, so optimal for detecting one
_GALAXIES_PER_PIXEL = 2.5  # which leaves a twelfth of the pixels empty
_SMOOTHING_IN_SPACINGS = 2.2
_PIXELS_ACROSS = 40  # the target number of pixels on a side of a small field
_SMOOTHINGS_ACROSS = 16  # the target number of smoothing lengths on a side
_ROUND_NUMBERS = 1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10

_TRUE_SHEAR_NAME = re.compile(r"gamma_?1", re.IGNORECASE)
# The apparent density of one galaxy per square arcminute, if radians are read as degrees.
_RADIAN_DENSITY = 3000
_MAX_RA_RADIANS, _MAX_DEC_RADIANS = 6.3, 1.6  # just over 2 pi and pi / 2
_MAX_SIGMA_E = 1.5  # no ellipticities scatter this much


def compute_default_pixel(galaxy_count: int, area_arcmin2: float) -> float:
    """Return the default pixel side in arcminutes, for this galaxy count and area.

    It is usually 1, but finer on a small field, and coarser where pixels would often be empty.
    """
    side = math.sqrt(area_arcmin2)
    if not side:
        return _DEFAULT_ARCMIN
    min_pixel = min(side * math.sqrt(_GALAXIES_PER_PIXEL / galaxy_count), side / 4)
    return round_up(max(min_pixel, min(_DEFAULT_ARCMIN, side / _PIXELS_ACROSS)))


def _compute_default_smoothing(galaxy_count: int, area_arcmin2: float) -> float:
    """Return the default Gaussian smoothing in arcminutes, for this galaxy count and area.

    It is usually 1, but less on a small field, and more where galaxies lie far apart.
    """
    field_scale = min(_DEFAULT_ARCMIN, math.sqrt(area_arcmin2) / _SMOOTHINGS_ACROSS)
    spacing_scale = _SMOOTHING_IN_SPACINGS * math.sqrt(area_arcmin2 / galaxy_count)
    pixel_arcmin = compute_default_pixel(galaxy_count, area_arcmin2)
    return round_up(max(field_scale, spacing_scale, pixel_arcmin))


def round_up(value: float) -> float:
    """Round up to one of `_ROUND_NUMBERS` times a power of ten, such as 0.15 or 4."""
    decade = 10.0 ** math.floor(math.log10(value))
    return next(float(f"{n * decade:.2g}") for n in _ROUND_NUMBERS if n * decade > 0.999 * value)


class CountedCatalogue:
    """A catalogue after the first pass over its rows, before its galaxies are binned.

    Args:
        catalogue: The files and their options.
        validate: A callback for the scan of the first block, which may raise InputError.

    Attributes:
        reader: The `GalaxyReader`, which yields the galaxies a block at a time.
        columns: The table that was read, and the column in each role.
        calibration: The correction that was applied to the shapes.
        scan: The row counts, the galaxies' extent, and the shape noise `sigma_e`.
        is_reduced: Whether the shapes are reduced shear.
        smoothing_arcmin: The smoothing that suits the catalogue's size and density.
    """

    isolated_count = 0  # galaxies that are omitted as too far from the others to get a tile

    def __init__(self, catalogue: Catalogue, validate: Callable[[RowScan], object] | None = None):
        self.reader = reader = GalaxyReader(catalogue)
        self.columns = reader.selection.columns
        has_shear_name = _TRUE_SHEAR_NAME.search(self.columns.get_name("e1"))
        self.is_reduced = not (catalogue.true_shear or has_shear_name)
        self.scan = self._scan_rows(validate)
        if reader.drop_duplicates():
            self.scan = self._scan_rows(validate)
        placeholders = self.scan.sample.find_placeholder_shapes()
        if len(placeholders) and self.scan.sample.has_shape_noise():
            reader.drop_shapes(placeholders)
            self.scan = self._scan_rows(validate)
        self.calibration = reader.calibration
        scan = self.scan
        self.smoothing_arcmin = _compute_default_smoothing(scan.used_count, scan.area_arcmin2)

    def read_galaxies(self) -> Iterator[tuple[Galaxies, np.ndarray]]:
        """Yield each block with its outlying weights replaced, and the variance of its shapes."""
        for galaxies in self.reader:
            weight, variance = self.scan.weights.compute_noise_model(galaxies.weight)
            yield replace(galaxies, weight=weight), variance

    def require_valid_data(self, area_arcmin2: float) -> None:
        """Raise InputError for positions in radians, invalid shapes or near-duplicate rows."""
        scan = self.scan
        lon, lat = scan.get_corners(scan.cells)
        ra_offset = abs((lon + 180) % 360 - 180).max()
        is_near_origin = ra_offset < _MAX_RA_RADIANS and abs(lat).max() < _MAX_DEC_RADIANS
        may_be_radians = is_near_origin and not (scan.is_flat or self.reader.has_stated_unit)
        if may_be_radians and scan.used_count > _RADIAN_DENSITY * area_arcmin2 > 0:
            raise InputError(
                f"the positions look like radians ({scan.used_count / area_arcmin2:,.0f} galaxies "
                "per square arcminute if they are degrees); give --position-unit rad, or deg"
            )
        if not 0 < scan.sigma_e < _MAX_SIGMA_E:
            raise InputError(
                f"the shapes scatter by {scan.sigma_e:.3g}, so they are no ellipticities "
                f"({self.columns}); name the right columns with --column"
            )
        if self.reader.catalogue.shapes_in_doubt:
            require_ellipticity_distribution(scan.sample.shapes, self.columns)
        scan.sample.require_no_near_duplicates()

    def _scan_rows(self, validate: Callable[[RowScan], object] | None) -> RowScan:
        scan = RowScan(self.columns.is_flat)
        for index, galaxies in enumerate(self.reader):
            scan.add_galaxies(galaxies)
            if index == 0 and scan.used_count and validate:
                validate(scan)
        if not scan.used_count:
            raise self.reader.selection.build_empty_error()
        return scan
