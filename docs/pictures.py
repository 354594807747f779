"""Draw the manual's pictures into docs/pictures/.

    python docs/pictures.py COSMOS.fits COMPARISON MEASUREMENT FORECAST

The first argument is the catalogue of Schrabback et al. (2010). The others are the directories of
three finished studies: the default one, and those of measurements.md and forecasts.md.
"""

import io
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import massmap
from massmap.report.figure_specs import list_figures, render_figure

OUTPUT_DIRECTORY = Path(__file__).parent / "pictures"
MAX_BYTES = 150_000


def save_png(name: str, png: bytes) -> None:
    """Write a picture, with fewer colours if it would otherwise be large."""
    image, path = Image.open(io.BytesIO(png)).convert("RGB"), OUTPUT_DIRECTORY / f"{name}.png"
    image.save(path, optimize=True)
    if path.stat().st_size > MAX_BYTES:
        image.quantize(128).save(path, optimize=True)


def save_figure(name: str, figure: Figure, dpi: int = 90) -> None:
    png = io.BytesIO()
    figure.savefig(png, dpi=dpi)
    save_png(name, png.getvalue())


def create_axes_row(count: int, height: float) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(10, height), layout="constrained")
    return figure, figure.subplots(1, count, subplot_kw={"xticks": [], "yticks": []})


def plot_e_and_b_modes() -> Figure:
    """Plot the shear around an overdensity, around a void, and in a pure B mode."""
    y, x = np.mgrid[-3:3:120j, -3:3:120j]
    u = (x**2 + y**2) / 2
    kappa = np.exp(-u)
    tangential = -np.expm1(-u) / u - kappa
    gamma = -tangential * np.exp(2j * np.arctan2(y, x))
    cases = {
        "E mode: a lump of mass": (gamma, kappa),
        "E mode: a void": (-gamma, -kappa),
        "B mode: lensing does not make this": (1j * gamma, 0 * kappa),
    }
    figure, axes = create_axes_row(3, 3.6)
    subsample = np.s_[5::10, 5::10]
    headless = {"headwidth": 1, "headlength": 0, "headaxislength": 0, "pivot": "middle"}
    for ax, (title, (shear, mass)) in zip(axes, cases.items(), strict=True):
        ax.imshow(mass, "RdBu_r", vmin=-1.3, vmax=1.3, extent=(-3, 3, -3, 3), origin="lower")
        stick = abs(shear[subsample]) * np.exp(0.5j * np.angle(shear[subsample]))
        ax.quiver(
            x[subsample], y[subsample], stick.real, stick.imag, scale=4, width=0.008, **headless
        )
        ax.set_title(title)
    return figure


def plot_analysis_steps() -> Figure:
    """Plot one simulated field at each step from the true convergence to a statistic."""
    model = massmap.forward_model({"survey": {"tiles": 1, "side_pixels": 96, "fill": 1}})
    figure, axes = create_axes_row(4, 2.9)
    for sigma_8 in (0.65, 0.95):
        tile = model({"sigma_8": sigma_8}, seed=0)
        finished = massmap.map_shear(tile.shears[0], rng=np.random.default_rng(0))
        heights = [peak.snr for peak in finished.peaks(None, 2)]
        axes[3].hist(heights, np.arange(2, 11), histtype="step", label=rf"$\sigma_8$ = {sigma_8}")
    axes[3].set(title="4. Count of peaks", xlabel="S/N", xticks=[2, 6, 10], yticks=[0, 20, 40])
    axes[3].legend(frameon=False)
    images = {
        "1. True convergence": tile.kappa[0],
        r"2. Noisy shear, $\gamma_1$": tile.shears[0].gamma.real,
        "3. Mass map": finished.e,
    }
    for ax, (title, image) in zip(axes, images.items(), strict=False):
        low, high = np.quantile(image, [0.005, 0.998])
        ax.imshow(image, "magma", vmin=low, vmax=high, origin="lower", interpolation="nearest")
        ax.set_title(title)
    return figure


def draw_cosmos(path: str) -> None:
    """Save the figures of `massmap map`, and the shear profile of the highest peak."""
    catalogue, rng = massmap.Catalogue(path), np.random.default_rng(0)
    (field,) = massmap.Fields(catalogue, aperture_arcmin=8)
    ks = massmap.map_shear(field.shear, wcs=field.wcs, rng=rng)
    save_figure("cosmos", massmap.plot_map(ks), dpi=80)
    aperture = massmap.map_shear(field.shear, "aperture_mass", wcs=field.wcs, rng=rng)
    save_figure("aperture_mass", massmap.plot_map(aperture), dpi=80)

    rings = massmap.shear_profile(catalogue, ks.peaks()[0])
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="radius (arcmin)", ylabel="reduced shear")
    axes.axhline(0, color="0.6", linewidth=0.8)
    axes.errorbar(rings["radius"], rings["gt"], rings["gt_err"], fmt="o", label="tangential, gt")
    axes.errorbar(1.04 * rings["radius"], rings["gx"], rings["gx_err"], fmt="x", label="cross, gx")
    axes.legend(frameon=False)
    save_figure("profile", figure)


def draw_study(directory: str, names: dict[str, str]) -> None:
    """Save some of the figures of a study's report, each under a new name."""
    results = massmap.load_results(directory)
    for spec in list_figures(results):
        if name := names.get(spec.section + spec.suffix):
            png, _ = render_figure(results, spec)
            image, thumbnail = Image.open(io.BytesIO(png)), io.BytesIO()
            image.thumbnail((850, 640))
            image.save(thumbnail, "png")
            save_png(name, thumbnail.getvalue())


if __name__ == "__main__":
    cosmos, comparison, measurement, forecast = sys.argv[1:]
    save_figure("modes", plot_e_and_b_modes())
    save_figure("chain", plot_analysis_steps())
    draw_cosmos(cosmos)
    draw_study(comparison, {"merits": "merits", "maps": "methods"})
    draw_study(measurement, {"measurement": "measurement", "data_vector": "data_vector"})
    draw_study(forecast, {"scales": "forecast"})
