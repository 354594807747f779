"""The systematic effects that a study selects by name, in the order in which they act."""

from pkgutil import resolve_name

from massmap.simulation.sources import Sources
from massmap.simulation.systematics.baryons import ProjectedBaryons
from massmap.simulation.systematics.systematic import Systematic

# One line registers an effect: MODULE:CLASS in this package.
_CLASS_PATHS = (
    "measurement:RedshiftShift",
    "baryons:Baryons",
    "baryons:HaloConcentration",
    "alignment:Alignment",
    "measurement:SourceClustering",
    "measurement:ReducedShear",
    "measurement:ShearBias",
)
_CLASSES = [resolve_name(f"{__package__}.{path}") for path in _CLASS_PATHS]
SYSTEMATICS: dict[str, Systematic] = {cls.name: cls() for cls in _CLASSES}


def select_file_systematics(sources: Sources | None, pixel_arcmin: float) -> list[Systematic]:
    """Return the effects that apply to a suite of files, in order.

    Baryons are among them if `sources` gives the redshifts of maps that have no gaps.
    """
    effects = [effect for effect in SYSTEMATICS.values() if not effect.needs_light_cone]
    return effects if sources is None else [ProjectedBaryons(sources, pixel_arcmin), *effects]
