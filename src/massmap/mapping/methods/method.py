"""What the reconstruction methods share. Each method's module defines a `Method` as `METHOD`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from inspect import signature
from typing import Any

import numpy as np

from massmap.core.maps import MassMap, ShearMap
from massmap.core.spectrum import Spectrum
from massmap.utils.errors import InputError

NoiseResponse = Callable[[ShearMap], MassMap]


@dataclass(frozen=True)
class Method:
    """A reconstruction, and what its callers need to know of it.

    Attributes:
        label: The name of the method in tables and figures.
        function: Takes a `ShearMap`, and is given `spectrum` and `rng` if it has those arguments.
        is_convolution: Whether it is linear and the same everywhere, so that its noise is exact.
        noise_response: Given the data and spectrum, a function from noise to a map whose variance
            is the method's. It is needed where the variance depends on the signal.
        std_follows_signal: Whether the map's error is larger at a peak than in pure noise, so that
            the map over its error is not the detection significance.
        run_count: The number of reconstructions that one map averages.
        stopping_rule: When its iterations end, as text for the FITS header of a map.
        is_filtered: Whether its map is a filtered convergence, which needs no more smoothing.
        with_errors: The variant that makes maps with per-pixel errors, if it is not this method.
    """

    label: str
    function: Callable[..., MassMap]
    is_convolution: bool = False
    noise_response: Callable[..., NoiseResponse] | None = None
    std_follows_signal: bool = False
    run_count: int = 1
    stopping_rule: str = "exact, without iterations"
    is_filtered: bool = False
    with_errors: Method | None = None

    @cached_property
    def _parameter_names(self) -> set[str]:
        return set(signature(self.function).parameters)

    @property
    def denoises(self) -> bool:
        """Whether it suppresses noise with a prior spectrum; if not, its maps need smoothing."""
        return "spectrum" in self._parameter_names

    def __call__(
        self, shear: ShearMap, spectrum: Spectrum | None, rng: np.random.Generator, **options: Any
    ) -> MassMap:
        """Reconstruct a map, passing on `spectrum` and `rng` only if the function takes them."""
        available = {"spectrum": spectrum, "rng": rng}
        accepted = {name: available[name] for name in available.keys() & self._parameter_names}
        return self.function(shear, **accepted, **options)


def build_convergence_error(iteration_count: int) -> InputError:
    """Return the error for a Wiener filter that reaches its iteration limit."""
    return InputError(
        f"the Wiener filter does not converge in {iteration_count} iterations, since the signal "
        "lies too far above the noise; check that sigma is the shear's noise, or use ks"
    )
