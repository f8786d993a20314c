"""Sends one run's requests: a fixed number at a time, or at Poisson arrival times."""

import argparse
import asyncio
import gc
import random
import time
from collections.abc import Callable
from itertools import accumulate

from llamita.model.utils.progress import Progress
from llamita.server.commands.load.options import Run
from llamita.server.commands.load.prompt_file import Prompt
from llamita.server.commands.load.report import Measurement
from llamita.server.commands.load.stream import TimedReply, send
from llamita.server.commands.load.target import Target
from llamita.server.commands.load.workload import make_bodies
from llamita.server.commands.output import Json

OnReply = Callable[[TimedReply], None]


def progress_of(run: Run, times: int = 1) -> Progress:
    return Progress(desc=str(run), total=times * run.requests, leave=True)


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


async def closed_loop(
    target: Target, bodies: list[Json], concurrency: int, on_reply: OnReply
) -> None:
    unsent = iter(bodies)

    async def worker() -> None:
        for body in unsent:
            on_reply(await send(target, body))

    async with asyncio.TaskGroup() as group:
        for _ in range(min(concurrency, len(bodies))):
            group.create_task(worker())


async def open_loop(
    target: Target, bodies: list[Json], offsets: list[float], on_reply: OnReply
) -> None:
    """Waits for no reply, and times each request from its planned send: a delay on either side shows as latency."""

    async def arrival(body: Json, planned: float) -> None:
        on_reply(await send(target, body, planned))

    start = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for body, offset in zip(bodies, offsets, strict=True):
            while (wait := start + offset - time.perf_counter()) > 0:
                await asyncio.sleep(max(wait, 0.001))  # the loop's timers count whole milliseconds
            group.create_task(arrival(body, start + offset))


def poisson_offsets(count: int, rate: float, seed: int) -> list[float]:
    """Seconds after the first arrival."""
    rng = random.Random(f"arrivals {seed}")
    return list(accumulate((rng.expovariate(rate) for _ in range(count - 1)), initial=0.0))
