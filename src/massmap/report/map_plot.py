"""Plots of flat and HEALPix maps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.visualization.wcsaxes import WCSAxes
from astropy.visualization.wcsaxes.frame import EllipticalFrame, RectangularFrame
from astropy.wcs import WCS
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke

from massmap.catalogue.tiling import find_bounding_circle
from massmap.core.healpix import (
    compute_pixel_arcmin,
    dilate_mask,
    find_pixel_centres,
    find_pixels,
    infer_nside,
)
from massmap.core.maps import MassMap
from massmap.mapping.finished import Finished, FinishedMap, FinishedSphere, Peak
from massmap.mapping.methods.lognormal import LognormalPosterior
from massmap.mapping.methods.registry import METHODS
from massmap.utils.arrays import to_plain_array
from massmap.utils.errors import InputError

_MAX_SIDE_PIXELS = 1200  # along the longer side
_MAX_RADIUS_DEGREES = 80  # a wider field is shown on the full sky
_MAX_SAMPLE_COUNT = 100_000  # the number of pixel centres from which the extent is estimated
_AXIS_LABELS = {
    "RA": "Right ascension",
    "DEC": "Declination",
    "GLON": "Galactic longitude",
    "GLAT": "Galactic latitude",
    "X": "x (arcmin)",
    "Y": "y (arcmin)",
}
_MASK_COLOUR = "0.8"
_PEAK_COLOUR = "cyan"
_CORE_COLOUR = "lime"
_CONTOUR_COLOUR = "white"
_POSITION_COLOUR = "springgreen"
_COLOUR_MAP = colormaps["magma"].with_extremes(bad=_MASK_COLOUR)
_MAX_PEAK_COUNT = 60  # the number of peaks that the lowest contour may enclose
_MIN_CONTOUR_SNR = 3
_CONTOUR_STEPS = 1, 5 / 3, 7 / 3  # each contour's level over that of the lowest
_PANEL_INCHES = 4.8  # the longer side of a panel
_LEFT, _BOTTOM, _TOP = 1.0, 0.65, 0.6  # the margins of a panel, in inches
_BAR_INCHES = 1.35  # the width reserved for a colour bar
_LEGEND_INCHES = 0.35  # the height of the legend

_Limits = tuple[float, float]


def _project_healpix(visible: np.ndarray, is_galactic: bool = False) -> tuple[WCS, np.ndarray]:
    """Build an equal-area grid that contains the True pixels of a HEALPix map.

    Returns:
        The grid's WCS, and the (ny, nx) HEALPix pixel under each grid pixel; -1 is off the sky.
    """
    nside = infer_nside(len(visible)) or 1
    indices = np.flatnonzero(visible)
    lon, lat = find_pixel_centres(nside, indices[:: 1 + len(indices) // _MAX_SAMPLE_COUNT])
    centre, radius = find_bounding_circle(lon, lat)
    is_full_sky = radius > _MAX_RADIUS_DEGREES
    wcs = WCS(naxis=2)
    names = ("GLON", "GLAT") if is_galactic else ("RA--", "DEC-")
    wcs.wcs.ctype = [f"{name}-{'AIT' if is_full_sky else 'ZEA'}" for name in names]
    wcs.wcs.crval, wcs.wcs.cdelt, wcs.wcs.crpix = (0, 0), (-1, 1), (1, 1)
    if is_full_sky:
        high = np.degrees([2 * np.sqrt(2), np.sqrt(2)])
        low = -high
    else:
        wcs.wcs.crval, wcs.wcs.lonpole = centre, 180
        degrees = np.array(wcs.wcs_world2pix(lon, lat, 0))
        border = 0.03 * radius + compute_pixel_arcmin(nside) / 60
        low, high = degrees.min(axis=1) - border, degrees.max(axis=1) + border
    step = (high - low).max() / _MAX_SIDE_PIXELS
    wcs.wcs.cdelt, wcs.wcs.crpix = (-step, step), 0.5 - low / step
    y, x = np.indices(np.ceil((high - low) / step - 1e-6).astype(int)[::-1])
    lon, lat = wcs.wcs_pix2world(x, y, 0)
    is_on_sky = np.isfinite(lat)
    pixels = np.full(lat.shape, -1)
    pixels[is_on_sky] = find_pixels(nside, lon[is_on_sky], lat[is_on_sky])
    return wcs, pixels


@dataclass(frozen=True, eq=False)
class _MapView:
    """The layout of a map in an image.

    Call it with any of the map's arrays, to get a masked image in the pixels of the image.

    Attributes:
        visible: True for the map's pixels that are drawn in colour.
        wcs: The coordinates of the image's pixels, if the map has any.
        pixels: For a HEALPix map, the index of the map's pixel under each pixel of the image, or
            -1 off the sky. It is None for a flat map.
    """

    visible: np.ndarray
    wcs: WCS | None = None
    pixels: np.ndarray | None = None

    @staticmethod
    def from_map(kappa: MassMap) -> _MapView:
        """Return the view of a map: a HEALPix map is projected, and a flat one is not."""
        if isinstance(kappa, FinishedSphere):
            visible = dilate_mask(kappa.mask, 1) & kappa.surveyed
            return _MapView(visible, *_project_healpix(visible, kappa.is_galactic))
        if isinstance(kappa, FinishedMap):
            return _MapView(kappa.surveyed, kappa.wcs)
        visible = np.ones(kappa.e.shape, bool)
        if kappa.e.ndim == 1:
            return _MapView(visible, *_project_healpix(visible))
        return _MapView(visible)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        if self.pixels is None:
            return np.ma.masked_array(image, ~self.visible)
        is_hidden = (self.pixels < 0) | ~self.visible[self.pixels]
        return np.ma.masked_array(image[self.pixels], is_hidden)

    @property
    def shape(self) -> tuple[int, ...]:
        """The (ny, nx) of the image's pixels."""
        return (self.visible if self.pixels is None else self.pixels).shape

    def add_axes(self, figure: Figure, box: tuple[float, float, float, float]) -> Any:
        """Add labelled axes in `box`, with a graticule if the map has celestial coordinates."""
        if self.wcs is None:
            return figure.add_axes(box, xlabel="x (pixels)", ylabel="y (pixels)")
        is_full_sky = self.wcs.wcs.ctype[0].endswith("AIT")
        frame = EllipticalFrame if is_full_sky else RectangularFrame
        axes: Any = figure.add_axes(box, projection=self.wcs, frame_class=frame)
        for coordinate in axes.coords:
            name = self.wcs.wcs.ctype[coordinate.coord_index].split("-")[0]
            coordinate.set_axislabel(" " if is_full_sky else _AXIS_LABELS.get(name, name))
            coordinate.set_ticklabel(exclude_overlapping=True)
            if self.wcs.has_celestial:
                coordinate.set_format_unit("deg", decimal=True)
                coordinate.grid(color="0.55", linewidth=0.4)
        if is_full_sky:
            axes.coords[0].set_ticks(spacing=60 * units.deg)
            axes.coords[1].set_ticks(spacing=30 * units.deg)
            axes.coords[0].set_ticklabel(color="0.2", backgroundcolor=(1, 1, 1, 0.6), size=7)
        elif self.pixels is not None:  # meridians crowd together on the side that faces a pole
            axes.coords[0].set_ticklabel_position("bt")
            axes.coords[0].set_axislabel_position("b")
        return axes

    def get_transform(self, axes: Any) -> Any:
        """Return the transform from the image's pixels to `axes`, which may have another WCS."""
        if isinstance(axes, WCSAxes) and self.wcs is not None and axes.wcs is not self.wcs:
            return axes.get_transform(self.wcs)
        return axes.transData

    def to_pixels(self, positions: Any) -> tuple[np.ndarray, np.ndarray]:
        """Convert a SkyCoord, or a pair of arrays (RA and Dec, or x and y), to pixels."""
        is_on_sky = self.wcs is not None and self.wcs.has_celestial
        if not (is_on_sky and isinstance(positions, SkyCoord)):
            unit = "deg" if is_on_sky else "arcmin"
            if isinstance(positions, SkyCoord) or len(positions) != 2:
                raise InputError("positions must be two arrays: RA and Dec, or x and y")
            first, second = (to_plain_array("positions", values, unit) for values in positions)
            if self.wcs is None:
                return first, second
            if not is_on_sky:
                return self.wcs.world_to_pixel_values(first, second)
            positions = SkyCoord(first, second, unit="deg")
        assert self.wcs is not None
        return self.wcs.world_to_pixel(positions)


