"""Small full-sky maps in the layouts of public suites, simulated without massmap."""

import csv
import gzip

import h5py
import healpy
import numpy as np
from astropy.cosmology import FlatwCDM
from scipy.integrate import cumulative_trapezoid

EDGES = np.array([0, 0.15, 0.3, 0.45, 0.6, 0.8, 1.0, 1.3])
Z = np.linspace(0.002, 1.3, 260)
SHAPE_NOISE = 0.26


def compute_nz(bins):
    """Return the n(z) of each source bin, at `Z`."""
    means = np.linspace(0.5, 0.95, bins)[:, None]
    nz = np.exp(-0.5 * ((Z - means) / 0.1) ** 2)
    return nz / nz.sum(axis=1, keepdims=True)


def compute_growth(cosmology, z):
    """Return the growth factor in the approximation of Linder (2005)."""
    fine = np.linspace(0, 1.3, 500)
    decline = cumulative_trapezoid(cosmology.Om(fine) ** 0.55 / (1 + fine), fine, initial=0)
    return np.exp(-np.interp(z, fine, decline))


def draw_shells(rng, nside, omega_m, sigma_8, w0, log_mass=12.0):
    """Draw the Gaussian density contrast of each shell between `EDGES`, with a toy spectrum."""
    cosmology, ell = FlatwCDM(100, omega_m, w0), np.arange(3 * nside)
    damping = 1 - 0.03 * (log_mass - 12) * ell / (3 * nside)
    power = 1.2e-3 * sigma_8**2 * damping / (ell + 10.0) ** 1.1 * (ell > 1)
    size, contrasts = healpy.Alm.getsize(ell[-1]), []
    for z in (EDGES[:-1] + EDGES[1:]) / 2:
        modes = rng.normal(size=(size, 2)) @ [1, 1j] / np.sqrt(2)
        amplitude = np.sqrt(power) * compute_growth(cosmology, z) / (0.3 + z)
        contrasts.append(healpy.alm2map(healpy.almxfl(modes, amplitude), nside))
    return np.array(contrasts)


def compute_weights(omega_m, w0, bins, shift=0.0):
    """Return each shell's weight in the convergence and in unit alignments: (bins, shells)."""
    cosmology, nz, step = FlatwCDM(100, omega_m, w0), compute_nz(bins), Z[1] - Z[0]
    chi, source = (cosmology.comoving_distance(z).value for z in (Z, (Z + shift).clip(1e-4)))
    kernel = 1.5 * omega_m / 2997.92458**2 * chi * (1 + Z) * 2997.92458 / cosmology.efunc(Z) * step
    lensing = kernel * (nz @ (1 - chi / source[:, None]).clip(0))
    alignment = nz * -0.0138768 * omega_m / compute_growth(cosmology, Z)
    in_shell = np.digitize(Z, EDGES[1:-1])[:, None] == np.arange(len(EDGES) - 1)
    return lensing @ in_shell, alignment @ in_shell


def shear_of(kappa):
    """Return healpy's Q and U."""
    nside, modes = healpy.get_nside(kappa), healpy.map2alm(kappa - kappa.mean(), iter=0)
    ell = np.arange(3 * nside).clip(1)
    modes = healpy.almxfl(modes, np.sqrt((ell + 2) * (ell - 1) / (ell * (ell + 1))))
    return np.array(healpy.alm2map_spin([modes, 0 * modes], nside, 2, 3 * nside - 1))


def write_observation(directory, rng, nside, point, bins, radius_degrees=25, density=3):
    """Write a HEALPix table for each source bin of a new sky with alignments of amplitude 1."""
    lensing, alignment = compute_weights(point[0], point[2], bins)
    observed_pixels = healpy.query_disc(
        nside, healpy.ang2vec(40, -35, lonlat=True), np.radians(radius_degrees)
    )
    counts = np.zeros(12 * nside**2)
    counts[observed_pixels] = rng.poisson(
        density * healpy.nside2resol(nside, True) ** 2, len(observed_pixels)
    )
    paths = [directory / f"bin{number}.fits" for number in range(bins)]
    for path, kappa in zip(
        paths, (lensing + alignment) @ draw_shells(rng, nside, *point), strict=True
    ):
        noise = SHAPE_NOISE * rng.normal(size=(2, len(kappa))) / np.sqrt(counts.clip(1))
        maps = [*((shear_of(kappa) + noise) * (counts > 0)), counts]
        healpy.write_map(path, maps, column_names=["Q", "U", "COUNTS"], dtype=np.float32)
    return paths


