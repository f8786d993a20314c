"""The picture of speed against quality."""

from pathlib import Path
from typing import NamedTuple

COLOURS = {
    "llamita": "#1565c0",
    "llama.cpp": "#757575",
    "OpenVINO": "#6a1b9a",
    "ONNX Runtime": "#2e7d32",
}


class Point(NamedTuple):
    runtime: str
    format: str
    mean_kl: float
    prefill: float
    decode: float


def draw(file: Path, machine: str, points: dict[str, list[Point]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.1 * len(points) + 0.7), layout="constrained")
    figure.suptitle(
        f"Faster is higher, and closer to float32 is further left ({machine})", fontsize=11
    )
    for (model, formats), pair in zip(
        points.items(), figure.subplots(len(points), 2, squeeze=False), strict=True
    ):
        for phase, axes in zip(("decode", "prefill"), pair, strict=True):
            for runtime, colour in COLOURS.items():
                line = sorted(
                    (each.mean_kl, getattr(each, phase), each.format)
                    for each in formats
                    if each.runtime == runtime
                )
                if not line:
                    continue
                axes.plot(*list(zip(*line, strict=True))[:2], "o-", color=colour, label=runtime)
                for x, y, name in line:
                    offset = (0, -14 if runtime == "llama.cpp" else 7)
                    axes.annotate(
                        name,
                        (x, y),
                        offset,
                        textcoords="offset points",
                        ha="center",
                        color=colour,
                        size=8,
                    )
            axes.set(
                title=f"{model}, {phase}",
                xscale="log",
                xlabel="mean KL from float32",
                ylabel="tokens/s",
            )
            axes.set_ylim(0, 1.2 * max(getattr(each, phase) for each in formats))
            axes.margins(x=0.1)
            axes.grid(alpha=0.25)
    lines, runtimes = figure.axes[0].get_legend_handles_labels()
    figure.legend(lines, runtimes, loc="outside lower center", ncols=len(lines), frameon=False)
    figure.savefig(file, dpi=100)
