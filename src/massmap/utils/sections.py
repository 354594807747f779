"""The base class and the common field types of the sections of a study file."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo


class Section(BaseModel):
    """An immutable section, which rejects unknown keys and non-finite values."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Return the absolute path. A relative one starts from the study file's directory."""
    return ((info.context or Path()) / path.expanduser()).absolute()


AsList = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
AbsolutePath = Annotated[Path, AfterValidator(resolve_path)]
ParameterNames = Annotated[list[str], Field(min_length=1, max_length=20)]
