"""A user's suite or forward model, with a cache key and a serialisation for workers."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from massmap.core.maps import ALL, SourceBins
from massmap.core.spectrum import Spectrum
from massmap.simulation.design import Design
from massmap.simulation.forward_model import ForwardModel, Simulation
from massmap.simulation.realisation import Realisation, Sky
from massmap.simulation.suites.context import SuiteContext
from massmap.simulation.suites.suite import Suite
from massmap.simulation.survey import ObservedTiles, Tiles
from massmap.study.pipelines.fingerprint import Fingerprint
from massmap.study.pipelines.user_functions import UserFunction, attribute_errors
from massmap.utils.errors import InputError
from massmap.utils.hashing import compute_digest, read_file_stamp

type Simulator = Suite | ForwardModel


@dataclass(frozen=True, kw_only=True)
class UserModel(ForwardModel):
    """A proxy for a `ForwardModel` that contains a user's code.

    Attributes:
        model: The model that it delegates to.
        key: A digest of that code, of its attributes, and of the files that those name.
        pickled: The model, serialised with the user's classes and modules by value.
    """

    model: ForwardModel = field(repr=False)
    key: str
    pickled: bytes = field(repr=False)
    _spectra: dict[SourceBins, Spectrum] = field(default_factory=dict, init=False, repr=False)

    def simulate(self, realisation: Realisation, draws: Iterable[int]) -> Iterator[Simulation]:
        with attribute_errors(type(self.suite).__name__):
            for simulation in self.model.simulate(realisation, draws):
                arrays = simulation.kappa, *(shear.gamma for shear in simulation.shears)
                if not all(np.isfinite(array).all() for array in arrays):
                    raise InputError(f"kappa or gamma is not finite at {realisation.values}")
                yield simulation

    def spectrum(self, bins: SourceBins = ALL) -> Spectrum:
        if bins not in self._spectra:
            with attribute_errors(type(self.suite).__name__):
                self._spectra[bins] = self.model.spectrum(bins)
        return self._spectra[bins]

    def identity(self, realisation: Realisation) -> str:
        return compute_digest(self.key, self.model.identity(realisation))

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_model, (self.key, self.pickled)


def get_suite(simulator: Simulator) -> Suite:
    """Return a forward model's suite, or the suite itself."""
    return simulator.suite if isinstance(simulator, ForwardModel) else simulator


def copy_simulator(simulator: Simulator) -> Simulator:
    """Return a validated copy, so that no study changes the original and thereby its cache key."""
    suite = get_suite(simulator)
    if not isinstance(suite, Suite):
        raise InputError(
            f"simulator must be an instance of Suite or ForwardModel, got {suite!r:.60}"
        )
    if not isinstance(getattr(suite, "design", None), Design):
        raise InputError(f"{type(suite).__name__}.design must be a Design; define it")
    with attribute_errors(f"copying {type(suite).__name__}"):
        return deepcopy(simulator)


def build_user_survey(simulator: Simulator, context: SuiteContext) -> Tiles:
    """Return a forward model's own survey, or for a suite the one that the settings describe."""
    if isinstance(simulator, Suite):
        if not simulator.is_live:
            context.set_defaults("survey", tiles=1)
        context.set_pixel_size(context.survey.pixel_arcmin)
        return context.build_survey(simulator.source_bin_count)
    survey = simulator.survey
    values = {"tiles": survey.count, "pixel_arcmin": survey.pixel_arcmin}
    values |= {"side_pixels": survey.largest_shape[0], "fill": getattr(survey, "fill", 1)}
    context.set_defaults("survey", **values)
    for key, expected in values.items():
        if (actual := getattr(context.survey, key)) != expected:
            raise InputError(
                f"survey.{key} is {actual}, but the forward model has {expected}; remove it"
            )
    context.set_pixel_size(survey.pixel_arcmin)
    if context.observed and not (
        isinstance(survey, ObservedTiles) and survey.path.name == context.observed.path.name
    ):
        raise InputError("the forward model's survey is not the observation's; pass only its suite")
    return survey


def wrap_user_model(model: ForwardModel, study_directory: Path) -> ForwardModel:
    """Return a `UserModel` if any part of the model is of a user's class, and else the model."""
    parts = model, model.suite, model.survey, *model.systematics
    user_parts = tuple(part for part in parts if not _is_built_in(part))
    if not user_parts:
        return model
    with attribute_errors(type(model.suite).__name__):
        fingerprint = Fingerprint(user_parts)
        paths = {path.absolute() for path in fingerprint.paths}
        stamps = list(map(read_file_stamp, _find_files(paths, study_directory)))
        key = compute_digest(fingerprint.digest, stamps)
        pickled = UserFunction.load(model).pickled
        if not _is_built_in(model.suite):
            _require_survey_shape(next(model.suite.simulate_pilots(model.survey)), model.survey)
    return _build_proxy(model, key, pickled)


def _is_built_in(part: object) -> bool:
    return type(part).__module__.partition(".")[0] == "massmap"


def _require_survey_shape(sky: Sky, survey: Tiles) -> None:
    if not isinstance(sky, Sky):
        raise InputError(f"sky() must return a Sky, got {type(sky).__name__}")
    expected = len(survey.footprints(0)), *survey.footprints(0)[0].shape
    if {sky.kappa.shape, sky.gamma.shape} != {expected}:
        raise InputError(
            f"kappa has shape {sky.kappa.shape} and gamma {sky.gamma.shape}, but the survey's "
            f"(source bins, ny, nx) is {expected}; match [survey] and source_bin_count to them"
        )


def _find_files(paths: set[Path], excluded_directory: Path) -> list[Path]:
    """Return the files at or below these absolute paths, except a study's own output."""
    files = {path for path in paths if path.is_file()}
    for path in paths - files:
        is_above_study = excluded_directory.is_relative_to(path)
        below = (file for file in path.rglob("*") if file.is_file())
        files |= {f for f in below if not (is_above_study and f.is_relative_to(excluded_directory))}
    return sorted(files)


def _build_proxy(model: ForwardModel, key: str, pickled: bytes) -> UserModel:
    values = {one.name: getattr(model, one.name) for one in fields(ForwardModel)}
    return UserModel(**values, model=model, key=key, pickled=pickled)


def _load_model(key: str, pickled: bytes) -> UserModel:
    return _build_proxy(cloudpickle.loads(pickled), key, pickled)
