"""The plots of `llamita bench`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from llamita.server.commands import plots
from llamita.server.commands.bench.sweep import Result
from llamita.server.commands.bench.tables import LABELS, labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

STAGES = {"unfused": "unfused torch", "fused": "fused torch"}


def draw_sweep(path: Path, title: str, results: Sequence[Result]) -> None:
    with plots.figure(path, title, 3) as (prefill, decode, memory):
        _lines(
            prefill,
            results,
            "Prefill, tokens/s",
            lambda result: result["prefill"]["tokens_per_second"],
        )
        _lines(
            decode,
            results,
            "Decode, tokens/s",
            lambda result: result["decode"]["tokens_per_second"],
        )
        _lines(memory, results, "Peak memory, MB", lambda result: _megabytes(result, "peak_bytes"))
        for panel in (prefill, decode, memory):
            panel.set_ylim(0, 1.05 * panel.get_ylim()[1])
        memory.legend()


def draw_memory(path: Path, title: str, results: Sequence[Result]) -> None:
    with plots.figure(path, title, 2) as (peak, growth):
        _lines(peak, results, "Peak memory, MB", lambda result: _megabytes(result, "peak_bytes"))
        _lines(
            growth,
            results,
            "Above the weights, MB",
            lambda result: _megabytes(result, "working_bytes"),
        )
        peak.set_ylim(bottom=0)
        peak.legend()
        growth.set_yscale("log")
        growth.yaxis.set_major_formatter("{x:,.0f}")
        growth.set_ylim(growth.get_ylim())  # the guides must not stretch it
        ends = sorted(
            (result["memory"]["working_bytes"] or 0, result["length"]) for result in results
        )
        longest = [(nbytes, length) for nbytes, length in ends if length == ends[-1][1]]
        guides = []
        for (nbytes, length), power, name, style in (
            (longest[-1], 2, "quadratic", "--"),
            (longest[0], 1, "linear", ":"),
        ):
            sizes = [length, min(result["length"] for result in results)]
            heights = [nbytes / 1e6 * (size / length) ** power for size in sizes]
            guides += growth.plot(
                sizes, heights, style, color="#555555", marker="", linewidth=1, label=name
            )
        growth.legend(handles=guides)


def draw_fusion(path: Path, title: str, results: Sequence[Result]) -> None:
    points = list(dict.fromkeys((result["length"], result["batch"]) for result in results))
    stages: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        weights, _, linear = labels(result)
        stages[f"{STAGES.get(linear, f'{linear} plan')}, {weights}"].append(result)
    width = 0.85 / len(stages)
    with plots.figure(path, title, 2) as panels:
        for panel, phase in zip(panels, ("prefill", "decode"), strict=True):
            baselines: dict[int, float] = {}
            for index, (name, own) in enumerate(stages.items()):
                at = [points.index((result["length"], result["batch"])) for result in own]
                rates = {
                    point: result[phase]["tokens_per_second"]
                    for point, result in zip(at, own, strict=True)
                }
                places = [point + (index - (len(stages) - 1) / 2) * width for point in rates]
                bars = panel.bar(places, list(rates.values()), width, label=name)
                gains = [
                    f"{rate / baselines.setdefault(point, rate):.1f}x"
                    for point, rate in rates.items()
                ]
                panel.bar_label(bars, gains, fontsize=8)
            names = [
                f"{length:,}" if batch == 1 else f"{batch} x {length:,}" for length, batch in points
            ]
            panel.set_xticks(range(len(points)), names)
            panel.set(title=f"{phase.capitalize()}, tokens/s", xlabel="prompt tokens")
            panel.grid(axis="x", visible=False)
        panels[0].figure.legend(
            *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4
        )


def _lines(
    panel: "Axes", results: Sequence[Result], title: str, value: Callable[[Result], float]
) -> None:
    """Against length, or against batch size if only that varies. A line is named by what sets it apart."""
    lengths, batches = ({result[name] for result in results} for name in ("length", "batch"))
    axis, sizes = (
        ("batch", batches) if len(lengths) == 1 and len(batches) > 1 else ("length", lengths)
    )
    names = [
        [f"{name} {kind}" for name, kind in zip(labels(each), LABELS, strict=True)]
        for each in results
    ]
    if axis == "length":
        names = [
            [*name, f"batch {each['batch']}"] for name, each in zip(names, results, strict=True)
        ]
    shared = set(names[0]).intersection(*names)
    lines: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for parts, result in zip(names, results, strict=True):
        own = [part for part in parts if part not in shared] or parts
        lines[", ".join(own)].append((result[axis], value(result)))
    for name, points in lines.items():
        panel.plot(*zip(*sorted(points), strict=True), label=name)
    panel.set_xscale("log", base=2)
    panel.set_xticks(sorted(sizes), [f"{size:,}" for size in sorted(sizes)])
    panel.minorticks_off()
    panel.yaxis.set_major_formatter("{x:,g}")
    panel.set(title=title, xlabel="prompt tokens" if axis == "length" else "sequences")


def _megabytes(result: Result, name: str) -> float:
    return float(result["memory"][name] or "nan") / 1e6
