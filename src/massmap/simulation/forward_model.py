"""From named parameters and a seed to the noisy shear that a survey would measure."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from massmap.core.maps import ALL, ShearMap, SourceBins
from massmap.core.spectrum import Spectrum
from massmap.simulation.realisation import Realisation, create_rng
from massmap.simulation.suites.suite import Suite
from massmap.simulation.survey import Tiles
from massmap.simulation.systematics.systematic import Systematic
from massmap.utils.errors import InputError
from massmap.utils.hashing import compute_digest

_SIGNAL, _NOISE, _METHOD = range(3)  # the purposes of the random streams


@dataclass(frozen=True)
class Simulation:
    """One tile as a survey observes it.

    Attributes:
        shears: The noisy `ShearMap` of each source bin.
        kappa: The true convergence, (source bins, ny, nx).
    """

    shears: Sequence[ShearMap]
    kappa: np.ndarray


@dataclass(frozen=True)
class ForwardModel:
    """A suite's lensing fields, modified by systematic effects and observed by a survey.

    Call it as ``model(parameters, seed, tile=0)`` for a `Simulation`. The parameters are a
    dictionary, and omitted ones take their fiducial values. One seed gives the same structures
    and the same noise at every point. For a suite of files, the parameters must be those of a
    node, and the seed counts its realisations from 0.

    Attributes:
        suite: The set of simulations, which makes or reads the noise-free fields.
        survey: The tiles, with the mask and the noise of each source bin.
        systematics: The effects, in the order in which they act.
        fixed: Values for the parameters that a call omits, instead of the fiducial ones.
        seed: The model's own seed, which is combined with the seed of each call.
    """

    suite: Suite
    survey: Tiles
    systematics: Sequence[Systematic] = ()
    fixed: Mapping[str, float] = field(default_factory=dict)
    seed: int = 0

    @property
    def source_bins(self) -> int:
        """The number of source bins of the survey."""
        return len(self.survey.footprints(0))

    @property
    def names(self) -> list[str]:
        """The names of the model's parameters: the suite's first, and then each systematic's."""
        nuisances = (effect.parameters(self.source_bins) for effect in self.systematics)
        return [*self.suite.design.names, *(name for names in nuisances for name in names)]

    def __call__(self, parameters: Mapping[str, float], seed: int, tile: int = 0) -> Simulation:
        if unknown := parameters.keys() - set(self.names):
            raise InputError(f"unknown parameter {min(unknown)!r}; use {', '.join(self.names)}")
        for name, value in parameters.items():
            if not np.isfinite(value):
                raise InputError(f"{name} must be finite, got {value}")
        if not 0 <= tile < self.survey.count or seed < 0:
            limits = f"seed must be 0 or more and tile from 0 to {self.survey.count - 1}"
            raise InputError(f"{limits}, got seed={seed} and tile={tile}")
        point = tuple((name, float(value)) for name, value in parameters.items())
        return next(self.simulate(Realisation("training", point, seed, tile), [0]))

    def simulate(self, realisation: Realisation, draws: Iterable[int]) -> Iterator[Simulation]:
        """Yield one realisation, observed with each shape-noise draw indexed by `draws`."""
        realisation = self._complete(realisation)
        rng = self._create_rng(realisation, _SIGNAL)
        effects = self._select_effects(realisation)
        sky = self.suite.sky(realisation, self.survey, effects, rng)
        kappa, density = sky.kappa, sky.density
        for effect in effects:
            sky = effect.on_sky(sky, realisation.values)
        footprints = self.survey.footprints(realisation.tile)
        for draw in draws:
            rng = self._create_rng(realisation, _NOISE, draw)
            noises = self.survey.draw_noise(realisation.tile, rng, density)
            parts = zip(footprints, sky.gamma, noises, strict=True)
            yield Simulation([ShearMap.on(f, gamma + noise) for f, gamma, noise in parts], kappa)

    def spectrum(self, bins: SourceBins = ALL) -> Spectrum:
        """Return the fiducial spectrum of these source bins, indexed from 0; by default of all."""
        return self.suite.spectrum(bins, self.survey)

    def method_rng(self, realisation: Realisation, *index: int) -> np.random.Generator:
        """Return a generator for a sampling method, independent of the signal and the noise."""
        return create_rng(
            self.seed, realisation.group, realisation.seed, realisation.tile, _METHOD, *index
        )

    def identity(self, realisation: Realisation) -> str:
        """Return a digest of all that determines a realisation's shear, except the noise draw."""
        complete = self._complete(realisation)
        effects = [effect.identity for effect in self._select_effects(complete)]
        key = complete.group, sorted(complete.point), complete.seed, complete.tile
        survey = self.survey.identity(complete.tile)
        return compute_digest(self.seed, key, effects, self.suite.identity(complete), survey)

    def _select_effects(self, complete: Realisation) -> list[Systematic]:
        bins = self.source_bins
        return [effect for effect in self.systematics if effect.acts(complete.values, bins)]

    def _complete(self, realisation: Realisation) -> Realisation:
        """Return the realisation with a fixed or fiducial value for each omitted parameter."""
        values = self.suite.design.fiducial_values | dict(self.fixed) | realisation.values
        return replace(realisation, point=tuple(values.items()))

    def _create_rng(self, realisation: Realisation, *purpose: int) -> np.random.Generator:
        label = self.suite.get_noise_label(realisation)
        return create_rng(self.seed, realisation.group, *label, realisation.tile, *purpose)
