"""Redshift distributions of source galaxies."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from massmap.core.maps import ALL, SourceBins
from massmap.utils.arrays import to_plain_array
from massmap.utils.errors import InputError

MAX_REDSHIFT = 30
# Steps of 0.01 up to z = 4, and then of 1% in 1 + z. The first ones are finer, since the lensing of
# nearby sources changes quickly with their distance.
REDSHIFTS = np.r_[
    np.arange(0.0005, 0.1, 0.001),
    np.arange(0.105, 4, 0.01),
    np.geomspace(5.005, 1 + MAX_REDSHIFT, 180) - 1,
]
_EDGES = np.r_[0, (REDSHIFTS[:-1] + REDSHIFTS[1:]) / 2, MAX_REDSHIFT]
# A shift stops where only this fraction of a bin is left at z > 0; tails of outliers are smaller.
_MIN_KEPT_FRACTION = 0.1
# Calibrated tables dip below zero, but negative counts beyond this fraction are an input error.
_MAX_NEGATIVE_FRACTION = 0.2


@dataclass(frozen=True)
class Sources:
    """Source galaxies: how many lie at each redshift, in each source bin.

    Build them with `Sources.tabulated` or `Sources.read`.

    Attributes:
        counts: For each source bin, the galaxies per square arcminute at each of `REDSHIFTS`.
    """

    counts: tuple[tuple[float, ...], ...]

    @staticmethod
    def tabulated(z: ArrayLike, nz: ArrayLike, density: ArrayLike) -> Sources:
        """Build sources from a table of n(z), which is linear between its rows and 0 beyond them.

        The table is integrated exactly, so narrow spikes and long tails keep their galaxies.

        Args:
            z: Increasing redshifts.
            nz: n(z) in any normalisation, with one row for each source bin. Slightly negative
                entries are kept.
            density: The galaxies per square arcminute in each bin.
        """
        z = to_plain_array("z", z).astype(float)
        density = np.atleast_1d(to_plain_array("density", density, "arcmin-2")).astype(float)
        rows = np.atleast_2d(np.array(nz, object))
        if rows.shape != (len(density), len(z)) or len(z) < 2 or not (np.diff(z) > 0).all():
            raise InputError(
                f"z must be increasing and nz have shape {len(density), len(z)}, got {rows.shape}"
            )
        unit = str(getattr(nz, "unit", None) or "")  # any unit is valid, since n(z) is normalised
        rows = np.atleast_2d(to_plain_array("nz", nz, unit)).astype(float)
        if not (np.isfinite(rows).all() and np.isfinite(z).all() and (density > 0).all()):
            raise InputError("each source bin needs a finite n(z), and a density above 0")
        if rows[:, z > MAX_REDSHIFT].any():
            raise InputError(f"n(z) reaches z = {z[-1]:g}; give sources within z = {MAX_REDSHIFT}")
        counts = np.array([_integrate_table(z, row) for row in rows])
        negative, positive = -counts.clip(max=0).sum(axis=1), counts.clip(0).sum(axis=1)
        if not (negative < _MAX_NEGATIVE_FRACTION * positive).all():
            raise InputError(
                "the n(z) of a source bin is zero or largely negative; check its table"
            )
        return Sources._from_array(counts * (density / counts.sum(axis=1))[:, None])

    @staticmethod
    def read(
        path: str | Path | Sequence[str | Path],
        density: ArrayLike,
        table: str | Sequence[str] | None = None,
    ) -> Sources:
        """Read n(z) from any files that `read_redshifts` accepts.

        Args:
            path: A file of n(z), a wildcard, or a list of those.
            density: The galaxies per square arcminute in each bin.
            table: The table to read if a file has several: a name, a wildcard, or a list of those.
        """
        from massmap.io.redshifts import read_redshifts  # the readers are slow to import

        z, nz = read_redshifts(path, table)
        if np.size(density) != len(nz):
            raise InputError(
                f"{path} has n(z) for {len(nz)} source bins, but density has {np.size(density)} "
                "values; give one for each bin"
            )
        return Sources.tabulated(z, nz, density)

    @staticmethod
    def _from_array(counts: np.ndarray) -> Sources:
        return Sources(tuple(map(tuple, counts.tolist())))

    @property
    def densities(self) -> np.ndarray:
        """Galaxies per square arcminute in each bin."""
        return np.sum(self.counts, axis=1)

    @property
    def shares(self) -> np.ndarray:
        """The fraction of each bin's galaxies that lies at each of `REDSHIFTS`."""
        return np.array(self.counts) / self.densities[:, None]

    def shares_within(self, z: np.ndarray) -> np.ndarray:
        """Return the fraction of each bin's galaxies below each redshift in `z`."""
        return np.array([np.interp(z, _EDGES, np.r_[0, row.cumsum()]) for row in self.shares])

    def merged(self, bins: SourceBins = ALL) -> Sources:
        """Return the sources with these bins, indexed from 0, merged into one; by default all."""
        counts = np.array(self.counts)[list(bins) if bins else slice(None)]
        return Sources._from_array(counts.sum(axis=0, keepdims=True))

    def shifted(self, dz: ArrayLike) -> Sources:
        """Return the sources shifted in redshift by `dz`: a scalar, or one value for each bin.

        The part of n(z) that moves below z = 0 is dropped, and each bin keeps its density.
        """
        if not np.any(dz):
            return self
        pairs = zip(np.array(self.counts), np.broadcast_to(dz, len(self.counts)), strict=True)
        return Sources._from_array(np.array([_shift_counts(row, shift) for row, shift in pairs]))


