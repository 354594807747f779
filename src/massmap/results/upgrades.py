"""Lossless upgrades of stored results to the current format."""

from typing import Any

from massmap.results.study import FORMAT

JsonObject = dict[str, Any]


def upgrade_results(results: JsonObject) -> JsonObject:
    """Add the fields of later formats to the contents of results.json, and return them."""
    if results["format"] <= 1:
        _upgrade_format_1(results)
    if results["format"] <= 2:
        _upgrade_format_2(results)
    return results | {"format": FORMAT}


def _upgrade_format_1(results: JsonObject) -> None:
    for constraint in results["constraints"]:
        layout = constraint["layout"]
        shared = {key: layout[key] for key in ("centres", "x_label", "y_label")}
        shared |= {"sources": "", "is_band": len(layout["bands"]) > 1}
        layout["blocks"] = [{"name": band} | shared for band in layout["bands"]]
        constraint.update(std=None, compressed=False, robustness=[], checks_converged=True)
        if constraint["coverage"]:
            constraint["coverage"]["converged"] = True


def _upgrade_format_2(results: JsonObject) -> None:
    """Describe the prior. In format 2 it was flat, and any cut in S_8 was not recorded."""
    prior, parameters = results["prior"], results["parameters"]
    derived = [name for name in parameters["names"] if name not in prior["box"]]
    ranges = dict(prior["box"])
    s8_range = None
    if derived and results["settings"]["inference"]["stay_near_nodes"]:
        s8_values = [node[-1] for node in parameters["nodes"]]
        ranges["S_8"] = s8_range = [min(s8_values), max(s8_values)]
    prior |= {"s8_range": s8_range, "gaussian": {}, "nuisances": []}
    for constraint in results["constraints"]:
        forecasts = constraint, *constraint["fewer_bands"]
        fits = filter(None, (*constraint["simulated_data"], constraint["observed"]))
        posteriors = [p for forecast in forecasts for p in forecast["posteriors"].values()]
        for posterior in (*posteriors, *(fit["posterior"] for fit in fits)):
            posterior |= {"ranges": ranges, "derived": derived}
