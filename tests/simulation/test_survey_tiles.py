"""The masks and the noise of mock and observed tiles."""

from unittest import mock

import numpy as np
import pytest
from astropy.table import Table
from scipy import ndimage, stats

import massmap
from massmap.catalogue.shape_noise import NoiseTerms
from massmap.simulation.observation import read_observed_tiles
from massmap.simulation.survey import MockTiles


def test_tiles_have_edges_holes_uneven_depth_and_the_papers_noise():
    tiles = MockTiles(2, (240, 240), 1.0, 0.8, (30.0,), seed=0)
    (first,), (second,) = tiles.footprints(0), tiles.footprints(1)
    counts = np.where(first.mask, 0.44**2 / 2 / first.sigma.clip(1e-9) ** 2, np.nan)
    assert 0.72 < first.mask.mean() < 0.8
    assert ndimage.label(~first.mask)[1] > 20
    assert (first.mask != second.mask).mean() > 0.03
    assert np.nanmean(counts) == pytest.approx(30, rel=0.08)
    assert np.nanvar(counts) > 1.2 * np.nanmean(counts)
    np.testing.assert_allclose(counts, counts.round(), atol=1e-3)


def test_noise_terms_are_the_longest_for_any_block_split(rng):
    # There are too few galaxies to measure a signal, and two of them are equal.
    weighted, pixel = np.array([0.1, 0.5j, 0.3, -0.5, 0.2, 0.05]), np.full(6, 4)
    weight = np.array([1, 1, 1, 1, 1, 5.0])
    terms = NoiseTerms((3, 3))
    for block in (slice(0, 1), slice(1, 5), slice(5, 6)):
        terms.add_galaxies(pixel[block], weighted[block], weight[block])
    at_centre = np.pad([[1]], 1)
    lengths = terms.lengths(weighted.sum() * at_centre, 10.0 * at_centre)
    expected = np.array([0.5, 0.5, 0.3, np.sqrt(0.1**2 + 0.2**2 + 0.05**2)]) / 10
    np.testing.assert_allclose(lengths, expected[:, None, None] * at_centre, rtol=1e-6)


def draw_observed_noise(directory, rng, per_pixel, signal):
    """Return draws of an observation's noise, and of its unlensed galaxies rotated one by one."""
    count = int(per_pixel * 32**2)
    x, y = rng.uniform(0, 32, (2, count))
    weight, shape = rng.uniform(0.5, 2, count), rng.normal(0, 0.2, (count, 2)) @ [1, 1j]
    observed = shape + signal
    Table({"x": x, "y": y, "e1": observed.real, "e2": observed.imag, "weight": weight}).write(
        directory / "c.fits"
    )
    with mock.patch("massmap.mapping.inputs.require_consistent_signs"):
        tiles = read_observed_tiles(massmap.Catalogue(directory / "c.fits"), 1.0, directory)
    mask = tiles.footprints(0)[0].mask
    drawn = np.array([tiles.draw_noise(0, rng)[0][mask] for _ in range(50)])
    pixel = np.unique(32 * y.astype(int) + x.astype(int), return_inverse=True)[1]
    rotated = (weight * shape * np.exp(2j * np.pi * rng.random((50, count)))).real
    expected = np.array([np.bincount(pixel, row) for row in rotated]) / np.bincount(pixel, weight)
    return tiles, drawn, expected


@pytest.mark.parametrize(("per_pixel", "signal"), [(1.5, 0), (1.5, 0.15), (40, 0), (40, 0.15)])
def test_an_observations_noise_is_that_of_its_rotated_galaxies(tmp_path, rng, per_pixel, signal):
    # Left in the noise, this signal would raise its variance by 28%.
    _, drawn, expected = draw_observed_noise(tmp_path, rng, per_pixel, signal)
    for part in (drawn.real, drawn.imag):
        assert part.var() == pytest.approx(expected.var(), rel=0.06)
        kurtosis = stats.kurtosis(part).mean()  # within a pixel: -1.5 for one galaxy, 0 for many
        assert kurtosis == pytest.approx(stats.kurtosis(expected).mean(), abs=0.08)


def test_simulated_clustering_keeps_an_observations_noise_power(tmp_path, rng):
    tiles, drawn, _ = draw_observed_noise(tmp_path, rng, 40, 0)
    mask = tiles.footprints(0)[0].mask
    density = rng.choice([0.5, 1.5], (1, *mask.shape))
    noise = np.array([tiles.draw_noise(0, rng, density)[0][mask] for _ in range(50)])
    assert noise.var() == pytest.approx(drawn.var(), rel=0.05)
    is_sparse = density[0][mask] < 1
    assert noise[:, is_sparse].var() > 2 * noise[:, ~is_sparse].var()
