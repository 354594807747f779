"""The prior that the settings request, and the region that the simulations must cover."""

from dataclasses import dataclass, field, replace

import numpy as np

from massmap.inference.prior import Parameter, Prior
from massmap.simulation.design import Design
from massmap.study.config.sections import Gaussian, InferenceSection
from massmap.study.design.nuisances import Nuisances
from massmap.utils.errors import InputError

_TRUNCATION_SIGMAS = 4  # at which a Gaussian prior is truncated
_MIN_TRUNCATION_SIGMAS = 3  # or here, losing 0.3% of its mass, if that avoids new simulations
# Random nodes stop short of the edges of the range that they were drawn from, by about its width
# over their number. A prior may extend this many such steps beyond them, up to this fraction.
_MARGIN_STEPS = 10
_MAX_MARGIN = 0.1
# A prior is probed at 2^12 points of its box, and this many of them must pass its cut in S_8.
_LOG2_PROBES = 12
_MIN_PROBES_INSIDE = 40

Range = tuple[float, float]


@dataclass(frozen=True)
class Priors:
    """The priors of a study.

    Attributes:
        prior: The prior of the analysis.
        simulated: A flat prior that contains it, over which new simulations are spread.
        fixed: The value of each fixed parameter.
        notes: Sentences on any departure from the settings.
        nuisances: The systematic effects, whose parameters are among those above.
    """

    prior: Prior
    simulated: Prior
    fixed: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    nuisances: Nuisances = field(default_factory=Nuisances)

    def add_nuisances(self, nuisances: Nuisances) -> Priors:
        """Return a copy with these nuisances added, each simulated between its bounds."""
        flat = (replace(parameter, mean=None, sigma=None) for parameter in nuisances.simulated)
        parameters = *self.prior.parameters, *nuisances.parameters
        prior = replace(self.prior, parameters=parameters, correlations=nuisances.correlations)
        simulated = replace(self.simulated, parameters=(*self.simulated.parameters, *flat))
        return Priors(prior, simulated, self.fixed | nuisances.fixed, self.notes, nuisances)


def build_priors(
    design: Design,
    inference: InferenceSection,
    limits: dict[str, Range] | None = None,
    default_ranges: dict[str, Range] | None = None,
) -> Priors:
    """Build the priors of the settings, which default to the range of the design's nodes.

    The simulated region always contains the default prior, so that a narrower prior or a fixed
    parameter needs no new map.

    Args:
        design: The parameters, with their nodes and their fiducial point.
        inference: The [inference] section.
        limits: For simulations that can be made anywhere, the range in which they are valid.
        default_ranges: For an observation, the bounds that replace the nodes', S_8 included.
    """
    nodes, default_ranges = _build_node_prior(design), default_ranges or {}
    known = [*design.names, *(["S_8"] if nodes.derives_s8 else [])]
    if unknown := inference.prior.keys() - set(known):
        raise InputError(f"the prior names {min(unknown)!r}; the parameters are {', '.join(known)}")
    fixed = {name: value for name, value in inference.prior.items() if isinstance(value, float)}
    if fixed and (limits is None or "S_8" in fixed or len(fixed) == len(design.names)):
        raise InputError(f"{min(fixed)} cannot be fixed with these simulations; give it a range")
    is_continuous = limits is not None
    parameters, simulated = [], []
    for at_nodes in nodes.parameters:
        low, high = default_ranges.get(at_nodes.name, (at_nodes.low, at_nodes.high))
        default = replace(at_nodes, low=low, high=high)
        allowed = limits[default.name] if limits else _pad_node_range(default, len(design.nodes))
        parameter = _apply_prior(default, inference.prior.get(default.name), allowed, is_continuous)
        low, high = min(low, at_nodes.low, parameter.low), max(high, at_nodes.high, parameter.high)
        parameters.append(parameter)
        simulated.append(replace(default, low=low, high=high))
    prior, region = Prior(tuple(parameters)), Prior(tuple(simulated))
    if prior.derives_s8:
        default_cut = default_ranges.get("S_8")
        cut, simulated_cut = _find_s8_ranges(nodes, design, inference, is_continuous, default_cut)
        prior, region = replace(prior, s8_range=cut), replace(region, s8_range=simulated_cut)
    if len(prior.grid(_LOG2_PROBES)) < _MIN_PROBES_INSIDE:
        raise InputError("the prior lies almost wholly outside its range of S_8; widen its bounds")
    if fixed.keys() & {"Omega_m", "sigma_8"}:
        prior = _convert_s8_cut(prior)
    prior, notes = _move_fiducial_inside(prior, region, is_forecast=not default_ranges)
    return Priors(prior, region, fixed, notes)


