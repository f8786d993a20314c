"""Latency against throughput, with a point for each run."""

from pathlib import Path
from typing import TYPE_CHECKING

from llamita.server.commands import plots
from llamita.server.commands.load.options import Run
from llamita.server.commands.load.summary import SHARED_READS
from llamita.server.commands.load.tables import describe_server
from llamita.server.commands.load.target import Json

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Line = list[tuple[str, Json]]  # the name and the figures of each run


def draw(report: Json, path: Path) -> None:
    runs = [(Run(**figures["asked"]), figures) for figures in report["runs"]]
    # A line follows the load. Where the load is fixed, it follows the lengths.
    lengths_only = len({run.load() for run, _ in runs}) == 1 < len(runs)
    line_name, point_name = (Run.load, Run.lengths) if lengths_only else (Run.lengths, Run.load)
    lines: dict[str, Line] = {}
    for run, figures in runs:
        failed = f" ({figures['failed']} failed)" if figures["failed"] else ""
        lines.setdefault(line_name(run), []).append((point_name(run) + failed, figures))

    title = f"{describe_server(report)}\nDots are medians, and the shade above them reaches p99."
    if report["failed"]:
        title += f" They leave out {report['failed']:,} failed of {report['failed'] + report['completed']:,} requests."
    embeddings = report["options"].get("embeddings")
    shown, unit = latency_panels(report["runs"]), "texts" if embeddings else "output tokens"
    with plots.figure(path, title, len(shown)) as panels:
        for axes, (key, heading) in zip(panels, shown.items(), strict=True):
            axes.set(title=heading, xlabel=f"Throughput ({unit}/s)", ylabel="ms")
            for name, line in lines.items():
                _draw_line(
                    axes,
                    name,
                    [(label, run) for label, run in line if run[key]["p50"] is not None],
                    key,
                )
            _frame(axes)
        panels[0].legend(loc="best")


def latency_panels(runs: list[Json]) -> dict[str, str]:
    """The heading of each time that is worth drawing."""
    if any(run["asked"].get("texts") for run in runs):
        return {"latency_ms": "Latency"}
    shared = any((run["client"].get("tokens_per_read") or 1) > SHARED_READS for run in runs)
    pace = {"tpot_ms": "Time per token"} if shared else {"itl_ms": "Inter-token time"}
    return {"ttft_ms": "Time to first token"} | pace


def _draw_line(axes: "Axes", name: str, line: Line, key: str) -> None:
    rates = [run.get("texts_per_second") or run["output_tokens_per_second"] for _, run in line]
    medians, tails = ([run[key][percentile] for _, run in line] for percentile in ("p50", "p99"))
    color = axes.plot(rates, medians, label=name)[0].get_color()
    axes.fill_between(rates, medians, tails, color=color, alpha=0.1, linewidth=0)
    axes.vlines(rates, medians, tails, color=color, alpha=0.4, linewidth=1)
    for (label, _), rate, median in zip(line, rates, medians, strict=True):
        _, following = min(
            (each for each in zip(rates, medians, strict=True) if each[0] > rate),
            default=(0, median),
        )
        beside = (5, 4 if following < 0.9 * median else -9)  # clear of the line
        axes.annotate(
            label, (rate, median), beside, textcoords="offset points", fontsize=8, color=color
        )


def _frame(axes: "Axes") -> None:
    """Latency spans orders of magnitude as a queue builds up, so its scale is logarithmic."""
    from matplotlib.ticker import LogLocator, NullLocator

    if not axes.texts:
        axes.text(0.5, 0.5, "No request got this far", ha="center", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    right, low, high = axes.dataLim.x1, max(axes.dataLim.y0, 0.01), max(axes.dataLim.y1, 0.01)
    axes.set(xlim=(0, 1.25 * right), ylim=(low / 1.7, high * 1.5), yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter("{x:,g}")
