"""Writing maps to FITS files."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS

from massmap.core.healpix import infer_nside
from massmap.core.maps import Cards
from massmap.core.spectrum import Spectrum

_CARD_LENGTH = 64  # characters, for a string value and its comment together
# astropy ends a string value at a quote that precedes a slash, even if the quote is doubled.
QUOTE_BEFORE_SLASH = re.compile(r"(' *)/")


def build_image_extensions(images: Mapping[str, np.ndarray], wcs: WCS) -> list[fits.ImageHDU]:
    """Return a named extension for each flat image, with its WCS."""
    return [
        fits.ImageHDU(np.ascontiguousarray(image, _select_dtype(image)), wcs.to_header(), name)
        for name, image in images.items()
    ]


def build_healpix_extension(maps: Mapping[str, np.ndarray], is_galactic: bool) -> fits.BinTableHDU:
    """Return a table in RING order, with a column for each HEALPix map."""
    (pixel_count,) = {len(values) for values in maps.values()}
    rows = np.empty(pixel_count, [(name, _select_dtype(values)) for name, values in maps.items()])
    for name, values in maps.items():
        rows[name] = values
    table = fits.BinTableHDU(rows, name="MAPS")
    table.header.update(PIXTYPE="HEALPIX", ORDERING="RING", NSIDE=infer_nside(pixel_count))
    table.header.update(INDXSCHM="IMPLICIT", OBJECT="FULLSKY", FIRSTPIX=0, LASTPIX=pixel_count - 1)
    table.header.update(COORDSYS="G" if is_galactic else "C")
    return table


def write_fits(path: Path, extensions: list, cards: Cards, prior: Spectrum | None) -> None:
    """Write a header of these cards, the extensions, and then any prior spectrum as a table."""
    hdus = fits.HDUList([fits.PrimaryHDU(), *extensions])
    for keyword, (value, comment) in cards.items():
        if isinstance(value, str):
            value = _escape_text(value)
            comment = comment if len(value) + value.count("'") + len(comment) < _CARD_LENGTH else ""
        hdus[0].header[keyword] = value, comment
    if prior is not None:
        rows = np.empty(len(prior.ell), [("ell", float), ("C_ell", float)])
        rows["ell"], rows["C_ell"] = prior.ell, prior.cl
        hdus.append(fits.BinTableHDU(rows, name="PRIOR"))
    hdus.writeto(path)


def _escape_text(text: str) -> str:
    """Return printable ASCII that astropy reads back unchanged, and `unicode_escape` decodes."""
    escaped = QUOTE_BEFORE_SLASH.sub(r"\1\\x2f", text.encode("unicode_escape").decode())
    # FITS ignores trailing spaces, and a trailing ampersand marks a continued value.
    return re.sub(r"[ &]$", lambda match: rf"\x{ord(match[0]):x}", escaped)


def _select_dtype(values: np.ndarray) -> str:
    return "u1" if values.dtype == bool else ">f4"
