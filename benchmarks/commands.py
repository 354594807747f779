"""Readers, inference and whole commands."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import emcee
import h5py
import numpy as np
import pyarrow
from astropy.io import fits
from astropy.table import Table
from pyarrow import csv, parquet
from timing import MASSMAP, print_header, print_row, time_best, time_call, time_process

import massmap
from massmap.inference.likelihood import Likelihood
from massmap.inference.mcmc import run_chains
from massmap.simulation.design import COSMO_SLICS
from massmap.study.config.sections import InferenceSection
from massmap.study.design.priors import build_priors

COSMOS = Path(__file__).parents[2] / "shared/data/cosmos/catalogue.fits"
_BINNING_SCRIPT = "import sys, massmap; [0 for _ in massmap.Fields(massmap.Catalogue(sys.argv[1]))]"


def draw_galaxies(count, degrees, seed=0):
    rng = np.random.default_rng(seed)
    ra, dec = rng.uniform(0, degrees, (2, count)) + np.array([[150], [-degrees / 2]])
    e1, e2 = rng.normal(0, 0.3, (2, count)).astype("f4")
    return {"ra": ra, "dec": dec, "e1": e1, "e2": e2, "weight": np.ones(count, "f4")}


def run_readers():
    """A million galaxies to a shear map, in each format."""
    print_header("A million galaxies", "Format", "Seconds")
    columns = draw_galaxies(1_000_000, 5)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        Table(columns).write(directory / "a.fits")
        with h5py.File(directory / "a.hdf5", "w") as file:
            file.update(columns)
        parquet.write_table(pyarrow.table(columns), directory / "a.parquet")
        for suffix, delimiter in {"csv": ",", "txt": " "}.items():
            csv.write_csv(
                pyarrow.table(columns),
                directory / f"a.{suffix}",
                csv.WriteOptions(delimiter=delimiter),
            )
        for path in sorted(directory.iterdir()):
            print_row(
                path.suffix[1:],
                time_best(lambda p=path: list(massmap.Fields(massmap.Catalogue(p))), 1, min_runs=1)[
                    0
                ],
            )


def run_large_catalogues():
    """FITS catalogues of up to 50 million galaxies, binned by a new process."""
    print_header("Binning FITS", "Galaxies", "Degrees a side", "Seconds", "MB")
    for millions, degrees in (5, 10), (50, 10), (50, 50):
        with tempfile.TemporaryDirectory() as name:
            block = fits.BinTableHDU(Table(draw_galaxies(1_000_000, degrees)))
            block.header["NAXIS2"] = millions * 1_000_000
            rows = np.asarray(block.data).astype(block.data.dtype.newbyteorder(">")).tobytes()
            with (path := Path(name) / "large.fits").open("wb") as file:
                file.write((fits.PrimaryHDU().header.tostring() + block.header.tostring()).encode())
                file.writelines([rows] * millions)
                file.write(bytes(-file.tell() % 2880))
            print_row(
                f"{millions} million",
                degrees,
                *time_process(sys.executable, "-c", _BINNING_SCRIPT, path),
            )


def run_inference():
    """The emulator and the sampler, on 120 bins at the cosmo-SLICS nodes."""
    print_header("Inference, 120 bins", "Work", "Seconds")
    design, rng = COSMO_SLICS, np.random.default_rng(0)
    prior = build_priors(design, InferenceSection()).prior
    inputs = prior.inputs(design.nodes)
    means = 300 * np.exp((inputs - inputs.mean(axis=0)) @ rng.normal(0, 0.2, (4, 120)))
    samples = rng.poisson(means[:, None], (25, 10, 120))
    print_row("Train the emulator", time_best(partial(massmap.Emulator.fit, inputs, samples))[0])
    emulator = massmap.Emulator.fit(inputs, samples)
    print_row("Leave each node out", time_call(emulator.leave_one_out))
    (data,) = emulator.predict(prior.inputs(design.fiducial[None]))
    likelihood = Likelihood(lambda x: emulator.predict(prior.inputs(x)), data, np.diag(1 / data))
    print_row(
        "A posterior, by importance sampling",
        time_best(partial(massmap.sample, likelihood, prior))[0],
    )
    points, calls = prior.grid(14), []
    print_row(
        "3 million likelihoods, in batches",
        3e6 * time_best(partial(likelihood, points))[0] / len(points),
    )
    elapsed = time_call(
        lambda: run_chains(lambda x: calls.append(len(x)) or likelihood(x), prior, rng)
    )
    print_row("Three converged ensembles", elapsed)
    print_row("3 million likelihoods, at their rate in those", 3e6 * elapsed / sum(calls))
    sampler = emcee.EnsembleSampler(
        120,
        4,
        lambda x: np.where(prior.contains(x), likelihood(x.clip(*prior.box)), -np.inf),
        vectorize=True,
    )
    print_row(
        "3 million, as 25,000 steps of 120 walkers",
        time_call(lambda: sampler.run_mcmc(points[:120], 25_000)),
    )


def run_commands():
    """Whole processes, the best of three. The catalogue is COSMOS, or else a mock of its size."""
    print_header("Commands", "Command", "Seconds", "MB")
    with tempfile.TemporaryDirectory() as name:
        directory, catalogue = Path(name), COSMOS
        if not catalogue.exists():
            Table(draw_galaxies(417_117, 1.35)).write(catalogue := directory / "mock.fits")
        mapping = *MASSMAP, "map", catalogue, "-o", directory / "map.fits", "--overwrite"
        cases = {
            "import massmap": (sys.executable, "-c", "import massmap"),
            "massmap --help": (*MASSMAP, "--help"),
            "massmap map": mapping,
            **{
                f"massmap map --method {m}": (*mapping, "--method", m)
                for m in ("iks", "wiener", "mcalens")
            },
        }
        for label, command in cases.items():
            print_row(
                f"`{label}`",
                *min(time_process(*command) for _ in range(1 if "--method" in label else 3)),
            )
        refusal = min(time_process(*mapping, "--pixel", 0.0001, status=1) for _ in range(3))
        print_row("`massmap map --pixel 0.0001`, refused", *refusal)
