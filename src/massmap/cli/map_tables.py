"""The tables of peaks and of shear profiles that ``massmap map`` writes."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from massmap.catalogue.counted import CountedCatalogue
from massmap.catalogue.profile import Position, compute_profiles, parse_edges, resolve_centres
from massmap.mapping.finished import Finished, Peak
from massmap.mapping.noise import FalsePeaks
from massmap.utils.errors import InputError

PRINTED_PEAK_COUNT = 5
_SIGNIFICANT_SNR = 3.0


class PeakList:
    """The significant peaks of every tile of each source bin, and at least the highest few."""

    def __init__(self) -> None:
        self._peaks: dict[int, list[Peak]] = defaultdict(list)
        self._false_peaks: dict[int, list[FalsePeaks]] = defaultdict(list)

    def add_map(self, source_bin: int, finished: Finished) -> None:
        """Collect the peaks of one map."""
        significant = finished.peaks(None, _SIGNIFICANT_SNR)
        has_enough = len(significant) >= PRINTED_PEAK_COUNT
        self._peaks[source_bin] += significant if has_enough else finished.peaks(PRINTED_PEAK_COUNT)
        self._false_peaks[source_bin].append(finished.false_peaks)

    def rank_peaks(self, source_bin: int) -> list[Peak]:
        """Return a bin's peaks, highest first, with the false peaks expected in all its tiles."""
        peaks = sorted(self._peaks[source_bin], key=lambda peak: -peak.snr)
        heights = [peak.snr for peak in peaks]
        expected = np.sum([count(heights) for count in self._false_peaks[source_bin]], axis=0)
        return [replace(p, expected_false=n) for p, n in zip(peaks, expected.tolist(), strict=True)]

    @property
    def last_bin_peaks(self) -> list[Peak]:
        """The peaks of the last source bin, whose ranks the command prints."""
        return self.rank_peaks(max(self._peaks))

    def write(self, path: Path, is_on_sky: bool) -> None:
        """Save the significant peaks as CSV."""
        header = [*(("ra", "dec") if is_on_sky else ("x", "y")), "snr", "kappa", "expected_false"]
        has_bins = len(self._peaks) > 1
        with path.open("w", newline="") as file:
            table = csv.writer(file, lineterminator="\n")
            table.writerow([*header, "source_bin"] if has_bins else header)
            for source_bin in self._peaks:
                for peak in self.rank_peaks(source_bin):
                    row = [f"{coordinate:.6f}" for coordinate in peak.position]
                    row += [f"{peak.snr:.3f}", f"{peak.kappa:.5g}", f"{peak.expected_false:.3g}"]
                    if peak.snr > _SIGNIFICANT_SNR:
                        table.writerow([*row, source_bin + 1] if has_bins else row)

    def format_summary(self, is_on_sky: bool) -> str:
        """Return a table of the highest peaks, and the count of significant ones."""
        first, second = ("RA", "Dec") if is_on_sky else ("x", "y")
        caption = "  (in the last bin)" if len(self._peaks) > 1 else ""
        peaks = self.last_bin_peaks
        lines = [f"peak {first:>9} {second:>9}    S/N    kappa{caption}"]
        for rank, peak in enumerate(peaks[:PRINTED_PEAK_COUNT], 1):
            lon, lat = peak.position
            lines.append(f"{rank:4} {lon:9.4f} {lat:9.4f} {peak.snr:6.1f} {peak.kappa:8.4f}")
        count = sum(peak.snr > _SIGNIFICANT_SNR for peak in peaks)
        false_count = sum(f(_SIGNIFICANT_SNR) for f in self._false_peaks[max(self._peaks)])
        lines.append(
            f"Peaks above an S/N of {_SIGNIFICANT_SNR:g}: {count:,}, where noise alone would give "
            f"{false_count:,.1f}"
        )
        return "\n".join(lines)


@dataclass(frozen=True)
class ProfileRequest:
    """The requested shear profiles.

    Attributes:
        centres: The centre of each profile: a position, or the rank of a peak counted from 1.
        edges_arcmin: The radii between the rings, or None for the default ones.
    """

    centres: list[int | Position]
    edges_arcmin: np.ndarray | None

    @staticmethod
    def from_options(texts: list[str], radii: Sequence[float] | None) -> ProfileRequest:
        """Parse the texts of --profile, and check the radii of --radii."""
        edges = parse_edges(radii) if radii else None
        return ProfileRequest(list(map(_parse_centre, texts)), edges)

    def write(
        self, paths: list[Path], catalogues: Sequence[CountedCatalogue], peaks: PeakList
    ) -> None:
        """Save each profile as CSV, with the rings of one source bin after those of another."""
        if not self.centres:
            return
        from astropy.table import vstack  # slow to import

        ranked = peaks.last_bin_peaks
        if invalid := [c for c in self.centres if isinstance(c, int) and c > len(ranked)]:
            raise InputError(f"--profile is {invalid[0]}, but only {len(ranked)} peaks are listed")
        centres = [ranked[c - 1] if isinstance(c, int) else c for c in self.centres]
        positions = resolve_centres(catalogues[-1], centres)  # the ranks are the last bin's
        by_bin = [
            compute_profiles(catalogue, positions, self.edges_arcmin) for catalogue in catalogues
        ]
        for path, tables in zip(paths, zip(*by_bin, strict=True), strict=True):
            stacked = vstack(list(tables), metadata_conflicts="silent")
            if len(tables) > 1:
                row_counts = list(map(len, tables))
                stacked["source_bin"] = np.repeat(1 + np.arange(len(tables)), row_counts)
            stacked.write(path, format="ascii.csv")


def _parse_centre(text: str) -> int | Position:
    if text.isdecimal() and int(text) > 0:
        return int(text)
    try:
        lon, lat = map(float, text.split(","))
    except ValueError:
        raise InputError(f"--profile is {text}; give a peak's rank, or RA,DEC in degrees") from None
    return lon, lat
