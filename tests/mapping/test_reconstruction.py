"""The flat-sky reconstruction methods, against closed forms, dense algebra and pycs."""

import numpy as np
import pytest
import truths
from scipy import fft, ndimage, special
from truths import compute_rms, compute_shear, invert_shear
from typer.testing import CliRunner

import massmap
from massmap import InputError, ShearMap, Spectrum
from massmap.cli import app
from massmap.mapping.methods.mcalens import fit_components
from massmap.mapping.methods.registry import METHODS
from massmap.mapping.methods.sparsity import Support, compute_edge_noise_factors, detect_support

SPECTRUM = Spectrum([10, 1e5], [1e-7, 1e-12])
SHAPES = [(48, 64), (47, 53), (31, 40)]


def draw_shear(rng, shape):
    y, x = np.indices(shape)
    kappa = truths.draw_gaussian_field(rng, shape, SPECTRUM) + np.exp(-np.hypot(x - 20, y - 12) / 2)
    sigma, mask = rng.uniform(0.04, 0.07, shape), rng.random(shape) > 0.1
    return ShearMap(compute_shear(kappa) + truths.draw_noise(rng, sigma), sigma, mask, 1.0)


def iterate_bands(c):
    """Yield three second-generation starlet planes."""
    for j in range(3):
        yield c - truths.smooth_b3(truths.smooth_b3(c, j), j)
        c = truths.smooth_b3(c, j)


def compute_weights(shear):
    eta = shear.sigma[shear.mask].min().astype(float) ** 2
    return eta, np.where(shear.mask, eta / np.where(shear.mask, shear.sigma, 1) ** 2, 0)


@pytest.mark.parametrize("shape", [(96, 128), (97, 81)])
@pytest.mark.parametrize("mode", [1, 1j], ids=["E", "B"])
def test_kaiser_squires_recovers_a_lens_differentiated_by_hand(shape, mode):
    y, x = np.indices(shape) - 40.0
    psi = np.exp(-(x**2) / 18 - y**2 / 32)
    xx, yy, xy = (x**2 / 81 - 1 / 9) * psi, (y**2 / 256 - 1 / 16) * psi, x * y / 144 * psi
    gamma = mode * ((xx - yy) / 2 + 1j * xy) + 0.1
    result = massmap.kaiser_squires(ShearMap(gamma, 1.0, np.ones(shape, bool), 1.0))
    np.testing.assert_allclose(result.e + 1j * result.b, mode * (xx + yy) / 2, atol=1e-7)


def test_maps_equal_those_of_pycs(data):
    reference = np.load(data / "pycs/reference.npz")
    shear = ShearMap(
        reference["gamma"], reference["sigma"], reference["mask"], reference["pixel_arcmin"]
    )
    spectrum = Spectrum(reference["ell"], reference["cl"])
    ks, wiener = massmap.kaiser_squires(shear), massmap.wiener(shear, spectrum, iterations=50)
    # pycs takes the noise at the grid's edges for less than it is, so it detects more there.
    support = massmap.mcalens(shear, spectrum, iterations=1, scales=5).support
    assert not (support & ~reference["mcalens_support"]).any()
    for j, (actual, expected) in enumerate(zip(support, reference["mcalens_support"], strict=True)):
        inside = (slice(4 * 2**j, -4 * 2**j),) * 2
        np.testing.assert_array_equal(actual[inside], expected[inside])
    mcalens = fit_components(shear, spectrum, Support(reference["mcalens_support"]))
    maps = {
        "ks_e": ks.e,
        "ks_b": ks.b,
        "wiener_e": wiener.e,
        "wiener_b": wiener.b,
        "mcalens_e": mcalens.e,
        "mcalens_b": mcalens.b,
        "mcalens_sparse": mcalens.sparse,
        "starlet_of_kappa_true": massmap.starlet(reference["kappa_true"]),
    }
    for name, image in maps.items():
        error = abs(image - reference[name]).max() / compute_rms(reference[name])
        print(f"{name}: largest error / rms = {error:.1e}")
        assert error < 1e-4, name


@pytest.mark.parametrize(
    ("method", "limit"),
    [
        (lambda s, _: ndimage.gaussian_filter(massmap.kaiser_squires(s).e, 1 / 0.29), 2.41e-2),
        (lambda s, c: massmap.wiener(s, c).e, 2.30e-2),
        (lambda s, c: massmap.mcalens(s, c).e, 2.22e-2),
    ],
    ids=["ks", "wiener", "mcalens"],
)
def test_kappatng_benchmark(data, rng, method, limit):
    tng = np.load(data / "kappatng/benchmark.npz")
    kappa, sigma, mask = tng["kappa"], tng["sigma"], tng["mask"]
    scores = []
    for _ in range(5):
        shear = ShearMap(
            compute_shear(kappa) + truths.draw_noise(rng, sigma), sigma, mask, tng["pixel_arcmin"]
        )
        error = method(shear, Spectrum(tng["ell"], tng["cl"])) - kappa
        scores.append(compute_rms((error - np.mean(mask * error))[mask]))
    print(f"RMSE = {np.mean(scores):.3e}")
    assert np.mean(scores) <= limit


