"""Plain arrays and numbers from masked arrays and astropy Quantities.

NumPy's conversions silently drop a mask or a unit, so public functions convert here.
Units are converted by their own `to` method, so astropy is not imported.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from massmap.utils.errors import InputError


def split_masked(name: str, value: ArrayLike, unit: str = "") -> tuple[np.ndarray, np.ndarray]:
    """Return the values as a plain array in `unit`, and an array that is True where masked.

    Masked values become 0, and unitless values are assumed to be in `unit`. If nothing is masked,
    the second result may be a scalar False. `name` identifies the input in error messages.
    """
    if isinstance(value, list | tuple) and any(_has_unit_or_mask(item) for item in value):
        parts = [np.broadcast_arrays(*split_masked(name, item, unit)) for item in value]
        return np.array([part[0] for part in parts]), np.array([part[1] for part in parts])
    values, missing = np.asarray(value), np.asarray(np.ma.getmask(value))
    if missing.any():
        values = np.where(missing, np.zeros((), values.dtype), values)
    factor = _get_conversion_factor(name, value, unit)
    return (values if factor == 1 else values * factor), missing


def to_plain_array(name: str, value: ArrayLike, unit: str = "") -> np.ndarray:
    """Return the values as a plain array in `unit`; raise InputError if any is masked."""
    values, missing = split_masked(name, value, unit)
    if missing.any():
        raise InputError(f"{name} has masked values; fill or remove them")
    return values


def to_finite_array(name: str, value: ArrayLike, *, keep_dtype: bool = False) -> np.ndarray:
    """Return the values as a plain array; raise InputError unless all are finite and real.

    The array is float64, unless `keep_dtype` is set and the values are numeric already.
    """
    try:
        values = to_plain_array(name, value)
        if np.iscomplexobj(values):
            raise TypeError
        if not (keep_dtype and values.dtype.kind in "iuf"):
            values = values.astype(float, copy=False)
    except InputError:
        raise
    except TypeError, ValueError:
        raise InputError(
            f"{name} must be an array of real numbers, with rows of equal length"
        ) from None
    if not np.isfinite(values).all():
        index = np.argwhere(~np.isfinite(values))[0].tolist()
        raise InputError(
            f"{name}{index or ''} is {values[tuple(index)]}; give no NaN or infinite values"
        )
    return values


def to_arcmin(name: str, angle: Any) -> float:
    """Convert a scalar Quantity to arcminutes. A plain number is already in arcminutes."""
    value = to_plain_array(name, angle, "arcmin")
    if value.size != 1 or value.dtype.kind not in "iuf":
        raise InputError(f"{name} must be one angle; give a number of arcminutes, or a Quantity")
    return float(value.item())


def exclude_from_mask(mask: ArrayLike, *missing: np.ndarray) -> np.ndarray:
    """Return `mask`, with 0 where it is itself masked or any of `missing` is True.

    An array of another shape is ignored, so that the caller's shape check reports it.
    """
    observed = split_masked("the mask", mask)[0]
    for is_missing in missing:
        if is_missing.shape in ((), observed.shape) and is_missing.any():
            observed = observed * ~is_missing
    return observed


def _has_unit_or_mask(item: Any) -> bool:
    return hasattr(item, "unit") or np.ma.getmask(item) is not np.ma.nomask


def _get_conversion_factor(name: str, value: Any, unit: str) -> float:
    # A NumPy masked array keeps the Quantity that it wraps in `data`.
    quantity = value.data if np.ma.isMaskedArray(value) and not hasattr(value, "unit") else value
    source_unit: Any = getattr(quantity, "unit", None)
    if not hasattr(source_unit, "to"):
        return 1.0
    try:
        return float(source_unit.to(unit))
    except ValueError:
        remedy = f"give it in a unit that converts to {unit}" if unit else "give it with no unit"
        raise InputError(f"{name} is in {str(source_unit) or 'no unit'}; {remedy}") from None
