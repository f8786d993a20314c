"""The report as tables. They are valid Markdown, to be pasted as they are."""

from rich import box
from rich.console import Console
from rich.table import Table

from llamita.server.tools.load.summary import MEMORY, PERCENTILES, PHASES
from llamita.server.tools.load.target import Json, one_line

Row = list[str]


def print_tables(report: Json) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 400  # a wrapped row is no longer Markdown
    runs = report["runs"]

    def table(title: str, headers: Row, rows: list[tuple[Json, Row]], words: bool = False) -> None:
        if not rows:
            return
        grid = Table(box=box.MARKDOWN)
        grid.add_column("run", overflow="fold")
        for header in headers:
            grid.add_column(header, justify="left" if words else "right", overflow="fold")
        for run, cells in rows:
            grid.add_row(run["name"], *cells)
        console.print(title, style="bold")
        console.print(grid)

    console.print(describe_server(report), f"at {report['url']}", soft_wrap=True, end="\n\n")
    headers = ["done", "failed", "prompt", "cached", "output", "req/s", "tokens/s"]
    table("Throughput, and mean tokens a request", headers, [(run, _throughput(run)) for run in runs])
    rows = [(run, [_spread(run[name]) for name in ("ttft_ms", "itl_ms", "latency_ms")]) for run in runs]
    table("Latency in ms: p50 / p90 / p99", ["first token", "inter-token", "total"], rows)

    served = [(run, run["server"]) for run in runs if run["server"]]
    rows = [(run, [_spread(server[name]) for name in PHASES]) for run, server in served]
    table("The server's own times in ms: p50 / p90 / p99", ["queue", "prefill", "decode"], rows)
    headers = ["weights", "request's KV", "activations", "process", "backends"]
    rows = [(run, _resources(server)) for run, server in served if "memory" in server]
    table("The server's peak memory in MiB, and its backends", headers, rows)
    rows = [
        (run, [kind, str(count), run["error_examples"][kind].replace("|", "\\|")])
        for run in runs
        for kind, count in run["errors"].items()
    ]
    table("Errors", ["kind", "count", "first message"], rows, words=True)

    notes = list(dict.fromkeys(note for run in runs for note in run["notes"]))
    if report["server"] and report["server"]["accepted_tokens"]:
        share = report["server"]["accepted_tokens"] / report["output_tokens"]
        notes.append(f"{share:.1%} of the output tokens came from the server's speculative drafts.")
    notes.append(f"This client used at most {max(run['client']['cpu_share'] for run in runs):.1%} of a core.")
    for note in notes:
        console.print(f"- {note}", soft_wrap=True)


def describe_server(report: Json) -> str:
    name = one_line(report["model"] or "An unnamed model")
    if setup := report["llamita"]:
        device = setup["device"]
        threads = f", {device['threads']} threads" if device["kind"] == "cpu" else ""
        return f"{name} in {setup['weights']} on {device['name']}{threads}"
    return name


def _throughput(run: Json) -> Row:
    done = run["completed"]
    totals = (run[f"{kind}_tokens"] for kind in ("prompt", "cached", "output"))
    means = ["-" if total is None or not done else f"{total / done:.1f}".removesuffix(".0") for total in totals]
    rates = [f"{run['requests_per_second']:.2f}", f"{run['output_tokens_per_second']:.1f}"]
    return [str(done), str(run["failed"]), *means, *rates]


def _spread(figures: Json) -> str:
    values = [figures[f"p{percent}"] for percent in PERCENTILES]
    return "-" if None in values else " / ".join(f"{value:.{int(value < 99.95)}f}" for value in values)


def _resources(server: Json) -> Row:
    prefill, decode = (
        ", ".join(f"{op} {'+'.join(names)}" for op, names in server["backends"][phase].items() if names)
        for phase in ("prefill", "decode")
    )
    backends = prefill if decode in (prefill, "") else f"prefill: {prefill}; decode: {decode}"
    return [*(f"{server['memory'][name] / 2**20:.1f}" for name in MEMORY), backends]
