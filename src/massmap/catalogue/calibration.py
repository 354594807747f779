"""Calibration of measured shapes, ellipticities or distortions, into shear.

A shear changes which galaxies are selected, their source bins and their weights. DES repeats these
for images sheared by +-0.01 in each component, under names with the suffixes 1p, 1m, 2p and 2m.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

from massmap.catalogue.catalogue import Catalogue
from massmap.catalogue.columns import ColumnRoles
from massmap.catalogue.selection import Cut, RowBlock, RowSelection, list_optional_cuts
from massmap.catalogue.shape_noise import WeightClasses, histogram_by_octave, sum_by_octave
from massmap.io.paths import split_name
from massmap.io.tables import open_tables
from massmap.utils.errors import InputError, require_positive

_DISTORTION_NAME = re.compile("regauss|distortion", re.IGNORECASE)
# A component of galaxies' ellipticities scatters by about 0.26, and of their distortions by 0.4.
MIN_DISTORTION_SCATTER, _MAX_DISTORTION_SCATTER = 0.375, 0.6
# <|e|^4> / <|e|^2>^2 is 2 for a Gaussian. Ellipticities that noise has made as wide as distortions
# have that or more. Distortions crowd against their bound of 1, and have about 1.6.
_MAX_KURTOSIS = 1.85
_MIN_CUT_MODULUS = 0.97  # catalogues cut |e| at 1 or above
_CUT_QUANTILE = 0.99  # ignores outliers beyond the cut
# In simulations, a gradual cut above 1 lowers the kurtosis by 0.02 to 0.04 from a sharp cut's, and
# noisy distortions by 0.07 to 0.12. The standard error is _KURTOSIS_ERROR / sqrt(galaxy count).
_GRADUAL_CUT_TOLERANCE, _KURTOSIS_ERROR = 0.04, 0.85
_MODULUS_STEP = 0.025  # the bin width of the histogram of |e|; 1 is an edge
_MODULUS_BINS = 80  # up to |e| = 2
_MIN_VARIANCE = 1e-4  # keeps a Rice distribution wider than the step of the integral over it
# The Weibull scale and exponent, the rms noise, and the scatter of the noise's logarithm.
_FIT_START = 0.35, 2, 0.15, 0.3
_FIT_BOUNDS = (0.05, 1), (1, 3), (0, 0.7), (0, 0.8)

_SHEAR_STEP = 0.02  # the difference between the two applied shears
_BIN_SUFFIX = re.compile(r"_bin(\d+)$")

Term = float | str  # a number, or a column's name
_Means = dict[str | tuple[str, int], float]


def require_ellipticity_name(columns: ColumnRoles) -> None:
    """Raise InputError if the name of the e1 column states that it holds distortions."""
    if _DISTORTION_NAME.search(columns.get_name("e1")):
        raise _build_distortion_error(columns)


def require_ellipticity_distribution(shapes: np.ndarray, columns: ColumnRoles) -> None:
    """Raise InputError if `shapes` are as wide as distortions, with a short tail that is no cut."""
    if len(shapes) < 100:
        return
    squares = abs(shapes - shapes.mean()) ** 2
    if not MIN_DISTORTION_SCATTER < np.sqrt(squares.mean() / 2) < _MAX_DISTORTION_SCATTER:
        return
    error = 2 / np.sqrt(len(shapes))
    has_short_tail = _compute_kurtosis(squares) < min(_MAX_KURTOSIS, 2 - 4 * error)
    if has_short_tail and not _matches_truncated_gaussian(abs(shapes) ** 2):
        raise _build_distortion_error(columns)


def _build_distortion_error(columns: ColumnRoles) -> InputError:
    return InputError(
        f"the shapes in {columns.get_name('e1')} look like distortions, which "
        "respond 1.7 times as much to shear as ellipticities do; give --shapes distortion, or "
        "--shapes ellipticity if they are not"
    )


def _compute_kurtosis(squares: np.ndarray, weights: np.ndarray | None = None) -> float:
    return np.average(squares**2, weights=weights) / np.average(squares, weights=weights) ** 2


def _matches_truncated_gaussian(squares: np.ndarray) -> bool:
    """Return whether a cut on |e| explains the short tail of these values of |e|^2.

    Noisy ellipticities are Gaussian or heavier-tailed below the cut. Their kurtosis is therefore
    at least that of the Gaussian with the same cut and variance, and that of distortions is lower.
    """
    if squares.max() < _MIN_CUT_MODULUS**2:
        return False
    limit = np.quantile(squares, _CUT_QUANTILE)
    scaled = squares[squares <= limit] / limit
    # |e|^2 of a Gaussian is exponential. Tabulate its truncated moments against the rate.
    grid = (np.arange(200) + 0.5) / 200
    densities = np.exp(-np.outer(np.linspace(12, 0, 61), grid))
    means = densities @ grid / densities.sum(axis=1)
    expected = np.interp(scaled.mean(), means, [_compute_kurtosis(grid, d) for d in densities])
    tolerance = _GRADUAL_CUT_TOLERANCE * (limit > 1) + 3.5 * _KURTOSIS_ERROR / np.sqrt(len(scaled))
    return bool(_compute_kurtosis(scaled) > expected - tolerance)


def _histogram_moduli(blocks: Iterable[RowBlock]) -> np.ndarray:
    """Return the fraction of the weight in each bin of |e|, without the outlying weights."""
    classes = WeightClasses()
    sums = np.zeros(())
    for rows in blocks:
        weight = rows.roles["weight"]
        index = np.minimum(abs(rows.shape) / _MODULUS_STEP, _MODULUS_BINS).astype(int)
        classes.add_galaxies(weight, rows.shape)
        sums = sums + histogram_by_octave(weight, index, _MODULUS_BINS + 1)
    return np.array([classes.compute_inlier_mean(row) for row in sums[:_MODULUS_BINS]])


def _estimate_noise_variance(histogram: np.ndarray) -> float:
    """Fit one component's mean noise variance to `_histogram_moduli`, by maximum likelihood.

    A true distortion is below 1, so the tail beyond 1 separates noise from intrinsic scatter.
    Without such a tail the result is 0. In the model, the intrinsic ellipticity's modulus has a
    Weibull distribution truncated at 1. The noise is Gaussian, and its standard deviation is
    lognormal among the galaxies. The measured modulus is then a mixture of Rice distributions.
    """
    from scipy.optimize import minimize  # SciPy is slow to import
    from scipy.special import i0e

    # A cut on |e| may have truncated the last bin, so the fit ends before it.
    histogram = np.trim_zeros(histogram, "b")[:-1]
    if len(histogram) < round(1 / _MODULUS_STEP):
        return 0.0
    measured = (np.arange(len(histogram))[:, None] + 0.5) * _MODULUS_STEP
    edges = np.arange(0, 1 + _MODULUS_STEP / 4, _MODULUS_STEP / 2).clip(max=1)
    intrinsic = (edges[1:] + edges[:-1]) / 2
    ellipticity_edges = edges / (1 + np.sqrt(1 - edges**2))
    nodes, node_weights = np.polynomial.hermite_e.hermegauss(5)

    def compute_cost(parameters: np.ndarray) -> float:
        scale, exponent, noise_rms, log_scatter = parameters
        prior = np.diff(-np.exp(-((ellipticity_edges / scale) ** exponent)))
        variance = noise_rms**2 * np.exp(2 * log_scatter * (nodes[:, None, None] - log_scatter))
        variance += _MIN_VARIANCE
        rice = measured / variance * np.exp(-((measured - intrinsic) ** 2) / (2 * variance))
        density = node_weights @ (rice * i0e(measured * intrinsic / variance) @ prior) + 1e-12
        # Per 1,000 galaxies, so that the optimiser's default tolerance resolves the minimum.
        return -1000 * float(histogram @ np.log(density / density.sum()))

    return float(minimize(compute_cost, _FIT_START, bounds=_FIT_BOUNDS).x[2] ** 2)


def _build_sheared_catalogue(
    catalogue: Catalogue, columns: ColumnRoles, suffix: str
) -> Catalogue | None:
    """Return the unsheared shapes, selected and weighted as in the images sheared by `suffix`.

    Return None if the files lack the sheared row lists, weights or source bins, or if nothing in
    the selection has a sheared version.
    """
    path = catalogue.files[0]
    available = {f"{table.name}/{name}" for table in open_tables(path) for name in table.columns}
    available |= set(columns.table.columns)
    join, join_columns = _find_sheared_join(catalogue.join, suffix)

    def find_sheared_column(name: str) -> str | None:
        if name.removeprefix("joined/") in join_columns:
            return name
        bare_name = name.removeprefix("main/")
        paths = (f"{columns.table.name}/{bare_name}", name.lstrip("/"))
        candidates = [_rename_group(option, suffix) for option in paths if "unsheared" in option]
        return next(filter(available.__contains__, (*candidates, f"{name}_{suffix}")), None)

    roles = [role for role in ("weight", "z") if role in columns.roles]
    sheared = {role: find_sheared_column(columns.get_name(role)) for role in roles}
    rows = [_find_sheared_rows(path, source, suffix) for source in catalogue.row_lists]
    if None in (*sheared.values(), *rows):
        return None
    cuts = [*catalogue.cuts, *list_optional_cuts(catalogue, columns)]
    sheared_cuts = [
        cut.replace(name := Cut.parse(cut).column, find_sheared_column(name) or name, 1)
        for cut in cuts
    ]
    if not (sheared or rows) and sheared_cuts == cuts:
        return None
    return replace(
        catalogue,
        survey=None,
        table=columns.table.name,
        columns=catalogue.columns | {role: name for role, name in sheared.items() if name},
        cuts=tuple(sheared_cuts),
        rows=tuple(filter(None, rows)),
        join=join,
    )


def _get_published_response(catalogue: Catalogue, columns: ColumnRoles) -> tuple[float, str]:
    """Return the survey's published selection response of the selected bins, and a description.

    Bins are recognised by row lists named *_bin1, *_bin2, ..., or by a z column named bhat, which
    counts from 0. Any other selection gets the mean of all bins.
    """
    published = dict(enumerate(catalogue.published_selection_responses or (), 1))
    if not published:
        return 0.0, "omitted, as the files lack the sheared selections"
    bins = [int(match[1]) for rows in catalogue.row_lists if (match := _BIN_SUFFIX.search(rows))]
    if not bins and catalogue.z_range:
        low, high = catalogue.z_range
        if columns.get_name("z").lower().endswith("bhat"):
            bins = [number for number in published if low < number - 1 <= high]
    bins = [number for number in bins if number in published] or list(published)
    label = "value of bin" if len(bins) == 1 else "mean of bins"
    response = float(np.mean([published[number] for number in bins]))
    return response, f"the published {label} {', '.join(map(str, bins))}"


def _rename_group(name: str, suffix: str) -> str:
    return f"sheared_{suffix}".join(name.rsplit("unsheared", 1))


def _find_sheared_join(join: Path | None, suffix: str) -> tuple[Path | None, list[str]]:
    """Return the sheared version of the second table, and its columns; or else `join` and none."""
    if join:
        path, name = split_name(join)
        pattern = (
            re.escape(_rename_group(name.strip("/"), suffix)) if name else f".*sheared_{suffix}"
        )
        if not name or "unsheared" in name:
            for table in open_tables(path):
                if re.fullmatch(pattern, table.name):
                    return Path(f"{path}:{table.name}"), list(table.columns)
    return join, []


def _find_sheared_rows(path: Path, source: str, suffix: str) -> str | None:
    """Return the sheared version of a row list: select_1p, select_1p_bin1 or select_bin1_1p."""
    from massmap.io.row_lists import has_row_list  # h5py is slow to import

    candidates = f"{source}_{suffix}", _BIN_SUFFIX.sub(rf"_{suffix}\g<0>", source)
    return next((name for name in candidates if name != source and has_row_list(path, name)), None)


def list_term_columns(catalogue: Catalogue) -> list[str]:
    """Return the names of the columns that the calibration reads."""
    terms = catalogue.m, catalogue.distortion_rms, *_get_responses(catalogue)
    return [term for term in (*terms, *(catalogue.offset or ())) if isinstance(term, str)]


@dataclass(frozen=True)
class Calibration:
    """The correction from measured shapes to shear, in the file's own frame.

    The shear is (e / responsivity - offset - mean) / divisor. The responsivity is 2R for
    distortions and 1 for ellipticities, and the divisor is (1 + m) times the mean response.
    That includes any selection response, which `note` then states for the user.
    """

    responsivity: float
    offset: tuple[Term, Term]
    mean: complex
    divisor: float
    note: str | None = None

    @staticmethod
    def from_selection(catalogue: Catalogue, selection: RowSelection) -> Calibration:
        """Compute a catalogue's calibration. Column means take one pass over the rows."""
        offset = catalogue.offset or (0.0, 0.0)
        needs_means = catalogue.subtract_mean or catalogue.shapes == "distortion"
        means = _compute_means(selection) if needs_means or list_term_columns(catalogue) else {}

        def get_mean(term: Term) -> float:
            return means[term, 1] if isinstance(term, str) else term

        responsivity = _compute_responsivity(catalogue, selection, means)
        response = float(np.mean([get_mean(term) for term in _get_responses(catalogue)]))
        note = None
        if catalogue.published_selection_responses is not None:
            selection_response, origin = _compute_selection_response(catalogue, selection)
            response += selection_response
            note = f"Selection response: {selection_response:.4f} ({origin})"
        assert not isinstance(catalogue.m, tuple)  # each source bin is calibrated alone
        bias = 1 + get_mean(catalogue.m or 0.0)
        for name, value in {"2R": responsivity, "the response": response, "1 + m": bias}.items():
            require_positive(name, value)
        mean = 0j
        if catalogue.subtract_mean:
            mean = complex(means["e1"], means["e2"]) / responsivity
            mean -= complex(*map(get_mean, offset))
        return Calibration(responsivity, offset, mean, bias * response, note)

    def __call__(self, rows: RowBlock) -> tuple[np.ndarray, np.ndarray]:
        """Return the two calibrated shear components of a block of rows."""

        def calibrate(role: str, term: Term, mean: float) -> np.ndarray:
            offset = rows.extras[term] if isinstance(term, str) else term
            return (rows.roles[role] / self.responsivity - (offset + mean)) / self.divisor

        offset1, offset2 = self.offset
        return calibrate("e1", offset1, self.mean.real), calibrate("e2", offset2, self.mean.imag)


