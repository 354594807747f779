"""Each package imports only those below it."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src" / "massmap"
LAYERS = [
    "utils",
    "core",
    "io",
    "catalogue",
    "mapping",
    "statistics",
    "simulation",
    "inference",
    "results",
    "report",
    "study",
    "cli",
]
ARRAY_ONLY_LAYERS = {"inference"}


def find_imported_modules(code, package):
    """Yield the modules that `code` imports, or names in a string."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"massmap\.[\w.]*", str(node.value)):
            yield node.value


def find_imported_packages(code, package):
    """Return the subpackages that `code` imports; the top-level package counts as ""."""
    names = (f"{name}.".split(".") for name in find_imported_modules(code, package))
    return {parts[1] for parts in names if parts[0] == "massmap"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    below = set(LAYERS[: LAYERS.index(layer) + 1])
    allowed = below & {"utils", *ARRAY_ONLY_LAYERS} if layer in ARRAY_ONLY_LAYERS else below
    for file in (SOURCE / layer).rglob("*.py"):
        package = ".".join(file.parent.relative_to(SOURCE.parent).parts)
        assert find_imported_packages(file.read_text("utf-8"), package) <= allowed, file


@pytest.mark.parametrize(
    "code",
    [
        "def show():\n    from massmap.report.notebook import map_png",
        "import massmap.report.notebook",
        "from massmap import report",
        "from ..report import notebook",
        "import_module('massmap.report.notebook')",
        "import_module(f'massmap.report.{name}')",
    ],
)
def test_every_import_form_is_detected(code):
    assert find_imported_packages(code, "massmap.core") == {"report"}


def test_every_package_is_a_layer():
    assert {file.parent.name for file in SOURCE.glob("*/__init__.py")} == set(LAYERS)
