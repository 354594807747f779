"""The error that each nuisance adds when marginalised over, and its bias when ignored."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np

from massmap.inference.bias import compute_biases
from massmap.inference.held_out import HeldOut
from massmap.inference.likelihood import PointFunction
from massmap.inference.prior import Parameter
from massmap.inference.training_set import fit_least_squares
from massmap.results.posterior import Posterior
from massmap.study.analysis.inputs import AnalysisInputs

# A fiducial value this close to "no effect", in prior sigmas, says nothing of the effect's size.
# It is not 0, since the range of a suite's own nuisance is only nearly symmetric.
_MIN_EFFECT_SIGMAS = 0.25
_MIN_SINGULAR_VALUE = 1e-4  # relative to the largest; float32 round-off gives about 1e-7
_BIAS_ESS = 1000  # the effective sample size of each posterior that measures a bias


def compute_error_budget(
    posterior: Posterior, name: str, effects: Mapping[str, Sequence[str]]
) -> dict[str, float]:
    """Split the error of parameter `name` into each effect's part and the "statistical" rest.

    An effect's part is the standard deviation that a quadratic in its parameters explains.
    That is, in quadrature, what the error would lose if the effect were known exactly.
    """
    columns = dict(zip(posterior.mean, posterior.points.T.astype(float), strict=True))
    root_weight = np.sqrt(posterior.weights / posterior.weights.sum(dtype=float))
    target = (columns[name] - posterior.mean[name]) * root_weight

    def compute_explained_std(names: Sequence[str]) -> float:
        x = [(columns[n] - posterior.mean[n]) / posterior.std[n] for n in names]
        # Fully correlated parameters are collinear, and float32 round-off must not be fitted.
        axes, singular, _ = np.linalg.svd(np.reshape(x, (-1, len(target))).T, full_matrices=False)
        is_resolved = singular > _MIN_SINGULAR_VALUE * singular.max(initial=0)
        x = list(axes.T[is_resolved] * len(target) ** 0.5)
        products = [a * b for a, b in combinations_with_replacement(x, 2)]
        terms = np.column_stack([np.ones(len(target)), *x, *products]) * root_weight[:, None]
        return float(np.linalg.norm(terms @ fit_least_squares(terms, target)))

    budget = {effect: compute_explained_std(names) for effect, names in effects.items() if names}
    total = compute_explained_std([name for names in effects.values() for name in names])
    statistical = float(np.sqrt(max(posterior.std[name] ** 2 - total**2, 0)))
    return {"statistical": statistical} | budget


def compute_unmodelled_biases(
    inputs: AnalysisInputs, estimator: HeldOut, name: str
) -> dict[str, float]:
    """Compute each effect's bias on parameter `name`, in sigma, in an analysis that models none.

    The data are the prediction with that effect alone, at its fiducial strength. Where that is
    no effect, as for a calibration or a prior centred on 0, it is one prior sigma above.
    """
    prior, forecast = inputs.prior, estimator.forecast()
    is_target = np.array([not parameter.is_nuisance for parameter in prior.parameters])
    null_point = np.array([_get_null_value(parameter) for parameter in prior.parameters])

    def build_likelihood(truth: np.ndarray) -> PointFunction:
        likelihood = replace(forecast, data=forecast.mean(truth[None])[0])

        def evaluate_without_nuisances(points: np.ndarray) -> np.ndarray:
            full_points = np.tile(null_point, (len(points), 1))
            full_points[:, is_target] = points
            return likelihood(full_points)

        return evaluate_without_nuisances

    prior_std = np.array([_compute_prior_std(parameter) for parameter in prior.parameters])
    is_absent = abs(prior.fiducial - null_point) < _MIN_EFFECT_SIGMAS * prior_std
    # In a singular block only the first parameter moves by one sigma, and the others follow it.
    steps = prior_std.copy()
    for block in prior.correlations:
        indices = [prior.names.index(name) for name in block.names]
        if not prior.is_sampled[indices].all():
            steps[indices] *= block.matrix[0]
    offsets = np.where(null_point + steps <= prior.box[1], steps, -steps)
    displaced = np.where(is_absent, null_point + offsets, prior.fiducial).clip(*prior.box)
    perturbed = {}
    for effect, names in inputs.effects.items():
        if names:
            # An effect's first parameter is its amplitude.
            present = displaced if is_absent[prior.names.index(names[0])] else prior.fiducial
            truth = np.where(np.isin(prior.names, names), present, null_point)
            perturbed[effect] = build_likelihood(truth)
    targets = prior.select_names([p.name for p in prior.parameters if not p.is_nuisance])
    baseline, max_steps = build_likelihood(null_point), inputs.inference.max_steps
    biases, std, _ = compute_biases(
        baseline, perturbed.values(), targets, name, _BIAS_ESS, max_steps
    )
    return dict(zip(perturbed, (biases / std).tolist(), strict=True))


def _compute_prior_std(parameter: Parameter) -> float:
    """Return a Gaussian prior's sigma, limited to the standard deviation of a flat prior."""
    return min(parameter.sigma or np.inf, (parameter.high - parameter.low) / 12**0.5)


def _get_null_value(parameter: Parameter) -> float:
    """Return the value assumed for an ignored nuisance: its mean, or the smallest effect."""
    if not parameter.is_nuisance or parameter.is_calibration:
        return parameter.fiducial
    return float(np.clip(0, parameter.low, parameter.high))
