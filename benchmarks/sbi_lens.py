"""The public benchmark sbi_lens, whose full-field posterior is known. It uses only public names.

The statistics are those of the best pipeline of the preset `marginalised`.
"""

import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from sbi_lens_simulator import NOISE, PIXEL_ARCMIN, SIDE, Simulator
from timing import DATA, get_study_directory, print_header, print_row

import massmap
from massmap import Parameter

COSMOLOGIES, MAPS_PER_COSMOLOGY, MOCKS, SCALES = 400, 50, 200, 4
# The benchmark's Gaussian priors. Its Omega_c is Omega_m less a narrow Omega_b. The bounds on
# Omega_m and S_8 keep the simulations where any posterior lies, as the last table checks.
PRIOR = massmap.Prior(
    (
        Parameter("Omega_m", 0.17, 0.5, 0.3156, mean=0.3156, sigma=0.2),
        Parameter("sigma_8", 0.55, 1.2, 0.831, mean=0.831, sigma=0.14),
        Parameter("w0", -2, -0.3, -1, mean=-1, sigma=0.9),
        Parameter("h", 0.42, 0.92, 0.6727, mean=0.6727, sigma=0.063),
        Parameter("n_s", 0.65, 1.28, 0.9645, mean=0.9645, sigma=0.08),
        Parameter("Omega_b", 0.026, 0.073, 0.0492, mean=0.0492, sigma=0.006),
    ),
    s8_range=(0.73, 0.98),
)
PAIRS = ("Omega_c", "sigma_8"), ("Omega_c", "w0"), ("sigma_8", "w0")
_MASK = np.ones((SIDE, SIDE), bool)
_EDGES = np.array([-np.inf, -2, -1, 0, 1, 2, 3.5, np.inf])


class Statistics:
    """The data vector of a map. The modes and the planes' levels come from one fiducial map."""

    def __init__(self):
        example = Simulator(PRIOR.fiducial)(10**7)
        self.weights = massmap.signal_modes(example, NOISE).astype(np.float32)
        self.sigma = NOISE * np.linalg.norm(self.weights, axis=1)
        modes = zip(np.tensordot(self.weights, example, 1), self.sigma, strict=True)
        self.levels = np.sqrt([massmap.moments(k, s, _MASK, SCALES)[:, 0] for k, s in modes])

    def __call__(self, kappa):
        modes = np.tensordot(self.weights, kappa, 1)
        spectra = massmap.power_spectrum(kappa, _MASK, PIXEL_ARCMIN)[1][np.triu_indices(len(kappa))]
        moments = massmap.cross_moments(modes, self.sigma, _MASK, SCALES, levels=self.levels)
        norms = [
            massmap.l1_norm(mode, sigma, _MASK, SCALES, edges=np.outer(levels, _EDGES))
            for mode, sigma, levels in zip(modes, self.sigma, self.levels, strict=True)
        ]
        return np.r_[spectra.ravel(), moments, np.ravel(norms)]

    def measure_cosmology(self, point, seeds):
        simulator = Simulator(point)
        return [self(simulator(seed)) for seed in seeds]


def _summarise_posterior(points, weights):
    """The mean of each parameter, and the figure of merit of each of the `PAIRS`."""
    columns = dict(zip(PRIOR.names, points.T, strict=True))
    columns["Omega_c"] = columns["Omega_m"] - columns["Omega_b"]
    covariances = (np.cov(columns[a], columns[b], aweights=weights) for a, b in PAIRS)
    means = {name: weights @ values for name, values in columns.items()}
    return means, [np.linalg.det(covariance) ** -0.5 for covariance in covariances]


def run_sbi_lens():
    started, rng, statistics = time.perf_counter(), np.random.default_rng(0), Statistics()
    points = PRIOR.grid(12)[:COSMOLOGIES]
    # Each seed is used at two cosmologies, so that much of its noise cancels from the slopes.
    seeds = rng.permutation(COSMOLOGIES * MAPS_PER_COSMOLOGY).reshape(COSMOLOGIES, -1) // 2
    truths = np.array([PRIOR.draw(rng) for _ in range(MOCKS)])
    with ProcessPoolExecutor(2) as pool:
        values = np.concatenate(list(pool.map(statistics.measure_cosmology, points, seeds)))
        mock_seeds = 10**6 + np.arange(MOCKS)[:, None]
        mocks = np.concatenate(list(pool.map(statistics.measure_cosmology, truths, mock_seeds)))
    rows = points.repeat(MAPS_PER_COSMOLOGY, axis=0)
    (directory := get_study_directory("sbi_lens")).mkdir(exist_ok=True)
    np.savez(
        directory / "simulations", rows=rows, values=values, seeds=seeds, truths=truths, mocks=mocks
    )
    table = massmap.SimulationTable.of(PRIOR.names, rows, values, sky=seeds.ravel())
    estimator = massmap.HeldOut.fit(table, PRIOR)
    levels, _ = massmap.credible_levels(estimator, PRIOR, truths, mocks)
    observed = statistics(np.load(DATA / "sbi_lens/observed.npy").transpose(2, 0, 1))
    forecast, posterior = (
        massmap.sample(likelihood, PRIOR)
        for likelihood in (estimator.forecast(), estimator.likelihood(observed))
    )
    with np.load(DATA / "sbi_lens/full_field_posterior.npz") as chain:
        names, mean, covariance = list(chain["names"]), chain["mean"], chain["covariance"]

    print_header("sbi_lens", "Figure of merit", *(", ".join(pair) for pair in PAIRS))
    print_row("Forecast", *_summarise_posterior(forecast.points, forecast.weights)[1])
    means, merits = _summarise_posterior(posterior.points, posterior.weights)
    print_row("Observed map", *merits)
    indices = ([names.index(name) for name in pair] for pair in PAIRS)
    print_row("The full field", *(np.linalg.det(covariance[np.ix_(i, i)]) ** -0.5 for i in indices))
    print_header("Checks", "Quantity", "Value")
    for name, centre, std in zip(names, mean, np.sqrt(np.diag(covariance)), strict=True):
        print_row(
            f"Mean of {name} less the full field's, in its sigma", (means[name] - centre) / std
        )
    derived = PRIOR.with_derived(posterior.points)[:, [0, -1]]
    centre = posterior.weights @ derived
    std = np.sqrt(posterior.weights @ (derived - centre) ** 2)
    bounds = np.transpose([PRIOR.box[:, 0], PRIOR.s8_range])
    print_row("Sigma to the nearest bound on Omega_m or S_8", (abs(bounds - centre) / std).min())
    print_row(
        "Mocks inside 68% and 95%", f"{np.mean(levels < 0.68):.1%}, {np.mean(levels < 0.95):.1%}"
    )
    print_row("Seconds", time.perf_counter() - started)
