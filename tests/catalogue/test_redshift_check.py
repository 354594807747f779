"""A stated n(z) is compared with the catalogue's own redshifts."""

import numpy as np
import pytest
from astropy.table import Table

import massmap

EDGES = [0.1, 0.5, 0.65, 0.8, 2]
GRID = np.linspace(0, 4, 81)


@pytest.fixture
def galaxies(rng):
    """Return a catalogue with a photometric scatter of 0.07 (1 + z), and each bin's true n(z)."""
    true_z = rng.gamma(5, 0.15, 6000)
    z = true_z + 0.07 * (1 + true_z) * rng.normal(size=len(true_z))
    ra, dec = rng.uniform([150, 2], [150.4, 2.4], (len(z), 2)).T
    e1, e2 = rng.normal(0, 0.27, (2, len(z)))
    labels = np.digitize(z, EDGES)
    grid_edges = np.r_[GRID, 4.05] - 0.025
    nz = np.array([np.histogram(true_z[labels == k], grid_edges)[0] for k in (1, 2, 3, 4)])
    return Table({"ra": ra, "dec": dec, "e1": e1, "e2": e2, "z": z, "label": labels}), nz


def build_model(table, nz, directory, **observation):
    table.write(directory / "c.fits")
    sources = {"z": GRID.tolist(), "nz": nz.tolist(), "density": nz.sum(axis=1).tolist()}
    settings = {"observation": {"path": directory / "c.fits", **observation}}
    return massmap.forward_model(settings | {"survey": {"sources": sources}}, directory)


@pytest.mark.parametrize(
    ("order", "observation"),
    [
        ([0, 1, 2, 3], {"z_range": [1.05, 2]}),
        ([0, 1, 2, 3], {"cuts": ["z < 0.5"]}),
        ([3, 2, 1, 0], {"z_edges": EDGES}),
        ([0, 2, 1, 3], {"z_edges": EDGES}),
    ],
)
def test_contradicted_nz_is_refused(galaxies, tmp_path, order, observation):
    table, nz = galaxies
    with pytest.raises(massmap.InputError, match="catalogue's redshifts"):
        build_model(table, nz[order], tmp_path, **observation)


@pytest.mark.parametrize(
    "observation",
    [{"z_edges": EDGES}, {"z_edges": [0.5, 1.5, 2.5, 3.5, 4.5], "columns": {"z": "label"}}],
)
def test_true_nz_of_photometric_bins_is_accepted(galaxies, tmp_path, observation):
    assert build_model(*galaxies, tmp_path, **observation).source_bins == 4


def test_redshifts_of_only_the_nearest_galaxies_do_not_contradict(galaxies, tmp_path):
    table, nz = galaxies
    table["z"][table["z"] > 0.6] = -99
    assert build_model(table, nz, tmp_path).source_bins == 1
