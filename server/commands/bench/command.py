"""The options of `llamita bench`, the sweep that they describe, and its report."""

import argparse
from functools import partial
from itertools import product

from llamita.kernels.device import Device, probe
from llamita.kernels.dispatch.rules import Rule
from llamita.kernels.errors import LlamitaError
from llamita.kernels.formats import NAMES as FORMATS
from llamita.model.utils.progress import Progress
from llamita.server.commands import output, plots
from llamita.server.commands.bench import plot, tables
from llamita.server.commands.bench.ceilings import Ceilings, measure_ceilings
from llamita.server.commands.bench.eager import eager_format
from llamita.server.commands.bench.profile import Profiler
from llamita.server.commands.bench.sweep import Setup, Sweep, add_shares
from llamita.server.commands.bench.timed_run import Point
from llamita.server.commands.models import (
    add_source_arguments,
    default_format,
    open_model,
    read_settings,
)
from llamita.server.commands.options import (
    JSON_FLAG,
    at_least,
    count,
    file,
    fill_in,
    list_of,
    one_of,
)
from llamita.server.settings import Settings, add_flags

DEFAULTS = {"lengths": [128, 512, 2048], "output_tokens": 32, "chunk": 512, "rounds": 3}
MEMORY_DEFAULTS = {
    "lengths": [128, 256, 512, 1024, 2048, 4096, 8192],
    "output_tokens": 1,
    "chunk": 0,
    "rounds": 0,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add = parser.add_argument_group(
        "the sweep", "Every combination is measured. Lists take commas or spaces."
    ).add_argument
    sizes = partial(list_of, at_least(1), "N")
    formats = list_of(one_of(FORMATS), "FORMAT", "(default: as served)")
    backends = list_of(
        lambda text: text.strip().lower(), "BACKEND", "backends or rules (default: auto)"
    )
    add("--lengths", **sizes("prompt tokens (default: 128,512,2048)"))
    add("--batch", **sizes("sequences that decode together (default: 1)"), default=[1])
    add("--weights", **formats, dest="formats")
    add("--attention", **backends, dest="attentions")
    add("--linear", **backends, dest="linears")
    add("--output-tokens", **count("decode steps after the prompt (default: 32)"))
    add("--chunk", **count("prompt tokens in a step; 0 is all of them (default: 512)", least=0))
    add("--rounds", **count("timed runs, of which the median counts (default: 3)"))
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--fusion",
        action="store_true",
        help="compare unfused torch, fused torch and the bound plan",
    )
    add(
        "--memory",
        action="store_true",
        help="peak memory of each attention backend, unchunked, up to 8,192 tokens",
    )
    add = parser.add_argument
    add("--profile", **file("time each op, and write ops.md and trace.json here", "DIR"))
    add("--plot", **file("draw the results as PNG, SVG or PDF"))
    add("--json", **JSON_FLAG)
    add_flags(parser, ("model", "adapter", "device", "isa", "threads", "kv_format", "cache_dir"))


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    fill_in(args, MEMORY_DEFAULTS if args.memory else DEFAULTS)
    device = probe(settings.device, settings.threads, settings.isa)
    for setup in _setups(args, settings, device, default_format(None, settings, device)):
        # A backend that cannot run fails here, before a download.
        setup.selection(device, settings.kv_format)
    if args.plot:
        plots.check(args.plot)
    profiler = Profiler(args.profile) if args.profile else None
    loader = open_model(args, settings)
    setups = _setups(
        args, settings, device, default_format(None if args.formats else loader, settings, device)
    )

    sweep = Sweep(loader, device, settings, profiler)
    for setup in Progress(setups, "Loading", leave=True):
        sweep.load(setup)
    points = [
        Point(length, batch, args.output_tokens, min(args.chunk or length, length))
        for length, batch in product(args.lengths, args.batch)
    ]
    before = measure_ceilings(device)
    results = [
        each
        for point in Progress(points, "Measuring", leave=True)
        for each in sweep.measure(point, args.rounds)
    ]
    after = measure_ceilings(device)
    ceilings = Ceilings._make(map(max, zip(before, after, strict=True)))
    for result in results:
        add_shares(result, ceilings)

    where = f"{loader.name} on {output.name_device(device)}"
    limits = f"{ceilings.bytes_per_second / 1e9:,.1f} GB/s and {ceilings.flops_per_second / 1e9:,.0f} GFLOP/s"
    heading = f"{where}\nCeilings: {limits}, from {ceilings.method}\n"
    ops = "".join(tables.op_tables(result, ceilings) for result in results if "ops" in result)
    if args.json:
        described = {"model": loader.name, "device": output.describe_device(device)}
        output.print_json({**described, "ceilings": ceilings._asdict(), "results": results})
    else:
        speeds = tables.speed_table(results, args.fusion) if args.rounds else ""
        print(
            heading + (tables.memory_table(results) if args.memory else "") + speeds + ops, end=""
        )
    if profiler:
        profiler.save(heading + ops)
    measured = [result for result in results if "skipped" not in result]
    if not measured:
        raise LlamitaError(
            "no point fits this device's memory: lower --lengths, --batch or --chunk"
        )
    if args.plot:
        draw = plot.draw_memory if args.memory else plot.draw_sweep
        (plot.draw_fusion if args.fusion else draw)(args.plot, where, measured)
    return 0


def _setups(
    args: argparse.Namespace, settings: Settings, device: Device, default: str
) -> list[Setup]:
    formats = args.formats or (list(dict.fromkeys(["bf16", default])) if args.fusion else [default])
    attentions = args.attentions or (
        ["naive", "sdpa", "auto"] if args.memory else [settings.attention]
    )
    for linear in (linears := args.linears or [settings.linear]):
        if linear.lower() != "auto":
            Rule.parse("linear", linear)  # the baselines' names are not backends
    baselines = [
        Setup(eager_format(device), *pair) for pair in (("naive", "unfused"), ("sdpa", "fused"))
    ]
    return (baselines if args.fusion else []) + [
        Setup(*each) for each in product(formats, attentions, linears)
    ]