@dataclass(frozen=True)
class _Panel:
    """An image with its title, and the S/N map whose contours are drawn over it."""

    title: str
    image: np.ndarray
    limits: _Limits
    label: str
    snr: np.ndarray | None = None


def plot_map(
    kappa: MassMap,
    ax: Axes | None = None,
    *,
    positions: Any = None,
    peaks: Sequence[Peak] | None = None,
    contours: Sequence[float] | None = None,
    limits: _Limits | None = None,
) -> Figure:
    """Draw any method's map, flat or HEALPix, and return the figure.

    A finished map is drawn on sky axes, with holes in grey, contours of S/N and its highest peaks
    numbered. Its B mode goes beside it on the same colour scale, or else its standard deviation.

    Args:
        kappa: The map.
        ax: Your own axes, on which the E mode alone is drawn. Make them with
            `projection=kappa.wcs`, or with any other WCS, to get sky coordinates.
        positions: Positions to mark, as a SkyCoord or as a pair of arrays: RA and Dec in degrees,
            or x and y.
        peaks: The peaks to number; by default the highest five. An empty list gives none.
        contours: The S/N of each contour; by default 3, 5 and 7, or higher ones on a deep map.
        limits: The ends of the colour scale; by default they follow the map.
    """
    view = _MapView.from_map(kappa)
    panels = _build_panels(kappa, limits or compute_colour_limits(kappa))
    axes_list = _create_axes(view, panels) if ax is None else [ax]
    levels = _choose_contour_levels(kappa) if contours is None else sorted(contours)
    for axes, panel in zip(axes_list, panels, strict=False):
        has_colour_bar = axes is axes_list[-1] or panel.limits != panels[-1].limits
        _draw_panel(axes, view, panel, levels, has_colour_bar)
    handles = _draw_markers(axes_list[0], view, kappa, peaks, positions)
    figure = cast(Figure, axes_list[0].get_figure(root=True))
    if ax is None and isinstance(kappa, Finished):
        handles = {"masked": Patch(color=_MASK_COLOUR)} | handles
        if levels:
            listed = ", ".join(f"{level:g}" for level in levels)
            dark_border = [withStroke(linewidth=7, foreground="0.3")]
            handles[f"S/N of {listed}"] = Line2D(
                [], [], color=_CONTOUR_COLOUR, path_effects=dark_border
            )
        figure.legend(
            handles.values(), handles, loc="lower left", ncols=5, frameon=False, markerscale=0.6
        )
    return figure


