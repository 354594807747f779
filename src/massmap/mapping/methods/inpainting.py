"""Iterative Kaiser-Squires with DCT inpainting (Pires et al. 2009)."""

import math

import numpy as np

from massmap.core.depth import compute_step_weight, mask_noise_outliers
from massmap.core.fourier import dct, idct
from massmap.core.lensing import ShearFit, invert_shear_modes
from massmap.core.maps import MassMap, ShearMap
from massmap.mapping.methods.kaiser_squires import kaiser_squires
from massmap.mapping.methods.method import Method
from massmap.utils.errors import require_iterations
from massmap.utils.jit import kernel, row_kernel

_THRESHOLD_DECAY = 2.8  # the threshold falls as erfc(x), while x goes from 0 to this


def _inpaint(image: np.ndarray, mask: np.ndarray, threshold: float, scratch: np.ndarray) -> None:
    """Replace masked pixels, in place, from the DCT coefficients above the threshold.

    The fill is scaled about its own mean to the standard deviation of the observed pixels.
    Scaling its mean too would add a diverging mass sheet. `scratch` is overwritten.
    """
    _apply_hard_threshold(dct(image, scratch), np.float32(threshold))
    fill = idct(scratch, scratch)
    mean, fill_std = _compute_moments(fill, mask, False)
    scale = _compute_moments(image, mask, True)[1] / fill_std if fill_std > 0 else 1.0
    _fill_masked(image, fill, mask, np.float32(scale), np.float32(mean))


@row_kernel
def _apply_hard_threshold(start: int, stop: int, modes: np.ndarray, threshold: float) -> None:
    for y in range(start, stop):
        row = modes[y]
        for x in range(len(row)):
            row[x] *= np.float32(abs(row[x]) > threshold)


@kernel
def _compute_moments(image: np.ndarray, mask: np.ndarray, value: bool) -> tuple[float, float]:
    """Return the mean and the standard deviation of the pixels where mask == `value`."""
    count, total, squares = 0.0, 0.0, 0.0
    for y in range(len(image)):
        row, observed = image[y], mask[y]
        n = a = b = np.float32(0)
        for x in range(len(row)):
            selected = np.float32(observed[x] == value)
            n += selected
            a += selected * row[x]
            b += selected * row[x] * row[x]
        count, total, squares = count + float(n), total + float(a), squares + float(b)
    if count == 0:
        return 0.0, 0.0
    variance = squares / count - (total / count) ** 2
    is_resolved = variance > 1e-5 * squares / count  # anything less is round-off
    return total / count, np.sqrt(variance) if is_resolved else 0.0


@row_kernel
def _fill_masked(
    start: int,
    stop: int,
    image: np.ndarray,
    fill: np.ndarray,
    mask: np.ndarray,
    scale: float,
    mean: float,
) -> None:
    for y in range(start, stop):
        row, fill_row, observed = image[y], fill[y], mask[y]
        for x in range(len(row)):
            row[x] = row[x] if observed[x] else mean + scale * (fill_row[x] - mean)


def inpainted_kaiser_squires(shear: ShearMap, iterations: int = 50) -> MassMap:
    """Invert the shear with the gaps inpainted, which stops E from leaking into B around them.

    Let A turn convergence into shear, W weight each pixel by its noise, and M be the mask. From a
    real map k = 0, each iteration takes the step k <- k + Re A* W (gamma - A k). It then refills
    the masked pixels from the discrete cosine transform (DCT) of k, keeping the coefficients above
    a falling threshold. The B mode is Im A* (M gamma + (1 - M) A k).

    Shear leaves the mean of k free, so it is set to zero over the observed pixels.
    On a map with a deep or a shallow sub-field, W weights each pixel against those around it.
    """
    require_iterations(iterations)
    shear = mask_noise_outliers(shear)
    footprint = shear.footprint
    fit = ShearFit(shear.gamma)
    weight = compute_step_weight(footprint)
    max_coefficient = np.abs(dct(kaiser_squires(shear).e)).max()
    k, scratch = np.zeros((2, *footprint.shape), np.float32)
    fit.set_map(k)
    for n in range(iterations):
        k += fit.compute_e_mode(fit.compute_residual(weight))
        threshold = max_coefficient * math.erfc(_THRESHOLD_DECAY * n / iterations)
        _inpaint(k, footprint.mask, threshold, scratch)
        fit.set_map(k)
    # A k has no B mode, so the filled shear has that of its masked residual.
    modes = fit.compute_residual(footprint.mask.astype(np.float32))
    return MassMap(k - k.mean(where=footprint.mask), invert_shear_modes(modes).b)


METHOD = Method("Inpainted KS", inpainted_kaiser_squires, stopping_rule="after 50 iterations")
