"""The report as Markdown, to be pasted as it is."""

from llamita.server.commands.load.report import MEMORY, PERCENTILES, PHASES
from llamita.server.commands.output import KINDS, Json, counted, markdown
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


def backends_of(server: Json, kind: str) -> str:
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
    backends = (backends_of(server, kind) for kind in KINDS)
    return [*(f"{server['memory'][name] / 2**20:.1f}" for name in MEMORY), *backends]
