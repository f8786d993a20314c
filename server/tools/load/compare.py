"""Saved reports side by side."""

import json
from collections.abc import Iterator
from pathlib import Path

from llamita.kernels.errors import LlamitaError
from llamita.server.tools.load.client import one_line
from llamita.server.tools.load.options import Run
from llamita.server.tools.load.tables import describe_server
from llamita.server.tools.load.target import Json
from llamita.server.tools.output import FORMAT_VERSION, markdown
from llamita.server.tools.text_file import read_text

RATES = {
    "requests/s": "requests_per_second",
    "tokens/s": "output_tokens_per_second",
    "texts/s": "texts_per_second",
}
TIMES = {"first token": "ttft_ms", "inter-token": "itl_ms", "total": "latency_ms"}

Figures = dict[tuple[str, str], float]  # by run and name


def print_comparison(paths: list[Path]) -> None:
    """Runs are matched by their load and lengths. A ratio is to the first report."""
    titles, reports = zip(*map(_read, paths), strict=True)
    for path, title in zip(paths, titles, strict=True):
        print(f"- {path}: {title}")
    runs = dict.fromkeys(run for report in reports for run, _ in report)
    names = dict.fromkeys(key for report in reports for key in report)
    rows = [
        [
            *key,
            *(
                _cell(each.get(key), reports[0].get(key) if index else None)
                for index, each in enumerate(reports)
            ),
        ]
        for run in runs
        for key in names
        if key[0] == run
    ]
    print(markdown(["run", "figure", *map(str, paths)], rows, labels=2))
    if not set.intersection(*map(set, reports)):
        print("No run has the same load and lengths in all of them, so some ratios are missing.")


def _read(path: Path) -> tuple[str, Figures]:
    try:
        report = json.loads(read_text(path))
        if report["format_version"] > FORMAT_VERSION:
            raise LlamitaError(f"{path} is from a later release of llamita: upgrade to read it")
        figures = dict(each for run in report["runs"] for each in _figures(run))
        return one_line(f"{describe_server(report)} at {report['url']}"), figures
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LlamitaError(f"{path} is not a report from `llamita load --save`") from error


def _figures(run: Json) -> Iterator[tuple[tuple[str, str], float]]:
    asked = Run(**run["asked"])
    values = {name: run.get(field) for name, field in RATES.items()}
    for name, field in TIMES.items():
        values |= {f"{name}, {each} ms": run[field][each] for each in ("p50", "p99")}
    for name, value in (values | {"failed": run["failed"]}).items():
        if value:
            yield (f"{asked.load()}, {asked.lengths()}", name), float(value)


def _cell(value: float | None, first: float | None) -> str:
    if value is None:
        return "-"
    text = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{text} ({value / first:.2f}x)" if first else text
