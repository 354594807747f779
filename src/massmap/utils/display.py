"""Notebook renderers, registered here so that lower packages need not import `report`."""

from collections.abc import Callable
from typing import Any

# The renderer of each format, such as "png". `massmap/__init__.py` registers them.
RENDERERS: dict[str, Callable[[Any], Any]] = {}