def write_cosmogrid(directory, data, rng, nside, nodes, bins=4, version=1, permutations=1):
    """Write the first of CosmoGrid's real directories, with baryonified maps."""
    with gzip.open(data / "cosmogrid/folders.txt.gz", "rt") as file:
        names = list(dict.fromkeys(line.split("/")[0] for line in file))[: nodes + 3]
    low = [0.2, 0.6, -1.3, 64, 0.9, 0.04, 12, -1]
    high = [0.4, 1.05, -0.7, 80, 1.03, 0.06, 15, 1]
    columns = ["Om", "s8", "w0", "H0", "ns", "Ob", "bary_Mc", "bary_nu"]
    table = np.zeros(len(names), [*((c, float) for c in columns), ("path_par", "S80")])
    root, nz = directory / "stage3_forecast", compute_nz(bins)
    (root / "nz").mkdir(parents=True)
    for number, row in enumerate(nz, 1):
        np.savetxt(root / f"nz/nz_stage3_{number}.txt", np.c_[Z, row])
    for index, (name, values) in enumerate(
        zip(names, rng.uniform(low, high, (len(names), 8)), strict=True)
    ):
        table[index] = *values[:6], 10 ** values[6], values[7], f"CosmoGrid/raw/grid/{name}/"
        lensing, alignment = compute_weights(values[0], values[2], bins)
        for permutation in range(permutations if index < nodes else 0):
            (run := root / f"grid/{name}/perm_{permutation:04}").mkdir(parents=True)
            contrasts = draw_shells(rng, nside, *values[:3], values[6])
            suffix, group = ("baryonified512", "") if version == 1 else ("v11dmb", "map/")
            with h5py.File(run / f"projected_probes_maps_{suffix}.h5", "w") as file:
                for b in range(bins):
                    sample = f"stage3_lensing{b + 1}" if version == 1 else f"metacal{b + 1}"
                    file[f"{group}kg/{sample}"] = np.float32(0.03 + lensing[b] @ contrasts)
                    file[f"{group}ia/{sample}"] = np.float32(alignment[b] @ contrasts)
                    if version > 1:
                        file[f"nz/{sample}"] = np.c_[Z, nz[b]]
    with h5py.File(directory / "CosmoGridV1_metainfo.h5", "w") as file:
        file["parameters/grid"] = table
    return table[:nodes]


def write_gower_street(directory, data, rng, nside, runs, first_run=1):
    """Write consecutive real runs; return the (Omega_m, sigma_8, w) and shells of the first."""
    with (data / "gower/runs.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.reader(file))[1 + first_run : 1 + first_run + runs]
    for row in reversed(rows):
        (run := directory / f"sim{int(row[0]):05}").mkdir(parents=True)
        point = tuple(map(float, row[3:6]))
        counts = np.rint(1000 * (1 + draw_shells(rng, nside, *point)).clip(0)).astype(np.uint16)
        steps = 100 - np.arange(len(counts))
        for step, shell in zip(steps, counts, strict=True):
            np.save(run / f"run.{step:05}.lightcone.npy", shell)
        np.save(run / f"run.{steps[-1] - 1:05}.incomplete.npy", counts[0])
        near, far = EDGES, np.r_[EDGES[1:], 49]
        lines = np.c_[np.r_[steps, steps[-1] - 1], far, near, far - near, np.zeros((len(near), 6))]
        np.savetxt(run / "z_values.txt", lines[::-1], delimiter=",", header="Step,z_far,z_near")
    return point, counts / counts.mean(axis=1, keepdims=True) - 1