def compute_colour_limits(kappa: MassMap) -> _Limits:
    """Return the default limits of a map's colour scale."""
    return _compute_limits(kappa.e[kappa.mask] if isinstance(kappa, Finished) else kappa.e)


def _compute_limits(values: np.ndarray) -> _Limits:
    low, high = np.quantile(values, [0.002, 0.9998])
    return float(low), float(high)


def _build_panels(kappa: MassMap, limits: _Limits) -> list[_Panel]:
    if not isinstance(kappa, Finished):
        panels = [_Panel("E mode", kappa.e, limits, "convergence")]
        if isinstance(kappa, LognormalPosterior):
            limits = _compute_limits(kappa.std)
            panels.append(_Panel("Posterior standard deviation", kappa.std, limits, ""))
        return panels
    title, label = METHODS[kappa.method].label, "convergence"
    if kappa.aperture_arcmin:
        title, label = f"{title} within {kappa.aperture_arcmin:g}'", "aperture mass"
    elif kappa.smoothing_arcmin:
        title += f", smoothed by {kappa.smoothing_arcmin:g}'"
    first = _Panel(title, kappa.e, limits, label, kappa.peak_snr)
    if kappa.b is None:
        limits = _compute_limits(kappa.std[kappa.mask])
        return [first, _Panel("Standard deviation", kappa.std, limits, "")]
    title = "B mode, which lensing does not make"
    return [first, _Panel(title, kappa.b, limits, label, kappa.snr_b)]


