"""The schema of a study file. The defaults are the `quick` preset."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    StrictBool,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    conlist,
    create_model,
    field_validator,
)

from massmap.catalogue.catalogue import Catalogue
from massmap.inference.mcmc import MAX_STEPS
from massmap.io.arrays import ArrayFile
from massmap.results.constraint import NO_METHOD
from massmap.simulation.suites.context import SimulationsSection, SuiteSection, SurveySection
from massmap.simulation.suites.registry import SUITE_SECTIONS
from massmap.simulation.suites.seeds import SeedSharing
from massmap.utils.sections import AbsolutePath, AsList, ParameterNames, Section, resolve_path

MAX_MAPS_OF_BINS = 32
_TEXT_SUFFIXES = "", ".txt", ".csv", ".dat", ".asc", ".ascii", ".cov"

_BIN_LISTS: TypeAdapter[Any] = TypeAdapter(
    conlist(conlist(PositiveInt, min_length=1), min_length=1, max_length=MAX_MAPS_OF_BINS)
)


def _resolve_catalogue_paths(catalogue: Catalogue, info: ValidationInfo) -> Catalogue:
    """Return the catalogue with each of its paths made absolute."""
    return catalogue.located(lambda path: resolve_path(path, info))


# A built-in name, a user's function, or a reference to one: FILE.py:NAME or MODULE:NAME.
NamedFunction = str | Callable[..., Any]


def get_function_name(named: NamedFunction) -> str:
    """Return the name of a method or a statistic in the results."""
    if isinstance(named, str):
        return named.rpartition(":")[2]
    function = getattr(named, "func", named)  # a functools.partial has its function's name
    return getattr(function, "__name__", type(named).__name__)


def drop_duplicates(items: list[Any]) -> list[Any]:
    """Return the items in order, without duplicates. They need not be hashable."""
    return [item for i, item in enumerate(items) if item not in items[:i]]


def _validate_function(named: Any, info: ValidationInfo) -> NamedFunction:
    if not (isinstance(named, str) or callable(named)):
        raise ValueError("give a name, FILE.py:FUNCTION or a function")
    if isinstance(named, str):
        file = named.rpartition(":")[0]
        if file.endswith(".py"):
            return f"{resolve_path(Path(file), info)}:{get_function_name(named)}"
    return named


def _validate_source_bins(choice: Any, nested: bool = False) -> Any:
    """Validate `source_bins`: one choice, or a dictionary with a choice for each statistic."""
    if isinstance(choice, dict) and not nested:
        return {name: _validate_source_bins(value, nested=True) for name, value in choice.items()}
    if choice in ("merged", "each", "modes"):
        return choice
    with suppress(ValidationError):
        return _BIN_LISTS.validate_python(choice)
    raise ValueError(
        f'give "merged", "each", "modes", or up to {MAX_MAPS_OF_BINS} lists of bins from 1, as '
        "[[1, 2], [3]]"
    )


def _read_covariance(value: Any, info: ValidationInfo) -> Any:
    """Return the matrix in the file that `value` names, or else `value`, as nested lists."""
    if isinstance(value, str | Path):
        path = resolve_path(Path(value), info)
        if path.suffix.lower() in _TEXT_SUFFIXES and path.is_file():
            lines = path.read_text("utf-8-sig").replace(",", " ").splitlines()
            value = np.loadtxt(lines, ndmin=2)
        else:
            value = np.atleast_2d(ArrayFile.from_location(path).read())
    return value.tolist() if isinstance(value, np.ndarray) else value


def _require_covariance(rows: list[list[float]]) -> list[list[float]]:
    if not rows or any(len(row) != len(rows) or row[i] <= 0 for i, row in enumerate(rows)):
        raise ValueError("a covariance must be square, with a diagonal above 0")
    return rows


_CovarianceMatrix = Annotated[
    list[list[float]], BeforeValidator(_read_covariance), AfterValidator(_require_covariance)
]
_FunctionReference = Annotated[
    Any, PlainValidator(_validate_function), PlainSerializer(get_function_name)
]
Combination = Annotated[list[_FunctionReference], AsList, Field(min_length=1)]
SourceChoice = Annotated[Any, PlainValidator(_validate_source_bins)]
Edges = Literal["quantiles", "paper"]
Arcmin = Annotated[float, Field(ge=0, le=600)]

if TYPE_CHECKING:
    _SuiteSections = Section
else:
    _SUITE_FIELDS = {name: (section | None, None) for name, section in SUITE_SECTIONS.items()}
    _SuiteSections = create_model("_SuiteSections", __base__=Section, **_SUITE_FIELDS)


class Gaussian(Section):
    """A Gaussian prior."""

    mean: float
    sigma: float = Field(gt=0)


class BinGaussians(Section):
    """A Gaussian prior on a nuisance. Lists have an entry for each source bin.

    It has a `covariance`, or a `sigma` with an optional `correlation` between any two bins.
    """

    mean: float | list[float]
    sigma: PositiveFloat | list[PositiveFloat] | None = None
    correlation: float | None = Field(default=None, ge=-1, le=1)
    covariance: _CovarianceMatrix | None = Field(default=None, validate_default=True)

    @field_validator("covariance")
    @classmethod
    def _require_one_width(cls, covariance: object, info: ValidationInfo) -> object:
        if (info.data.get("sigma") is None) == (covariance is None):
            raise ValueError("give either sigma or covariance")
        if covariance and info.data.get("correlation") is not None:
            raise ValueError("correlation has no effect with covariance; remove it")
        return covariance

    @property
    def marginal_sigma(self) -> np.ndarray:
        """The standard deviation of all bins, or of each."""
        return np.sqrt(np.diag(self.covariance)) if self.covariance else np.array(self.sigma)

    def compute_correlation(self, bin_count: int) -> np.ndarray:
        """Return the correlation matrix, shape (bin_count, bin_count)."""
        matrix = np.full((bin_count, bin_count), self.correlation or 0.0)
        if self.covariance and len(self.covariance) > 1:
            matrix = self.covariance / np.outer(self.marginal_sigma, self.marginal_sigma)
        np.fill_diagonal(matrix, 1)
        return matrix


# Two bounds, a Gaussian, a list of either with an entry for each bin, a fixed value, or a switch.
NuisancePrior = (
    tuple[float, float]
    | BinGaussians
    | list[tuple[float, float] | BinGaussians]
    | StrictBool
    | float
)


class InferenceSection(Section):
    """The prior and the analysis."""

    prior: dict[str, tuple[float, float] | Gaussian | float] = Field(default={})
    stay_near_nodes: bool = True
    bands: list[str] | None = Field(default=None, min_length=1)
    smallest_scale_arcmin: float | None = Field(default=None, gt=0)
    bootstrap: int = Field(default=200, ge=10, le=10_000)
    max_steps: int = Field(default=MAX_STEPS, ge=20, le=200_000)


class PipelineEntry(Section):
    """One method with one data vector. Unset keys take the study's values."""

    method: _FunctionReference = NO_METHOD
    statistic: Combination
    name: str | None = Field(default=None, min_length=1, max_length=80)
    source_bins: SourceChoice = None
    edges: Edges | None = None