def _convert_s8_cut(prior: Prior) -> Prior:
    """Replace the cut in S_8 by bounds on Omega_m or sigma_8, given that the other is fixed."""
    if not prior.s8_range:
        return prior
    cut, values = np.array(prior.s8_range), dict(zip(prior.names, prior.fiducial, strict=True))
    bounds = {
        "Omega_m": 0.3 * (cut / values["sigma_8"]) ** 2,
        "sigma_8": cut / np.sqrt(values["Omega_m"] / 0.3),
    }
    parameters = []
    for parameter in prior.parameters:
        unclipped = bounds.get(parameter.name, [-np.inf, np.inf])
        low, high = np.clip(unclipped, parameter.low, parameter.high).tolist()
        parameters.append(replace(parameter, low=low, high=high))
    return Prior(tuple(parameters))


def _build_node_prior(design: Design) -> Prior:
    """Build the flat prior over the smallest box that holds the design's nodes."""
    low, high = design.nodes.min(axis=0).tolist(), design.nodes.max(axis=0).tolist()
    columns = zip(design.names, low, high, design.fiducial.tolist(), strict=True)
    return Prior(tuple(Parameter(*column) for column in columns))


def _pad_node_range(default: Parameter, node_count: int) -> Range:
    """Return the range that a prior may cover: that of the nodes, with a small margin."""
    margin = (default.high - default.low) * min(_MARGIN_STEPS / node_count, _MAX_MARGIN)
    return default.low - margin, default.high + margin


def _apply_prior(
    default: Parameter, requested: object, allowed: Range, is_continuous: bool
) -> Parameter:
    """Return `default` with the `requested` prior, if there is one.

    A Gaussian is truncated where the simulations end, and a flat prior beyond them is refused.
    With `is_continuous`, simulations can be made anywhere in `allowed`, not only at nodes.
    """
    minimum, maximum = allowed if is_continuous else (default.low, default.high)
    if isinstance(requested, Gaussian):
        if not minimum <= requested.mean <= maximum:
            raise InputError(
                f"the prior on {default.name} is centred on {requested.mean:g}, outside the "
                f"simulations' range [{minimum:g}, {maximum:g}]; move it"
            )
        margin = _MIN_TRUNCATION_SIGMAS * requested.sigma
        if default.low <= requested.mean - margin and requested.mean + margin <= default.high:
            minimum, maximum = default.low, default.high
        half_width = _TRUNCATION_SIGMAS * requested.sigma
        low = max(requested.mean - half_width, minimum)
        high = min(requested.mean + half_width, maximum)
        return replace(default, low=low, high=high, mean=requested.mean, sigma=requested.sigma)
    if isinstance(requested, float):
        if not allowed[0] <= requested <= allowed[1]:
            raise InputError(
                f"{default.name} is fixed at {requested:g}, outside the light cones' range "
                f"[{allowed[0]:g}, {allowed[1]:g}]; move it"
            )
        return replace(default, low=requested, high=requested, fiducial=requested)
    if not isinstance(requested, tuple):
        return default
    low, high = requested
    if not allowed[0] <= low < high <= allowed[1]:
        source = "light cones'" if is_continuous else "nodes'"
        raise InputError(
            f"the prior on {default.name}, [{low:g}, {high:g}], is not an interval within the "
            f"{source} range [{minimum:g}, {maximum:g}]; narrow it"
        )
    return replace(default, low=low, high=high)


def _find_s8_ranges(
    nodes: Prior,
    design: Design,
    inference: InferenceSection,
    is_continuous: bool,
    default_cut: Range | None,
) -> tuple[Range | None, Range | None]:
    """Return the S_8 range of the prior, and that of the simulated region."""
    s8_values = nodes.with_derived(design.nodes)[:, -1]
    low, high = default_cut or (float(s8_values.min()), float(s8_values.max()))
    requested = inference.prior.get("S_8")
    if requested is None:
        return ((low, high), (low, high)) if inference.stay_near_nodes else (None, None)
    if not isinstance(requested, tuple):
        raise InputError("the prior on S_8 is a cut; give it as two bounds")
    default = Parameter("S_8", low, high, low)
    is_free = is_continuous or not inference.stay_near_nodes
    allowed = (0, np.inf) if is_free else _pad_node_range(default, len(s8_values))
    cut = _apply_prior(default, requested, allowed, is_continuous=False)
    simulated = (min(low, cut.low), max(high, cut.high)) if inference.stay_near_nodes else None
    return (cut.low, cut.high), simulated


def _move_fiducial_inside(
    prior: Prior, region: Prior, is_forecast: bool
) -> tuple[Prior, list[str]]:
    """Return the prior with a fiducial point that it contains, and a note if that was moved."""
    if prior.contains(prior.fiducial[None])[0]:
        return prior, []
    if is_forecast and region.contains(prior.fiducial[None])[0]:
        raise InputError(
            f"the prior leaves out the fiducial point {prior.fiducial}; widen it, or choose a "
            "point among the nodes"
        )
    centre = prior.grid(_LOG2_PROBES).mean(axis=0).round(6).clip(*prior.box).tolist()
    moved = (replace(p, fiducial=value) for p, value in zip(prior.parameters, centre, strict=True))
    note = (
        f"The fiducial point {prior.fiducial.tolist()} lies outside the simulations or the prior, "
        f"so the forecast is at the middle of the prior, {centre}."
    )
    return replace(prior, parameters=tuple(moved)), [note]
