"""Reconstructions, statistics and the simulator."""

import tracemalloc
from functools import cache, partial
from importlib.util import find_spec

import numpy as np
from timing import print_header, print_row, time_best

import massmap
from massmap.core import fourier
from massmap.core.peaks import find_peaks
from massmap.mapping.methods.registry import get_method
from massmap.mapping.noise import choose_draw_count, measure_noise_std
from massmap.simulation.sources import build_des_y1_sources, build_stage4_sources

COSMOLOGY = massmap.Cosmology(0.31, 0.82, 0.68, -1)
DEPTHS = {"shallow": (build_des_y1_sources, 5.5), "deep": (build_stage4_sources, 30)}
SHAPES = [
    (128, 128),
    (257, 257),
    (256, 256),
    (375, 640),
    (600, 600),
    (601, 601),
    (1024, 1024),
    (1900, 1900),
    (2048, 2048),
]
# Each method, and how many complex, real and cosine transforms it cannot do without.
METHODS = {
    "KS": (lambda shear, _: massmap.kaiser_squires(shear), (2, 0, 0)),
    "Wiener": (massmap.wiener, (32, 0, 0)),  # seven steps of conjugate gradients
    "Wiener, 50 iterations": (partial(massmap.wiener, iterations=50), (101, 0, 0)),
    "Inpainted KS": (lambda shear, _: massmap.inpainted_kaiser_squires(shear), (105, 101, 101)),
    "MCALens": (massmap.mcalens, (205, 102, 0)),
}


@cache
def _simulate_signal(depth):
    sources = DEPTHS[depth][0]().merged()
    sky = massmap.LightCone(COSMOLOGY, sources, (600, 600), 1.0).sky(np.random.default_rng(7))
    return sky.gamma[0], massmap.limber_spectrum(COSMOLOGY, sources)


def simulate_observation(shape, depth="shallow"):
    """Noisy shear with real lensing signal, repeated to fill the shape; and its spectrum."""
    (gamma, spectrum), rng = _simulate_signal(depth), np.random.default_rng(8)
    gamma = gamma[np.ix_(*(np.arange(n) % 600 for n in shape))]
    counts = rng.poisson(DEPTHS[depth][1], shape)
    sigma = 0.44 / np.sqrt(2 * counts.clip(1))
    noise = sigma * (rng.normal(size=shape) + 1j * rng.normal(size=shape))
    return massmap.ShearMap(gamma + noise, sigma, counts > 0, 1.0), spectrum


def measure_transform_costs(shape):
    """In FFTs: one complex, one real and one cosine transform, into ready buffers."""
    z, x = np.zeros(shape, np.complex64), np.zeros(shape, np.float32)
    steps = (
        partial(fourier.fft, z, z),
        partial(fourier.rfft, x, fourier.rfft(x)),
        partial(fourier.dct, x, x),
    )
    return np.array([time_best(step, 0.1)[1] for step in steps])


def run_goals():
    """Every feature at 600x600 on one core, beside its floor and the installed peers."""
    print_header("600x600, one core, in FFTs", "Work", "Shallow", "Deep", "Floor")
    massmap.set_threads(1)
    inputs, costs = (
        [simulate_observation((600, 600), depth) for depth in DEPTHS],
        measure_transform_costs((600, 600)),
    )
    for name, (method, transforms) in METHODS.items():
        print_row(
            name,
            *(time_best(partial(method, *pair), 2.5)[1] for pair in inputs),
            float(costs @ transforms),
        )
    maps = [(massmap.kaiser_squires(s).e.copy(), s.sigma, s.mask) for s, _ in inputs]
    one_pass = time_best(partial(np.copyto, maps[0][0].copy(), maps[0][0]), 0.1)[1]
    scales = iter(np.linspace(1, 2, 1000))
    statistics = {
        "Starlet transform": (lambda k, *_: massmap.starlet(k), 6),
        "Starlet peaks": (massmap.starlet_peaks, 12),
        "Starlet peaks, new noise levels": (
            lambda k, s, m: massmap.starlet_peaks(k, s * next(scales), m),
            44,
        ),
        "Gaussian peaks": (massmap.gaussian_peaks, 3),
        "Minima": (massmap.minima, 13),
        "l1-norm": (massmap.l1_norm, 12),
        "Moments": (massmap.moments, 12),
        "Minkowski functionals": (massmap.minkowski_functionals, 3),
        "Power spectrum": (lambda k, _, m: massmap.power_spectrum(k, m), 4),
    }
    for name, (statistic, passes) in statistics.items():
        print_row(
            name, *(time_best(partial(statistic, *m), 0.5)[1] for m in maps), passes * one_pass
        )
    joint = {
        "Signal modes, from four maps": (lambda k, s, m: massmap.signal_modes(k, s.max(), m), 4),
        "Cross-moments of three maps": (massmap.cross_moments, 3),
        "Joint l1-norm of three maps": (massmap.joint_l1_norm, 3),
        "Combined peaks of four maps": (massmap.combined_peaks, 4),
    }
    for name, (statistic, count) in joint.items():
        stacks = ((np.stack([np.roll(k, n, 0) for n in range(count)]), s, m) for k, s, m in maps)
        print_row(name, *(time_best(partial(statistic, *stack), 0.5)[1] for stack in stacks), "")
    cones = [
        massmap.LightCone(COSMOLOGY, s().merged(), (600, 600), 1.0) for s, _ in DEPTHS.values()
    ]
    realisations = (time_best(partial(cone.sky, np.random.default_rng(0)), 1)[1] for cone in cones)
    print_row("Light cone", *realisations, float(measure_transform_costs((720, 720)) @ (1, 35, 0)))
    _time_peers(inputs[0][0], *maps[0])
    massmap.set_threads(None)


