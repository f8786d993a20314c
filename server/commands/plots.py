"""The one place that imports matplotlib, which is optional, and the style that every plot shares."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llamita.kernels.errors import LlamitaError
from llamita.model.utils.json_files import failing_as

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SUFFIXES = (".png", ".svg", ".pdf")
# Okabe-Ito, which is safe for the colour-blind.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.prop_cycle": f"cycler(color={COLORS})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 11,
    "figure.titlesize": 11,
    "font.size": 10,
    "grid.color": "#E4E4E4",
    "legend.frameon": False,
    "lines.marker": "o",
    "lines.markersize": 4,
    "text.parse_math": False,  # a model's name may hold a dollar sign
}


def check(path: Path) -> None:
    """Call it before measuring, so that a run is not lost to a plot that cannot be drawn."""
    if find_spec("matplotlib") is None:
        raise LlamitaError(
            "plots need matplotlib, which is in the plot extra: pip install '.[plot]' in the clone"
        )
    if path.suffix.lower() not in SUFFIXES:
        raise LlamitaError(f"cannot draw {path}: the name must end in one of {', '.join(SUFFIXES)}")
    if not path.parent.is_dir():
        raise LlamitaError(f"cannot draw {path}: there is no folder {path.parent}")


@contextmanager
def figure(
    path: Path, title: str, panels: int, inches: tuple[float, float] | None = None
) -> Iterator[list["Axes"]]:
    """Yields panels that stand side by side, and then saves them."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(STYLE):
        drawing = Figure(figsize=inches or (2.4 + 4.4 * panels, 4.2), layout="constrained")
        drawing.suptitle(title, wrap=True)
        yield list(drawing.subplots(1, panels, squeeze=False).flat)
        with failing_as(f"cannot write {path}"):
            drawing.savefig(path, dpi=130)
