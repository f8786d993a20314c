"""The tables of `llamita bench`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter

from llamita.server.commands.bench.ceilings import Ceilings
from llamita.server.commands.output import Json, backends_used, markdown, markdown_of

LABELS = ("weights", "attention", "linear")
point_of = itemgetter("length", "batch")


def labels(result: Json) -> list[str]:
    """The setup, with `auto` replaced by the backends that ran."""
    ran = backends_used(result.get("backends", {}).values())
    return [
        "+".join(ran[kind]) if result[kind] == "auto" and ran[kind] else result[kind]
        for kind in LABELS
    ]


def speed_table(results: Sequence[Json], relative: bool) -> str:
    """If `relative`, each rate is also given as a multiple of the first setup's at the same point."""
    baselines: dict[object, Json] = {}

    def figures(result: Json) -> Iterator[str]:
        baseline = baselines.setdefault(point_of(result), result)
        for phase in ("prefill", "decode"):
            rate = result[phase]["tokens_per_second"]
            gain = f" ({rate / baseline[phase]['tokens_per_second']:.2f}x)" if relative else ""
            yield f"{rate:,.{int(rate < 100)}f}{gain}"
            if phase == "decode":
                yield f"{result[phase]['bandwidth_share']:.0%}"
            yield f"{result[phase]['compute_share']:.0%}"
        yield _megabytes(result["memory"]["peak_bytes"])

    columns = ("prefill tok/s", "compute", "decode tok/s", "bandwidth", "compute", "peak MB")
    return _table(results, columns, figures)


def memory_table(results: Sequence[Json]) -> str:
    names = ("weights_bytes", "kv_bytes", "activation_peak_bytes", "working_bytes", "peak_bytes")
    columns = ("weights MB", "KV MB", "activations MB", "measured growth MB", "peak MB")
    return _table(results, columns, lambda each: (_megabytes(each["memory"][key]) for key in names))


def _table(
    results: Sequence[Json], columns: Sequence[str], figures: Callable[[Json], Iterable[str]]
) -> str:
    rows = []
    for result in results:
        cells = [result["skipped"]] if "skipped" in result else figures(result)
        rows.append([*labels(result), f"{result['length']:,}", str(result["batch"]), *cells])
    return markdown((*LABELS, "length", "batch", *columns), rows, len(LABELS))


def op_tables(result: Json, ceilings: Ceilings) -> str:
    """Prefill is for one prompt, and decode for one step."""
    text, setup = "", ", ".join([*labels(result), f"batch {result['batch']}"])
    for phase, ops in result["ops"].items():
        steps, what = 1, "prefill of"
        if phase == "decode":
            steps, what = result["output_tokens"], "a decode step after"
        total: Json = {"op": "total", "backend": ""}
        for name in ("calls", "nanoseconds", "bytes", "flops"):
            total[name] = sum(op[name] for op in ops)
        rows = [_op_row(op, total, steps, ceilings) for op in (*ops, total)]
        text += f"\n{setup}: {what} {result['length']:,} tokens\n{markdown_of(rows, 2)}"
    return text


def _op_row(op: Json, total: Json, steps: int, ceilings: Ceilings) -> dict[str, str]:
    seconds = max(op["nanoseconds"], 1) / 1e9
    moved, computed = op["bytes"] / seconds, op["flops"] / seconds
    return {
        "op": op["op"],
        "backend": op["backend"],
        "calls": f"{round(op['calls'] / steps, 1):g}",
        "ms": f"{seconds / steps * 1e3:,.3f}",
        "time": f"{op['nanoseconds'] / total['nanoseconds']:.1%}",
        "MB": f"{op['bytes'] / steps / 1e6:,.2f}",
        "MFLOP": f"{op['flops'] / steps / 1e6:,.0f}",
        "GB/s": f"{moved / 1e9:,.1f}",
        "bandwidth": f"{moved / ceilings.bytes_per_second:.0%}",
        "GFLOP/s": f"{computed / 1e9:,.0f}",
        "compute": f"{computed / ceilings.flops_per_second:.0%}",
    }


def _megabytes(nbytes: int | None) -> str:
    return "not measurable here" if nbytes is None else f"{nbytes / 1e6:,.{int(nbytes < 1e7)}f}"