def _choose_contour_levels(kappa: MassMap) -> list[float]:
    """Return S/N levels, of which the lowest encloses at most `_MAX_PEAK_COUNT` peaks."""
    if not isinstance(kappa, Finished):
        return []
    highest = kappa.peaks(_MAX_PEAK_COUNT, _MIN_CONTOUR_SNR)
    lowest = math.ceil(highest[-1].snr) if len(highest) == _MAX_PEAK_COUNT else _MIN_CONTOUR_SNR
    return [round(lowest * step) for step in _CONTOUR_STEPS]


def _create_axes(view: _MapView, panels: list[_Panel]) -> list[Any]:
    """Create a figure with axes side by side, or stacked if the map is wide."""
    aspect = float(np.clip(view.shape[0] / view.shape[1], 0.15, 2))
    is_stacked = aspect < 0.7
    width = 1.5 * _PANEL_INCHES if is_stacked else _PANEL_INCHES / max(aspect, 1)
    height = width * aspect
    if is_stacked:
        step = np.array([0, -(_BOTTOM + height + _TOP)])
    else:
        has_two_bars = panels[0].limits != panels[-1].limits
        step = np.array([_LEFT + width + (_BAR_INCHES if has_two_bars else 0), 0])
    extra_count = len(panels) - 1
    panel_size = np.array([_LEFT + width + _BAR_INCHES, _LEGEND_INCHES + _BOTTOM + height + _TOP])
    size = panel_size + extra_count * abs(step)
    figure = Figure(figsize=tuple(size), dpi=130)
    first = [_LEFT, size[1] - _TOP - height]
    corners = ((first + index * step) / size for index in range(len(panels)))
    return [view.add_axes(figure, (*corner, *([width, height] / size))) for corner in corners]


def _draw_panel(
    axes: Any, view: _MapView, panel: _Panel, levels: list[float], has_colour_bar: bool
) -> None:
    transform = view.get_transform(axes)
    low, high = panel.limits
    image = axes.imshow(
        view(panel.image), _COLOUR_MAP, origin="lower", vmin=low, vmax=high, transform=transform
    )
    if panel.snr is not None and levels and panel.snr.max() > levels[0]:
        axes.contour(
            view(panel.snr), levels, colors=_CONTOUR_COLOUR, linewidths=0.6, transform=transform
        )
    axes.set_title(panel.title, y=1, pad=8 if view.pixels is None else 22)
    if has_colour_bar:
        axes.figure.colorbar(image, axes.inset_axes((1.04, 0, 0.035, 1)), label=panel.label)


def _draw_markers(
    axes: Any, view: _MapView, kappa: MassMap, peaks: Sequence[Peak] | None, positions: Any
) -> dict[str, Any]:
    """Mark a tile's core, the peaks and `positions`; return the legend handle of each."""
    handles: dict[str, Any] = {}
    transform = view.get_transform(axes)
    style = {"transform": transform, "linestyle": "none", "scalex": False, "scaley": False}
    if isinstance(kappa, FinishedMap) and not np.array_equal(kappa.counted, kappa.mask):
        axes.contour(kappa.core, [0.5], colors=_CORE_COLOUR, linewidths=0.8, transform=transform)
        handles["core of this tile"] = Line2D([], [], color=_CORE_COLOUR)
    if peaks is None:
        peaks = kappa.peaks() if isinstance(kappa, Finished) else []
    if peaks:
        x, y = view.to_pixels(np.transpose([peak.position for peak in peaks]))
        ring = {"marker": "o", "markersize": 17, "markerfacecolor": "none", "color": _PEAK_COLOUR}
        (handles["peaks of highest S/N"],) = axes.plot(x, y, **ring, **style)
        for rank, position in enumerate(zip(x, y, strict=True), 1):
            axes.annotate(
                str(rank), position, (9, 7), transform, "offset points", color=_PEAK_COLOUR
            )
    if positions is not None:
        (handles["your positions"],) = axes.plot(
            *view.to_pixels(positions), marker="+", color=_POSITION_COLOUR, **style
        )
    return handles
