"""Baryon models unlike massmap's own, for mocks that test a study trained on that one.

They use only public names. Put one in a model, and give its parameter a value:

    model = massmap.ForwardModel(suite, survey, [TabulatedBaryons("bahamas")])
    mock = model({"feedback": 1}, seed=0)
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.interpolate import PchipInterpolator

import massmap

# P(k) over that of dark matter alone, at z = 0 and k = 1, 3 and 10 h/Mpc.
SUPPRESSIONS = {
    "tng100": (0.992, 0.973, 0.853),
    "bahamas": (0.947, 0.880, 0.843),
    "hmcode_8": (0.910, 0.812, 0.788),
}


@dataclass(frozen=True)
class TabulatedBaryons(massmap.Systematic):
    """One of `SUPPRESSIONS` at every redshift, raised to the power `feedback`.

    There is none below k = 0.1 h/Mpc, and it is constant above 10 h/Mpc.
    """

    table: str = "bahamas"

    name = "tabulated_baryons"
    needs_light_cone = True

    @property
    def identity(self):
        return f"{self.name} {self.table}"

    def parameters(self, source_bins):
        return ["feedback"]

    def power_ratio(self, k, z, values):
        curve = PchipInterpolator(np.log([0.1, 1, 3, 10]), [1, *SUPPRESSIONS[self.table]])
        return curve(np.log(k.clip(0.1, 10))) ** values["feedback"]


class SwollenHalos(massmap.Systematic):
    """Each halo keeps its mass, but spreads it farther and less steeply.

    With s = `swelling`, the radius of a halo of 1e13 Msun/h grows by 1 + s and its concentration
    falls by the same factor. Heavier halos hold on to their gas better, so s falls as M^-0.2. This
    is no linear filter: it lowers peaks, and leaves the matter between the halos as it is.
    """

    name = "swollen_halos"
    needs_light_cone = True

    def parameters(self, source_bins):
        return ["swelling"]

    def on_halos(self, halos, z, values):
        mass_over_lightest = halos.contrast / halos.contrast[0]
        factor = 1 + values["swelling"] * mass_over_lightest**-0.2
        return replace(
            halos, radius=halos.radius * factor, concentration=halos.concentration / factor
        )


# Each model, with the value of its parameter in the benchmarks.
MODELS = (SwollenHalos(), {"swelling": 0.3}), (TabulatedBaryons("bahamas"), {"feedback": 1.0})
