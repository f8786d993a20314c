"""`llamita backends`: every backend, whether it runs here and why not, and the choice for each length."""

import argparse
import json
import os
from dataclasses import asdict

from rich.console import Console
from rich.table import Table

from llamita.kernels.cpu.backend import Native
from llamita.kernels.device import probe
from llamita.kernels.registry import BACKENDS
from llamita.kernels.selection import Selection
from llamita.server.settings import Settings, add_flags

UNITS = {"attention": "tokens of context", "linear": "rows"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    add_flags(parser, ("model", "device", "weights", "attention", "linear", "isa", "threads"))


def run(args: argparse.Namespace) -> int:
    settings = Settings.read(os.environ, args)
    device = probe(settings.device, settings.threads, settings.isa)
    selection = Selection(device, settings.weights, settings.attention, settings.linear)
    reasons = {
        kind: {name: selection.registry.unavailable(kind, name, settings.weights) for name in names}
        for kind, names in BACKENDS.items()
    }
    isa = Native(device).isa
    if args.json:
        backends = {
            kind: [{"name": name, "available": reason is None, "reason": reason} for name, reason in each.items()]
            for kind, each in reasons.items()
        }
        described = {"device": asdict(device) | {"isa": isa}, "weights": settings.weights}
        print(json.dumps(described | {"backends": backends, "selection": selection.describe()}, indent=2))
        return 0

    table = Table("op", "backend", "runs here", "chosen for")
    for kind, each in reasons.items():
        rule = selection.rules[kind]
        for name, reason in each.items():
            spans = zip(rule.names, (0, *rule.limits), (*rule.limits, None), strict=True)
            chosen = [
                f"{low + 1} to {high}" if high else f"{low + 1} or more" for own, low, high in spans if own == name
            ]
            lengths = f"{', '.join(chosen)} {UNITS[kind]}" if chosen else ""
            table.add_row(kind, name, f"no: {reason}" if reason else "yes", lengths)
    console = Console(markup=False, highlight=False)
    console.print(f"{device.name}, {device.threads} threads, {device.arch or isa}, {settings.weights} weights")
    console.print(table)
    for key, choice in selection.tuned.items():
        console.print(f"tuned: {key}: {choice.backend} {choice.config or ''}")
    return 0
