"""Sends each run's requests: a fixed number at a time, or at Poisson arrival times."""

import argparse
import asyncio
import gc
import os
import random
import time
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import accumulate

from llamita.model.utils.progress import Progress
from llamita.server.commands.load.prompt_file import Prompt
from llamita.server.commands.load.report import Measurement, report_of
from llamita.server.commands.load.stream import TimedReply, send
from llamita.server.commands.load.target import Target
from llamita.server.commands.load.workload import Run, make_bodies, runs_of
from llamita.server.commands.output import Json
from llamita.server.commands.urls import key_for

# It takes a body, and perhaps the time at which that was due.
Send = Callable[..., Coroutine[None, None, object]]


async def sweep(args: argparse.Namespace, prompts: list[Prompt], report: Json) -> None:
    """Fills `report`, even if it is cut short."""
    api_key = key_for(args.url, args.api_key, os.environ.get("LLAMITA_API_KEY")) or ""
    target = Target(args.url, api_key.strip(), args, prompts)
    runs, done = runs_of(args, len(prompts), target.embeddings), []
    try:
        async with target.session:
            await target.identify()
            for each in runs:
                with progress_of(each) as bar:
                    done.append(await measure(target, each, bar))
    finally:
        if done:
            report |= report_of(target, runs, done)


def progress_of(run: Run, times: int = 1) -> Progress:
    return Progress(desc=str(run), total=times * run.requests, leave=True)


async def measure(target: Target, run: Run, bar: Progress) -> Measurement:
    """Its replies are in the order of their requests."""
    bodies, streams = await make_bodies(target, run), run.concurrency or 1
    bodies, warmup = bodies[: run.requests], bodies[run.requests :]
    await closed_loop(partial(send, target), warmup, streams)

    replies: list[TimedReply] = []

    async def record(body: Json, planned: float | None = None) -> None:
        replies.append(await send(target, body, planned))
        bar.update()

    gc.freeze()  # a full collection would pause every stream for 20 ms, or far more beside torch
    start, cpu_start = time.perf_counter(), time.process_time()
    if run.rate:
        await open_loop(record, bodies, poisson_offsets(len(bodies), run.rate, target.args.seed))
    else:
        await closed_loop(record, bodies, streams)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    gc.unfreeze()
    return Measurement(run, sorted(replies, key=lambda each: each.planned), seconds, cpu_seconds)


async def closed_loop(send: Send, bodies: list[Json], concurrency: int) -> None:
    unsent = iter(bodies)

    async def worker() -> None:
        for body in unsent:
            await send(body)

    async with asyncio.TaskGroup() as group:
        for _ in range(min(concurrency, len(bodies))):
            group.create_task(worker())


async def open_loop(send: Send, bodies: list[Json], offsets: list[float]) -> None:
    """Waits for no reply, and times each request from its planned send: a delay on either side shows as latency."""
    start = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for body, offset in zip(bodies, offsets, strict=True):
            while (wait := start + offset - time.perf_counter()) > 0:
                await asyncio.sleep(max(wait, 0.001))  # the loop's timers count whole milliseconds
            group.create_task(send(body, start + offset))


def poisson_offsets(count: int, rate: float, seed: int) -> list[float]:
    """Seconds after the first arrival."""
    rng = random.Random(f"arrivals {seed}")
    return list(accumulate((rng.expovariate(rate) for _ in range(count - 1)), initial=0.0))
