"""`llamita backends`: every backend, whether it runs here and why not, and the choice for each length."""

import argparse

from rich.console import Console
from rich.table import Table

from llamita.kernels.device import probe
from llamita.kernels.dispatch.rules import UNITS
from llamita.kernels.registry import BACKENDS
from llamita.model.sources.model_files import is_downloaded
from llamita.server.commands import output
from llamita.server.commands.models import default_format, read_settings
from llamita.server.commands.options import JSON_FLAG
from llamita.server.commands.outline import left_to_triton
from llamita.server.loading.engines import loader_for, select
from llamita.server.loading.tuning import TuningTable
from llamita.server.settings import add_flags, name_variables


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", **JSON_FLAG)
    kernels = ("weights", "kv_format", "attention", "linear", "isa", "threads")
    add_flags(parser, ("model", "adapter", "device", *kernels, "cache_dir"))


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    loader = loader_for(settings) if is_downloaded(settings.model, settings.adapter) else None
    format = default_format(loader, settings, probe(settings.device))
    selection = select(settings, format, loader.config if loader else None)
    device = selection.device
    tuned_by, left = None, {}
    if loader:
        selection.fit_width(loader.config.hidden)
        tuning = TuningTable(settings.cache_dir, selection, loader.config)
        tuned_by = str(tuning.path) if tuning.apply() else None
        left = left_to_triton(selection, loader.config)
    backends: dict[str, list[output.Json]] = {kind: [] for kind in BACKENDS}
    table = Table("op", "backend", "runs here", "chosen for")
    for kind, rule in selection.rules.items():
        spans = list(zip(rule.names, (0, *rule.limits), (*rule.limits, None), strict=True))
        for name in BACKENDS[kind]:
            reason = name_variables(selection.unavailable(kind, name) or "") or None
            backends[kind].append({"name": name, "available": not reason, "reason": reason})
            chosen = [
                f"{low + 1} to {high}" if high else f"{low + 1} or more"
                for own, low, high in spans
                if own == name
            ]
            lengths = f"{', '.join(chosen)} {UNITS[kind]}" if chosen else ""
            table.add_row(kind, name, f"no: {reason}" if reason else "yes", lengths)
    if args.json:
        where = {"device": output.describe_device(device), "weights": selection.format}
        choices = {"selection": selection.describe(), "left_to_triton": left}
        output.print_json({**where, "backends": backends, **choices, "tuning_table": tuned_by})
        return 0

    print(f"{output.name_device(device)}, {selection.format} weights")
    Console(markup=False, highlight=False).print(table)
    model = loader.name if loader else settings.model or settings.adapter
    for kind, rule in selection.rules.items():
        print(f"LLAMITA_{kind.upper()}={rule}")
    for name, causes in left.items():
        print(f"For {model}, {name} leaves to triton: {', '.join(causes)}.")
    if not tuned_by:
        print(f"No tuning table is in use for {model}; `llamita tune` makes one.")
        return 0
    print(f"{len(selection.tuned)} tuned choices for {model}, from {tuned_by}")
    if rows := [
        (key, choice.backend, choice.config or "default") for key, choice in selection.tuned.items()
    ]:
        print(output.markdown(("op shape", "backend", "config"), rows, 3), end="")
    return 0
