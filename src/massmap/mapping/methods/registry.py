"""Look-up of the reconstruction methods by name."""

from importlib import import_module

from massmap.mapping.methods import METHOD_MODULES
from massmap.mapping.methods.method import Method
from massmap.utils.errors import InputError

METHODS: dict[str, Method] = {
    name: import_module(f".{module}", __package__).METHOD for name, module in METHOD_MODULES.items()
}


def get_method(name: str) -> Method:
    """Return the variant of the method `name` that makes maps with errors."""
    if name not in METHODS:
        raise InputError(f"there is no method {name!r}; choose from {', '.join(METHODS)}")
    return METHODS[name].with_errors or METHODS[name]
