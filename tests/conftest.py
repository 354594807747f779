from pathlib import Path

import numpy as np
import pytest
from catalogues import run_command
from locket import lock_file
from threadpoolctl import threadpool_limits

from massmap.study.cluster import Workers

DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(autouse=True, scope="session")
def limit_blas_threads():
    """Two processes share the tests, and BLAS threads would only wait for each other."""
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session")
def data():
    """The directory of public reference data, which is not part of the project."""
    if not DATA.is_dir():
        pytest.skip("the reference data (../shared/data) is absent")
    return DATA


@pytest.fixture(autouse=True)
def change_to_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def omit_figures(monkeypatch):
    """Build reports without their figures, which take most of the time and have other tests."""
    monkeypatch.setattr("massmap.report.page.list_figures", lambda results: [])


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture(scope="session")
def client():
    """One worker for the tests that run studies, so that each need not start its own."""
    with Workers(count=1) as workers:
        yield workers.client


TINY_STUDY = """
methods = ["ks", "mcalens"]
shear_smoothing_arcmin = 0.4
[kernels_arcmin]
ks = [2, 4]
[options.mcalens]
iterations = 5
[options.starlet_peaks]
scales = 3
[survey]
side_pixels = 48
pixel_arcmin = 2
[simulations]
training = 4
covariance = 50
mocks = 3
[systematics]
shear_bias = 0.3
[inference]
bootstrap = 10
"""


@pytest.fixture(scope="session")
def study(tmp_path_factory, worker_id):
    """The directory of a small study, run through the command by the first process to need it."""
    root = tmp_path_factory.getbasetemp()
    root = root if worker_id == "master" else root.parent
    directory = root / "study"
    with lock_file(root / "study.lock"):
        if not (directory / "report.html").exists():
            directory.mkdir(exist_ok=True)
            (directory / "study.toml").write_text(TINY_STUDY)
            assert run_command("study", directory / "study.toml", "-o", directory) is None
    return directory
