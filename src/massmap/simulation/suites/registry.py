"""The suites of files, by the name of their section in a study file."""

from pkgutil import resolve_name

from massmap.simulation.suites.context import SuiteSection

SUITE_SECTIONS: dict[str, type[SuiteSection]] = {
    "slics": resolve_name("massmap.simulation.suites.slics:SlicsSection"),
    "maps": resolve_name("massmap.simulation.suites.map_stack:MapStackSection"),
    "cosmogrid": resolve_name("massmap.simulation.suites.cosmogrid:CosmoGridSection"),
    "gower_street": resolve_name("massmap.simulation.suites.gower_street:GowerStreetSection"),
    "healpix": resolve_name("massmap.simulation.suites.healpix_table:HealpixTableSection"),
}
