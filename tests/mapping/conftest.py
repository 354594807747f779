import numpy as np
import pytest

from massmap.mapping import flat
from massmap.mapping.noise import FalsePeaks


@pytest.fixture
def skip_noise_draws(monkeypatch):
    """Return a function that turns off the noise realisations, for tests that need only `e`."""

    def patch():
        monkeypatch.setattr(
            flat, "measure_noise_std", lambda _, grid, *__: np.ones((2, *grid.shape), np.float32)
        )
        monkeypatch.setattr(flat, "measure_false_peaks", lambda *_: FalsePeaks(1, 1))

    return patch


@pytest.fixture
def no_noise_draws(skip_noise_draws):
    skip_noise_draws()
