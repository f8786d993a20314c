"""Latency against throughput, with a point for each run."""

from pathlib import Path

from llamita.server.tools import plots
from llamita.server.tools.load.options import Run
from llamita.server.tools.load.tables import describe_server
from llamita.server.tools.load.target import Json

PANELS = {"ttft_ms": "Time to first token (ms)", "itl_ms": "Inter-token time (ms)"}


def draw(report: Json, path: Path) -> None:
    runs = [(Run(**figures["asked"]), figures) for figures in report["runs"]]
    # A line follows the load. Where the load is fixed, it follows the lengths.
    load_varies = len({run.load() for run, _ in runs}) > 1
    line_name, point_name = (Run.lengths, Run.load) if load_varies else (Run.load, Run.lengths)
    lines: dict[str, list[tuple[str, Json]]] = {}
    for run, figures in runs:
        failed = f" ({figures['failed']} failed)" if figures["failed"] else ""
        lines.setdefault(line_name(run), []).append((point_name(run) + failed, figures))

    with plots.figure(path, describe_server(report), len(PANELS)) as panels:
        for axes, (key, title) in zip(panels, PANELS.items(), strict=True):
            for name, line in lines.items():
                points = [(label, each) for label, each in line if each[key]["p50"] is not None]
                rates = [each["output_tokens_per_second"] for _, each in points]
                medians, tails = ([each[key][percentile] for _, each in points] for percentile in ("p50", "p99"))
                (drawn,) = axes.plot(rates, medians, label=f"{name}: p50")
                axes.plot(rates, tails, "--", color=drawn.get_color(), alpha=0.55, label=f"{name}: p99")
                for (label, _), rate, median in zip(points, rates, medians, strict=True):
                    axes.annotate(label, (rate, median), (6, -9), textcoords="offset points", fontsize=8)
            axes.set(xlabel="Throughput (output tokens/s)", ylabel=title)
            axes.set_xlim(0, 1.15 * axes.get_xlim()[1])
            top = axes.get_ylim()[1]
            axes.set_ylim(-0.05 * top, top)  # room for the labels of the lowest points
        panels[0].legend(loc="upper left")
