"""Covariance estimates, matrices as users save them, and invalid arrays at the entry points."""

import numpy as np
import pytest
from toys import LinearToy

import massmap
from massmap import HeldOut, InputError, InSample, SimulationTable
from massmap.inference.covariance import compute_hartlap_precision
from massmap.inference.polynomial_emulator import fit_plain_basis
from massmap.inference.training_set import TrainingSet
from massmap.simulation.design import Design
from massmap.study.infer import build_simulation_table

BIN_COUNT = 20
CORRELATION = 0.5 ** abs(np.subtract.outer(range(BIN_COUNT), range(BIN_COUNT)))


def build_table(rng, covariance, training=None):
    design = Design(("a",), rng.uniform(-1, 1, (50, 1)), np.zeros(1))
    if training is None:
        training = rng.normal(size=(50, len(covariance))) * abs(np.diag(covariance)) ** 0.5
    return build_simulation_table(design, training, covariance, None)


def round_to_digits(matrix, digits):
    return np.char.mod(f"%.{digits - 1}e", matrix).astype(float)


@pytest.mark.parametrize("decades", [0, 12])
@pytest.mark.parametrize("digits", [2, 3, 7])
def test_a_rounded_matrix_gives_the_errors_of_the_exact_one(rng, digits, decades):
    std = np.logspace(0, -decades, BIN_COUNT) * rng.uniform(1, 2, BIN_COUNT)
    exact = CORRELATION * np.outer(std, std)
    rounded = round_to_digits(exact * rng.normal(1, 10.0**-digits, exact.shape), digits)
    assert (rounded != rounded.T).any()
    actual = build_table(rng, rounded).covariance_matrix / np.outer(std, std)
    expected = np.linalg.inv(CORRELATION).sum()
    assert np.linalg.inv(actual).sum() == pytest.approx(expected, rel=3 * 10.0**-digits)


@pytest.mark.parametrize("mean", [0, 1e6])
@pytest.mark.parametrize("decades", [0, 6])
def test_a_square_sample_set_stays_samples(rng, mean, decades):
    samples = rng.multivariate_normal(np.full(BIN_COUNT, mean), CORRELATION, BIN_COUNT)
    table = build_table(rng, samples * np.logspace(0, -decades, BIN_COUNT))
    assert table.covariance_matrix is None
    assert table.is_covariance.sum() == BIN_COUNT


@pytest.mark.parametrize("digits", [3, 7, 17])
def test_a_bin_that_sums_others_adds_no_information(rng, digits):
    toy = LinearToy(rng, bins=5, parameters=1, nodes=200)
    mixing = np.c_[np.eye(5), rng.uniform(0.5, 1, (5, 2))]
    table = SimulationTable.of(
        toy.names,
        toy.nodes,
        toy.observe(toy.nodes) @ mixing,
        covariance_matrix=round_to_digits(mixing.T @ mixing, digits),
    )
    chi_squared = HeldOut.fit(table, toy.prior).forecast().chi_squared(np.full((1, 1), 0.1))
    assert chi_squared[0] == pytest.approx(0.01 * (toy.slopes**2).sum(), rel=0.1)


def replace_entries(value, *indices):
    matrix = CORRELATION.copy()
    for index in indices:
        matrix[index] = value
    return matrix


FEW_SAMPLES = np.cov(np.random.default_rng(0).normal(size=(BIN_COUNT, 15)))


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        (np.tril(CORRELATION), "triangular"),
        (np.linalg.cholesky(CORRELATION).T, "triangular"),
        (replace_entries(-0.5, (0, 1)), r"-0.5 at \[0, 1\]"),
        (replace_entries(1.5, (0, 1), (1, 0)), "not positive definite"),
        (replace_entries(-1, (3, 3)), "variance -1 in bin 3"),
        (replace_entries(0, (3, 3)), "variance 0 in bin 3"),
        (replace_entries(np.nan, (2, 4)), r"covariance\[2, 4\] is nan"),
        (FEW_SAMPLES, "more realisations than bins"),
        (round_to_digits(FEW_SAMPLES, 3), "more realisations than bins"),
        (0 * CORRELATION, "matrix is 0"),
    ],
)
def test_an_invalid_matrix_is_refused(rng, matrix, cause):
    with pytest.raises(InputError, match=cause):
        build_table(rng, matrix)


@pytest.mark.parametrize("estimator", [HeldOut, InSample])
def test_a_likelihood_refuses_invalid_data(rng, estimator):
    toy = LinearToy(rng, bins=3, parameters=1, nodes=80)
    fitted = estimator.fit(toy.build_table(1), toy.prior)
    for data, cause in [
        ([0, np.nan, 0], r"data\[1\] is nan"),
        (np.zeros(4), "give 3 values"),
        (np.zeros((3, 3)), "give 3 values"),
        (np.ma.array([0, 0, 0], mask=[0, 1, 0]), "masked"),
        (["a", "b", "c"], "real numbers"),
    ]:
        with pytest.raises(InputError, match=cause):
            fitted.likelihood(data)
    with pytest.raises(InputError, match="truths has shape"):
        massmap.credible_levels(fitted, toy.prior, np.zeros((2, 1)), np.zeros((3, 3)))
    for points, cause in ([[0, 0]], "points has shape"), ([[np.nan]], "NaN"):
        with pytest.raises(InputError, match=cause):
            fitted.likelihood(np.zeros(3))(points)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"statistics": [[1, 2], [3]]}, "rows of equal length"),
        ({"statistics": [[1j], [2]]}, "real numbers"),
        ({"parameters": [[0], [np.inf]]}, r"parameters\[1, 0\] is inf"),
        ({"sky": [0, np.nan]}, r"sky\[1\] is nan"),
        ({"area_factor": np.nan}, "area_factor must be finite and positive, got nan"),
    ],
)
def test_a_table_refuses_invalid_arrays(change, cause):
    with pytest.raises(InputError, match=cause):
        SimulationTable.of(["a"], **{"parameters": [[0], [1]], "statistics": [[1], [2]]} | change)


def test_tile_covariances_add_even_when_tiles_share_a_realisation(rng):
    toy = LinearToy(rng, bins=2)
    table = toy.build_tiled_table(tile_count=5, cone_count=2, covariance_count=3000)
    _, _, covariance = fit_plain_basis(TrainingSet.from_table(table, toy.prior))
    np.testing.assert_allclose(covariance.matrix, np.eye(2), atol=0.05)


def test_the_corrected_precision_is_unbiased_on_n_body_peak_counts(data, rng):
    counts = np.load(data / "massivenus/peak_counts.npy").astype(float)
    counts = counts[:, counts.mean(axis=0) > 5]
    bin_count, truth, ratios = counts.shape[1], np.cov(counts.T), []
    for _ in range(500):
        estimate = np.cov(counts[rng.choice(len(counts), 60, replace=False)].T)
        inverses = compute_hartlap_precision(estimate, 59), np.linalg.inv(estimate)
        ratios.append([np.trace(inverse @ truth) / bin_count for inverse in inverses])
    corrected, plain = np.mean(ratios, axis=0)
    print(f"{bin_count} bins from 60 maps: corrected {corrected:.3f}, plain {plain:.3f}")
    assert corrected == pytest.approx(1, abs=0.025)
    assert plain > 1.3
