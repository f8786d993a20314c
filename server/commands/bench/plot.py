"""The plots of `llamita bench`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from llamita.server.commands import plots
from llamita.server.commands.bench.tables import LABELS, labels, point_of
from llamita.server.commands.output import Json

if TYPE_CHECKING:
    from matplotlib.axes import Axes

STAGES = {"unfused": "unfused torch", "fused": "fused torch"}


def draw_sweep(path: Path, title: str, results: Sequence[Json]) -> None:
    with plots.figure(path, title, 3) as (prefill, decode, memory):
        _lines(prefill, results, "Prefill, tokens/s", "prefill", "tokens_per_second")
        _lines(decode, results, "Decode, tokens/s", "decode", "tokens_per_second")
        _lines(memory, results, "Peak memory, MB", "memory", "peak_bytes")
        for panel in (prefill, decode, memory):
            panel.set_ylim(0, 1.05 * panel.get_ylim()[1])
        memory.legend()


def draw_memory(path: Path, title: str, results: Sequence[Json]) -> None:
    with plots.figure(path, title, 2) as (peak, growth):
        _lines(peak, results, "Peak memory, MB", "memory", "peak_bytes")
        _lines(growth, results, "Above the weights, MB", "memory", "working_bytes")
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


def draw_fusion(path: Path, title: str, results: Sequence[Json]) -> None:
    points = list(dict.fromkeys(map(point_of, results)))
    stages: dict[str, list[Json]] = defaultdict(list)
    for result in results:
        weights, _, linear = labels(result)
        stages[f"{STAGES.get(linear, f'{linear} plan')}, {weights}"].append(result)
    width = 0.85 / len(stages)
    with plots.figure(path, title, 2) as panels:
        for panel, phase in zip(panels, ("prefill", "decode"), strict=True):
            baselines: dict[int, float] = {}
            for index, (name, own) in enumerate(stages.items()):
                rates = {
                    points.index(point_of(each)): each[phase]["tokens_per_second"] for each in own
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


def _lines(panel: "Axes", results: Sequence[Json], title: str, part: str, field: str) -> None:
    """Against length, or against batch size if only that varies. A line is named by what sets it apart."""
    lengths, batches = ({result[name] for result in results} for name in ("length", "batch"))
    axis, sizes = (
        ("batch", batches) if len(lengths) == 1 and len(batches) > 1 else ("length", lengths)
    )
    names = []
    for each in results:
        name = [f"{label} {kind}" for label, kind in zip(labels(each), LABELS, strict=True)]
        names.append([*name, f"batch {each['batch']}"] if axis == "length" else name)
    shared = set(names[0]).intersection(*names)
    lines: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for words, result in zip(names, results, strict=True):
        own = [word for word in words if word not in shared] or words
        value = float(result[part][field] or "nan") / (1e6 if part == "memory" else 1)
        lines[", ".join(own)].append((result[axis], value))
    for label, points in lines.items():
        panel.plot(*zip(*sorted(points), strict=True), label=label)
    panel.set_xscale("log", base=2)
    panel.set_xticks(sorted(sizes), [f"{size:,}" for size in sorted(sizes)])
    panel.minorticks_off()
    panel.yaxis.set_major_formatter("{x:,g}")
    panel.set(title=title, xlabel="prompt tokens" if axis == "length" else "sequences")
