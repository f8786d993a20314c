"""The tables of `llamita bench`."""

from collections.abc import Sequence

from llamita.server.commands.bench.ceilings import Ceilings
from llamita.server.commands.bench.sweep import Result
from llamita.server.commands.output import markdown

LABELS = ("weights", "attention", "linear")


def labels(result: Result) -> list[str]:
    """The setup, with `auto` replaced by the backends that ran."""
    phases = result.get("backends", {}).values()
    ran = {
        kind: "+".join(dict.fromkeys(name for used in phases for name in used[kind]))
        for kind in LABELS[1:]
    }
    return [ran[kind] if result[kind] == "auto" and ran[kind] else result[kind] for kind in LABELS]


def speed_table(results: Sequence[Result], relative: bool) -> str:
    """If `relative`, each rate is also given as a multiple of the first setup's at the same point."""
    rows, baselines = [], dict[tuple[int, int], Result]()
    for result in results:
        row = [*labels(result), f"{result['length']:,}", str(result["batch"])]
        if "skipped" in result:
            rows.append([*row, result["skipped"]])
            continue
        baseline = baselines.setdefault((result["length"], result["batch"]), result)
        for phase in ("prefill", "decode"):
            rate = result[phase]["tokens_per_second"]
            gain = f" ({rate / baseline[phase]['tokens_per_second']:.2f}x)" if relative else ""
            row.append(f"{rate:,.{int(rate < 100)}f}{gain}")
            row += [f"{result[phase]['bandwidth_share']:.0%}"] * (phase == "decode")
            row.append(f"{result[phase]['compute_share']:.0%}")
        rows.append([*row, _megabytes(result["memory"]["peak_bytes"])])
    figures = (
        "length",
        "batch",
        "prefill tok/s",
        "compute",
        "decode tok/s",
        "bandwidth",
        "compute",
        "peak MB",
    )
    return markdown((*LABELS, *figures), rows, len(LABELS))


def memory_table(results: Sequence[Result]) -> str:
    names = ("weights_bytes", "kv_bytes", "activation_peak_bytes", "working_bytes", "peak_bytes")
    rows = [
        [*labels(result), f"{result['length']:,}", str(result["batch"])]
        + (
            [result["skipped"]]
            if "skipped" in result
            else [_megabytes(result["memory"][name]) for name in names]
        )
        for result in results
    ]
    figures = (
        "length",
        "batch",
        "weights MB",
        "KV MB",
        "activations MB",
        "measured growth MB",
        "peak MB",
    )
    return markdown((*LABELS, *figures), rows, len(LABELS))


def op_tables(result: Result, ceilings: Ceilings) -> str:
    """Prefill is for one prompt, and decode for one step."""
    columns = (
        "op",
        "backend",
        "calls",
        "ms",
        "time",
        "MB",
        "MFLOP",
        "GB/s",
        "bandwidth",
        "GFLOP/s",
        "compute",
    )
    text = ""
    for phase, ops in result["ops"].items():
        steps = result["output_tokens"] if phase == "decode" else 1
        sums = {
            name: sum(op[name] for op in ops) for name in ("calls", "nanoseconds", "bytes", "flops")
        }
        rows = []
        total: Result = {"op": "total", "backend": "", **sums}
        for op in (*ops, total):
            seconds = max(op["nanoseconds"], 1) / 1e9
            moved, computed = op["bytes"] / seconds, op["flops"] / seconds
            row = [
                op["op"],
                op["backend"],
                f"{round(op['calls'] / steps, 1):g}",
                f"{seconds / steps * 1e3:,.3f}",
            ]
            row += [f"{op['nanoseconds'] / sums['nanoseconds']:.1%}"]
            row += [f"{op['bytes'] / steps / 1e6:,.2f}", f"{op['flops'] / steps / 1e6:,.0f}"]
            row += [f"{moved / 1e9:,.1f}", f"{moved / ceilings.bytes_per_second:.0%}"]
            rows.append(
                [*row, f"{computed / 1e9:,.0f}", f"{computed / ceilings.flops_per_second:.0%}"]
            )
        what = (
            f"a decode step of batch {result['batch']} after" if phase == "decode" else "prefill of"
        )
        text += f"\n{', '.join(labels(result))}: {what} {result['length']:,} tokens\n{markdown(columns, rows, 2)}"
    return text


def _megabytes(nbytes: int | None) -> str:
    return "not measurable here" if nbytes is None else f"{nbytes / 1e6:,.{int(nbytes < 1e7)}f}"
