"""The lognormal posterior's accuracy, coverage and time, on maps that it was not tuned on."""

import time

import numpy as np
from astropy.io import fits
from timing import DATA, print_header, print_row

import massmap
from massmap.core.filters import smooth_gaussian
from massmap.core.lensing import compute_shear
from massmap.mapping.fitted_spectrum import fit_spectrum
from massmap.simulation.sources import SOURCES
from massmap.simulation.survey import MockTiles


def _generate_kappatng_cases(rng):
    tng = np.load(DATA / "kappatng/benchmark.npz")
    kappa, spectrum = tng["kappa"], massmap.Spectrum(tng["ell"], tng["cl"])
    gamma = compute_shear(kappa)
    clean = massmap.ShearMap(gamma, tng["sigma"], tng["mask"], float(tng["pixel_arcmin"]))
    for _ in range(5):
        footprint = clean.footprint
        yield massmap.ShearMap.on(footprint, gamma + footprint.draw_noise(rng)), spectrum, kappa


def _generate_mice_cases(_):
    g1, g2, variance, kappa = (
        fits.getdata(DATA / f"mice/{name}.fits").astype(float)
        for name in ("g1", "g2", "variance", "kappa")
    )
    shear = massmap.ShearMap(g1 + 1j * g2, np.sqrt(variance / 2), variance < 1e10, 4.5)
    yield shear, fit_spectrum(shear), kappa


def _build_case_generator(name):
    def generate_cases(rng):
        cosmology, sources = massmap.Cosmology(0.31, 0.82, 0.68, -1), SOURCES[name]().merged()
        cone = massmap.LightCone(cosmology, sources, (200, 200), 1.0)
        tiles = MockTiles(3, (200, 200), 1.0, 0.85, tuple(sources.densities), seed=9)
        for tile in range(tiles.count):
            sky, (footprint,) = cone.sky(rng), tiles.footprints(tile)
            shear = massmap.ShearMap.on(footprint, sky.gamma[0] + footprint.draw_noise(rng))
            yield shear, massmap.limber_spectrum(cosmology, sources), sky.kappa[0]

    return generate_cases


def _compute_scores(shear, spectrum, truth, rng):
    mask, started = shear.mask, time.perf_counter()
    posterior = massmap.lognormal_posterior(shear, spectrum, rng=rng)
    seconds, mcalens_map = time.perf_counter() - started, massmap.mcalens(shear, spectrum).e
    # The benchmark's own convention: the masked error's mean is taken over all pixels.
    errors = [(e - truth - np.mean(mask * (e - truth)))[mask] for e in (posterior.e, mcalens_map)]
    rmse = [100 * np.sqrt(np.mean(error**2)) for error in errors]
    # Shear cannot measure the mean, so the truth is given the posterior's.
    truth, inside = truth + np.mean((posterior.e - truth)[mask]), []
    for arcmin in (0, 2):
        smooth = smooth_gaussian(truth, arcmin / shear.pixel_arcmin)
        for level in (0.68, 0.95):
            low, high = posterior.interval(level, arcmin)
            inside.append(100 * np.mean(((low < smooth) & (smooth < high))[mask]))
    r = np.corrcoef(posterior.e[mask], truth[mask])[0, 1]
    return *rmse, r, *inside, posterior.r_hat, 100 * posterior.variance_bias, seconds


def run_lognormal():
    """Means over noise draws or maps, with default settings."""
    print_header(
        "The lognormal posterior",
        *("Maps", "RMSE x 100", "MCALens's", "r", "68%", "95%", "68% at 2'", "95% at 2'"),
        *("Gelman-Rubin", "Variance bias (%)", "Seconds"),
    )
    sets = {"Stage IV": _build_case_generator("stage4"), "DES": _build_case_generator("des_y1")}
    if DATA.is_dir():
        sets = {"kappaTNG": _generate_kappatng_cases, "MICE": _generate_mice_cases} | sets
    massmap.set_threads(None)
    for name, generate_cases in sets.items():
        rng = np.random.default_rng(9)
        scores = np.mean([_compute_scores(*case, rng) for case in generate_cases(rng)], axis=0)
        print_row(name, *(f"{score:.4g}" for score in scores))
