"""The cache: what is reused, what is recomputed, and what survives a failure."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from catalogues import run_command
from distributed import Client

import massmap
from massmap import InputError
from massmap.mapping.methods.registry import METHODS
from massmap.statistics.registry import STATISTICS
from massmap.study import cluster
from massmap.study.cache import CACHE_VERSION, Store
from massmap.study.cluster import Workers
from massmap.study.config.study_file import load_settings
from massmap.study.pipelines.measuring import Job, run_job
from massmap.study.plan import Plan
from massmap.utils.files import ensure_npz, generate_temporary_name, lock_directory

# A stack of maps on five nodes: a full study that takes a few seconds.
STUDY = """
methods = ["ks", "mcalens"]
statistics = ["gaussian_peaks"]
[options.mcalens]
iterations = 30
[survey]
pixel_arcmin = 1
[maps]
table = "nodes.csv"
parameters = ["a"]
[simulations]
training = 30
covariance = 60
[inference]
bootstrap = 10
"""


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("inputs"), np.random.default_rng(0)
    for a in range(1, 7):
        np.save(directory / f"{a}.npy", rng.normal(0, 0.02 * a, (100 if a == 3 else 40, 48, 48)))
    (directory / "nodes.csv").write_text(
        "a,file\n" + "".join(f"{a},{a}.npy\n" for a in range(1, 7))
    )
    (directory / "study.toml").write_text(STUDY)
    return directory


@pytest.fixture(scope="module")
def finished_directory(input_directory, client):
    (input_directory / "out").mkdir()  # so that the first run caches its seed comparison too
    massmap.run_study(input_directory / "study.toml", input_directory / "out", client=client)
    return input_directory / "out"


def test_only_the_workers_are_kept_to_one_thread(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with Workers(count=1) as workers:
        assert workers.client.submit(os.getenv, "OMP_NUM_THREADS").result() == "1"
        assert "OMP_NUM_THREADS" not in os.environ


def read_stored_values(directory):
    """Read every value as docs/results.md says, without massmap."""
    values = {}
    for path in directory.glob("statistics/[0-9a-f]*.npz"):
        with np.load(path) as file:
            for name in (n.removesuffix("_about") for n in file if n.endswith("_about")):
                maps = file["map"][file[f"{name}_rows"]]
                values |= {(m, name): v.tobytes() for m, v in zip(maps, file[name], strict=True)}
    return values


def assert_identical(directory, finished_directory):
    assert read_stored_values(directory) == read_stored_values(finished_directory)
    assert (directory / "results.json").read_bytes() == (
        finished_directory / "results.json"
    ).read_bytes()


def start_study(input_directory, directory):
    """Start the study in its own process group, as a shell would."""
    arguments = [
        sys.executable,
        "-m",
        "massmap",
        "study",
        input_directory / "study.toml",
        "-o",
        directory,
    ]
    return subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True)


def wait_for_files(directory, count):
    deadline = time.monotonic() + 120
    while len(list(directory.glob("statistics/[0-9a-f]*.npz"))) < count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def start_cluster(directory):
    """Start `dask scheduler` and two `dask worker` processes, all on loopback."""
    file, dask = directory / "scheduler.json", [sys.executable, "-m", "dask"]
    shared = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        file,
    ]
    commands = [["scheduler", "--port", "0"], *[["worker", "--nthreads", "1", "--no-nanny"]] * 2]
    processes = [
        subprocess.Popen([*dask, *c, *shared], stderr=subprocess.DEVNULL) for c in commands
    ]
    try:
        with Client(scheduler_file=str(file), set_as_default=False, timeout=60) as probe:
            probe.wait_for_workers(2, timeout=60)
        yield json.loads(file.read_text())["address"], processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.usefixtures("omit_figures")
def test_a_real_cluster_gives_the_same_bits_even_if_a_worker_is_killed(
    input_directory, finished_directory, tmp_path
):
    with start_cluster(tmp_path) as (address, workers):
        assert (
            run_command(
                "study",
                input_directory / "study.toml",
                "-o",
                tmp_path / "a",
                "--scheduler",
                address,
            )
            is None
        )

        def kill_worker(stage, done, total):
            if stage == "Maps" and done:
                workers[0].kill()

        massmap.run_study(
            input_directory / "study.toml", tmp_path / "b", client=address, progress=kill_worker
        )
        assert workers[0].wait() == -signal.SIGKILL
    assert_identical(tmp_path / "a", finished_directory)
    assert_identical(tmp_path / "b", finished_directory)


def test_interrupted_killed_and_truncated_work_resumes_to_the_same_bits(
    input_directory, finished_directory, client, tmp_path
):
    process = start_study(input_directory, tmp_path)
    wait_for_files(tmp_path, 1)
    processes = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
    listening = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
    os.killpg(process.pid, signal.SIGINT)
    message = process.communicate(timeout=60)[1]
    assert listening == {"127.0.0.1"}
    assert process.returncode == 130
    assert "run the same command to resume" in message
    assert "Traceback" not in message

    first = next(tmp_path.glob("statistics/*.npz"))
    first.write_bytes(first.read_bytes()[:-500])
    count = len(list(tmp_path.glob("statistics/*.npz")))
    process = start_study(input_directory, tmp_path)
    wait_for_files(tmp_path, count + 1)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()

    massmap.run_study(input_directory / "study.toml", tmp_path, client=client)
    first.unlink()
    assert_identical(tmp_path, finished_directory)
    assert not list(tmp_path.rglob(".massmap-draft*"))


def find_missing_work(input_directory, finished_directory, old, new):
    """Return the (method, statistic) pairs and the map count that a changed study needs."""
    (file := input_directory / "changed.toml").write_text(STUDY.replace(old, new))
    plan = Plan.from_settings(load_settings(file), finished_directory)
    plan = plan.fit_edges(Store(finished_directory, plan.model, plan.pilots.values()).get_value)
    store = Store(finished_directory, plan.model, plan.all_products)
    draws = [p for job in store.find_missing(plan.generate_jobs()) for p in job.draws.values()]
    products = {p for products in draws for p in products if p in plan.products}
    pairs = {(p.reconstruction.method, type(p.measure.histogram).__name__) for p in products}
    return pairs, len(draws)


BOTH_PIPELINES = {("ks", "GaussianPeaks"), ("mcalens", "GaussianPeaks")}


@pytest.mark.parametrize(
    ("old", "new", "pairs", "maps"),
    [
        ("bootstrap = 10", "prior = {a = [2, 5]}", set(), 0),
        ("covariance = 60", "covariance = 50", set(), 0),
        ("covariance = 60", "covariance = 65", BOTH_PIPELINES, 5),
        ("training = 30", "training = 32", BOTH_PIPELINES, 12),
        ('"ks",', '"ks", "wiener",', {("wiener", "GaussianPeaks")}, 240),
        ("iterations = 30", "iterations = 31", {("mcalens", "GaussianPeaks")}, 240),
        (
            'peaks"]',
            'peaks", "starlet_peaks"]\n[options.starlet_peaks]\nscales = 1',
            {(m, "StarletPeaks") for m, _ in BOTH_PIPELINES},
            240,
        ),
        ("[survey]", "[kernels_arcmin]\nks = 3\n[survey]", {("ks", "GaussianPeaks")}, 240),
        ("methods", "seed = 2\nmethods", BOTH_PIPELINES, 240),
        ("methods", "shear_smoothing_arcmin = 0.4\nmethods", BOTH_PIPELINES, 240),
        ("[survey]", "[survey]\nfill = 0.9", BOTH_PIPELINES, 240),
        ("[survey]", "[survey]\nsources = 'des_y1'", BOTH_PIPELINES, 240),
        ("pixel_arcmin = 1", "pixel_arcmin = 2", BOTH_PIPELINES, 240),
    ],
)
def test_only_what_a_change_touches_is_computed(
    input_directory, finished_directory, old, new, pairs, maps
):
    assert find_missing_work(input_directory, finished_directory, old, new) == (pairs, maps)


def test_a_bad_input_is_named_and_only_it_or_a_changed_one_is_recomputed(
    input_directory, client, tmp_path
):
    directory = shutil.copytree(
        input_directory, tmp_path / "in", ignore=shutil.ignore_patterns("out")
    )
    original, out = np.load(directory / "5.npy"), tmp_path / "out"
    np.save(directory / "5.npy", np.where(np.arange(40)[:, None, None] == 7, np.nan, original))
    with pytest.raises(InputError, match=r"5\.npy has NaN .* \(7,\).* Nothing was inferred"):
        massmap.run_study(directory / "study.toml", out, client=client)
    assert not (out / "results.json").exists()
    assert find_missing_work(directory, out, "", "") == (BOTH_PIPELINES, 1)

    times = (directory / "5.npy").stat()
    np.save(directory / "5.npy", original)
    os.utime(directory / "5.npy", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert find_missing_work(directory, out, "", "") == (BOTH_PIPELINES, 30)


def test_a_full_disk_corrupts_nothing(
    input_directory, finished_directory, client, tmp_path, monkeypatch
):
    def raise_no_space(path, **arrays):
        path.write_bytes(b"PK half")
        raise OSError(28, "No space left on device", str(path))

    directory = shutil.copytree(finished_directory, tmp_path / "out")
    next(directory.glob("statistics/*.npz")).unlink()
    before = sorted(directory.rglob("*"))
    with monkeypatch.context() as patch:
        patch.setattr(np, "savez_compressed", raise_no_space)
        assert "No space left" in run_command(
            "study",
            input_directory / "study.toml",
            "-o",
            directory,
            "--scheduler",
            client.scheduler.address,
        )
    assert sorted(directory.rglob("*")) == before
    massmap.run_study(input_directory / "study.toml", directory, client=client)
    assert_identical(directory, finished_directory)


def test_a_second_run_on_a_directory_is_refused(input_directory, finished_directory):
    with lock_directory(finished_directory):
        assert "another run is using" in run_command(
            "study", input_directory / "study.toml", "-o", finished_directory
        )


@pytest.mark.parametrize("number", [37, 38, 524])
def test_a_file_system_without_locks_is_accepted(tmp_path, monkeypatch, number):
    def raise_unsupported(*_):
        raise OSError(number, "no locks")

    monkeypatch.setattr("fcntl.flock", raise_unsupported)
    (other_draft := tmp_path / generate_temporary_name()).touch()
    with lock_directory(tmp_path):
        assert other_draft.exists()


def test_only_a_studys_own_drafts_are_cleared(tmp_path):
    for name in (".draft-paper.tex", ".massmap-draft-notes", generate_temporary_name() + ".npz"):
        (tmp_path / name).touch()
    with lock_directory(tmp_path):
        left = {path.name for path in tmp_path.iterdir()}
    assert left == {".lock", ".draft-paper.tex", ".massmap-draft-notes"}


def test_a_corrupt_binned_file_is_rebuilt(tmp_path):
    path, values = tmp_path / "tile.npz", np.arange(1000.0)
    intact = ensure_npz(path, lambda: {"values": values}).read_bytes()
    for corrupt in (intact[:2000] + b"oops" + intact[2004:], intact[:2000], b""):
        path.write_bytes(corrupt)
        with np.load(ensure_npz(path, lambda: {"values": values})) as file:
            np.testing.assert_array_equal(file["values"], values)


def test_a_study_stops_once_its_workers_are_lost(monkeypatch, caplog):
    monkeypatch.setattr(cluster, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(cluster, "_WORKER_TIMEOUT_SECONDS", 0.2)
    with Workers(count=1) as workers:
        assert list(workers.map_unordered(max, 0, [3])) == [(0, 3)]
        caplog.set_level("WARNING")  # Dask has silenced its own handlers, and pytest's among them
        workers.client.cluster.scale(0)
        while workers.client.nthreads():
            time.sleep(0.05)
        with pytest.raises(InputError, match="workers were lost"):
            list(workers.map_unordered(max, 0, [3]))
    assert "no worker" in caplog.text


def test_a_dry_run_counts_maps_and_writes_nothing(
    input_directory, finished_directory, tmp_path, capsys
):
    assert (
        run_command("study", input_directory / "study.toml", "-o", finished_directory, "--dry-run")
        is None
    )
    assert "240 for each method, of which 240 are done" in capsys.readouterr().out
    estimate = massmap.estimate_study(input_directory / "study.toml", tmp_path / "new")
    assert (estimate.maps, estimate.maps_done) == (240, 0)
    assert not (tmp_path / "new").exists()


# For each cache version, a checksum of each statistic on KS, and of each method's power spectrum.
RECORDED_SUMS = {
    2: {
        "ks gaussian_peaks": 384.86,
        "ks starlet_peaks": 3940.5,
        "ks minima": 4099.0,
        "ks l1_norm": 86401.0,
        "ks minkowski_functionals": 118.77,
        "ks moments": 507.57,
        "ks power_spectrum": 0.00081478,
        "iks power_spectrum": 0.00088557,
        "wiener power_spectrum": 0.00045718,
        "mcalens power_spectrum": 0.00049092,
        "lognormal power_spectrum": 0.000405,
        "aperture_mass power_spectrum": 0.00012038,
        "ks at_quantiles": 17271.0,
        "ks cross_moments": 392890.0,
        "ks joint_l1_norm": 3948600.0,
        "ks combined_peaks": 40794.0,
    }
}


def compute_weighted_sums(pipelines, tmp_path):
    """Return a checksum of the values of each pipeline, on one fixed simulation."""
    settings = {"pipelines": pipelines, "options": {"lognormal": {"steps": 40}}}
    settings |= {"survey": {"side_pixels": 64, "pixel_arcmin": 2}, "shear_smoothing_arcmin": 0.8}
    plan = Plan.from_settings(load_settings(settings), tmp_path)
    pilots = {
        key: v for job in plan.list_pilot_jobs() for key, v in run_job(plan.model, job).items()
    }
    plan = plan.fit_edges(lambda *key: pilots[key])
    # A strong signal, so that MCALens has clusters to find.
    realisation = max(
        plan.schedule.training[:64], key=lambda r: r.values["Omega_m"] * r.values["sigma_8"] ** 2
    )
    sums = {}
    values = run_job(plan.model, Job(realisation, {0: plan.products}))
    for pipeline in plan.pipelines:
        # The root lets small bins count beside large ones.
        roots = np.sqrt(abs(values[realisation, 0, *pipeline.products]))
        name = f"{pipeline.reconstruction.name} {pipeline.name}"
        sums[name] = float(roots @ np.arange(1, len(roots) + 1))
    return sums


def test_the_cache_version_rises_when_values_change(tmp_path):
    """If this fails, increase `CACHE_VERSION` and record the new sums."""
    expected = RECORDED_SUMS[CACHE_VERSION]
    methods = [n for n in METHODS if n != "ks" and f"{n} power_spectrum" in expected]
    several = ["cross_moments", "joint_l1_norm", "combined_peaks"]
    single = [n for n in STATISTICS if n not in several and f"ks {n}" in expected]
    merged = [{"method": "ks", "statistic": name, "edges": "paper"} for name in single]
    merged += [{"method": name, "statistic": "power_spectrum"} for name in methods]
    merged += [{"method": "ks", "statistic": "l1_norm", "name": "at_quantiles"}]
    in_bins = [{"method": "ks", "statistic": name, "source_bins": "each"} for name in several]
    sums = compute_weighted_sums(merged, tmp_path) | compute_weighted_sums(in_bins, tmp_path)
    print({name: float(f"{value:.5g}") for name, value in sums.items()})
    assert sums == pytest.approx(expected, rel=2e-3)
