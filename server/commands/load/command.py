"""Runs the sweep and delivers the report."""

import argparse
import json
import os

import uvloop

from llamita.kernels.errors import LlamitaError
from llamita.server.commands import plots
from llamita.server.commands.files import failing_as
from llamita.server.commands.load.compare import print_comparison, read_reports
from llamita.server.commands.load.options import add_arguments, runs_of, settle_flags
from llamita.server.commands.load.plot import draw, draw_comparison
from llamita.server.commands.load.prompt_file import Prompt, read_prompts
from llamita.server.commands.load.report import Measurement, report_of
from llamita.server.commands.load.tables import print_tables
from llamita.server.commands.load.target import Target
from llamita.server.commands.load.traffic import measure, progress_of
from llamita.server.commands.output import Json
from llamita.server.commands.urls import key_for

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> int:
    settle_flags(args)
    if args.plot:
        plots.check(args.plot)
    if args.compare:
        reports = read_reports(args.compare)
        print_comparison(reports)
        if args.plot:
            draw_comparison(reports, args.plot)
        return 0
    file = read_prompts(args.prompts) if args.prompts else []
    if args.save and (args.save.is_dir() or not args.save.parent.is_dir()):
        raise LlamitaError(f"cannot write {args.save}: name a file in a folder that exists")
    if args.save and args.prompts and args.save.resolve() == args.prompts.resolve():
        raise LlamitaError(f"--save would overwrite the prompts in {args.prompts}")
    measurements = _vary(args, file) if args.vary else _sweep(args, file)
    return int(any(reply.failure for each in measurements for reply in each.replies))


def _sweep(args: argparse.Namespace, file: list[Prompt]) -> list[Measurement]:
    api_key = (key_for(args.url, args.api_key, os.environ.get("LLAMITA_API_KEY")) or "").strip()
    target = Target(args.url, api_key, args.model, args)
    runs = runs_of(args, len(file), target.embeddings)
    measurements: list[Measurement] = []

    async def sweep() -> None:
        async with target.session:
            await target.identify()
            for each in runs:
                with progress_of(each) as bar:
                    measurements.append(await measure(target, each, file, args, bar))

    try:
        uvloop.run(sweep())
    finally:
        if measurements:  # a sweep that is cut short still reports its finished runs
            _deliver(report_of(target, runs, measurements, args), args)
    return measurements


def _vary(args: argparse.Namespace, file: list[Prompt]) -> list[Measurement]:
    # Not at the top, since they import torch.
    from llamita.server.commands.load.servers import variants_of
    from llamita.server.commands.load.vary import VariantRun, alternate, comparison_of

    variants, runs = variants_of(args), runs_of(args, len(file), args.embeddings)
    sides: list[VariantRun] = []
    try:
        uvloop.run(alternate(variants, runs, file, args, sides))
    finally:
        if sides and sides[0].rounds:
            _deliver(comparison_of(sides, runs, args), args)
    return [each for side in sides for rounds in side.rounds.values() for each in rounds]


def _deliver(report: Json, args: argparse.Namespace) -> None:
    document, variants = json.dumps(report, indent=2), report.get("variants")
    if args.json:
        print(document)
    elif variants:
        print_comparison(variants)
    else:
        print_tables(report)
    if args.save:
        with failing_as(f"cannot write {args.save}"):
            args.save.write_text(f"{document}\n")
    if args.plot and variants:
        draw_comparison(variants, args.plot)
    elif args.plot:
        draw(report, args.plot)
