import subprocess
import sys

import massmap
from massmap.utils.jit import kernel


def test_help_loads_no_scientific_library():
    code = (
        "import sys, massmap.cli; print({'numpy', 'numba', 'astropy', 'dask'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_every_public_name_exists():
    assert all(callable(getattr(massmap, name)) for name in massmap.__all__)


def test_kernels_compile_without_a_cache_directory():
    names = {}
    exec(
        "def double(x): return 2 * x", names
    )  # as in a read-only installation, it has no source file
    assert kernel(names["double"])(21) == 42
