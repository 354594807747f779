"""Histograms of S/N planes, with fixed edges or edges at quantiles."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from massmap.core.footprint import Footprint
from massmap.core.peaks import find_peaks
from massmap.core.starlet import require_scales
from massmap.statistics.signal_to_noise import (
    SCALE_PER_SIGMA,
    compute_band_scales,
    compute_gaussian_snr,
    compute_starlet_snr,
)
from massmap.statistics.statistic import Block, Pilot, Statistic
from massmap.utils.arrays import to_plain_array
from massmap.utils.errors import InputError

# The default edges of the bins, in S/N.
PAPER_EDGES = np.linspace(-2, 6, 21)
# Stands for an infinite edge, since compiled kernels assume finite numbers.
OPEN_EDGE = 1e30
QUANTILE_BIN_COUNT = 6
# An end bin of `Quantiles` holds at least this fraction of the values, and this many peaks.
_MIN_TAIL_FRACTION = 0.01
_MIN_TAIL_PEAK_COUNT = 5


class Histogram(Statistic):
    """A `Statistic` that also takes `edges`: one row for all planes, or a row for each.

    A bin includes its lower edge, and values outside all bins are dropped.
    """

    is_additive = True
    x_label = "S/N"
    y_label: str

    @abstractmethod
    def compute_planes(self, kappa: np.ndarray, footprint: Footprint) -> np.ndarray:
        """Return the S/N maps, shape (planes, ny, nx)."""

    @abstractmethod
    def build_blocks(
        self, pixel_arcmin: float, sources: Sequence[str], edges: ArrayLike = PAPER_EDGES
    ) -> list[Block]:
        """Describe the entries of the data vector, for bins with these edges."""

    @abstractmethod
    def measure_plane(
        self, plane: np.ndarray, footprint: Footprint, edges: np.ndarray
    ) -> np.ndarray:
        """Return the statistic of one plane."""

    def select_values(self, plane: np.ndarray, footprint: Footprint) -> np.ndarray:
        """Return the values to bin; by default those of all counted pixels."""
        return plane[footprint.counted]

    def __call__(
        self, kappa: np.ndarray, footprints: Sequence[Footprint], edges: ArrayLike = PAPER_EDGES
    ) -> np.ndarray:
        (image,), (footprint,) = kappa, footprints
        planes = self.compute_planes(image, footprint)
        rows = _broadcast_edges(edges, len(planes)).astype(np.float32)
        return np.array(
            [self.measure_plane(p, footprint, e) for p, e in zip(planes, rows, strict=True)]
        )


@dataclass(frozen=True)
class StarletHistogram(Histogram):
    """A histogram of each starlet band, and of the coarse plane."""

    scales: int = 5

    def __post_init__(self) -> None:
        require_scales(self.scales)

    def compute_planes(self, kappa: np.ndarray, footprint: Footprint) -> np.ndarray:
        return compute_starlet_snr(kappa, footprint, self.scales)

    def build_blocks(
        self, pixel_arcmin: float, sources: Sequence[str], edges: ArrayLike = PAPER_EDGES
    ) -> list[Block]:
        bands = compute_band_scales(self.scales, pixel_arcmin)
        rows = _broadcast_edges(edges, len(bands))
        blocks = []
        for (name, scale), row in zip(bands.items(), rows, strict=True):
            centres = _compute_centres(row)
            scales = (scale,) * len(centres)
            blocks.append(
                Block(name, centres, self.x_label, self.y_label, sources[0], True, scales)
            )
        return blocks


@dataclass(frozen=True)
class SmoothedHistogram(Histogram):
    """A histogram of the map after it is smoothed by one Gaussian filter."""

    smoothing_arcmin: float = 2.0

    def compute_planes(self, kappa: np.ndarray, footprint: Footprint) -> np.ndarray:
        return compute_gaussian_snr(kappa, footprint, self.smoothing_arcmin)

    def build_blocks(
        self, pixel_arcmin: float, sources: Sequence[str], edges: ArrayLike = PAPER_EDGES
    ) -> list[Block]:
        name = f"{self.smoothing_arcmin:g}'"
        centres = _compute_centres(np.ravel(edges))
        scales = (max(SCALE_PER_SIGMA * self.smoothing_arcmin, 2 * pixel_arcmin),) * len(centres)
        return [Block(name, centres, self.x_label, self.y_label, sources[0], False, scales)]


def _broadcast_edges(edges: ArrayLike, plane_count: int) -> np.ndarray:
    rows = np.atleast_2d(np.clip(to_plain_array("edges", edges), -OPEN_EDGE, OPEN_EDGE))
    if rows.ndim != 2 or len(rows) not in (1, plane_count) or rows.shape[1] < 2:
        raise InputError(f"edges has shape {rows.shape}; give 1 or {plane_count} rows of 2 or more")
    if not (np.diff(rows) >= 0).all():
        raise InputError("edges must be in increasing order, with no NaN; sort each row")
    return np.broadcast_to(rows, (plane_count, rows.shape[1]))


def _compute_centres(edges: np.ndarray) -> tuple[float, ...]:
    """Return the centre of each bin. An open bin counts as wide as its neighbour."""
    finite = edges[abs(edges) < OPEN_EDGE]
    if len(finite) < len(edges):
        finite = np.pad(finite, 1, "reflect", reflect_type="odd")
    return tuple(((finite[:-1] + finite[1:]) / 2).tolist())


@dataclass(frozen=True)
class Quantiles(Pilot):
    """One map's inner edges for a histogram, shape (planes, bins - 1); NaN for a flat plane.

    The quantiles are even steps of a normal distribution, since the tails constrain the most.
    """

    histogram: Histogram
    bins: int = QUANTILE_BIN_COUNT

    def __call__(self, kappa: np.ndarray, footprints: Sequence[Footprint]) -> np.ndarray:
        (image,), (footprint,) = kappa, footprints
        planes = self.histogram.compute_planes(image, footprint)
        return np.array([self._compute_quantiles(plane, footprint) for plane in planes])

    def _compute_quantiles(self, plane: np.ndarray, footprint: Footprint) -> np.ndarray:
        peak_count = len(find_peaks(plane, footprint.counted))
        if peak_count == 0:
            return np.full(self.bins - 1, np.nan)
        tail_fraction = max(_MIN_TAIL_PEAK_COUNT / peak_count, _MIN_TAIL_FRACTION)
        normal = NormalDist()
        tail_z = normal.inv_cdf(min(tail_fraction, 1 / self.bins))
        probabilities = [normal.cdf(step * tail_z) for step in np.linspace(1, -1, self.bins - 1)]
        values = self.histogram.select_values(plane, footprint)
        return np.quantile(values, probabilities, method="weibull")


@dataclass(frozen=True)
class Rebinned(Statistic):
    """A histogram with these inner edges for each plane, and open bins at both ends."""

    histogram: Histogram
    cuts: tuple[tuple[float, ...], ...] = (
        tuple(np.linspace(-2, 2, QUANTILE_BIN_COUNT - 1).tolist()),
    )

    @property
    def pilot(self) -> Quantiles:
        return Quantiles(self.histogram)

    def fit(self, measured: Sequence[np.ndarray]) -> Rebinned:
        """Return a copy with the mean `Quantiles` as edges, rounded to agree across machines."""
        mean = np.nansum(measured, axis=0) / np.isfinite(measured).sum(axis=0).clip(1)
        rows = mean.reshape(-1, QUANTILE_BIN_COUNT - 1)
        return replace(self, cuts=tuple(tuple(float(f"{q:.3g}") for q in row) for row in rows))

    @property
    def is_additive(self) -> bool:  # type: ignore[override]
        return self.histogram.is_additive

    @property
    def _edges(self) -> np.ndarray:
        return np.array([[-OPEN_EDGE, *row, OPEN_EDGE] for row in self.cuts])

    def build_blocks(self, pixel_arcmin: float, sources: Sequence[str]) -> list[Block]:
        return self.histogram.build_blocks(pixel_arcmin, sources, self._edges)

    def __call__(self, kappa: np.ndarray, footprints: Sequence[Footprint]) -> np.ndarray:
        return self.histogram(kappa, footprints, self._edges)
