"""Reports side by side: saved ones, or the variants of `--vary`. Each has a `name`."""

import json
from collections.abc import Iterator
from pathlib import Path

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.files import read_text
from llamita.server.commands.load.options import Run
from llamita.server.commands.load.tables import (
    MEMORY_NAMES,
    RATES,
    TIMES,
    backends_of,
    describe_server,
)
from llamita.server.commands.output import FORMAT_VERSION, KINDS, Json, markdown
from llamita.server.commands.terminal import one_line

Cell = float | str  # a number gets a ratio
Column = dict[tuple[str, str], Cell]  # by run and figure


def read_reports(paths: list[Path]) -> list[Json]:
    reports = []
    for path in paths:
        try:
            document = json.loads(read_text(path))
            if document["format_version"] > FORMAT_VERSION:
                raise LlamitaError(f"{path} is from a later release of llamita: upgrade to read it")
            for report in document.get("variants") or [document]:
                if len(paths) > 1 or "name" not in report:
                    report["name"] = f"{path} {report.get('name', '')}".strip()
                    for run in report["runs"]:
                        run.pop("replies", None)  # they were compared only within their file
                # Here, so that a field that is missing is blamed on its file.
                _column(report), _title(report), _notes([report])
                reports.append(report)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise LlamitaError(f"{path} is not a report from `llamita load --save`") from error
    return reports


def print_comparison(reports: list[Json]) -> None:
    """Runs are matched by their load and lengths. A ratio is to the first report."""
    for report in reports:
        print(f"- {_title(report)}")
    columns = list(map(_column, reports))
    keys = dict.fromkeys(key for column in columns for key in column)
    runs, rows = [run for run, _ in keys], []
    for key in sorted(keys, key=lambda key: runs.index(key[0])):
        first, *others = (column.get(key) for column in columns)
        rows.append([*key, _cell(first), *(_cell(each, first) for each in others)])
    print(markdown(["run", "figure", *(one_line(each["name"]) for each in reports)], rows, 2))
    for note in _notes(reports):
        print(f"- {note}")


def run_name(run: Json) -> str:
    return str(Run(**run["asked"]))


def main_rate(run: Json) -> str:
    return "texts/s" if run["asked"].get("texts") else "tokens/s"


def agreement(runs: list[Json]) -> str:
    same, compared = (sum(run["replies"][each] for run in runs) for each in ("same", "compared"))
    return f"{same:,} of {compared:,}"


def _title(report: Json) -> str:
    where = "" if "settings" in report else f" at {one_line(report['url'])}"
    return f"{one_line(report['name'])}: {describe_server(report)}{where}"


def _column(report: Json) -> Column:
    column: Column = {}
    if setup := report["llamita"]:
        for kind in KINDS:
            column["server", f"{kind} rule"] = _rule(setup["selection"][kind])
        if kv_format := setup.get("kv_format"):
            column["server", "KV format"] = kv_format
            column["server", "KV pool MiB"] = setup["kv_pool_bytes"] / 2**20
    for run in report["runs"]:
        column |= {(run_name(run), name): value for name, value in _figures(run)}
        if run.get("replies"):
            column[run_name(run), "same replies as the first"] = agreement([run])
    return column


def _figures(run: Json) -> Iterator[tuple[str, Cell]]:
    rate = main_rate(run)
    for name in ("requests/s", rate):
        yield name, float(run[RATES[name]])
    if len(rounds := [each[RATES[rate]] for each in run.get("rounds", ())]) > 1:
        yield f"{rate} in {len(rounds)} rounds", f"{number(min(rounds))} to {number(max(rounds))}"
    for name, field in TIMES.items():
        for each in ("p50", "p99"):
            if (value := run[field][each]) is not None:
                yield f"{name}, {each} ms", float(value)
    if "memory" in (server := run["server"] or {}):
        for name, field in MEMORY_NAMES.items():
            yield f"{name}, peak MiB", server["memory"][field] / 2**20
        for kind in KINDS:
            yield f"{kind} (prefill / decode)", backends_of(server, kind)
    if run["failed"]:
        yield "failed", f"{run['failed']:,}"


def _rule(ranges: list[Json]) -> str:
    return ",".join(f"{each['backend']}:{each['up_to']}".removesuffix(":None") for each in ranges)


def _notes(reports: list[Json]) -> list[str]:
    """Each once, with the reports that it is true of."""
    names: dict[str, dict[str, None]] = {}
    for report in reports:
        for run in report["runs"]:
            errors = [f"{kind}: {message}" for kind, message in run["error_examples"].items()]
            for note in run["notes"] + errors:
                names.setdefault(one_line(note), {})[one_line(report["name"])] = None
    notes = [
        note if len(of) == len(reports) else f"{', '.join(of)}: {note}"
        for note, of in names.items()
    ]
    if not set.intersection(*({run_name(run) for run in each["runs"]} for each in reports)):
        notes.append(
            "No run has the same load and lengths in all of them, so some ratios are missing."
        )
    return notes


def _cell(value: Cell | None, first: Cell | None = None) -> str:
    if not isinstance(value, float):
        return one_line(value or "-")
    ratio = f" ({value / first:.2f}x)" if first and isinstance(first, float) else ""
    return number(value) + ratio


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
