"""The report as Markdown."""

from collections.abc import Callable, Sequence

from benchmarks.gpu_check.engine import OURS, THEIRS
from benchmarks.gpu_check.jobs import Entry
from benchmarks.gpu_check.steps import BARE_KERNELS, MODELS

LEAST_SHARE_OF_BARE = 0.91  # a step takes at most 10% longer
HTTP_TARGETS = {
    ("1 stream", "llama-3.2-1b"): 1600,
    ("1 stream", "smollm2-135m"): 2700,
    ("256 whole replies", "smollm2-135m"): 57000,
}


def render(report: Entry) -> str:
    results = [entry for entry in report["results"] if "error" not in entry]
    steps, attention, engine, http = (
        _by_case(results, section) for section in ("steps", "attention", "engine", "http")
    )

    def speed(entry: Entry) -> str:
        return f"{entry['tokens_per_second']:,.0f}"

    def step_time(entry: Entry) -> str:
        bare = _bare(entry)
        return f"{entry['us']:,.0f}" + (f" ({entry['us'] / bare:.2f})" if bare else "")

    versions = ", ".join(f"{name} {number}" for name, number in report["versions"].items())
    rehearsal = "A rehearsal, whose figures mean nothing"
    outcomes = ([test["group"], test["summary"]] for test in report["tests"])
    shares = [_bare(each) / each["us"] for each in results if _bare(each)]
    leads = [
        each[OURS]["tokens_per_second"] / each[THEIRS]["tokens_per_second"]
        for each in engine.values()
        if each.keys() >= {OURS, THEIRS}
    ]
    parts = [
        f"# {rehearsal if report['rehearsal'] else report['device']['name']}\n\n{versions}.",
        "## Tests",
        _table([["group", "outcome"], *outcomes]),
        "## Steps: microseconds (over those of the bare kernels)",
        _grid(steps, step_time),
        "## Attention: microseconds (peak MB)",
        _grid(attention, lambda entry: f"{entry['us']:.1f} ({entry['peak_bytes'] / 2**20:.1f})"),
        "## Engine, with top-p: tokens/s of all streams",
        _grid(engine, speed),
        "## HTTP, with top-p: tokens/s",
        f"Skipped: {report['http_skipped']}." if report.get("http_skipped") else _grid(http, speed),
        "## Targets, which are set for an H100",
        _verdict(
            "The worst step's speed, as a share of the bare kernels'",
            min(shares, default=None),
            LEAST_SHARE_OF_BARE,
        ),
        *(
            _verdict(
                f"{case} of {model} over HTTP",
                http.get(case, {}).get(model, {}).get("tokens_per_second"),
                target,
            )
            for (case, model), target in HTTP_TARGETS.items()
        ),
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


def _bare(entry: Entry) -> int:
    """0 if there is no such figure."""
    known = entry["section"] == "steps" and entry["contender"] in MODELS
    times = BARE_KERNELS.get(entry["case"]) if known else None
    return times[MODELS.index(entry["contender"])] if times else 0


def _by_case(results: list[Entry], section: str) -> dict[str, dict[str, Entry]]:
    cases: dict[str, dict[str, Entry]] = {}
    for entry in results:
        if entry["section"] == section:
            cases.setdefault(entry["case"], {})[entry["contender"]] = entry
    return cases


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
