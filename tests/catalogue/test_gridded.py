"""Shear and noise that are already on a grid."""

import numpy as np
import pytest
import truths
from astropy.io import fits
from catalogues import make_map_images, run_command
from scipy import ndimage

from massmap import GriddedShear, InputError


def test_gridded_mice_shear_gives_its_true_convergence(data, tmp_path):
    g1, g2, variance, kappa = (data / f"mice/{n}.fits" for n in ("g1", "g2", "variance", "kappa"))
    command = ["map", g1, "-o", tmp_path / "out.fits", "--g2", g2, "--variance", variance]
    assert "--components" in run_command(*command, "--pixel", 4.5)
    assert "no pixel scale" in run_command(*command, "--components", "both")
    images = make_map_images(
        tmp_path, g1, *command[4:], "--components", "both", "--pixel", 4.5, "--smoothing", 27
    )
    mask = fits.getdata(variance) < 1e10
    np.testing.assert_array_equal(images["MASK"], mask)
    expected = ndimage.gaussian_filter(fits.getdata(kappa).astype(float), 6)
    assert np.corrcoef(images["KAPPA_E"][mask], expected[mask])[0, 1] > 0.5  # 0.06 with e2 negated


def test_each_kind_of_noise_map_gives_the_same_sigma(rng, tmp_path):
    counts = rng.poisson(3, (61, 90))
    sigma = np.where(counts, 0.3 / np.sqrt(counts.clip(1)), np.inf)
    gamma = truths.draw_noise(rng, np.where(counts, sigma, np.nan))
    np.save(tmp_path / "g2.npy", gamma.imag)
    fits.writeto(tmp_path / "g1.fits", gamma.real, fits.Header({"ANGLE": 3.0}))
    maps = {
        "counts": counts,
        "sigma": sigma,
        "variance": 2 * sigma**2,
        "mask": rng.uniform(-1, 1, counts.shape).clip(0),
    }
    hdus = [fits.PrimaryHDU(), *(fits.ImageHDU(v, name=k) for k, v in maps.items())]
    fits.HDUList(hdus).writeto(tmp_path / "noise.fits")
    for kind, components in ("counts", None), ("sigma", "one"), ("variance", "both"):
        files = {name: tmp_path / f"noise.fits:{name}" for name in (kind, "mask")}
        shear = (
            GriddedShear(tmp_path / "g1.fits", tmp_path / "g2.npy", components=components, **files)
            .read()
            .shear
        )
        assert shear.pixel_arcmin == 2
        np.testing.assert_array_equal(shear.mask, (counts > 0) & (maps["mask"] > 0))
        np.testing.assert_allclose(shear.sigma[shear.mask], sigma[shear.mask], rtol=0.03)


def test_same_name_extensions_are_selected_by_index_and_placeholders_are_masked(rng, tmp_path):
    g = rng.normal(0, 0.1, (3, 20, 30))
    g[0, 4, 5], g[2] = -1.6375e30, 0.1
    path = tmp_path / "all.fits"
    fits.HDUList([fits.PrimaryHDU(), *(fits.ImageHDU(a, name="MAP") for a in g)]).writeto(path)
    options = {"sigma": f"{path}:3", "components": "one", "pixel_arcmin": 1}
    with pytest.raises(InputError, match="1 or MAP, 2 or MAP"):
        GriddedShear(f"{path}:MAP", f"{path}:2", **options).read()
    shear = GriddedShear(f"{path}:1", f"{path}:2", **options).read().shear
    assert np.argwhere(~shear.mask).tolist() == [[4, 5]]
    np.testing.assert_allclose(shear.gamma, (g[0] + 1j * g[1]) * shear.mask, atol=1e-7)
