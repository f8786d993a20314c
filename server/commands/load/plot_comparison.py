"""Reports side by side, as a bar for each in every run."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from llamita.server.commands import plots
from llamita.server.commands.load.client import one_line
from llamita.server.commands.load.compare import (
    RATES,
    agreement,
    main_rate,
    number,
    run_name,
)
from llamita.server.commands.load.plot import latency_panels
from llamita.server.commands.load.tables import KINDS, describe_server
from llamita.server.commands.load.target import Json

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Bar(NamedTuple):
    value: float
    low: float  # the ends of its line
    high: float
    label: str


BarOf = Callable[[Json], Bar | None]  # of a run


def draw_comparison(reports: list[Json], path: Path) -> None:
    from matplotlib.patches import Patch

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
    with plots.figure(path, title, len(shown)) as panels:
        for axes, ((heading, unit), bar_of) in zip(panels, shown.items(), strict=True):
            axes.set(title=heading, xlabel=unit, yticks=[], ylim=(len(names) - 0.5, -0.5))
            _draw_bars(axes, reports, names, bar_of)
        panels[0].set_yticks(range(len(names)), [name.replace(", ", "\n", 1) for name in names])
        figure = panels[0].get_figure(root=True)
        assert figure
        lines = len(reports) + title.count("\n")
        figure.set_size_inches(13, 1.7 + 0.22 * lines + 0.36 * len(names) * len(reports))
        keys = [
            Patch(color=_color(index), label=_label(report)) for index, report in enumerate(reports)
        ]
        figure.legend(handles=keys, loc="outside lower center")


def _draw_bars(axes: "Axes", reports: list[Json], names: list[str], bar_of: BarOf) -> None:
    height = 0.8 / len(reports)
    for index, report in enumerate(reports):
        for run in report["runs"]:
            if bar := bar_of(run):
                y = names.index(run_name(run)) - 0.4 + (index + 0.5) * height
                axes.barh(y, bar.value, 0.9 * height, color=_color(index))
                axes.hlines(y, bar.low, bar.high, color="black", linewidth=1)
                axes.text(bar.high, y, f" {bar.label}", fontsize=8, va="center")
    axes.grid(False, axis="y")
    axes.set_xlim(0, 1.35 * axes.dataLim.x1 if axes.dataLim.x1 > 0 else 1)


def _color(index: int) -> str:
    return plots.COLORS[index % len(plots.COLORS)]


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
        for kind in KINDS:
            backends = dict.fromkeys(name for phase in used.values() for name in phase[kind])
            facts.append(f"{'+'.join(backends)} {kind}")
    if report["runs"][0].get("replies"):
        facts.append(f"{agreement(report['runs'])} replies same as the first")
    if report["failed"]:
        facts.append(f"{report['failed']:,} failed")
    return one_line(report["name"]) + (f"  ({', '.join(facts)})" if facts else "")