class ArrayFiles(Section):
    """One statistic computed elsewhere."""

    method: str
    statistic: str
    training: AbsolutePath
    covariance: AbsolutePath | None = None
    observed: AbsolutePath | None = None


class ArraysSection(Section):
    """A table of nodes, and statistics measured at them."""

    table: AbsolutePath
    parameters: ParameterNames
    fiducial: list[float]
    skies: SeedSharing | None = None
    seed_column: str | None = None
    statistics: list[ArrayFiles] = Field(min_length=1)


class Settings(_SuiteSections):
    """A whole study; docs/settings.md describes each entry."""

    seed: int = Field(default=1, ge=0)
    methods: list[_FunctionReference] = Field(
        default=["ks", "iks", "wiener", "mcalens"], min_length=1
    )
    statistics: list[Combination] = Field(
        default=[["gaussian_peaks"], ["starlet_peaks"]], min_length=1
    )
    source_bins: SourceChoice = "merged"
    edges: Edges = "quantiles"
    pipelines: list[PipelineEntry] = Field(default=[])
    shear_smoothing_arcmin: Arcmin = 0.0
    kernels_arcmin: dict[str, Annotated[list[Arcmin], AsList, Field(min_length=1)]] = Field(
        default={}
    )
    options: dict[str, dict[str, Annotated[float, Field(gt=0)]]] = Field(default={})
    survey: SurveySection = SurveySection()
    simulations: SimulationsSection = SimulationsSection()
    inference: InferenceSection = InferenceSection()
    nuisances: str | dict[str, NuisancePrior | str] | None = None
    blind: bool = False
    systematics: dict[str, float] = Field(default={})
    arrays: ArraysSection | None = None
    observation: Annotated[Catalogue, AfterValidator(_resolve_catalogue_paths)] | None = None

    @property
    def suite_section(self) -> SuiteSection | None:
        """The section that selects a suite of files, if any."""
        return next(filter(None, (getattr(self, name) for name in SUITE_SECTIONS)), None)

    @property
    def entries(self) -> list[PipelineEntry]:
        """The listed pipelines, or else every method with every statistic."""
        entries = self.pipelines or [
            PipelineEntry(method=method, statistic=statistic)
            for statistic in drop_duplicates(self.statistics)
            for method in drop_duplicates(self.methods)
        ]
        return [entry.model_copy(update={"edges": entry.edges or self.edges}) for entry in entries]

    def get_source_bins(self, entry: PipelineEntry, statistic: str) -> str | list[list[int]]:
        """Return the source bins of one statistic: the pipeline's choice, or else the study's."""
        for choice in (entry.source_bins, self.source_bins):
            bins = choice.get(statistic) if isinstance(choice, dict) else choice
            if bins:
                return bins
        return "merged"

    @property
    def is_tomographic(self) -> bool:
        """Whether any statistic needs separate source bins."""
        return any(
            self.get_source_bins(entry, get_function_name(statistic)) != "merged"
            for entry in self.entries
            for statistic in entry.statistic
        )

    def replace_in_section(self, section: str, **values: Any) -> Settings:
        """Return a copy of the settings, with some entries of one section changed."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def to_record(self) -> dict[str, Any]:
        """Return every entry that has an effect, as plain data to store with the results."""
        if self.arrays:
            return self.model_dump(mode="json", include={"seed", "inference", "arrays", "blind"})
        unused = {"methods", "statistics"} if self.pipelines else {"pipelines"}
        record = self.model_dump(mode="json", exclude=unused)
        if "statistics" in record:
            record["statistics"] = [s if len(s) > 1 else s[0] for s in record["statistics"]]
        return record
