"""The user-facing exceptions, and validation of scalar arguments."""

from numbers import Integral

_MAX_ITERATIONS = 10_000
_MAX_LISTED_PATHS = 3


class InputError(ValueError):
    """An error in the user's input. The message names the cause and the remedy."""


def require_positive(name: str, value: float) -> None:
    """Raise InputError if `value` is zero, negative, infinite or NaN."""
    if not 0 < value < float("inf"):
        raise InputError(f"{name} is {value:g}; give a finite value above zero")


def require_count(name: str, value: object, low: int, high: int) -> None:
    """Raise InputError unless `value` is an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} is {value!r}; give an integer from {low} to {high:,}")


def require_iterations(iterations: object) -> None:
    """Raise InputError unless `iterations` is a positive integer within the supported limit."""
    require_count("iterations", iterations, 1, _MAX_ITERATIONS)


class MissingFilesError(InputError):
    """Input files that do not exist. The message lists the first few, and `paths` all."""

    def __init__(self, paths: list[str]):
        listed = ", ".join(paths[:_MAX_LISTED_PATHS])
        if len(paths) > _MAX_LISTED_PATHS:
            listed += f" and {len(paths) - _MAX_LISTED_PATHS:,} more"
        super().__init__(
            f"{len(paths):,} input files are missing: {listed}; supply them, "
            "or request fewer tiles or realisations"
        )
        self.paths = paths
