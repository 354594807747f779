"""``massmap map``."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from massmap.mapping.methods import METHOD_MODULES
from massmap.utils.errors import InputError


def _Option(metavar: str, text: str, *names: str) -> Any:
    """Declare an option that has no default to show. The name follows that of `typer.Option`."""
    return Option(*names, metavar=metavar, help=text, show_default=False)


def run_map_command(
    catalogue: Annotated[
        list[Path],
        Argument(help="Tables of galaxies or of HEALPix shear; or, with --g2, g1's map."),
    ],
    output: Annotated[
        Path,
        _Option(
            "OUT.fits", "A picture and a list of peaks are written next to it.", "--output", "-o"
        ),
    ],
    method: Annotated[
        str, Option(metavar="NAME", help=f"One of {', '.join(METHOD_MODULES)}.")
    ] = "ks",
    pixel: Annotated[
        float | None, _Option("ARCMIN", "Side of a pixel.  [default: from the catalogue]")
    ] = None,
    nside: Annotated[int | None, _Option("N", "Make one HEALPix map, at this resolution.")] = None,
    smoothing: Annotated[
        float | None, _Option("ARCMIN", "Gaussian sigma.  [default: from the data]")
    ] = None,
    aperture: Annotated[
        float | None,
        _Option("ARCMIN", "Radius of the aperture mass.  [default: from the data]"),
    ] = None,
    profile: Annotated[
        list[str] | None,
        _Option("RANK|RA,DEC", "Write the shear profile of this peak or position; repeatable."),
    ] = None,
    radii: Annotated[str | None, _Option("R0,R1,...", "Edges of its rings, in arcmin.")] = None,
    picture: Annotated[Literal["png", "pdf"], Option(help="The pictures' format.")] = "png",
    spectrum: Annotated[
        Path | None,
        _Option("FILE", "A table of ell and C_ell.  [default: a fit to the data]"),
    ] = None,
    frame: Annotated[
        Literal["west", "east", "healpix"] | None,
        Option(help="The shear's convention.  [default: west; healpix for HEALPix maps]"),
    ] = None,
    flip_e1: Annotated[bool, Option("--flip-e1", help="Negate e1.")] = False,
    flip_e2: Annotated[bool, Option("--flip-e2", help="Negate e2.")] = False,
    survey: Annotated[
        str | None,
        _Option("NAME", "des_y1, des_y3, kids_1000, kids_legacy, hsc_y3, unions or euclid."),
    ] = None,
    table: Annotated[str | None, _Option("NAME", "Extension number, or HDF5 path.")] = None,
    columns: Annotated[
        list[str] | None,
        _Option("ROLE=NAME", "For ra, dec, x, y, e1, e2, weight or z; repeatable.", "--column"),
    ] = None,
    position_unit: Annotated[str | None, _Option("UNIT", "Such as deg, rad or arcsec.")] = None,
    cuts: Annotated[
        list[str] | None, _Option("TEST", "Such as 'flags == 0'; repeatable.", "--cut")
    ] = None,
    join: Annotated[Path | None, _Option("FILE", "More columns for the same rows.")] = None,
    rows: Annotated[
        list[str] | None,
        _Option("NAME", "HDF5 list of rows to keep; repeat for source bins."),
    ] = None,
    z_range: Annotated[
        tuple[float, float] | None, _Option("LOW HIGH", "Keep LOW < z <= HIGH.")
    ] = None,
    z_edges: Annotated[
        str | None, _Option("Z0,Z1,...", "A map for each source bin, all on one grid.")
    ] = None,
    shapes: Annotated[
        Literal["ellipticity", "distortion"] | None,
        Option(help="What e1 and e2 are.  [default: ellipticity]"),
    ] = None,
    distortion_rms: Annotated[
        str | None, _Option("VALUE", "Intrinsic scatter of distortions, or a column.")
    ] = None,
    m: Annotated[
        str | None,
        _Option("VALUE", "Multiplicative bias: a column, or M or M1,M2,...", "--m"),
    ] = None,
    response: Annotated[
        str | None, _Option("VALUE", "Mean response: R or R1,R2,...; or columns: R11,R22.")
    ] = None,
    offset: Annotated[
        tuple[str, str] | None, _Option("C1 C2", "Additive bias, or columns.")
    ] = None,
    subtract_mean: Annotated[bool | None, _Option("", "Remove the mean shape.")] = None,
    true_shear: Annotated[
        bool | None, Option("--true-shear", help="Simulated shapes hold shear, not reduced shear.")
    ] = None,
    g2: Annotated[Path | None, _Option("FILE", "Gridded: the second component.", "--g2")] = None,
    variance: Annotated[Path | None, _Option("FILE", "Gridded: noise variance.")] = None,
    sigma: Annotated[Path | None, _Option("FILE", "Gridded: noise standard deviation.")] = None,
    components: Annotated[
        Literal["one", "both"] | None, Option(help="Gridded: the components in that noise.")
    ] = None,
    counts: Annotated[Path | None, _Option("FILE", "Gridded: galaxies per pixel.")] = None,
    mask: Annotated[Path | None, _Option("FILE", "Gridded: observed above 0.5.")] = None,
    ordering: Annotated[
        Literal["ring", "nested"] | None, Option(help="HEALPix: that of files which state none.")
    ] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="For noise draws and sampling.")] = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing output.")] = False,
) -> None:
    """Make a mass map, with its noise, from a shear catalogue, gridded shear or HEALPix maps."""
    arguments = dict(locals())
    import numpy as np

    from massmap.catalogue.catalogue import Catalogue
    from massmap.cli.map_input import (
        identify_source,
        parse_input_options,
        parse_numbers,
        read_fields,
    )
    from massmap.cli.map_paths import OutputPaths
    from massmap.cli.map_tables import ProfileRequest

    input_options = parse_input_options(arguments)
    outputs = OutputPaths(output, picture, len(profile or ()))
    source = identify_source(catalogue, input_options)
    if (profile or radii) and not (profile and isinstance(source, Catalogue)):
        raise InputError("a shear profile needs --profile, and a catalogue of galaxies; give both")
    edges = parse_numbers("--radii", radii) if radii else None
    profiles = ProfileRequest.from_options(profile or [], edges)
    inputs = list(catalogue if g2 else Catalogue(tuple(catalogue)).files)
    if isinstance(source, Catalogue):
        inputs += source.other_files
    inputs += [path for path in (g2, variance, sigma, counts, mask, spectrum) if path]
    outputs.require_writable(inputs, overwrite)  # before the catalogue is read
    has_healpix_bins = isinstance(source, list) and len(source) > 1
    if spectrum and (z_edges or len(rows or ()) > 1 or has_healpix_bins):
        raise InputError(
            "each source bin has a spectrum of its own; omit --spectrum, or map one bin at a time "
            "with --z-range"
        )
    if aperture is not None and method != "aperture_mass":
        raise InputError("--aperture is the radius for --method aperture_mass; give both")
    radius = "usual" if method == "aperture_mass" and aperture is None else aperture
    fields = read_fields(source, nside, pixel, radius)
    outputs = replace(outputs, bin_count=fields.source_bins, tile_count=fields.tiles)
    outputs.require_writable(inputs, overwrite)

    from massmap.cli.map_output import write_maps
    from massmap.io.small_tables import read_spectrum

    prior = read_spectrum(spectrum) if spectrum else None
    rng = np.random.default_rng(seed)
    options = {"method": method, "smoothing_arcmin": smoothing, "spectrum": prior, "rng": rng}
    write_maps(fields, outputs, profiles, options, aperture)
    if stale := outputs.find_stale_files():
        print(f"Not from this run: {', '.join(path.name for path in stale)}")
