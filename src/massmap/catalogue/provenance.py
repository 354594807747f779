"""The provenance of a map's shear, as FITS header cards."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from massmap.catalogue.catalogue import Signs
from massmap.catalogue.counted import CountedCatalogue
from massmap.core.maps import Cards

_MAX_FILE_CARDS = 999  # a FITS keyword has at most eight characters


def build_catalogue_cards(counted: CountedCatalogue) -> Cards:
    """Return the cards for the files, columns, cuts, calibration and signs of one source bin."""
    catalogue = counted.reader.catalogue
    calibration, scan = counted.calibration, counted.scan
    z_range = "{:g} < z <= {:g}".format(*catalogue.z_range) if catalogue.z_range else None
    optional = {
        "SURVEY": (catalogue.survey, "preset"),
        "JOIN": (catalogue.join, "second table"),
        "ROWS": (", ".join(catalogue.row_lists), "lists of the rows kept"),
        "Z_RANGE": (z_range, "source bin"),
        "POS_UNIT": (catalogue.position_unit, "unit of the positions, if it was given"),
        "M_BIAS": (catalogue.m, "multiplicative bias, as given"),
        "RESPONSE": (catalogue.response, "response, as given"),
    }
    return {
        **_build_file_cards(catalogue.files),
        "IN_TABLE": (counted.columns.table.name, "table within the file"),
        "COLUMNS": (str(counted.columns), ""),
        "CUTS": (" and ".join(catalogue.cuts) or "none", ""),
        **{key: (str(value), comment) for key, (value, comment) in optional.items() if value},
        "CAL_2R": (calibration.responsivity, "shear = (e / CAL_2R - offset - mean) / CAL_DIV"),
        "CAL_OFF": (", ".join(map(str, calibration.offset)), "offset"),
        "CAL_MEAN": (f"{calibration.mean.real:.6g}, {calibration.mean.imag:.6g}", "mean"),
        "CAL_DIV": (calibration.divisor, "(1 + m) times the response"),
        "REDUCED": (counted.is_reduced, "whether the shapes are reduced shear"),
        "GALAXIES": (scan.used_count, "galaxies used"),
        "SIGMA_E": (scan.sigma_e, "shape noise of one component"),
        **_build_sign_cards(catalogue),
    }


def build_map_cards(files: Mapping[str, object], signs: Signs, components: str | None) -> Cards:
    """Return the cards for the file of each role and the signs, for shear read from maps."""
    roles = ", ".join(f"{role}=INPUT{number}" for number, role in enumerate(files, 1))
    noise: Cards = {"NOISE_OF": (components, "components in the noise map")} if components else {}
    cards = _build_file_cards(files.values()) | {"COLUMNS": (roles, "")}
    return cards | noise | _build_sign_cards(signs)


def _build_file_cards(files: Iterable[object]) -> Cards:
    names = [str(Path(str(file)).absolute()) for file in files]
    cards: Cards = {f"INPUT{n}": (name, "") for n, name in enumerate(names[:_MAX_FILE_CARDS], 1)}
    return {"NINPUT": (len(names), "number of input files"), **cards}


def _build_sign_cards(signs: Signs) -> Cards:
    return {
        "FRAME": (signs.frame or signs.default_frame, "convention of the input shear"),
        "FLIP_E1": (signs.flip_e1, "whether e1 was negated"),
        "FLIP_E2": (signs.flip_e2, "whether e2 was negated"),
    }
