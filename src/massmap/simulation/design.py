"""The parameters and nodes of a suite, and those of cosmo-SLICS (Harnois-Deraps et al. 2019)."""

from dataclasses import dataclass

import numpy as np

from massmap.utils.errors import InputError


@dataclass(frozen=True, eq=False)
class Design:
    """Named parameters, the nodes that were simulated, and the point of the forecast.

    Attributes:
        names: The name of each parameter.
        nodes: The points of parameter space that were simulated, (nodes, parameters).
        fiducial: The point at which forecasts are made, (parameters,).
    """

    names: tuple[str, ...]
    nodes: np.ndarray
    fiducial: np.ndarray

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", tuple(self.names))
        for name in "nodes", "fiducial":
            object.__setattr__(self, name, np.asarray(getattr(self, name), float))
        parameter_count = len(self.names)
        if len(set(self.names)) != parameter_count or any("," in name for name in self.names):
            raise InputError(f"the parameters are {self.names}; give distinct names without commas")
        if self.nodes.shape[1:] != (parameter_count,) or self.fiducial.shape != (parameter_count,):
            raise InputError(
                f"the nodes have shape {self.nodes.shape} and the fiducial point "
                f"{self.fiducial.shape}; give a value for each of the {parameter_count} parameters"
            )
        if not np.isfinite([*self.nodes, self.fiducial]).all():
            raise InputError("the nodes or the fiducial point hold NaN or infinity; correct them")
        for name, values in zip(self.names, self.nodes.T, strict=True):
            if len(set(values)) < 2:
                raise InputError(f"{name} is the same at every node; leave it out")

    @property
    def fiducial_values(self) -> dict[str, float]:
        """The fiducial point, by parameter name."""
        return dict(zip(self.names, self.fiducial.tolist(), strict=True))


COSMO_SLICS = Design(
    names=("Omega_m", "sigma_8", "h", "w0"),
    nodes=np.array(
        [
            (0.3282, 0.6677, 0.6766, -1.2376),
            (0.1019, 1.3428, 0.7104, -1.6154),
            (0.2536, 0.6670, 0.6238, -1.7698),
            (0.1734, 0.9581, 0.6584, -0.5223),
            (0.3759, 0.8028, 0.6034, -0.9741),
            (0.4758, 0.6049, 0.7459, -1.3046),
            (0.1458, 1.1017, 0.8031, -1.4498),
            (0.3099, 0.7734, 0.6940, -1.8784),
            (0.4815, 0.5371, 0.6374, -0.7737),
            (0.3425, 0.6602, 0.8006, -1.5010),
            (0.5482, 0.4716, 0.7645, -1.9127),
            (0.2898, 0.7344, 0.6505, -0.6649),
            (0.4247, 0.6313, 0.6819, -1.1986),
            (0.3979, 0.7360, 0.7833, -1.1088),
            (0.1691, 1.1479, 0.7890, -1.6903),
            (0.1255, 0.9479, 0.7567, -0.9878),
            (0.5148, 0.6243, 0.6691, -1.3812),
            (0.1928, 1.1055, 0.6285, -0.8564),
            (0.2784, 0.6747, 0.7151, -1.0673),
            (0.2106, 1.0454, 0.7388, -0.5667),
            (0.4430, 0.6876, 0.6161, -1.7037),
            (0.4062, 0.5689, 0.8129, -1.9866),
            (0.2294, 0.9407, 0.7706, -0.8602),
            (0.5095, 0.5652, 0.6988, -0.7164),
            (0.3652, 0.5958, 0.7271, -1.5414),
        ]
    ),
    fiducial=np.array((0.2905, 0.8364, 0.6898, -1.0000)),
)