@pytest.mark.parametrize(
    ("iterations", "ratio", "tolerance"),
    [(200, 1, 1e-4), (None, 1, 1e-3), (None, 30, 1e-3), (None, 1e6, 1e-3), (None, 1e-6, 1e-3)],
)
def test_wiener_converges_to_the_dense_solution(rng, iterations, ratio, tolerance):
    shape = (9, 12)
    shear = draw_shear(rng, shape)
    sigma = shear.sigma / np.where(np.arange(12) < 5, ratio, 1)
    shear = ShearMap(shear.gamma, sigma, shear.mask, 1.0)
    pixel = np.radians(1 / 60)
    ell = 2 * np.pi / pixel * np.hypot(np.fft.fftfreq(9)[:, None], np.fft.fftfreq(12))
    basis = np.eye(108).reshape(108, *shape)
    a = np.array([compute_shear(b).ravel() for b in basis]).T
    s = np.fft.ifft2(np.fft.fft2(basis) * SPECTRUM(ell) * (ell > 0) / pixel**2).reshape(108, 108)
    observed = shear.mask.ravel()
    a, noise = a[observed], np.diag(shear.sigma.ravel()[observed] ** 2)
    exact = (
        s @ a.conj().T @ np.linalg.solve(a @ s @ a.conj().T + noise, shear.gamma.ravel()[observed])
    )
    result = massmap.wiener(shear, SPECTRUM, iterations)
    assert abs(result.complex.ravel() - exact).max() < tolerance * compute_rms(exact)


@pytest.mark.parametrize("shape", SHAPES)
def test_mcalens_follows_its_equations_on_any_grid(rng, shape):
    shear = draw_shear(rng, shape)
    gamma, (eta, w) = shear.gamma, compute_weights(shear)
    ell = 21600 * np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.fftfreq(shape[1]))
    signal = SPECTRUM(ell) * (ell > 0) / np.radians(1 / 60) ** 2

    k0 = ndimage.gaussian_filter(invert_shear(gamma).real, 15)
    u = k0 + invert_shear(np.sqrt(w) * (gamma - compute_shear(k0))).real
    levels = np.array([6 * 0.8908, 5 * 0.2007, 5 * 0.0855]) * np.sqrt(eta)
    omega = np.array(list(iterate_bands(u))) > levels[:, None, None] * compute_edge_noise_factors(
        shape, 3
    )
    s, g = np.zeros(shape), np.zeros(shape, complex)
    for _ in range(10):
        v = omega * list(
            iterate_bands(invert_shear(np.sqrt(w) * (gamma - compute_shear(s + g))).real)
        )
        s = np.maximum(0, s + v[0] + truths.smooth_b3(v[1] + truths.smooth_b3(v[2], 1), 0))
        g = g + invert_shear(w * (gamma - compute_shear(s + g)))
        g = np.fft.ifft2(np.fft.fft2(g) * signal / (signal + eta))

    result = massmap.mcalens(shear, SPECTRUM, iterations=10, scales=3)
    assert s.max() > 0.1
    np.testing.assert_allclose(result.sparse, s, atol=1e-5)
    np.testing.assert_allclose(result.e + 1j * result.b, s + g, atol=1e-5)


def test_the_noise_of_coefficients_near_edges_equals_a_sum_over_impulses():
    shape = (12, 50)
    impulses = np.eye(12 * 50).reshape(-1, *shape)
    variance = sum(np.square(list(iterate_bands(impulse))) for impulse in impulses)
    far_from_edges = np.square(list(iterate_bands(np.pad([[1.0]], 25)))).sum(
        axis=(1, 2), keepdims=True
    )
    expected = np.sqrt(variance / far_from_edges).clip(1)
    np.testing.assert_allclose(compute_edge_noise_factors(shape, 3), expected, rtol=1e-5)


def test_noise_is_detected_no_more_often_on_rims_than_inside(rng):
    y, x = np.indices((64, 72))
    radius = np.hypot(y - 30, x - 30)
    mask, sigma = radius > 6, np.full(y.shape, 0.06)
    edge = np.minimum.reduce([y, x, 63 - y, 71 - x])
    shears = (ShearMap(truths.draw_noise(rng, sigma), sigma, mask, 1.0) for _ in range(300))
    # A low threshold gives enough detections to count.
    rate = np.mean(
        [detect_support(shear, threshold=3).build_planes()[1:] for shear in shears], axis=(0, 1)
    )
    inside = rate[(edge > 8) & (radius > 14)].mean()
    on_edge, on_hole = rate[edge < 2].mean() / inside, rate[mask & (radius < 8)].mean() / inside
    print(f"detections over those inside: edge {on_edge:.2f}, rim of a hole {on_hole:.2f}")
    assert 0.3 < on_edge < 1.3
    assert on_hole < 1.3


