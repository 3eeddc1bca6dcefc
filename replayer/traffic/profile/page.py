"""A profile, as people read it."""

from importlib import import_module

from replayer.core.units import format_duration, format_number as number
from replayer.report.document import Block, Bullets, Chart, ChartRow, Document, Figure, Only, Spec, Text
from replayer.traffic.profile import tables
from replayer.traffic.profile.result import ProfileResult


def describe_profile(profile: ProfileResult) -> Document:
    def chart(description: str, function: str, *, resizes: bool = False) -> Chart:
        def draw(width_px: int) -> Spec:
            spec: Spec = getattr(import_module("replayer.traffic.profile.charts"), function)(profile, width_px)
            return spec

        return Chart(description, draw, resizes)

    has_rates = profile.series and len(profile.series.rate_rps) > 1
    has_dispersion = len(profile.burstiness.dispersion) > 1
    blocks: list[Block | None] = [
        chart("Rates against time", "rate_chart", resizes=True) if has_rates else None,
        tables.rates(profile),
        tables.peaks(profile),
        tables.busiest(profile),
        *tables.week(profile),
        *tables.seasons(profile),
        *tables.events(profile),
        tables.kinds(profile),
        tables.lengths(profile),
        tables.prompts(profile),
        ChartRow([chart("The distributions of lengths", "lengths_chart")]) if profile.histograms else None,
        *tables.mix(profile),
        *tables.burstiness(profile),
        ChartRow([chart("The index of dispersion, by window", "dispersion_chart")]) if has_dispersion else None,
        Bullets("Not measured", [f"{name}: {reason}." for name, reason in profile.left_out.items()]),
        Bullets("Notes", profile.notes, "Note"),
    ]
    closing = "Next: to give these lengths a rate, name the file under `lengths_from` in a scenario."
    if command := profile.next_command:
        closing = f"Next, with --url for your own server: {command}"
        purpose = "This finds how much of this traffic a simulated replica can take. Add --url for your own server."
        blocks.append(Only("page", [Text(command, "Next", "code"), Text(purpose, style="quiet")]))
    return Document(
        kind="Profile",
        subject=profile.source,
        answer=profile.answer,
        figures=_figures(profile),
        blocks=blocks,
        footer=f"Made at {profile.manifest.created} with replayer {profile.manifest.versions['replayer']}.",
        closing=closing,
    )


def _figures(profile: ProfileResult) -> list[Figure]:
    figures = [Figure("Mean rate", number(profile.rate_rps), "requests/s", f"{profile.requests:,} requests")]
    if profile.peak_multiplier:
        figures.append(Figure("Peak multiplier", tables.times(profile.peak_multiplier), "", "Busiest hour over mean"))
    elif (busiest := profile.busiest) and busiest.rate_rps and profile.rate_rps:
        remark = f"{tables.times(busiest.rate_rps / profile.rate_rps)} the mean"
        figures.append(
            Figure(f"Busiest {format_duration(busiest.length_s)}", number(busiest.rate_rps), "requests/s", remark)
        )
    names = ("Median prompt", "Median answer") if profile.generates_text else ("Median input", "Median output")
    for name, side in zip(names, (profile.input_tokens, profile.output_tokens), strict=True):
        figures.append(Figure(name, number(side.p50), "tokens", f"p99 {number(side.p99)}"))
    return [figure for figure in figures if figure.value != "-"]
