"""A hash of a user's function: its code, and every object that the code refers to.

Comments, line numbers and the rest of its file do not enter it, nor do files that it reads.
"""

import copyreg
import dis
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from massmap.utils.errors import InputError
from massmap.utils.hashing import compute_digest, hash_array, hash_source


class Fingerprint:
    """The hash of a function with its helpers, constants and modules, down to installed packages.

    Attributes:
        digest: A hash that changes when the function or anything that it refers to does.
        user_modules: The referenced modules that are not installed, which workers may lack.
        paths: The `Path` objects that it refers to.
    """

    def __init__(self, function: Any):
        self._visited: dict[int, tuple[int, Any]] = {}  # the reference prevents reuse of an id
        self.user_modules: set[ModuleType] = set()
        self.paths: set[Path] = set()
        self.digest = compute_digest(self._describe(function))

    def _describe(self, value: Any) -> Any:
        if isinstance(value, str | bytes | int | float | complex | None):
            return value
        if isinstance(value, set | frozenset):
            return [self._describe(item) for item in sorted(value, key=repr)]
        if isinstance(value, tuple):
            return [self._describe(item) for item in value]
        if id(value) in self._visited:
            return "as", self._visited[id(value)][0]
        self._visited[id(value)] = len(self._visited), value
        return self._describe_object(value)

    def _describe_object(self, value: Any) -> Any:
        if isinstance(value, Path):
            self.paths.add(value)
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return hash_array(value)
        if isinstance(value, list | dict):
            return self._describe(tuple(value.items() if isinstance(value, dict) else value))
        if isinstance(value, CodeType):
            parts = value.co_code, value.co_names, value.co_varnames, value.co_consts
            return self._describe(parts)
        if isinstance(value, ModuleType):
            return self._identify_installed(value) or self._describe(_get_members(value))
        if isinstance(value, FunctionType | type):
            if installed := self._identify_installed(sys.modules.get(value.__module__)):
                return installed, value.__qualname__, self._describe(_get_closure(value))
            if isinstance(value, type):
                return self._describe((value.__bases__, _get_members(value)))
            dependencies = tuple(_find_dependencies(value.__code__, value.__globals__))
            defaults = value.__defaults__, value.__kwdefaults__, _get_members(value)
            return self._describe((value.__code__, defaults, _get_closure(value), dependencies))
        return self._describe(_reduce_object(value))

    def _identify_installed(self, module: ModuleType | None) -> tuple[str, ...] | None:
        """Return the name and package digest of an installed module; None for a user's module."""
        if module is None or module.__name__ == "__main__":
            return None
        if is_user_module(module):
            self.user_modules.add(module)
            return None
        package = module.__name__.partition(".")[0]
        if package in sys.stdlib_module_names:
            return (module.__name__,)
        return module.__name__, hash_source(get_module_path(sys.modules[package]))


def get_module_path(module: ModuleType) -> Path:
    """Return a package's directory, or a module's file."""
    return Path(next(iter(vars(module).get("__path__", ())), vars(module).get("__file__") or ""))


def is_user_module(module: ModuleType) -> bool:
    """Return whether a module is neither installed, nor part of Python or massmap."""
    is_builtin = module.__name__.partition(".")[0] in (*sys.stdlib_module_names, "massmap")
    return not (
        is_builtin or {"site-packages", "dist-packages"} & set(get_module_path(module).parts)
    )


def _get_members(owner: ModuleType | type | FunctionType) -> dict[str, Any]:
    """Return an object's attributes, without interpreter data such as `__file__`."""
    return {
        name: value
        for name, value in vars(owner).items()
        if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))
    }


def _get_closure(value: FunctionType | type) -> tuple[Any, ...]:
    return tuple(cell.cell_contents for cell in getattr(value, "__closure__", None) or ())


def _find_dependencies(code: CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """Yield the globals that `code` reads, and the modules that it imports."""
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    for i, instruction in enumerate(instructions):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and instruction.argval in namespace:
            yield namespace[instruction.argval]
        elif instruction.opname == "IMPORT_NAME":
            with suppress(ImportError):
                level = instructions[i - 2].argval  # the number of dots of a relative import
                module = None if level else import_module(instruction.argval)
                if module is None or is_user_module(module):
                    raise InputError(
                        f"{code.co_name} imports {'.' * level}{instruction.argval} at run time, "
                        "which workers cannot; import that at the top of its file"
                    )
                yield module
        elif isinstance(instruction.argval, CodeType):
            yield from _find_dependencies(instruction.argval, namespace)


def _reduce_object(value: Any) -> Any:
    """Return the object's state, as pickle would reduce it."""
    if isinstance(value, property | cached_property):
        return value.fget if isinstance(value, property) else value.func
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        parts: Any = reduce(value) if reduce else value.__reduce_ex__(4)
    except TypeError:
        parts = repr(value)
    if isinstance(parts, str) or hasattr(value, "py_func"):  # only a name, or numba's random one
        return getattr(value, "__wrapped__", parts)
    return tuple(list(part) if isinstance(part, Iterator) else part for part in parts)