@pytest.mark.parametrize("iterations", [0, 2.5, 1e9, 10**9, True, "50"])
@pytest.mark.parametrize("name", ["wiener", "mcalens", "inpainted_kaiser_squires"])
def test_an_invalid_iteration_count_is_rejected(rng, name, iterations):
    prior = [] if name.startswith("inpainted") else [SPECTRUM]
    with pytest.raises(InputError, match="integer from 1 to 10,000"):
        getattr(massmap, name)(draw_shear(rng, (20, 30)), *prior, iterations=iterations)


@pytest.mark.parametrize("shape", SHAPES)
def test_inpainting_follows_its_equations_on_any_grid(rng, shape):
    shear = draw_shear(rng, shape)
    gamma, mask, (_, w) = shear.gamma, shear.mask, compute_weights(shear)
    largest = abs(fft.dctn(invert_shear(gamma).real, norm="ortho")).max()
    k = np.zeros(shape)
    for n in range(4):
        t = k + invert_shear(w * (gamma - compute_shear(k))).real
        modes = fft.dctn(t, norm="ortho")
        fill = fft.idctn(modes * (abs(modes) > largest * special.erfc(2.8 * n / 4)), norm="ortho")
        mean, scale = fill[~mask].mean(), t[mask].std() / (fill[~mask].std() or 1)
        k = np.where(mask, t, mean + scale * (fill - mean))
    result = massmap.inpainted_kaiser_squires(shear, iterations=4)
    np.testing.assert_allclose(result.e, k - k[mask].mean(), atol=1e-5)
    np.testing.assert_allclose(
        result.b, invert_shear(np.where(mask, gamma, compute_shear(k))).imag, atol=1e-5
    )


def test_inpainting_corrects_the_rims_of_holes_and_keeps_a_real_b_mode(rng):
    shape = (192, 160)
    y, x = np.indices(shape)
    mask = np.ones(shape, bool)
    for cy, cx, radius in rng.uniform((0, 0, 2), (*shape, 7), (25, 3)):
        mask &= np.hypot(y - cy, x - cx) > radius
    rim = mask & (ndimage.distance_transform_edt(mask) <= 3)
    kappa, b_mode = (truths.draw_gaussian_field(rng, shape, SPECTRUM) for _ in range(2))

    shear = ShearMap(compute_shear(kappa), 1.0, mask, 1.0)
    ks, iks = massmap.kaiser_squires(shear), massmap.inpainted_kaiser_squires(shear)
    error = (iks.e - kappa)[rim].std() / (ks.e - kappa)[rim].std()
    leakage = compute_rms(iks.b[rim]) / compute_rms(ks.b[rim])
    mixed = massmap.inpainted_kaiser_squires(
        ShearMap(compute_shear(kappa + 1j * b_mode), 1.0, mask, 1.0)
    )
    retained = [(mixed.b * b_mode)[where].sum() / (b_mode**2)[where].sum() for where in (mask, rim)]
    print(f"E error {error:.2f}, B leakage {leakage:.2f} of KS; B kept (all, rims) {retained}")
    assert error < 0.6
    assert leakage < 0.6
    assert retained[0] > 0.8


def test_inpainting_without_a_mask_is_kaiser_squires(rng):
    shear = ShearMap(truths.draw_noise(rng, np.ones((33, 21))), 1.0, np.ones((33, 21), bool), 1.0)
    ks, iks = massmap.kaiser_squires(shear), massmap.inpainted_kaiser_squires(shear)
    np.testing.assert_allclose([iks.e, iks.b], [ks.e, ks.b], atol=1e-5)


def test_a_single_deep_pixel_does_not_stall_the_iteration(rng):
    shear = draw_shear(rng, (64, 64))
    sigma = shear.sigma.copy()
    sigma[tuple(np.argwhere(shear.mask)[100])] = 1e-4
    baseline = massmap.wiener(shear, SPECTRUM, 100).e
    guarded = massmap.wiener(ShearMap(shear.gamma, sigma, shear.mask, 1.0), SPECTRUM, 100).e
    assert compute_rms(guarded - baseline) < 0.1 * compute_rms(baseline)


def test_threads_do_not_change_a_large_map(rng):
    shear = draw_shear(rng, (720, 750))
    maps = []
    for threads in (1, 3):
        massmap.set_threads(threads)
        maps.append(massmap.mcalens(shear, SPECTRUM, iterations=2).e)
    massmap.set_threads(None)
    np.testing.assert_allclose(*maps, atol=1e-6)


def test_every_registered_method_is_in_the_command_help():
    output = CliRunner().invoke(app, ["map", "--help"]).output
    assert ", ".join(METHODS) in " ".join(output.split())
