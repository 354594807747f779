"""A user's plain function as a statistic of one map, of several maps, or of the shear."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from massmap.core.footprint import Footprint
from massmap.core.maps import ShearMap
from massmap.inference.table import MAX_BINS
from massmap.statistics.statistic import Block, Statistic
from massmap.study.config.sections import get_function_name
from massmap.study.pipelines.user_functions import UserFunction, attribute_errors, get_parameters
from massmap.utils.arrays import to_plain_array
from massmap.utils.errors import InputError

_INPUT_KINDS = "map", "maps", "shear"
# `Fingerprint` skips dunder attributes that hold data, so editing the scales keeps cached values.
_INPUT_ATTRIBUTE = "__massmap_takes__"
_SCALES_ATTRIBUTE = "__massmap_scales__"


def declare_statistic(
    *,
    takes: Literal["map", "maps", "shear"] = "map",
    scales_arcmin: ArrayLike | Callable[..., ArrayLike] | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that tells a study the input and the scales of your own statistic.

    Args:
        takes: With "map", the function gets `kappa`, `sigma` and `mask` of one map, (y, x). With
            "maps", it gets those of all maps that `source_bins` selects, (maps, y, x). With
            "shear", it gets a list with the `ShearMap` of each, and nothing is reconstructed.
        scales_arcmin: The shortest wavelength that each value sees, broadcast to the shape of the
            result; or a function that returns it, given those of `pixel_arcmin` and the
            statistic's options that it names.
    """
    if takes not in _INPUT_KINDS:
        raise InputError(f"takes must be one of {', '.join(_INPUT_KINDS)}, got {takes!r}")

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function, updated=())
        def statistic(*arguments: Any, **options: Any) -> Any:
            return function(*arguments, **options)

        statistic.__name__ = get_function_name(function)  # a callable object has no name to copy
        vars(statistic).update({_INPUT_ATTRIBUTE: takes, _SCALES_ATTRIBUTE: scales_arcmin})
        return statistic

    return decorate


@dataclass(frozen=True)
class UserStatistic(Statistic):
    """A user's function with its options. `probe_output` sets `size` and `scales_arcmin`."""

    user: UserFunction
    options: tuple[tuple[str, Any], ...]
    size: int = 0
    scales_arcmin: tuple[float, ...] | None = None

    @property
    def label(self) -> str:  # type: ignore[override]
        return self.user.name

    @property
    def input_kind(self) -> str:
        """The `takes` of `declare_statistic`."""
        return self._get_declaration(_INPUT_ATTRIBUTE) or "map"

    @property
    def is_joint(self) -> bool:  # type: ignore[override]
        return self.input_kind != "map"

    @property
    def takes_shear(self) -> bool:  # type: ignore[override]
        return self.input_kind == "shear"

    def probe_output(self, footprint: Footprint, map_count: int) -> UserStatistic:
        """Return a copy with the size and scales of the result for `map_count` maps of noise."""
        rng = np.random.default_rng(0)
        noise = np.array([footprint.draw_noise(rng) for _ in range(map_count)])
        values = self._evaluate(noise if self.takes_shear else noise.real, [footprint] * map_count)
        if not 1 <= values.size <= MAX_BINS:
            raise InputError(
                f"{self.label} must return 1 to {MAX_BINS:,} values, got {values.size:,}"
            )
        scales = self._compute_scales(values.shape, footprint.pixel_arcmin)
        return replace(self, size=values.size, scales_arcmin=scales)

    def build_blocks(self, pixel_arcmin: float, sources: Sequence[str]) -> list[Block]:
        indices, names = tuple(range(self.size)), ", ".join(sources)
        return [Block("", indices, "bin", self.label, names, False, self.scales_arcmin)]

    def __call__(self, kappa: np.ndarray, footprints: Sequence[Footprint]) -> np.ndarray:
        values = self._evaluate(kappa, footprints)
        if values.size != self.size:
            raise InputError(
                f"{self.label} returned {values.size} values for one map and {self.size} for "
                "another; return the same bins for every map"
            )
        return values

    def _evaluate(self, maps: np.ndarray, footprints: Sequence[Footprint]) -> np.ndarray:
        """Call the function on copies, since other statistics share the maps and footprints."""
        function, options = self.user.function, dict(self.options)
        if "pixel_arcmin" in get_parameters(function):
            options["pixel_arcmin"] = footprints[0].pixel_arcmin
        arguments: list[Any]
        if self.takes_shear:
            pairs = zip(footprints, maps, strict=True)
            arguments = [[ShearMap.on(replace(footprint), gamma) for footprint, gamma in pairs]]
        else:
            stacks = maps, [f.sigma for f in footprints], [f.counted for f in footprints]
            arguments = [np.array(stack if self.is_joint else stack[0]) for stack in stacks]
        with attribute_errors(self.label):
            result = function(*arguments, **options)
        return self.user.convert_result(result)

    def _compute_scales(
        self, shape: tuple[int, ...], pixel_arcmin: float
    ) -> tuple[float, ...] | None:
        """Return the declared scale of each entry of a result of this shape, flattened."""
        scales = self._get_declaration(_SCALES_ATTRIBUTE)
        if scales is None:
            return None
        name = f"scales_arcmin of {self.label}"
        with attribute_errors(name):
            if callable(scales):
                parameters = get_parameters(self.user.function).values()
                arguments = {p.name: p.default for p in parameters if p.default is not p.empty}
                arguments |= dict(self.options, pixel_arcmin=pixel_arcmin)
                requested = {k: arguments[k] for k in get_parameters(scales) if k in arguments}
                scales = scales(**requested)
            scales = to_plain_array("scales_arcmin", scales, "arcmin").astype(float)
        if not (np.isfinite(scales) & (scales > 0)).all():
            raise InputError(f"{name} must be positive and finite, got {scales}")
        try:
            return tuple(np.broadcast_to(scales, shape).ravel().tolist())
        except ValueError:
            raise InputError(
                f"{name} must broadcast to the result's shape {shape}, got shape {scales.shape}"
            ) from None

    def _get_declaration(self, attribute: str) -> Any:
        """Return an attribute that `declare_statistic` set, also through a `functools.partial`."""
        function = self.user.function
        return getattr(getattr(function, "func", function), attribute, None)