def _time_peers(shear, kappa, sigma, mask):
    if find_spec("lenspack"):
        from lenspack.image.inversion import ks93

        print_row(
            "KS by lenspack",
            time_best(partial(ks93, shear.gamma.real, shear.gamma.imag))[1],
            "",
            "",
        )
    if find_spec("wl_stats_torch"):
        import torch
        from wl_stats_torch import WLStatistics

        torch.set_num_threads(1)
        peer = WLStatistics(n_scales=6, device=torch.device("cpu"))
        image, noise = (
            torch.tensor(a, dtype=torch.float64)
            for a in (kappa, np.where(mask, sigma, sigma.max()))
        )

        def peaks():
            peer.compute_wavelet_transform(image, noise)
            peer.compute_wavelet_peak_counts(min_snr=-2, max_snr=6, n_bins=20)

        print_row("Starlet peaks by wl-stats-torch", time_best(peaks)[1], "", "")


def run_sizes(shapes=SHAPES):
    """Cost a pixel against size and cores."""
    print_header(
        "Microseconds a pixel",
        "Shape",
        "Cores",
        *METHODS,
        "Starlet peaks",
        "MCALens, bytes a pixel",
    )
    for shape in shapes:
        shear, spectrum = simulate_observation(shape)
        tasks = [partial(method, shear, spectrum) for method, _ in METHODS.values()]
        tasks.append(partial(massmap.starlet_peaks, shear.gamma.real, shear.sigma, shear.mask))
        tasks[-1]()  # leaves the noise levels with the footprint
        tracemalloc.start()
        massmap.mcalens(shear, spectrum, iterations=1)
        memory = tracemalloc.get_traced_memory()[1] / shear.mask.size
        tracemalloc.stop()
        for cores in (1, 2) if shape[0] >= 2048 else (1,):
            massmap.set_threads(cores)
            times = (1e6 * time_best(task, 0.3, min_runs=1)[0] / shear.mask.size for task in tasks)
            print_row("{}x{}".format(*shape), cores, *times, memory)


def run_largest():
    """The same at 4096x4096, which takes minutes."""
    run_sizes([(4096, 4096)])


def run_mcalens_std(realisations=10):
    """MCALens's STD over the scatter of 200 observations, at the ten highest peaks of a map."""
    print_header(
        "MCALens's STD over the true scatter", "Sky", "Within 50%", "Minimum", "Median", "Maximum"
    )
    for seed in range(realisations):
        ratios = _compute_std_ratios(np.random.default_rng(3000 + seed))
        within = int(np.count_nonzero(abs(ratios - 1) < 0.5))
        print_row(seed, within, *np.quantile(ratios, (0, 0.5, 1)).tolist())


def _compute_std_ratios(rng):
    sources, shape = build_stage4_sources().merged(), (108, 108)
    spectrum = massmap.limber_spectrum(COSMOLOGY, sources)
    gamma = massmap.LightCone(COSMOLOGY, sources, shape, 1.0).sky(rng).gamma[0]
    sigma = 0.44 / np.sqrt(2 * rng.poisson(30, shape))
    sky = massmap.ShearMap(gamma, sigma, sigma > 0, 1.0).padded([(10, 10)] * 2)
    on_footprint = partial(massmap.ShearMap.on, sky.footprint)
    observations = [on_footprint(sky.gamma + sky.footprint.draw_noise(rng)) for _ in range(201)]
    method = get_method("mcalens")
    first, *others = (method(shear, spectrum, rng).e for shear in observations)
    response = method.noise_response(observations[0], spectrum)
    draws = choose_draw_count(sky.mask.size, method.run_count)
    std, _ = measure_noise_std(
        lambda noise: response(on_footprint(noise)).complex, sky.footprint, rng, draws
    )
    peaks = find_peaks(first, sky.mask)
    highest = peaks[np.argsort(-first.take(peaks))[:10]]
    return (std / np.std(others, axis=0)).take(highest)
