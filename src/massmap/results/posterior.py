"""The stored posterior, and its conversion to GetDist."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from massmap.utils.files import make_unique_names
from massmap.utils.record import Record

if TYPE_CHECKING:
    from getdist import MCSamples

_LATEX = {
    "Omega_m": r"\Omega_\mathrm{m}",
    "sigma_8": r"\sigma_8",
    "w0": "w_0",
    "h": "h",
    "S_8": "S_8",
    "alignment": r"A_\mathrm{IA}",
    "alignment_slope": r"\eta_\mathrm{IA}",
    "baryons": r"\log M_\mathrm{c}",
    "baryon_scale": r"\eta_\mathrm{b}",
    "halo_concentration": r"\Delta c / c",
    "source_clustering": r"b_\mathrm{source}",
}
_LATEX |= {f"shear_bias_{n}": f"m_{{{n}}}" for n in range(1, 21)}
_LATEX |= {f"redshift_shift_{n}": rf"\Delta z_{{{n}}}" for n in range(1, 21)}


@dataclass(frozen=True, eq=False)
class Posterior(Record):
    """The weighted samples of one posterior, and their summary.

    Attributes:
        fom: The figure of merit of each pair of parameters and of all together, without nuisances.
            The keys join the names with commas, as in "Omega_m,sigma_8".
        mean: The mean of each parameter, with S_8 last where it is derived.
        std: The standard deviation of each parameter, with S_8 last where it is derived.
        ranges: The prior's bounds on each parameter, and on S_8 if the prior is cut in S_8.
        derived: The names of the parameters that are computed from the others.
        prior_only: The names of the parameters that keep at least 90% of their prior's width.
        converged: Whether the sampler converged. If it did not, do not trust these figures.
        points: (samples, parameters), with the columns in the order of the keys of `mean`.
        weights: (samples,), the relative weight of each sample.
        log_likelihood: (samples,), the log likelihood of each sample, up to a constant.
        r_hat: The largest Gelman-Rubin statistic between independent parts of the samples.
        fiducial_level: The posterior mass of the smallest region of the headline parameters that
            contains the fiducial point.
        ensembles: The number of ensembles of MCMC walkers, in results of formats 1 and 2 only.
        steps: The length of the MCMC chains, in results of formats 1 and 2 only.
        autocorrelation_steps: The autocorrelation time of the MCMC chains in steps, in results of
            formats 1 and 2 only.
    """

    fom: dict[str, float]
    mean: dict[str, float]
    std: dict[str, float]
    ranges: dict[str, list[float]]
    derived: list[str]
    prior_only: list[str]
    converged: bool
    points: np.ndarray
    weights: np.ndarray
    log_likelihood: np.ndarray | None = None
    r_hat: float | None = None
    fiducial_level: float | None = None
    ensembles: int | None = None
    steps: int | None = None
    autocorrelation_steps: float | None = None

    @property
    def effective_size(self) -> int:
        """The effective sample size: the equivalent number of equally weighted samples."""
        weights = self.weights.astype(float)
        return round(weights.sum() ** 2 / (weights @ weights))

    def to_getdist(self, **settings: Any) -> MCSamples:
        """Return independent weighted `getdist.MCSamples`, with the prior's ranges and settings."""
        from getdist import MCSamples  # slow to import

        identifiers = dict(zip(self.mean, make_unique_names(self.mean), strict=True))
        minus_log_likelihood = None
        if self.log_likelihood is not None:
            minus_log_likelihood = -self.log_likelihood.astype(float)
        with silence_getdist():
            samples = MCSamples(
                samples=self.points.astype(float),
                weights=self.weights.astype(float),
                loglikes=minus_log_likelihood,
                names=[
                    identifiers[name] + ("*" if name in self.derived else "")
                    for name in identifiers
                ],
                labels=[
                    _LATEX.get(name, _format_upright(identifiers[name])) for name in identifiers
                ],
                ranges={identifiers[name]: bounds for name, bounds in self.ranges.items()},
                sampler="uncorrelated",
                settings=settings,
            )
        # GetDist saves only these properties, and reloads files that lack them as a Markov chain.
        samples.properties.params.update(sampler=samples.sampler, burn_removed=True)
        return samples


@contextmanager
def silence_getdist() -> Iterator[None]:
    """Suppress GetDist's log messages and printed output within the block."""
    from getdist import chains

    disabled_level = logging.root.manager.disable
    printed_details = chains.print_load_details
    logging.disable(logging.WARNING)
    chains.print_load_details = False
    try:
        yield
    finally:
        logging.disable(disabled_level)
        chains.print_load_details = printed_details


def _format_upright(name: str) -> str:
    return r"\mathrm{" + name.replace("_", r"\_") + "}"
