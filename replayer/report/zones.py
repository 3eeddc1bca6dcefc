"""The zones and marks of a capacity result, in the order that reports show them."""

from replayer.analysis.results import CapacityResult, Zones


def zone_ranges(zones: Zones) -> dict[str, tuple[float, float | None] | None]:
    return {"stable": zones.stable, "risk": zones.risk, "unstable": zones.unstable}


def zone_of(zones: Zones, level: float) -> str | None:
    # Both edges of the risk zone belong to its neighbours: one passed, and the other failed.
    if zones.stable and level <= zones.stable[1]:
        return "stable"
    if zones.unstable and level >= zones.unstable[0]:
        return "unstable"
    return "risk" if zones.risk else None


def marks_rps(result: CapacityResult) -> dict[str, float | None]:
    return {
        "capacity": result.capacity_rps,
        "knee": result.knee_rps,
        "saturation": result.saturation_rps,
        "watermark": result.watermark_rps,
    }
