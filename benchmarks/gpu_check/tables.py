"""The report as Markdown."""

from collections.abc import Callable, Sequence

from benchmarks.gpu_check.jobs import Entry

LIBRARIES = {"bf16 cuBLAS", "torch._scaled_mm"}
LINEAR_TARGET = 1.3  # times the faster library call, at 16 rows or fewer on the 1B shapes
DECODE_TARGET = 1100  # tokens a second for one stream of Llama-3.2-1B, in the runner
HTTP_TARGET = 1500  # and streamed, with top-p


def render(report: Entry) -> str:
    results = [entry for entry in report["results"] if "error" not in entry]
    linear, attention, decode = (
        _by_case(results, section) for section in ("linear", "attention", "decode")
    )
    engine, http = _by_case(results, "engine"), _by_case(results, "http")
    bandwidth = next(
        (entry["bytes_per_second"] for entry in results if entry["section"] == "bandwidth"),
        float("nan"),
    )

    def speed(entry: Entry) -> str:
        return f"{entry['tokens_per_second']:.0f}"

    def share(entry: Entry) -> str:
        rate = entry["tokens_per_second"]
        return f"{rate:.0f} ({rate * entry['bytes_per_token'] / bandwidth:.0%})"

    speedups = {case: speedup for case, entries in linear.items() if (speedup := _speedup(entries))}
    for case, speedup in speedups.items():
        linear[case]["faster library / triton"] = {"us": speedup}
    versions = ", ".join(f"{name} {number}" for name, number in report["versions"].items())
    title = (
        "A rehearsal, whose figures mean nothing"
        if report["rehearsal"]
        else report["device"]["name"]
    )
    parts = [
        f"# {title}\n\n{versions}. Measured read bandwidth: {bandwidth / 1e9:.0f} GB/s.",
        "## Tests",
        _table(
            [["group", "outcome"], *([test["group"], test["summary"]] for test in report["tests"])]
        ),
        "## Linear: microseconds",
        _grid(linear, lambda entry: f"{entry['us']:.2f}"),
        "## Attention: microseconds (peak MB)",
        _grid(attention, lambda entry: f"{entry['us']:.1f} ({entry['peak_bytes'] / 2**20:.1f})"),
        "## Decode: tokens/s (share of the bandwidth)",
        _grid(decode, share),
        "## Engine, with top-p: tokens/s of all streams",
        _grid(engine, speed),
        "## HTTP, with top-p: tokens/s",
        f"Skipped: {report['http_skipped']}." if report.get("http_skipped") else _grid(http, speed),
        "## Targets, which are set for an H100",
    ]
    small = [
        gain
        for case, gain in speedups.items()
        if "1b " in case
        and linear[case]["triton"]["rows"] <= 16
        and linear[case].keys() >= LIBRARIES
    ]
    rate = decode.get("llama-3.2-1b", {}).get("llamita fp8", {}).get("tokens_per_second")
    leads = [
        each["llamita fp8"]["tokens_per_second"] / each["transformers bf16"]["tokens_per_second"]
        for each in engine.values()
        if each.keys() >= {"llamita fp8", "transformers bf16"}
    ]
    streamed = (
        http.get("llama-3.2-1b streams=1", {}).get("llamita fp8", {}).get("tokens_per_second")
    )
    parts += [
        _verdict(
            "Worst linear speed-up at 16 rows or fewer on the 1B shapes",
            min(small, default=None),
            LINEAR_TARGET,
        ),
        _verdict("Llama-3.2-1B tokens/s", rate, DECODE_TARGET),
        _verdict("Llama-3.2-1B tokens/s over HTTP", streamed, HTTP_TARGET),
        _verdict(
            "Least speed-up over transformers at any batch size",
            min(leads) if 0 < len(leads) == len(engine) else None,
            1,
        ),
    ]
    for entry in (*report["tests"], *report["results"]):
        if "error" in entry:
            name = " ".join(
                entry[key] for key in ("group", "section", "contender", "case") if key in entry
            )
            parts.append(f"## FAILED: {name}\n\n```\n{entry['error'][-1500:]}\n```")
    return "\n\n".join(parts)


def _by_case(results: list[Entry], section: str) -> dict[str, dict[str, Entry]]:
    cases: dict[str, dict[str, Entry]] = {}
    for entry in results:
        if entry["section"] == section:
            cases.setdefault(entry["case"], {})[entry["contender"]] = entry
    return cases


def _speedup(entries: dict[str, Entry]) -> float | None:
    libraries = [entries[name]["us"] for name in LIBRARIES & entries.keys()]
    return min(libraries) / entries["triton"]["us"] if libraries and "triton" in entries else None


def _verdict(name: str, value: float | None, target: float) -> str:
    outcome = (
        "not measured"
        if value is None
        else f"{value:.2f}, {'met' if value >= target else 'missed'}"
    )
    return f"{name}: {outcome} (target {target})."


def _grid(cases: dict[str, dict[str, Entry]], cell: Callable[[Entry], str]) -> str:
    names = list(dict.fromkeys(name for entries in cases.values() for name in entries))
    rows = [
        [case, *(cell(each[name]) if name in each else "-" for name in names)]
        for case, each in cases.items()
    ]
    return _table([["", *names], *rows])


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
