"""The plots of `llamita load`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from llamita.server.commands import plots
from llamita.server.commands.load.report import SHARED_READS
from llamita.server.commands.load.tables import (
    RATES,
    agreement,
    describe_server,
    main_rate,
    number,
    run_name,
)
from llamita.server.commands.load.workload import Run
from llamita.server.commands.output import Json, backends_used
from llamita.server.commands.terminal import one_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Line = list[tuple[str, Json]]  # the name and the figures of each run


class Bar(NamedTuple):
    value: float
    low: float  # the ends of its line
    high: float
    label: str


BarOf = Callable[[Json], Bar | None]  # of a run


def draw(report: Json, path: Path) -> None:
    """Latency against throughput, with a point for each run."""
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
    shown = latency_panels(report["runs"])
    unit = "texts" if report["options"].get("embeddings") else "output tokens"
    with plots.figure(path, title, len(shown)) as panels:
        for axes, (key, heading) in zip(panels, shown.items(), strict=True):
            axes.set(title=heading, xlabel=f"Throughput ({unit}/s)", ylabel="ms")
            for name, line in lines.items():
                _draw_line(axes, name, line, key)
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
    line = [(label, run) for label, run in line if run[key]["p50"] is not None]
    rates = [run[RATES[main_rate(run)]] for _, run in line]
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
    from matplotlib.ticker import LogLocator

    if not axes.texts:
        axes.text(0.5, 0.5, "No request got this far", ha="center", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    right, low, high = axes.dataLim.x1, max(axes.dataLim.y0, 0.01), max(axes.dataLim.y1, 0.01)
    axes.set(xlim=(0, 1.25 * right), ylim=(low / 1.7, high * 1.5), yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:,g}")


def draw_comparison(comparison: Json, path: Path) -> None:
    """A bar for each report in every run."""
    from matplotlib.patches import Patch

    reports = comparison["variants"]
    runs = [run for report in reports for run in report["runs"]]
    names = list(dict.fromkeys(map(run_name, runs)))
    rates = " or ".join(dict.fromkeys(map(main_rate, runs)))
    spread = (
        "; lines span the rounds" if any(len(run.get("rounds", ())) > 1 for run in runs) else ""
    )
    shown: dict[tuple[str, str], BarOf] = {("Throughput", rates + spread): _rate}
    for key, heading in latency_panels(runs).items():
        shown[heading, "ms (p50 / p99)"] = partial(_latency, key)
    if any(map(_memory, runs)):
        shown["Peak memory of the process", "MiB"] = _memory

    title = "\n".join(dict.fromkeys(map(describe_server, reports)))
    height = 1.7 + 0.22 * (len(reports) + title.count("\n")) + 0.36 * len(names) * len(reports)
    with plots.figure(path, title, len(shown), (13, height)) as panels:
        for axes, ((heading, unit), bar_of) in zip(panels, shown.items(), strict=True):
            axes.set(title=heading, xlabel=unit, yticks=[], ylim=(len(names) - 0.5, -0.5))
            _draw_bars(axes, reports, names, bar_of)
        panels[0].set_yticks(range(len(names)), [name.replace(", ", "\n", 1) for name in names])
        keys = [
            Patch(color=f"C{index}", label=_label(report)) for index, report in enumerate(reports)
        ]
        panels[0].figure.legend(handles=keys, loc="outside lower center")


def _draw_bars(axes: "Axes", reports: list[Json], names: list[str], bar_of: BarOf) -> None:
    height = 0.8 / len(reports)
    for index, report in enumerate(reports):
        for run in report["runs"]:
            if bar := bar_of(run):
                y = names.index(run_name(run)) - 0.4 + (index + 0.5) * height
                axes.barh(y, bar.value, 0.9 * height, color=f"C{index}")
                axes.hlines(y, bar.low, bar.high, color="black", linewidth=1)
                axes.text(bar.high, y, f" {bar.label}", fontsize=8, va="center")
    axes.grid(False, axis="y")
    axes.set_xlim(0, 1.35 * axes.dataLim.x1 if axes.dataLim.x1 > 0 else 1)


def _rate(run: Json) -> Bar:
    field = RATES[main_rate(run)]
    rounds = [each[field] for each in run.get("rounds") or [run]]
    return Bar(run[field], min(rounds), max(rounds), number(run[field]))


def _latency(key: str, run: Json) -> Bar | None:
    median, tail = run[key]["p50"], run[key]["p99"]
    return (
        None if median is None else Bar(median, median, tail, f"{number(median)} / {number(tail)}")
    )


def _memory(run: Json) -> Bar | None:
    if memory := (run["server"] or {}).get("memory"):
        size = memory["process_bytes"] / 2**20
        return Bar(size, size, size, number(size))
    return None


def _label(report: Json) -> str:
    facts = []
    if used := (report["server"] or {}).get("backends"):
        facts += [
            f"{'+'.join(names)} {kind}" for kind, names in backends_used(used.values()).items()
        ]
    if report["runs"][0].get("replies"):
        facts.append(f"{agreement(report['runs'])} replies same as the first")
    if report["failed"]:
        facts.append(f"{report['failed']:,} failed")
    return one_line(report["name"]) + (f"  ({', '.join(facts)})" if facts else "")
