"""The check of the shear's sign convention, and its inference from the data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from massmap.catalogue.healpix_shear import HealpixShear
from massmap.catalogue.spherical_binning import degrade_shear
from massmap.catalogue.spherical_tiles import SphericalTile
from massmap.core.depth import compute_field_eta
from massmap.core.footprint import MIN_SIDE
from massmap.core.fourier import compute_quadrant_ell, fft, find_fast_size, ifft, mirror_frequencies
from massmap.core.healpix import find_parent_pixels, find_pixel_centres, query_disc
from massmap.core.lensing import invert_shear_modes
from massmap.core.maps import ShearMap
from massmap.core.spherical_shear import SphericalShear
from massmap.utils.errors import InputError

_SCALES_IN_PIXELS = 0.7, 1.4, 2.8, 5.6, 11.2
_SIGNAL_SIGMA = 5.0  # the significance at which lensing counts as detected
_SIGN_THRESHOLD_SIGMA = 4.0  # the significance at which a sign counts as wrong
# A wrong sign removes nearly all of the excess. Edges alone changed it by 7% in simulations.
_MIN_EXCESS_DROP = 0.2
# The skewness that determines the overall sign. Gaussian HEALPix fields with edges and uneven depth
# score with a standard deviation of about 1.15, so this is 4 sigma.
_INFERENCE_SKEWNESS = 4.5
# A refusal costs less than a negated map. This is a one-sided probability of 1e-4 in each band,
# and is low enough to refuse COSMOS with both signs wrong, which scores -4.0.
_REFUSAL_SKEWNESS = 3.7
# Where lensing dominates the noise, edges and uneven depth widen the scores of Gaussian fields to a
# standard deviation of 1.4, with heavy tails. The threshold rises by this times signal_fraction^2.
_SIGNAL_SKEWNESS_MARGIN = 2.5
_MIN_INDEPENDENT_AREAS = 60  # for a skewness to be nearly normal
_MAX_RELATIVE_WEIGHT = 3  # of a deep pixel, over that of a typical one
_MIN_OVERLAP = 0.1  # limits the noise of the correlation at lags that few pixel pairs have
_MAX_WINDOW_PIXELS = 1024  # per side
# The radius of a patch is the smaller of these two.
_PATCH_DEGREES = 25
_PATCH_PIXELS = 450
_MIN_PATCH_PIXELS = 30
# These bound the run time to a few seconds.
_MAX_PATCH_COUNT = 30
_MAX_TOTAL_PIXELS = 1_000_000
_SAMPLED_PIXELS = 200_000  # enough to find the deepest part of the sky
_FULL_FOOTPRINT_NSIDE = 256  # the full sphere has fewer than _MAX_TOTAL_PIXELS
_DETECTION_SIGMA = 4.0  # noise exceeds this in one of ten scores with a probability under 1e-3

# The options that negate e2, e1 or both, for data that were read in the west or the HEALPix frame.
FLIPS = {
    "e2": "--flip-e2 (the same as --frame east)",
    "e1": "--flip-e1",
    "both": "--flip-e1 --flip-e2",
}
HEALPIX_FLIPS = {"e2": "--flip-e2", "e1": "--frame west", "both": "--frame east"}
# The fields of `HealpixShear` that negate these components of (Q, U).
_SIGN_FIELDS: dict[str, dict] = {
    "none": {"frame": "healpix"},
    "e1": {"frame": "west"},
    "e2": {"frame": "healpix", "flip_e2": True},
    "both": {"frame": "east"},
}
_OPTIONS = {"none": "--frame healpix"} | HEALPIX_FLIPS


@dataclass(frozen=True)
class SignEvidence:
    """Significances in sigma, for the shear as read (row 0) and with e2 negated (row 1).

    One wrong sign mixes E and B, so the excess of E over B is larger with e2 negated. Two give
    -kappa, which only the skewness shows.

    Attributes:
        excess: The variance of E minus that of B: (2, filters).
        skewness: The skewness of E in the band where it is most significant: (2,).
        signal_fraction: 1 - B / E in variance, under the narrowest filter, for row 0.
    """

    excess: np.ndarray
    skewness: np.ndarray
    signal_fraction: float

    def prefers_row(self, row: int) -> bool:
        """Return whether this row detects lensing, and significantly more than the other row."""
        excess, other = self.excess[row], self.excess[1 - row]
        min_gap = np.maximum(np.sqrt(2) * _SIGN_THRESHOLD_SIGMA, _MIN_EXCESS_DROP * excess)
        return bool(((excess > _SIGNAL_SIGMA) & (excess - other > min_gap)).any())

    def find_flips(self) -> list[str]:
        """Return the negations that the data allow, among "none", "e1", "e2" and "both"."""
        flips = ["none", "both"], ["e2", "e1"]
        rows = [row for row in (0, 1) if self.prefers_row(row)]
        if len(rows) != 1:
            return [*flips[0], *flips[1]]
        (row,) = rows
        if abs(self.skewness[row]) < _INFERENCE_SKEWNESS:
            return flips[row]
        return [flips[row][int(self.skewness[row] < 0)]]

    def require_consistent(self, options: dict[str, str]) -> None:
        """Raise InputError, naming one of `options`, if the data contradict the signs as read."""
        threshold = _REFUSAL_SKEWNESS + _SIGNAL_SKEWNESS_MARGIN * self.signal_fraction**2
        if self.prefers_row(1):
            cause, option = "E and B modes are mixed", options["e2"]
            if self.skewness[1] < -2:
                option = options["e1"]
            elif self.skewness[1] < 2:
                option += f", or {options['e1']} if clusters then come out negative"
        elif self.excess[0].max() > _SIGNAL_SIGMA and self.skewness[0] < -threshold:
            cause, option = "the map is upside down, with holes for clusters", options["both"]
        else:
            return
        raise InputError(
            f"the shear's signs look wrong: {cause}; give {option}, or name the --frame to keep "
            "them"
        )


def measure_sign_evidence(shear: ShearMap | SphericalShear) -> SignEvidence:
    """Measure the evidence for each sign convention.

    The sphere is cut into disjoint flat patches, weighted by the root of their pixel counts.
    """
    excess = np.zeros((2, len(_SCALES_IN_PIXELS)))
    skewness = np.zeros((2, len(_SCALES_IN_PIXELS) - 2))
    pixel_count, signal_sum = 0, 0.0
    for patch in _cut_patches(shear) if isinstance(shear, SphericalShear) else [shear]:
        whitened = _WhitenedShear(patch)
        gammas = whitened.gamma, whitened.gamma.conj()
        mode_sets = [fft(invert_shear_modes(fft(gamma)).complex) for gamma in gammas]  # of E + iB
        weight = np.sqrt(whitened.pixel_count)
        excess += weight * whitened.measure_excess(*mode_sets)
        skewness += weight * np.array([whitened.measure_skewness(modes) for modes in mode_sets])
        signal_sum += whitened.pixel_count * whitened.measure_signal_fraction(mode_sets[0])
        pixel_count += whitened.pixel_count
    norm = np.sqrt(max(pixel_count, 1))
    strongest = np.array([max(row, key=abs) for row in skewness])
    return SignEvidence(excess / norm, strongest / norm, signal_sum / norm**2)


def require_consistent_signs(shear: ShearMap | SphericalShear) -> None:
    """Raise InputError if lensing is detected with the wrong signs. Weak data pass."""
    measure_sign_evidence(shear).require_consistent(FLIPS)


def _compute_autocorrelation(image: np.ndarray) -> np.ndarray:
    """Return the periodic autocorrelation of an image, normalised to 1 at zero lag."""
    modes = fft(image.astype(np.complex64))
    correlation = ifft(modes * modes.conj()).real
    return correlation / correlation[0, 0]


class _WhitenedShear:
    """gamma / sigma, whose noise is the same in every observed pixel, under a few filters.

    A deep sub-field gets only a little more weight than the rest, and so has less noise. Its full
    weight would cut its shear out of the field around it, which mixes E and B as a wrong sign does.
    """

    def __init__(self, shear: ShearMap):
        centre = [int(np.median(index)) for index in np.nonzero(shear.mask)]
        window = tuple(
            slice(max(c - _MAX_WINDOW_PIXELS // 2, 0), c + _MAX_WINDOW_PIXELS // 2) for c in centre
        )
        eta = max(shear.footprint.eta, compute_field_eta(shear.footprint) / _MAX_RELATIVE_WEIGHT**2)
        scale = np.sqrt(shear.footprint.compute_relative_weight(eta)[window] / eta)
        whitened = scale * shear.gamma[window]
        border = [(0, find_fast_size(n + n // 8) - n) for n in whitened.shape]
        self.mask = np.pad(shear.mask[window], border)
        self.gamma = np.pad(whitened, border).astype(np.complex64)
        self.pixel_count = max(int(self.mask.sum()), 1)
        variance = (scale * shear.sigma[window]).astype(float) ** 2
        self._variance = max(variance.sum(), 1e-30)
        self._squared_variance = max((variance**2).sum(), 1e-30)
        ny, nx = self.mask.shape
        # With pixels of one radian, multipoles are wavenumbers in radians per pixel.
        quadrant = compute_quadrant_ell((ny, nx), 10800 / np.pi)
        k = mirror_frequencies(mirror_frequencies(quadrant, ny), nx, 1).astype(np.float32)
        self._filters = [np.exp(-0.5 * (k * s).clip(max=9) ** 2) for s in _SCALES_IN_PIXELS]

    def measure_excess(self, *mode_sets: np.ndarray) -> np.ndarray:
        """Return var(E) - var(B) in units of its noise, shape (mode_sets, filters).

        The noise is taken from the mode of lowest variance, if that exceeds what sigma predicts.
        """
        scores = []
        for gain in self._filters:
            maps = [ifft(modes * gain) for modes in mode_sets]
            e, b = np.transpose([((k.real**2).sum(), (k.imag**2).sum()) for k in maps])
            level = max(1, min(*e, *b) / (self._variance * np.mean(gain**2)))
            std = level * np.sqrt(4 * self._squared_variance * np.mean(gain**4))
            scores.append((e - b) / std)
        return np.transpose(scores)

    def measure_signal_fraction(self, modes: np.ndarray) -> float:
        """Return 1 - B / E in variance under the narrowest filter, or 0 if B is the larger."""
        kappa = ifft(modes * self._filters[0])[self.mask]
        e, b = (kappa.real**2).sum(), (kappa.imag**2).sum()
        return float(1 - b / e) if e > b else 0.0

    def measure_skewness(self, modes: np.ndarray) -> list[float]:
        """Return the significance of the skewness of E in each band between two filters."""
        scores = []
        # The fraction of observed pixels that have an observed partner at each lag.
        overlap = _compute_autocorrelation(self.mask).clip(_MIN_OVERLAP)
        for gain, wider in zip(self._filters, self._filters[2:], strict=False):
            e = ifft(modes * (gain - wider)).real
            e = (e - e[self.mask].mean()) * self.mask
            if not e.any():
                scores.append(0.0)
                continue
            # A small field can underestimate its correlation area; white noise sets a lower bound.
            measured = _compute_autocorrelation(e) / overlap
            white = _compute_autocorrelation(ifft((gain - wider).astype(np.complex64)))
            area_count = self.pixel_count / max((overlap * c**3).sum() for c in (measured, white))
            third_moment = (e**3).sum() / (e**2).sum() ** 1.5
            is_normal = area_count > _MIN_INDEPENDENT_AREAS
            scale = np.sqrt(self.pixel_count * area_count / 6) if is_normal else 0.0
            scores.append(third_moment * scale)
        return scores


def infer_convention(bins: Sequence[HealpixShear]) -> dict:
    """Return the sign fields of `HealpixShear` that the data of any source bin determine.

    The source bins share one convention. Return no fields if none of them has detectable lensing,
    since every convention then gives a map of noise. Otherwise raise InputError.
    """
    candidates = list(_SIGN_FIELDS)
    has_signal = False
    for source in reversed(bins):  # the last bin usually has the strongest lensing
        shear = source.read()
        evidence = measure_sign_evidence(shear)
        allowed = evidence.find_flips()
        if len(allowed) == 1:
            return _SIGN_FIELDS[allowed[0]]
        candidates = min(candidates, allowed, key=len)
        has_signal = has_signal or _has_signal(shear, evidence)
    if not has_signal:
        return {}
    raise InputError(
        f"neither the header nor the data of {bins[-1].path} determine the shear's sign "
        f"convention; give {' or '.join(_OPTIONS[flip] for flip in candidates)} (healpy and "
        "NaMaster use the frame healpix, GLASS east, and most catalogues west)"
    )


def _has_signal(shear: SphericalShear, evidence: SignEvidence) -> bool:
    """Return whether E and B differ under either sign of e2, on small or on large scales."""
    excesses = [evidence.excess]
    if shear.nside > _FULL_FOOTPRINT_NSIDE:
        coarse = degrade_shear(shear, _FULL_FOOTPRINT_NSIDE)
        excesses.append(measure_sign_evidence(coarse).excess)
    return bool(np.abs(excesses).max() > _DETECTION_SIGMA)


def _cut_patches(shear: SphericalShear) -> Iterator[ShearMap]:
    """Yield disjoint flat patches, the deepest first, away from the poles where possible."""
    remaining = shear.mask.copy()
    observed = np.flatnonzero(remaining)
    sample = observed[:: 1 + len(observed) // _SAMPLED_PIXELS]
    cells = find_parent_pixels(shear.nside, sample, min(shear.nside, 4))
    lon, lat = find_pixel_centres(shear.nside, sample)
    depth = shear.sigma[sample].astype(float) ** -2 * np.cos(np.radians(lat))
    radius = min(_PATCH_DEGREES, _PATCH_PIXELS * shear.pixel_arcmin / 60)
    pixel_count = 0
    for _ in range(_MAX_PATCH_COUNT):
        is_unused = remaining[sample]
        if pixel_count > _MAX_TOTAL_PIXELS or not is_unused.any():
            return
        deepest = np.flatnonzero(
            is_unused & (cells == np.bincount(cells, depth * is_unused).argmax())
        )
        index = deepest[len(deepest) // 2]
        centre = lon[index], lat[index]
        pixels = query_disc(shear.nside, *centre, radius)
        pixels = pixels[remaining[pixels]]
        remaining[pixels] = False
        pixel_count += len(pixels)
        if len(pixels) >= _MIN_PATCH_PIXELS:
            tile = SphericalTile.from_pixels(centre, shear.nside, pixels, shear.pixel_arcmin)
            if min(tile.grid.shape) >= MIN_SIDE:
                yield tile.project_shear(shear)