def _shift_counts(counts: np.ndarray, dz: float) -> np.ndarray:
    """Return n(z - dz) at z > 0, renormalised. `dz` is clipped to keep `_MIN_KEPT_FRACTION`."""
    fraction_behind = counts[::-1].cumsum()[::-1] / counts.sum()
    dz = max(dz, -_EDGES[:-1][fraction_behind >= _MIN_KEPT_FRACTION][-1])
    kept = counts * ((_EDGES[1:] + dz) / np.diff(_EDGES)).clip(0, 1)
    return _deposit_on_grid(REDSHIFTS + dz, kept * (counts.sum() / kept.sum()))


def _integrate_table(z: np.ndarray, nz: np.ndarray) -> np.ndarray:
    """Integrate a piecewise linear n(z) into galaxy counts at `REDSHIFTS`."""
    edges = np.union1d(z, REDSHIFTS).clip(max(z[0], 0), z[-1])
    midpoints = (edges[:-1] + edges[1:]) / 2
    return _deposit_on_grid(midpoints, np.interp(midpoints, z, nz) * np.diff(edges))


def _deposit_on_grid(z: np.ndarray, galaxies: ArrayLike) -> np.ndarray:
    """Deposit galaxies linearly on the two nearest `REDSHIFTS`, preserving their mean redshift."""
    size = len(REDSHIFTS)
    index = np.interp(z, REDSHIFTS, np.arange(size))
    below = index.astype(int).clip(max=size - 2)
    upper = np.asarray(galaxies) * (index - below)
    return np.bincount(below, galaxies - upper, size) + np.bincount(below + 1, upper, size)


def build_stage4_sources() -> Sources:
    """Return 30 galaxies/arcmin^2, n ~ z^2 exp(-(z/z0)^1.5) with median 0.9, in four equal bins."""
    z = np.arange(0.005, 4, 0.01)
    nz = z**2 * np.exp(-((z * 1.412 / 0.9) ** 1.5))
    below = np.r_[0, np.cumsum(nz)] / nz.sum()
    quartile_bins = [np.diff(below.clip(b / 4, (b + 1) / 4)) for b in range(4)]
    return Sources.tabulated(z, quartile_bins, [7.5] * 4)


def build_des_y1_sources() -> Sources:
    """Return four gamma distributions with the DES Y1 means and densities, and assumed widths."""
    z = np.arange(0.005, 4, 0.01)
    mean, width = np.array([[0.403, 0.560, 0.773, 0.984], [0.24, 0.22, 0.20, 0.24]])[..., None]
    nz = z ** ((mean / width) ** 2 - 1) * np.exp(-z * mean / width**2)
    return Sources.tabulated(z, nz, [1.47, 1.46, 1.50, 0.73])


SOURCES = {"stage4": build_stage4_sources, "des_y1": build_des_y1_sources}
