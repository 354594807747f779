"""Compare a stated n(z) with the redshift estimates in the catalogue itself."""

from dataclasses import replace

import numpy as np

from massmap.catalogue.counted import CountedCatalogue
from massmap.catalogue.duplicates import UniqueSelection
from massmap.utils.errors import InputError

QUARTILES = np.array([0.25, 0.5, 0.75])
_REDSHIFT_EDGES = np.linspace(0, 10, 2001)  # values beyond these are placeholders or magnitudes
# In units of 1 + z. A photometric scatter of 0.1 (1 + z), twice that of current surveys, moves the
# quartiles of a narrow bin by 0.067 (1 + z).
_QUARTILE_TOLERANCE = 0.1
_MAX_LABEL_COUNT = 11  # the integers up to 10; real redshifts fill more steps of the histogram
_ORDER_TOLERANCE = 0.05  # source bins whose medians differ by less have no definite order


def measure_quartile_bounds(counted: CountedCatalogue) -> np.ndarray:
    """Return the lower and upper bound on each weighted quartile of z, shape (2, 3).

    The bounds put the galaxies without a redshift below or above all others. They are infinite
    if the catalogue has no unambiguous z column, or one with as few values as bin labels have.
    """
    catalogue = counted.reader.catalogue
    unbounded = np.outer([-np.inf, np.inf], np.ones(len(QUARTILES)))
    histogram, row_count = np.zeros(len(_REDSHIFT_EDGES) - 1), 0
    try:
        z_range = catalogue.z_range or (0, np.inf)
        selection = UniqueSelection(replace(catalogue, z_range=z_range), [])
        if counted.reader.selection.duplicate_count:
            selection.drop_duplicates()
        for rows in selection:
            z = rows.roles["z"]
            histogram += np.histogram(z, _REDSHIFT_EDGES, weights=rows.roles["weight"])[0]
            row_count += int(np.count_nonzero((z >= 0) & (z <= _REDSHIFT_EDGES[-1])))
    except InputError:
        return unbounded
    if np.count_nonzero(histogram) <= _MAX_LABEL_COUNT:
        return unbounded
    known_fraction = min(row_count / counted.scan.used_count, 1)
    cumulative = np.r_[0, histogram.cumsum()] * known_fraction / histogram.sum()
    levels = np.array([QUARTILES - (1 - known_fraction), QUARTILES])
    return np.interp(levels, cumulative, _REDSHIFT_EDGES, left=-np.inf, right=np.inf)


def require_matching_redshifts(stated: np.ndarray, bounds: np.ndarray) -> None:
    """Raise InputError if the catalogue's redshifts contradict the n(z) of a source bin.

    Args:
        stated: (bins, 3), the quartiles of each source bin's n(z).
        bounds: (bins, 2, 3), the result of `measure_quartile_bounds` for each source bin.
    """
    lower, upper = bounds[:, 0], bounds[:, 1]
    measured = stated.clip(lower, upper)
    is_offset = (abs(stated - measured) > _QUARTILE_TOLERANCE * (1 + measured)).any(axis=1)
    is_farther_in_catalogue = lower[:, None, 1] > upper[None, :, 1] + _ORDER_TOLERANCE
    is_nearer_in_nz = stated[:, None, 1] < stated[None, :, 1] - _ORDER_TOLERANCE
    is_misordered = (is_farther_in_catalogue & is_nearer_in_nz).any(axis=1)
    for index in np.flatnonzero(is_offset | is_misordered)[:1]:
        in_nz, in_catalogue = (", ".join(f"{z:.2f}" for z in q[index]) for q in (stated, measured))
        raise InputError(
            f"the n(z) of source bin {index + 1} has quartiles z = {in_nz}, but the catalogue's "
            f"redshifts have {in_catalogue}; give survey.sources the n(z) of the selected "
            "galaxies, in the order of their bins"
        )
