"""The options of `llamita tune`, its run and its report."""

import argparse
from collections.abc import Mapping
from dataclasses import replace

from llamita.kernels.dispatch.rules import UNITS
from llamita.kernels.dispatch.selection import Selection
from llamita.model.runner import Runner
from llamita.model.utils.progress import Progress
from llamita.server.commands import output
from llamita.server.commands.models import (
    add_source_arguments,
    capacity_for,
    default_format,
    open_model,
    read_settings,
)
from llamita.server.commands.options import count
from llamita.server.commands.output import Json
from llamita.server.commands.tune.cases import cases, fill_kv
from llamita.server.commands.tune.rules import Ratios, backend_ratios, faster_rule
from llamita.server.commands.tune.trial import Finding, Trial, name_of
from llamita.server.loading.engines import device_for, serving_capacity
from llamita.server.loading.tuning import TuningTable
from llamita.server.settings import add_flags

LONGEST_CONTEXT = 8192  # unless --max-context asks for more


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--rounds", **count("timings of each (default: 7)"), default=7)
    parser.add_argument(
        "--json", action="store_true", help="print one JSON document, with every measurement"
    )
    limits = ("max_context", "max_batch")
    add_flags(
        parser, ("model", "adapter", "device", "weights", "isa", "threads", *limits, "cache_dir")
    )


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    loader = open_model(args, settings)
    device = device_for(settings, loader.config)
    selection = Selection(device, default_format(loader, settings, device))
    table = TuningTable(settings.cache_dir, selection, loader.config)
    table.check_writable()
    context = settings.max_context or min(loader.config.max_context, LONGEST_CONTEXT)
    served = serving_capacity(settings, device)
    sizes = context, served.rows, served.logit_rows, served.sequences
    capacity = capacity_for(loader.config, *sizes, selection.kv_format)
    capacity = replace(capacity, kv_megabytes=min(capacity.kv_megabytes, served.kv_megabytes))
    runner = Runner(loader.load(selection, settings.share_weights), selection, capacity)
    fill_kv(runner)

    findings: dict[str, Finding] = {}
    for case in Progress(cases(runner), "Tuning", leave=True):
        findings |= Trial(runner, case, args.rounds, findings).run()
    choices = {key: finding.chosen for key, finding in findings.items() if finding.chosen}
    table.save(choices)

    ratios = {kind: backend_ratios(findings.values(), kind) for kind in ("linear", "attention")}
    rules = {
        kind: found
        for kind in ratios
        if (found := faster_rule(ratios[kind], selection.rules[kind]))
    }
    if args.json:
        output.print_json(
            {
                "model": loader.name,
                "device": output.describe_device(device),
                "weights": selection.format,
                "table": str(table.path),
                "choices": {key: choice._asdict() for key, choice in choices.items()},
                "time_over_auto": ratios,
                "faster_rules": rules,
                "measurements": {key: _describe(finding) for key, finding in findings.items()},
            }
        )
        return 0
    print(f"{loader.name} on {output.name_device(device)}, {selection.format} weights")
    for kind, each in ratios.items():
        print(f"\nTime of each {kind} backend, as a multiple of auto's")
        print(_ratio_table(kind, each), end="")
    if choices:
        print("\nChoices, and their speed as a multiple of the default's")
        print(_choice_table(findings), end="")
    checks = [check for finding in findings.values() for check in finding.checks.values()]
    print(
        f"\n{len(checks)} candidates checked; the largest error against the reference is {max(checks).error:.2%}."
    )
    print(
        f"{len(choices)} of {len(findings)} op shapes have a choice that beats the default. Saved as {table.path}"
    )
    reason = (
        "it gives other bits"
        if device.kind == "cpu"
        else "it is less exact, or did not win in whole steps"
    )
    for kind, found in rules.items():
        rule, speedups = found["rule"], found["speedups"]
        gains = ", ".join(f"{speedup:.2f}x at {length:,}" for length, speedup in speedups.items())
        print(
            f"Passed over, because {reason}: LLAMITA_{kind.upper()}={rule} ({gains} {UNITS[kind]})"
        )
    if not rules:
        print("No length rule is faster than auto.")
    return 0


def _describe(finding: Finding) -> Json:
    candidates = [
        {**choice._asdict(), **check._asdict(), "seconds": finding.seconds.get(choice)}
        for choice, check in finding.checks.items()
    ]
    return {"candidates": candidates, "step_time_over_default": finding.step_ratio}


def _ratio_table(kind: str, ratios: Ratios) -> str:
    names = next(iter(ratios.values()))
    rows = [(name, *(f"{each[name]:.2f}" for each in ratios.values())) for name in names]
    return output.markdown((UNITS[kind], *(f"{length:,}" for length in ratios)), rows)


def _choice_table(findings: Mapping[str, Finding]) -> str:
    rows = [
        {
            "op shape": key,
            "choice": name_of(finding.chosen),
            "the op": f"{1 / finding.ratio(finding.chosen):.2f}",
            "the whole step": f"{1 / finding.step_ratio:.3f}",
        }
        for key, finding in findings.items()
        if finding.chosen and finding.step_ratio
    ]
    return output.markdown_of(rows, 2)