def _compute_selection_response(catalogue: Catalogue, selection: RowSelection) -> tuple[float, str]:
    """Return the selection response, averaged over both components, and a description.

    It is the change in the mean unsheared shape between the selections at opposite shears.
    """
    response = 0.0
    for component, (suffix, sign) in product("12", [("p", 1), ("m", -1)]):
        sheared = _build_sheared_catalogue(catalogue, selection.columns, component + suffix)
        if sheared is None:
            return _get_published_response(catalogue, selection.columns)
        means = _compute_means(RowSelection(sheared, list_term_columns(catalogue)))
        response += sign * means[f"e{component}"] / _SHEAR_STEP / 2
    return response, "computed from the sheared selections"


def _compute_responsivity(catalogue: Catalogue, selection: RowSelection, means: _Means) -> float:
    """Return 2R = 2 (1 - e_rms^2) for distortions (Bernstein & Jarvis 2002), or else 1."""
    rms = catalogue.distortion_rms
    if catalogue.shapes not in (None, "ellipticity", "distortion"):
        raise InputError(f"shapes must be ellipticity or distortion, got {catalogue.shapes!r}")
    if catalogue.shapes == "ellipticity":
        return 1.0
    if rms is not None:
        return 2 * (1 - (means[rms, 2] if isinstance(rms, str) else rms**2))
    if catalogue.shapes is None:
        return 1.0
    # Measurement noise adds to the scatter, but does not lower the response.
    return 2 - means["|e|^2"] + 2 * _estimate_noise_variance(_histogram_moduli(selection))


def _get_responses(catalogue: Catalogue) -> tuple[Term, ...]:
    response = 1.0 if catalogue.response is None else catalogue.response
    return tuple(response) if isinstance(response, list | tuple) else (response,)


def _compute_means(selection: RowSelection) -> _Means:
    """Return the weighted means of e1, e2, |e|^2 and, by (name, power), the other columns.

    Galaxies with an outlying weight are omitted.
    """
    classes = WeightClasses()
    sums = np.zeros(())
    for rows in selection:
        weight, e1, e2 = (rows.roles[role] for role in ("weight", "e1", "e2"))
        terms: dict[str | tuple[str, int], np.ndarray] = {"e1": e1, "e2": e2}
        terms["|e|^2"] = e1**2 + e2**2
        terms |= {(name, p): values**p for name, values in rows.extras.items() for p in (1, 2)}
        classes.add_galaxies(weight, rows.shape)
        sums = sums + sum_by_octave(weight, terms.values())
    if not sums.any():
        raise selection.build_empty_error()
    return dict(zip(terms, map(classes.compute_inlier_mean, sums), strict=True))
