"""Weak-lensing mass maps, their statistics and cosmological inference.

The public names are listed in ``__init__.pyi``. Each is imported on first use, so that
``import massmap`` and ``massmap --help`` are quick.
"""

from importlib import import_module

import lazy_loader

from massmap.utils.display import RENDERERS
from massmap.utils.version import __version__ as __version__

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

RENDERERS["png"] = lambda kappa: import_module("massmap.report.notebook").render_png(kappa)
RENDERERS["html"] = lambda results: import_module("massmap.report.notebook").render_html(results)
