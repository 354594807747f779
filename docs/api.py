"""Write api.md from the docstrings: ``python docs/api.py``."""

import inspect
import textwrap
from annotationlib import Format
from functools import cached_property
from pathlib import Path

import massmap
from massmap.catalogue.binning import Field
from massmap.catalogue.catalogue import Signs
from massmap.inference.bias import Shift
from massmap.inference.goodness import Goodness
from massmap.inference.likelihood import Likelihood
from massmap.inference.samples import Samples
from massmap.inference.tension import ErrorModes
from massmap.mapping.finished import Finished, FinishedMap, FinishedSphere, Peak
from massmap.mapping.methods.lognormal import LognormalPosterior
from massmap.mapping.methods.mcalens import MCALensMap
from massmap.mapping.noise import FalsePeaks
from massmap.results import constraint, posterior, study
from massmap.simulation.forward_model import Simulation
from massmap.simulation.realisation import Sky
from massmap.statistics.statistic import Block
from massmap.study.cache import StoredValues
from massmap.study.estimate import Estimate

_RETURNED = [Estimate, Field, FinishedMap, Likelihood, LognormalPosterior, MCALensMap, Samples]
_RETURNED += [FalsePeaks, Finished, FinishedSphere, Peak, Signs, Simulation, Sky, StoredValues]
_RESULT_MODULES = study, constraint, posterior


def _list_result_classes():
    for module in _RESULT_MODULES:
        for _, cls in inspect.getmembers(module, inspect.isclass):
            if cls.__module__ == module.__name__ and cls.__name__ not in massmap.__all__:
                yield cls
    yield from (Block, ErrorModes, Goodness, Shift)


def _format_signature(name, item):
    """Return the signature without annotations, and with "..." for non-literal defaults."""
    parts = []
    for p in inspect.signature(item, annotation_format=Format.FORWARDREF).parameters.values():
        is_literal = isinstance(p.default, str | int | float | tuple | None)
        default = "" if p.default is p.empty else f"={p.default!r}" if is_literal else "=..."
        parts += ["*"] * (p.kind is p.KEYWORD_ONLY and "*" not in parts)
        parts += ["**" * (p.kind is p.VAR_KEYWORD) + p.name + default] * (p.name != "self")
    return f"{name}({', '.join(parts)})"


def _format_entry(name, item, with_signature):
    text = [_format_signature(name, item), ""] if with_signature else []
    text.append(inspect.getdoc(item))
    for key, member in vars(item).items() if inspect.isclass(item) else ():
        is_value = isinstance(member, property | cached_property)
        if not key.startswith("_") and (is_value or inspect.isroutine(member)):
            title = f".{key}" if is_value else _format_signature(f".{key}", getattr(item, key))
            text += ["", title, textwrap.indent(inspect.getdoc(getattr(item, key)), "    ")]
    return f"### {name}\n\n```text\n" + "\n".join(text) + "\n```\n"


def page():
    no_init = ("InputError", "Emulator", "HeldOut", "InSample", "Results", "SimulationTable")
    public = sorted(massmap.__all__, key=str.lower)
    return "\n".join(
        [
            "# Python reference\n\nWritten from the docstrings by `python docs/api.py`.\n",
            "## In `massmap`\n",
            *(_format_entry(name, getattr(massmap, name), name not in no_init) for name in public),
            "## What those return or share\n",
            *(_format_entry(cls.__name__, cls, False) for cls in _RETURNED),
            "## The parts of `Results`\n",
            *(_format_entry(cls.__name__, cls, False) for cls in _list_result_classes()),
        ]
    )


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), "utf-8")
