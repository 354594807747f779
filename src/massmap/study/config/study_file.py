"""Reading a study's settings from a preset, a TOML file or a dictionary."""

import difflib
import re
import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from massmap.simulation.suites.context import NODE_DESIGN_KEYS
from massmap.simulation.suites.registry import SUITE_SECTIONS
from massmap.study.config.sections import Settings
from massmap.utils.errors import InputError

_PRESETS = resources.files("massmap.study.config") / "presets"
# Pydantic puts the branch of a union into an error's location, but it is no part of a setting.
_UNION_BRANCH = re.compile(
    r"\[|^(Source(Table|File)|(Bin)?Gaussians?|bool|float|(constrained-)?int|str)$"
)
_UNKNOWN_KEY_ERRORS = "extra_forbidden", "unexpected_keyword_argument"
# For each source of data, the entries that would have no effect beside it.
_UNUSED_KEYS = {
    "arrays": {"inference.bands", "inference.smallest_scale_arcmin", *Settings.model_fields}
    - {"seed", "inference", "arrays", "blind"},
    **{suite: {"simulations.maps"} for suite in SUITE_SECTIONS},
    "observation": {"survey.area_deg2", "survey.tiles", "survey.side_pixels", "survey.fill"},
}


def list_presets() -> list[str]:
    """Return the names of the presets."""
    return sorted(file.name.removesuffix(".toml") for file in _PRESETS.iterdir())


def load_settings(source: str | Path | dict[str, Any] = "quick") -> Settings:
    """Read a preset's name, a TOML file or a dictionary. A `preset` entry gives the defaults."""
    if isinstance(source, dict):
        entries, origin = dict(source), "the settings"
    elif source in list_presets():
        entries, origin = {"preset": source}, str(source)
    else:
        entries, origin = _read_toml(Path(source)), str(source)
    preset = entries.pop("preset", "quick")
    if preset not in list_presets():
        raise InputError(f"there is no preset {preset!r}; choose from {', '.join(list_presets())}")
    base = tomllib.loads((_PRESETS / f"{preset}.toml").read_text())
    if "observation" in entries:  # no preset knows the redshifts of a user's galaxies
        base.get("survey", {}).pop("sources", None)
    if entries.keys() & {"methods", "statistics"}:
        if "pipelines" in entries:
            raise InputError(f"{origin} has [[pipelines]], and methods or statistics too; keep one")
        base.pop("pipelines", None)
    _drop_other_design(base, entries, origin)
    try:
        merged = _merge_entries(base, entries)
        settings = Settings.model_validate(merged, context=Path(origin).parent)
    except ValidationError as error:
        raise InputError(f"in {origin}, {_describe_error(error)}") from None
    sources = [name for name in (*SUITE_SECTIONS, "arrays") if getattr(settings, name)]
    if len(sources) > 1 or (settings.arrays and settings.observation):
        raise InputError(f"{origin} has [{sources[-1]}] and another source of data; keep one")
    _reject_unused_keys(settings, entries, origin)
    has_data = settings.observation or (settings.arrays and settings.arrays.statistics[0].observed)
    if settings.blind and not has_data:
        raise InputError(f"{origin} has no observation to blind; remove blind")
    if settings.survey.area_deg2 and settings.simulations.mocks:
        raise InputError(f"in {origin}, each mock would need all of survey.area_deg2; remove one")
    return settings


def _drop_other_design(base: dict[str, Any], entries: dict[str, Any], origin: str) -> None:
    """Drop the preset's counts of simulations if the user has chosen the other design."""
    given = entries.get("simulations")
    preset = base.get("simulations", {})
    given = given if isinstance(given, dict) else {}
    node_keys = [name for name in NODE_DESIGN_KEYS if name in given]
    if node_keys and "maps" in given:
        raise InputError(f"{origin} has simulations.maps and simulations.{node_keys[0]}; keep one")
    if node_keys or entries.keys() & SUITE_SECTIONS.keys():
        preset.pop("maps", None)
    if "maps" in given:
        for name in NODE_DESIGN_KEYS:
            preset.pop(name, None)


def _reject_unused_keys(settings: Settings, entries: dict[str, Any], origin: str) -> None:
    """Raise InputError for an entry that has no effect with the study's source of data."""
    given = set(entries)
    for section, values in entries.items():
        if isinstance(values, dict):
            given |= {f"{section}.{key}" for key in values}
    for source, unused in _UNUSED_KEYS.items():
        conflicts = sorted(given & unused)
        if getattr(settings, source) and conflicts:
            raise InputError(
                f"in {origin}, {conflicts[0]} has no effect beside [{source}]; remove it"
            )


def _read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} is neither a file nor a preset ({', '.join(list_presets())})")
    try:
        entries = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from None
    if not entries:
        raise InputError(f"{path} holds no settings; add some, or give the name of a preset")
    return entries


def _merge_entries(base: Any, changes: Any) -> Any:
    """Return `base` with `changes` applied. Nested dictionaries are merged key by key."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merge_entries(base.get(key), value) for key, value in changes.items()}


def _describe_error(error: ValidationError) -> str:
    # Of the branches of a union, the one with the deepest error is the intended one.
    problem = max(error.errors(), key=lambda e: (e["type"] in _UNKNOWN_KEY_ERRORS, len(e["loc"])))
    name = ".".join(str(part) for part in problem["loc"] if not _UNION_BRANCH.search(str(part)))
    if problem["type"] == "missing":
        return f"the setting {name} is missing; add it"
    if problem["type"] not in _UNKNOWN_KEY_ERRORS:
        reason = problem["msg"].removeprefix("Value error, ")
        return f"{name} = {problem['input']!r:.60} is refused: {reason}"
    known = [*Settings.model_fields]
    for section, field in Settings.model_fields.items():
        known += [f"{section}.{key}" for key in getattr(field.annotation, "model_fields", [])]
    close = difflib.get_close_matches(name, known, 1)
    remedy = f"did you mean {close[0]}?" if close else "remove it"
    return f"the setting {name} is unknown; {remedy}"
