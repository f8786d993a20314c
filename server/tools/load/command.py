"""Runs the sweep and delivers the report."""

import argparse
import json
import os
import time
from dataclasses import asdict
from pathlib import Path

import uvloop

from llamita.kernels.errors import LlamitaError
from llamita.model.progress import Progress
from llamita.server.tools import plots
from llamita.server.tools.load.compare import print_comparison
from llamita.server.tools.load.options import Run, runs_of
from llamita.server.tools.load.plot import draw
from llamita.server.tools.load.prompt_file import Prompt, read_prompts
from llamita.server.tools.load.stream import TimedReply
from llamita.server.tools.load.summary import Measurement, caveats, summarize
from llamita.server.tools.load.tables import print_tables
from llamita.server.tools.load.target import Json, Target
from llamita.server.tools.load.traffic import closed_loop, open_loop, poisson_offsets
from llamita.server.tools.load.workload import make_bodies
from llamita.server.tools.output import FORMAT_VERSION
from llamita.server.tools.urls import key_for


def run(args: argparse.Namespace) -> int:
    if args.compare:
        print_comparison(args.compare)
        return 0
    file = read_prompts(args.prompts) if args.prompts else []
    if args.plot:
        plots.check(args.plot)
    if args.save and (args.save.is_dir() or not args.save.parent.is_dir()):
        raise LlamitaError(f"cannot write {args.save}: name a file in a folder that exists")
    if args.save and args.prompts and args.save.resolve() == args.prompts.resolve():
        raise LlamitaError(f"--save would overwrite the prompts in {args.prompts}")
    api_key = (key_for(args.url, args.api_key, os.environ.get("LLAMITA_API_KEY")) or "").strip()
    target = Target(args.url, api_key, args.model, args.chat, args.timeout, args.embeddings)
    runs = runs_of(args, len(file), target.embeddings)

    measurements: list[Measurement] = []
    try:
        uvloop.run(_sweep(target, runs, file, args, measurements))
    finally:
        if measurements:  # a sweep that is cut short still reports its finished runs
            _deliver(_report(target, runs, measurements, args), args)
    return int(any(reply.failure for each in measurements for reply in each.replies))


async def _sweep(
    target: Target,
    runs: list[Run],
    file: list[Prompt],
    args: argparse.Namespace,
    measurements: list[Measurement],
) -> None:
    async with target.session:
        await target.identify()
        for each in runs:
            bodies = await make_bodies(target, each, each.requests + args.warmup, file, args)
            await closed_loop(
                target, bodies[each.requests :], each.concurrency or 1, lambda reply: None
            )
            measurements.append(await _measure(target, each, bodies[: each.requests], args.seed))


async def _measure(target: Target, run: Run, bodies: list[Json], seed: int) -> Measurement:
    replies: list[TimedReply] = []
    with Progress(desc=f"{run.load()}, {run.lengths()}", total=len(bodies), leave=True) as bar:

        def on_reply(reply: TimedReply) -> None:
            replies.append(reply)
            bar.update()

        start, cpu_start = time.perf_counter(), time.process_time()
        if run.rate:
            await open_loop(target, bodies, poisson_offsets(len(bodies), run.rate, seed), on_reply)
        else:
            await closed_loop(target, bodies, run.concurrency or 1, on_reply)
        return Measurement(
            run, replies, time.perf_counter() - start, time.process_time() - cpu_start
        )


def _report(
    target: Target, runs: list[Run], measurements: list[Measurement], args: argparse.Namespace
) -> Json:
    lengths_vary = len({each.lengths() for each in runs}) > 1
    return {
        "format_version": FORMAT_VERSION,
        "url": target.url,
        "model": target.model,
        "llamita": target.setup,
        "options": {
            name: getattr(args, name)
            for name in ("seed", "temperature", "allow_eos", "warmup", "extra_body")
        }
        | {"chat": target.chat, "embeddings": target.embeddings}
        | {"prompts": args.prompts and args.prompts.name},
        "runs_planned": len(runs),
        **summarize(measurements),
        "runs": [
            {
                "name": f"{each.run.load()}, {each.run.lengths()}"
                if lengths_vary
                else each.run.load(),
                "asked": asdict(each.run),
                **summarize([each]),
                "notes": caveats(each, ignore_eos=not args.allow_eos),
            }
            for each in measurements
        ],
    }


def _deliver(report: Json, args: argparse.Namespace) -> None:
    document = json.dumps(report, indent=2)
    if args.json:
        print(document)
    else:
        print_tables(report)
    if args.save:
        _save(args.save, document)
    if args.plot:
        draw(report, args.plot)


def _save(path: Path, document: str) -> None:
    try:
        path.write_text(f"{document}\n")
    except OSError as error:
        raise LlamitaError(f"cannot write {path}: {error.strerror}") from error
