"""Loading a user's function, sending it to workers, and reporting its errors."""

import inspect
import io
import runpy
import sys
import traceback
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import lru_cache, wraps
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from massmap.core.maps import MassMap, ShearMap
from massmap.mapping.methods.method import Method
from massmap.study.config.sections import NamedFunction, get_function_name
from massmap.study.pipelines.fingerprint import Fingerprint, get_module_path, is_user_module
from massmap.utils.errors import InputError

_unpickle = lru_cache(maxsize=32)(cloudpickle.loads)


class _Pickler(cloudpickle.Pickler):
    """A pickler that sends functions under `functools.lru_cache` by value, and not by name."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type(_unpickle)):
            module = sys.modules.get(value.__module__)
            if module is None or is_user_module(module):
                return _apply_lru_cache, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _apply_lru_cache(
    function: Callable[..., Any], parameters: dict[str, Any]
) -> Callable[..., Any]:
    return lru_cache(**parameters)(function)


@dataclass(frozen=True)
class UserFunction:
    """A pickled function, whose fingerprint changes when its code does."""

    name: str
    fingerprint: str
    pickled: bytes = field(repr=False, compare=False)

    @staticmethod
    def load(named: NamedFunction) -> UserFunction:
        """Load a function, which is given as itself, as FILE.py:NAME or as MODULE:NAME."""
        name = get_function_name(named)
        with attribute_errors(f"loading {name}"), ExitStack() as stack:
            function = (
                stack.enter_context(_import_function(named)) if isinstance(named, str) else named
            )
            fingerprint = Fingerprint(function)
            for module in fingerprint.user_modules:
                if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                    cloudpickle.register_pickle_by_value(module)
                    stack.callback(cloudpickle.unregister_pickle_by_value, module)
            pickled = io.BytesIO()
            _Pickler(pickled).dump(function)
            return UserFunction(name, fingerprint.digest, pickled.getvalue())

    @property
    def function(self) -> Callable[..., Any]:
        """The function, as it was when it was loaded."""
        return _unpickle(self.pickled)

    def build_method(self) -> Method:
        """Wrap a function from a `ShearMap` to a `MassMap`, or to its E mode, as a method."""

        @wraps(self.function)
        def reconstruct(shear: ShearMap, **options: Any) -> MassMap:
            with attribute_errors(self.name):
                # Copies, since other methods share the footprint and spectrum.
                footprint = replace(shear.footprint)
                result = self.function(ShearMap.on(footprint, shear.gamma), **deepcopy(options))
            kappa = self.convert_result(getattr(result, "e", result))
            if kappa.shape != shear.mask.shape:
                raise InputError(
                    f"{self.name} must return a map of {shear.mask.shape}, got {kappa.shape}"
                )
            return MassMap(kappa, None)

        return Method(self.name, reconstruct)

    def convert_result(self, result: Any) -> np.ndarray:
        """Return the function's result as a float32 array. It must be real and finite."""
        with attribute_errors(f"reading the result of {self.name}"), np.errstate(over="ignore"):
            values = np.asarray(result)
            if values.dtype.kind in "biuf":  # boolean, integer or floating-point
                values = values.astype("f4")
                if np.isfinite(values).all():
                    return values
        raise InputError(f"{self.name} must return an array of real numbers, none NaN or infinite")


def get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return a function's parameters, even if its annotations name undefined types."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


@contextmanager
def _import_function(reference: str) -> Iterator[Callable[..., Any]]:
    """Yield the function that FILE.py:NAME or MODULE:NAME refers to."""
    module_name, _, name = reference.rpartition(":")
    with ExitStack() as stack:
        if module_name.endswith(".py"):
            stack.enter_context(_extend_import_path(Path(module_name).parent))
            members = runpy.run_path(module_name)
        else:
            members = vars(import_module(module_name))
        if not callable(members.get(name)):
            raise InputError(f"{module_name} has no function {name}; check its name")
        yield members[name]


@contextmanager
def _extend_import_path(directory: Path) -> Iterator[None]:
    """Allow imports from `directory`, then unload them so that the next study sees any edit."""
    loaded_before = set(sys.modules)
    sys.path.append(str(directory))
    invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(directory))
        for name in sys.modules.keys() - loaded_before:
            module = sys.modules[name]
            if is_user_module(module) and directory in get_module_path(module).parents:
                del sys.modules[name]


@contextmanager
def attribute_errors(context: str) -> Iterator[None]:
    """Convert an exception in a user's code to an InputError with their innermost frame."""
    try:
        yield
    except InputError as error:
        raise InputError(f"in {context}, {error}") from error
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        library_paths = sys.prefix, sys.base_prefix, str(Path(__file__).parents[2]), "<frozen"
        user_frames = [frame for frame in frames if not frame.filename.startswith(library_paths)]
        message = f"{context} raised {type(error).__name__}: {error}"
        if user_frames:
            message += f" (line {user_frames[-1].lineno}, in {user_frames[-1].name})"
        raise InputError(f"{message}; correct it") from error
