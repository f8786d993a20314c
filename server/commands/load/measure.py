"""One run against one server."""

import argparse
import gc
import time

from llamita.model.utils.progress import Progress
from llamita.server.commands.load.options import Run
from llamita.server.commands.load.prompt_file import Prompt
from llamita.server.commands.load.stream import TimedReply
from llamita.server.commands.load.summary import Measurement
from llamita.server.commands.load.target import Target
from llamita.server.commands.load.traffic import closed_loop, open_loop, poisson_offsets
from llamita.server.commands.load.workload import make_bodies


def progress_of(run: Run, times: int = 1) -> Progress:
    return Progress(desc=f"{run.load()}, {run.lengths()}", total=times * run.requests, leave=True)


async def measure(
    target: Target, run: Run, file: list[Prompt], args: argparse.Namespace, bar: Progress
) -> Measurement:
    """Its replies are in the order of their requests."""
    bodies = await make_bodies(target, run, run.requests + args.warmup, file, args)
    bodies, warmup = bodies[: run.requests], bodies[run.requests :]
    await closed_loop(target, warmup, run.concurrency or 1, lambda reply: None)

    replies: list[TimedReply] = []

    def on_reply(reply: TimedReply) -> None:
        replies.append(reply)
        bar.update()

    gc.freeze()  # a full collection would pause every stream for 20 ms, or far more beside torch
    start, cpu_start = time.perf_counter(), time.process_time()
    if run.rate:
        offsets = poisson_offsets(len(bodies), run.rate, args.seed)
        await open_loop(target, bodies, offsets, on_reply)
    else:
        await closed_loop(target, bodies, run.concurrency or 1, on_reply)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    gc.unfreeze()
    return Measurement(run, sorted(replies, key=lambda each: each.planned), seconds, cpu_seconds)
