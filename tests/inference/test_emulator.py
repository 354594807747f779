"""The Gaussian-process emulator against scikit-learn and known functions."""

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from massmap import Emulator, InputError
from massmap.inference import emulator as gp
from massmap.simulation.design import COSMO_SLICS
from massmap.study.config.sections import InferenceSection
from massmap.study.design.priors import build_priors


def test_the_process_and_its_optimum_are_those_of_scikit_learn(rng):
    x = rng.normal(size=(30, 3))
    y = np.sin(x[:, :1]) + x[:, 1:2] + 0.2 * rng.normal(size=(30, 1))
    data = gp.NodeData(x, y.ravel(), 0.01)
    theta, _ = gp.fit_theta(data)
    lengths, (amplitude, noise) = np.exp(theta[:3]), np.exp(2 * theta[3:])
    kernel = kernels.ConstantKernel(amplitude) * kernels.RBF(lengths)
    kernel += kernels.ConstantKernel(1.0, "fixed") + kernels.WhiteKernel(noise)
    reference = GaussianProcessRegressor(kernel, optimizer=None).fit(x, y.ravel())

    points = rng.normal(size=(5, 3))
    mean, variance = gp.predict_gp(theta, data, points)
    expected_mean, expected_std = reference.predict(points, return_std=True)
    np.testing.assert_allclose(
        [mean, variance + noise], [expected_mean, expected_std**2], atol=1e-7
    )
    _, gradient = reference.log_marginal_likelihood(reference.kernel_.theta, eval_gradient=True)
    assert abs(gradient).max() < 0.05  # the optima coincide


def test_a_curved_function_is_fitted_and_an_irrelevant_parameter_ignored(rng):
    def compute_truth(x):
        return np.c_[np.sin(2 * x[:, 0]) + x[:, 1] ** 2, np.exp(3 * x[:, 0]), 0 * x[:, 0] + 7]

    nodes, points = rng.uniform(-1, 1, (40, 3)), rng.uniform(-0.7, 0.7, (50, 3))
    samples = compute_truth(nodes)[:, None] * (1 + [0.01, 0.01, 0] * rng.normal(size=(40, 5, 3)))
    emulator = Emulator.fit(nodes, samples)
    np.testing.assert_allclose(
        emulator.predict(points), compute_truth(points), atol=0.02, rtol=0.01
    )
    reflected = points * [1, 1, -1]
    np.testing.assert_allclose(emulator.predict(reflected), emulator.predict(points), atol=0.02)


def test_leave_one_out_error_on_real_cosmo_slics_statistics(data):
    archive = np.load(data / "cosmoslics/l1_norm.npz")
    variance = archive["variance"][..., None]
    logarithmic = build_priors(COSMO_SLICS, InferenceSection()).prior.inputs(archive["params"])
    for name, x in [("raw", archive["params"]), ("logarithmic", logarithmic)]:
        others = [np.arange(25) != node for node in range(25)]
        expected = np.array([Emulator.fit(x[o], variance[o]).predict(x[~o])[0] for o in others])
        error = np.median(abs(expected / variance.mean(axis=1) - 1))
        print(f"median leave-one-out error with {name} inputs: {error:.2%}")
    assert error <= 0.025
    actual, _ = Emulator.fit(x, variance).leave_one_out()
    assert np.median(abs(actual / expected - 1)) < 0.003


@pytest.mark.parametrize(
    ("nodes", "samples", "cause"),
    [
        (np.eye(8)[:, :2], np.ones((8, 3)), "give \\(nodes, p\\)"),
        (np.eye(3), np.ones((3, 2, 2)), "3 nodes for 3 parameters"),
        (np.ones((8, 2)), np.ones((8, 2, 2)), "same value at every node"),
        (np.eye(8)[:, :2], np.full((8, 2, 2), np.nan), "NaN"),
    ],
)
def test_bad_training_sets_are_refused(nodes, samples, cause):
    with pytest.raises(InputError, match=cause):
        Emulator.fit(nodes, samples)
