"""Look-up of the built-in statistics by name."""

from pkgutil import resolve_name

from massmap.statistics.statistic import Statistic

# One line registers a statistic: its name in a study file, and MODULE:CLASS in this package.
_CLASS_PATHS = {
    "gaussian_peaks": "peak_counts:GaussianPeaks",
    "starlet_peaks": "peak_counts:StarletPeaks",
    "minima": "peak_counts:Minima",
    "l1_norm": "l1_norm:L1Norm",
    "minkowski_functionals": "minkowski:Minkowski",
    "moments": "moments:Moments",
    "power_spectrum": "power_spectrum:PowerSpectrum",
    "cross_moments": "cross_moments:CrossMoments",
    "joint_l1_norm": "joint_l1_norm:JointL1Norm",
    "combined_peaks": "combined_peaks:CombinedPeaks",
}

STATISTICS: dict[str, type[Statistic]] = {
    name: resolve_name(f"{__package__}.{path}") for name, path in _CLASS_PATHS.items()
}
