"""The maps and pictures that ``massmap map`` writes, and the summary that it prints."""

import re
import shlex
import sys
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from massmap.cli.map_paths import OutputPaths
from massmap.cli.map_tables import PRINTED_PEAK_COUNT, PeakList, ProfileRequest
from massmap.io.fits_maps import QUOTE_BEFORE_SLASH
from massmap.mapping.finished import Finished, FinishedMap
from massmap.mapping.flat import map_shear
from massmap.mapping.inputs import Fields, SphericalFields
from massmap.mapping.mosaic import Mosaic
from massmap.mapping.sphere import map_sphere
from massmap.report.map_plot import compute_colour_limits, plot_map
from massmap.utils.files import write_atomically


def write_maps(
    fields: Fields | SphericalFields,
    outputs: OutputPaths,
    profiles: ProfileRequest,
    options: dict[str, Any],
    aperture_arcmin: float | None,
) -> None:
    """Write every map, picture and table, or none of them; then print the highest peaks.

    The options are the arguments that `map_shear` and `map_sphere` share.
    """
    peaks = PeakList()
    smoothings: set[float] = set()
    b_mode_rms: list[float] = []
    command = {"COMMAND": (_format_command(["massmap", *sys.argv[1:]]), "")}
    for note in fields.notes:
        print(note)
    with write_atomically(*outputs.paths) as names:
        temporary = dict(zip(outputs.paths, names, strict=True))
        for source_bin, tile, finished in _generate_maps(fields, options, aperture_arcmin):
            recorded = replace(finished, origin=finished.origin | command)
            recorded.write_directly(temporary[outputs.get_map_path(source_bin, tile)])
            peaks.add_map(source_bin, finished)
            if tile == 0:  # the most populated tile sets the colour scale of all
                limits = compute_colour_limits(finished)
            picture = outputs.get_picture_path(source_bin, tile)
            _save_figure(plot_map(finished, limits=limits), temporary[picture], outputs)
            if isinstance(finished, FinishedMap) and fields.tiles > 1:
                if tile == 0:
                    mosaic = Mosaic(finished)
                mosaic.add_tile(finished)
                if tile == fields.tiles - 1:
                    highest = peaks.rank_peaks(source_bin)[:PRINTED_PEAK_COUNT]
                    figure = plot_map(mosaic.build_map(), limits=limits, peaks=highest)
                    _save_figure(figure, temporary[outputs.get_picture_path(source_bin)], outputs)
            smoothings.add(finished.smoothing_arcmin)
            b_mode_rms.append(float(np.sqrt(np.mean(finished.snr_b[finished.mask] ** 2))))
        peaks.write(temporary[outputs.peak_path], finished.is_on_sky)
        profiles.write([temporary[p] for p in outputs.profile_paths], fields.catalogues, peaks)
    print(_format_resolution(finished, smoothings, options["smoothing_arcmin"]))
    print(f"Scatter of SNR_B: {_format_range(b_mode_rms, '.2f')} (noise alone gives 1)")
    print(peaks.format_summary(finished.is_on_sky))
    maps = str(outputs.get_map_path(0, 0))
    if len(fields) > 1:
        maps += f" and {len(fields) - 1} more maps"
    others = outputs.get_picture_path(0), outputs.peak_path, *outputs.profile_paths
    print(f"Wrote {maps}, {', '.join(map(str, others))}")


def _format_command(arguments: list[str]) -> str:
    """Join `arguments` for a shell, in double quotes if single ones would end the FITS card."""
    command = shlex.join(arguments)
    if not QUOTE_BEFORE_SLASH.search(command):
        return command
    return " ".join(a if shlex.quote(a) == a else _double_quote(a) for a in arguments)


def _double_quote(argument: str) -> str:
    """Double-quote `argument`, with single quotes around each character that a shell expands."""
    return '"' + re.sub(r'["$`\\]|!(?!=)', lambda match: f"\"'{match[0]}'\"", argument) + '"'


def _save_figure(figure: Figure, path: Path, outputs: OutputPaths) -> None:
    if outputs.picture_format == "png":
        figure.savefig(path, pil_kwargs={"compress_level": 1})
    else:
        figure.savefig(path, dpi=250)


def _generate_maps(
    fields: Fields | SphericalFields, options: dict[str, Any], aperture_arcmin: float | None
) -> Iterator[tuple[int, int, Finished]]:
    """Make the maps one at a time, and yield (source bin, tile, map) for each."""
    if isinstance(fields, SphericalFields):
        for source_bin, shear in enumerate(fields):
            yield source_bin, 0, map_sphere(shear, **options)
        return
    for field in fields:
        finished = map_shear(field.shear, wcs=field.wcs, aperture_arcmin=aperture_arcmin, **options)
        yield field.source_bin, field.tile, finished


def _format_resolution(
    last: Finished, smoothings: set[float], requested_arcmin: float | None
) -> str:
    """Return a line with the pixel size, and the smoothing or the aperture."""
    pixels = f"Pixels of {last.pixel_arcmin:.3g}'"
    if last.aperture_arcmin:
        return f"{pixels}, and an aperture of {last.aperture_arcmin:g}'"
    if not max(smoothings):
        return f"{pixels}, not smoothed"
    was_raised = requested_arcmin is not None and max(smoothings) > requested_arcmin
    reason = ", the minimum that the pixels and galaxies allow" if was_raised else ""
    return f"{pixels}, smoothed by {_format_range(smoothings, 'g')}'{reason}"


def _format_range(values: Collection[float], format_spec: str) -> str:
    """Return "min to max", or one value if both format alike."""
    low, high = format(min(values), format_spec), format(max(values), format_spec)
    return low if low == high else f"{low} to {high}"
