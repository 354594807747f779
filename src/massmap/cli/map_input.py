"""The input of ``massmap map``: a catalogue, gridded shear or HEALPix maps."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from massmap.catalogue.catalogue import Catalogue
from massmap.catalogue.gridded import GriddedShear
from massmap.catalogue.healpix_shear import HealpixShear, is_healpix
from massmap.mapping.inputs import Fields, SphericalFields
from massmap.utils.errors import InputError

Source = Catalogue | GriddedShear | list[HealpixShear]

_MAP_FILE_OPTIONS = {"g2", "variance", "sigma", "components", "counts", "mask"}
_SIGN_OPTIONS = {"frame", "flip_e1", "flip_e2"}
_GRID_OPTIONS = _MAP_FILE_OPTIONS | _SIGN_OPTIONS | {"pixel"}
_HEALPIX_OPTIONS = _MAP_FILE_OPTIONS | _SIGN_OPTIONS | {"columns", "ordering", "nside"}
# The arguments of the command that do not describe its input.
_OTHER_ARGUMENTS = {"catalogue", "output", "picture", "profile", "radii", "overwrite"}
_OTHER_ARGUMENTS |= {"method", "smoothing", "aperture", "spectrum", "seed"}


def parse_input_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return those of the command's arguments that were given and describe the input, parsed."""
    parsers: dict[str, Callable[[Any], Any]] = {
        "columns": lambda pairs: dict(pair.partition("=")[::2] for pair in pairs),
        "cuts": tuple,
        "rows": tuple,
        "distortion_rms": _parse_number_or_column,
        "z_edges": partial(parse_numbers, "--z-edges"),
        "m": lambda m: parse_numbers("--m", m) if "," in m else _parse_number_or_column(m),
        "response": _parse_response,
        "offset": lambda texts: tuple(map(_parse_number_or_column, texts)),
    }
    return {
        name: parsers[name](value) if value and name in parsers else value
        for name, value in arguments.items()
        if value is not None and name not in _OTHER_ARGUMENTS
    }


def identify_source(paths: list[Path], given: dict[str, Any]) -> Source:
    """Identify the input in `paths`; raise InputError for an option that does not apply to it."""
    options = {name: value for name, value in given.items() if name not in ("nside", "pixel")}
    if "g2" in given and len(paths) > 1:
        raise InputError("gridded shear has one map of g1; give one file before --g2")
    files = paths if "g2" in given else Catalogue(tuple(paths)).files
    first = files[0]
    columns = given.get("columns") or {}
    if is_healpix(first, columns, is_gridded="g2" in given, has_join="join" in given):
        _reject_options(given.keys() - _HEALPIX_OPTIONS, "does not apply to HEALPix maps")
        if len(files) > 1:
            noise_options = given.keys() & {"counts", "sigma", "variance"}
            _reject_options(noise_options, "can serve only one source bin")
        return [part for path in files for part in HealpixShear(path, **options).source_bins()]
    _reject_options(given.keys() & {"ordering"}, "applies only to HEALPix maps")
    if "g2" in given:
        _reject_options(given.keys() - _GRID_OPTIONS, "applies only to catalogues")
        return GriddedShear(first, pixel_arcmin=given.get("pixel"), **options)
    _reject_options(given.keys() & _MAP_FILE_OPTIONS, "applies only to gridded shear, with --g2")
    if "nside" in given:
        _reject_options(given.keys() & {"pixel"}, "cannot go with --nside, which sets the pixels")
    return Catalogue(tuple(paths), **options)


def read_fields(
    source: Source, nside: int | None, pixel_arcmin: float | None, aperture_arcmin: Any
) -> Fields | SphericalFields:
    """Return the `Fields` of `source`, or its `SphericalFields` if the map is a HEALPix one."""
    if isinstance(source, GriddedShear) or (isinstance(source, Catalogue) and nside is None):
        return Fields(source, pixel_arcmin, aperture_arcmin=aperture_arcmin)
    return SphericalFields(source, nside)


def parse_numbers(option: str, text: str) -> tuple[float, ...]:
    """Parse the comma-separated value of `option`."""
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise InputError(f"{option} must be comma-separated numbers, got {text}") from None


def _parse_number_or_column(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _parse_response(text: str) -> float | tuple[float, ...] | tuple[str, ...]:
    """Parse a number, a number for each source bin, or the names of the columns to average."""
    parts = text.split(",")
    if all(isinstance(_parse_number_or_column(part), str) for part in parts):
        return tuple(parts)
    return parse_numbers("--response", text) if len(parts) > 1 else float(text)


def _reject_options(names: set[str], reason: str) -> None:
    if names:
        raise InputError(f"the option for {min(names)} {reason}; omit it")
