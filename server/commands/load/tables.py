"""Reports as Markdown, to be pasted: one alone, or several side by side, each with a `name`."""

import json
from collections.abc import Iterator
from pathlib import Path

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.files import read_text
from llamita.server.commands.load.report import MEMORY, PERCENTILES, PHASES
from llamita.server.commands.load.workload import Run
from llamita.server.commands.output import FORMAT_VERSION, KINDS, Json, counted, markdown
from llamita.server.commands.terminal import one_line

TIMES = {
    "first token": "ttft_ms",
    "inter-token": "itl_ms",
    "per token": "tpot_ms",
    "total": "latency_ms",
}
RATES = {
    "requests/s": "requests_per_second",
    "tokens/s": "output_tokens_per_second",
    "texts/s": "texts_per_second",
}
MEMORY_NAMES = dict(zip(("weights", "request KV", "activations", "process"), MEMORY, strict=True))

Cell = float | str  # a number gets a ratio
Column = dict[tuple[str, str], Cell]  # by run and figure


def print_tables(report: Json) -> None:
    runs = report["runs"]
    served = [run for run in runs if run["server"]]
    print(f"{describe_server(report)} at {report['url']}\n")
    embeddings = report["options"].get("embeddings")
    counts = ["prompt"] if embeddings else ["prompt", "cached", "output"]
    unit = "texts/s" if embeddings else "tokens/s"
    _table(
        "Throughput, with the mean tokens of a request",
        ["done", "failed", *counts, "req/s", unit],
        [[run["name"], *_throughput(run, counts, RATES[unit])] for run in runs],
    )
    latencies = {"total": "latency_ms"} if embeddings else TIMES
    _table(
        "Latency in ms (p50 / p90 / p99)",
        list(latencies),
        [[run["name"], *(_spread(run[name]) for name in latencies.values())] for run in runs],
    )
    _table(
        "The server's own times in ms (p50 / p90 / p99)",
        ["queue", "prefill", "decode"],
        [[run["name"], *(_spread(run["server"][name]) for name in PHASES)] for run in served],
    )
    _table(
        "The server's peak memory in MiB, and its backends (prefill / decode)",
        [*MEMORY_NAMES, *KINDS],
        [[run["name"], *_resources(run["server"])] for run in served if "memory" in run["server"]],
    )
    errors = [
        [run["name"], kind, run["error_examples"][kind].replace("|", "\\|"), str(count)]
        for run in runs
        for kind, count in run["errors"].items()
    ]
    _table("Errors", ["kind", "first message", "count"], errors, labels=3)

    notes = list(dict.fromkeys(note for run in runs for note in run["notes"]))
    if report["server"] and (accepted := report["server"]["accepted_tokens"]):
        notes.append(
            f"{accepted:,} of {report['output_tokens']:,} output tokens came from speculative drafts."
        )
    if resent := report["client"]["resent"]:
        notes.append(
            f"{resent:,} of the requests met a kept connection that was closing, and went again on another."
        )
    notes.append(
        f"This client used at most {max(run['client']['cpu_share'] for run in runs):.1%} of a core."
    )
    for note in notes:
        print(f"- {note}")


def describe_server(report: Json) -> str:
    name = report["model"] or "An unnamed model"
    if setup := report["llamita"]:
        device = setup["device"]
        name += f" in {setup['weights']} on {device['name']}"
        if device["kind"] == "cpu":
            name += f", {counted(device['threads'], 'thread')}"
    return one_line(name)


def _backends(server: Json, kind: str) -> str:
    return " / ".join("+".join(phase[kind]) or "-" for phase in server["backends"].values())


def _table(title: str, headers: list[str], rows: list[list[str]], labels: int = 1) -> None:
    if rows:
        print(title, markdown(["run", *headers], rows, labels), sep="\n")


def _throughput(run: Json, counts: list[str], rate: str) -> list[str]:
    done = run["completed"]
    totals = (run[f"{kind}_tokens"] for kind in counts)
    means = [
        "-" if total is None or not done else f"{total / done:.1f}".removesuffix(".0")
        for total in totals
    ]
    rates = [f"{run['requests_per_second']:.2f}", f"{run[rate]:.1f}"]
    return [str(done), str(run["failed"]), *means, *rates]


def _spread(figures: Json) -> str:
    values = [figures[f"p{percent}"] for percent in PERCENTILES]
    return (
        "-" if None in values else " / ".join(f"{value:.{int(value < 99.95)}f}" for value in values)
    )


def _resources(server: Json) -> list[str]:
    backends = (_backends(server, kind) for kind in KINDS)
    return [*(f"{server['memory'][name] / 2**20:.1f}" for name in MEMORY), *backends]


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
            yield f"{kind} (prefill / decode)", _backends(server, kind)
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
