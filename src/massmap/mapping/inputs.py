"""From a user's files to validated shear, flat or on the sphere."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from massmap.catalogue.binning import BinnedCatalogue, Field
from massmap.catalogue.calibration import MIN_DISTORTION_SCATTER
from massmap.catalogue.catalogue import Catalogue
from massmap.catalogue.counted import CountedCatalogue
from massmap.catalogue.gridded import GriddedShear
from massmap.catalogue.healpix_shear import HealpixShear
from massmap.catalogue.spherical_binning import bin_on_sphere, degrade_shear
from massmap.core.aperture import choose_default_radius, convert_radius_to_pixels
from massmap.core.healpix import require_nside
from massmap.core.spherical_shear import SphericalShear
from massmap.mapping.noise_check import estimate_spherical_noise, require_consistent_noise
from massmap.mapping.sign_check import (
    HEALPIX_FLIPS,
    infer_convention,
    measure_sign_evidence,
    require_consistent_signs,
)
from massmap.utils.arrays import to_arcmin
from massmap.utils.errors import InputError

# Real shapes scatter by over 0.2. Below this a catalogue is a simulation with little or no noise,
# whose lensing on the scale of a pixel cannot be told from correlated noise.
_MIN_SHAPE_NOISE = 0.1
_MIN_NOISE_FRACTION = 0.01  # of the variance of a simulated shear that has no noise at all


class Fields:
    """The tiles of a catalogue, or the one field of gridded shear. Iterate for each `Field`.

    With `z_edges`, all tiles of the first source bin come first. Unless a sign was given, the
    most populated tile is checked for wrong ones. Its variance is then checked against sigma.

    Args:
        source: What to read.
        pixel_arcmin: For binning a catalogue. By default it follows from the galaxies' density and
            the size of the field.
        with_noise_terms: Whether a catalogue's fields also get their `noise_terms`.
        aperture_arcmin: For a map of the aperture mass, its radius, or "usual" for one that suits
            the catalogue. The aperture mass is then summed over the galaxies themselves.

    Attributes:
        tiles: The number of tiles that cover the field.
        source_bins: The number of source bins.
        notes: What was read, in lines for the user.
        catalogues: The galaxies of each source bin; there are none for gridded shear.
    """

    def __init__(
        self,
        source: Catalogue | GriddedShear,
        pixel_arcmin: float | None = None,
        *,
        with_noise_terms: bool = False,
        aperture_arcmin: float | Literal["usual"] | None = None,
    ):
        self._check_signs = not source.signs_given
        self._has_noise_map = isinstance(source, GriddedShear) and source.counts is None
        self._check_noise = True
        self.notes: list[str] = []
        self.catalogues: Sequence[CountedCatalogue] = []
        if isinstance(source, GriddedShear):
            self._combined: BinnedCatalogue | list[Field] = [source.read()]
            self._bins: Sequence[BinnedCatalogue | list[Field]] = [self._combined]
        else:
            if pixel_arcmin is not None:
                pixel_arcmin = to_arcmin("pixel_arcmin", pixel_arcmin)
            parts = source.source_bins()
            with_terms = with_noise_terms and len(parts) == 1
            combined = BinnedCatalogue(Catalogue.together(parts), pixel_arcmin, None, with_terms)
            pixel_arcmin = combined.pixel_arcmin
            shared = pixel_arcmin, combined, with_noise_terms  # all bins get its tiles
            bins = [BinnedCatalogue(p, *shared) for p in parts] if len(parts) > 1 else [combined]
            self._combined, self._bins, self.catalogues = combined, bins, bins
            self._check_noise = combined.scan.sigma_e > _MIN_SHAPE_NOISE
            self.notes = list(_describe_catalogue(source, combined, bins))
            if isinstance(aperture_arcmin, str):
                aperture_arcmin = choose_default_radius(combined.smoothing_arcmin, pixel_arcmin)
            if aperture_arcmin is not None:
                convert_radius_to_pixels(aperture_arcmin, pixel_arcmin)
                for binned in bins:
                    binned.aperture_arcmin = to_arcmin("aperture_arcmin", aperture_arcmin)
        self.tiles, self.source_bins = len(self._combined), len(self._bins)

    def __len__(self) -> int:
        return self.tiles * self.source_bins

    def __iter__(self) -> Iterator[Field]:
        for index, fields in enumerate(self._bins):
            for tile, field in enumerate(fields):
                if index == tile == 0:
                    reference = field if fields is self._combined else next(iter(self._combined))
                    if self._check_signs:
                        require_consistent_signs(reference.shear)
                    if self._check_noise:
                        require_consistent_noise(reference.shear, has_noise_map=self._has_noise_map)
                yield replace(field, tile=tile, source_bin=index)


class SphericalFields:
    """The HEALPix shear of each source bin. Iterate over it for each `SphericalShear`.

    Unless a sign was given, the data are checked for wrong ones. HEALPix maps that state no
    convention get the one that their data determine, or are refused; those without detectable
    lensing get the frame healpix. The noise is always checked.

    Args:
        source: A catalogue to bin; or HEALPix maps, with a list of them for several source bins.
        nside: The resolution. A catalogue needs one, and maps are averaged down to it.

    Attributes:
        source_bins: The number of source bins.
        notes: What was read, in lines for the user.
        catalogues: The galaxies of each source bin; there are none for HEALPix maps.
    """

    tiles = 1

    def __init__(
        self, source: Catalogue | HealpixShear | Sequence[HealpixShear], nside: int | None = None
    ):
        if nside is not None:
            require_nside(nside)
        self._nside = nside
        self._bins: Sequence[CountedCatalogue | HealpixShear]
        if isinstance(source, Catalogue):
            if nside is None:
                raise InputError("a catalogue needs an nside to be binned on the sphere; give one")
            self._check_signs = not source.signs_given
            bins = source.source_bins()
            combined = CountedCatalogue(Catalogue.together(bins))
            combined.require_valid_data(combined.scan.area_arcmin2)
            counted = [CountedCatalogue(part) for part in bins] if len(bins) > 1 else [combined]
            self._combined, self._bins = combined, counted
            self.notes = list(_describe_catalogue(source, combined, counted))
        else:
            sources = [source] if isinstance(source, HealpixShear) else source
            maps = [part for item in sources for part in item.source_bins()]
            unstated = [m for m in maps if not (m.signs_given or m.states_convention)]
            signs = infer_convention(unstated) if unstated else {}
            self._bins = resolved = [
                replace(m, **signs) if signs and m in unstated else m for m in maps
            ]
            self._is_unverified = [not m.signs_given for m in maps]
            self.notes = [_describe_maps(m) for m in resolved]
            if signs:
                self.notes.append("The frame was inferred from the E and B modes and the skewness")
            elif unstated:
                self.notes.append(
                    "The frame was assumed, since no lensing is detected under any sign "
                    "convention; give --frame if the maps have another"
                )
        self.catalogues = [part for part in self._bins if isinstance(part, CountedCatalogue)]
        self.source_bins = len(self._bins)

    def __len__(self) -> int:
        return self.source_bins

    def __iter__(self) -> Iterator[SphericalShear]:
        for index, source in enumerate(self._bins):
            if isinstance(source, HealpixShear):
                shear = _read_checked_maps(source, verify_signs=self._is_unverified[index])
                yield degrade_shear(shear, self._nside or shear.nside)
                continue
            assert self._nside is not None
            shear = bin_on_sphere(source, self._nside)
            if index == 0:
                is_combined = source is self._combined
                combined = shear if is_combined else bin_on_sphere(self._combined, self._nside)
                if self._check_signs:
                    require_consistent_signs(combined)
                require_consistent_noise(combined, has_noise_map=False)
            yield shear


def _describe_catalogue(
    source: Catalogue, combined: CountedCatalogue, bins: Sequence[CountedCatalogue]
) -> Iterator[str]:
    """Yield lines for the user that describe a catalogue and each of its source bins."""
    scan = combined.scan
    yield f"Columns: {combined.columns}"
    duplicate_count = combined.reader.selection.duplicate_count
    duplicates = f"; {duplicate_count:,} dropped as exact duplicates" if duplicate_count else ""
    yield (
        f"{scan.used_count:,} galaxies, with sigma_e = {scan.sigma_e:.3f}; "
        f"{scan.cut_count:,} rows cut, and {scan.dropped_count:,} dropped for a missing value "
        f"or no weight{duplicates}"
    )
    if source.shapes_in_doubt and scan.sigma_e > MIN_DISTORTION_SCATTER:
        yield "The shapes are taken as ellipticities; if they are distortions, give --shapes"
    for index, part in enumerate(bins, 1):
        if part is not combined:
            totals = part.scan
            yield f"Bin {index}: {totals.used_count:,} galaxies, sigma_e = {totals.sigma_e:.3f}"
        divisor = part.calibration.responsivity * part.calibration.divisor
        if divisor != 1:
            yield f"Shapes were divided by {divisor:.4f}"
        if part.calibration.note:
            yield part.calibration.note
    if combined.isolated_count:
        yield f"{combined.isolated_count} galaxies far from the others were left out"
    if scan.weights.outlier_count:
        yield f"Outlying weights, replaced by the mean weight: {scan.weights.outlier_count:,}"
    if not combined.is_reduced:
        yield "The shapes are taken as true shear, not reduced shear"
    if source.left_to_user:
        yield f"The {source.survey} preset leaves to you {source.left_to_user}"


def _describe_maps(source: HealpixShear) -> str:
    roles = ", ".join(
        f"{role}={file.name or file.path.name}" for role, file in source.files.items()
    )
    flips = "".join(
        f", with {role} negated" for role in ("e1", "e2") if getattr(source, f"flip_{role}")
    )
    return f"HEALPix maps in the {source.frame or source.default_frame} frame{flips}: {roles}"


def _read_checked_maps(source: HealpixShear, *, verify_signs: bool) -> SphericalShear:
    """Read and validate HEALPix maps. Without a noise map, their B mode sets sigma.

    The signs are checked before the noise, since a wrong sign moves lensing into the B mode.
    """
    shear = source.read()
    if not source.has_noise_map:
        noise = estimate_spherical_noise(shear)
        if noise.upper < 1 - 3 / np.sqrt(noise.sample_count):
            shear.sigma *= np.sqrt(max(noise.upper, _MIN_NOISE_FRACTION))
    if verify_signs and not source.signs_given:  # they come from the header, or are assumed
        measure_sign_evidence(shear).require_consistent(HEALPIX_FLIPS)
    elif verify_signs and "none" not in measure_sign_evidence(shear).find_flips():
        raise InputError(
            f"{source.path} has another sign convention than the other source bins; map it alone, "
            "or convert it"
        )
    if source.has_noise_map:
        require_consistent_noise(shear, has_noise_map=True)
    return shear
