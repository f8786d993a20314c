"""When requests are sent: by a fixed number of streams, or at Poisson arrival times."""

import asyncio
import random
import time
from collections.abc import Callable
from itertools import accumulate

from llamita.server.commands.load.stream import TimedReply, send
from llamita.server.commands.load.target import Json, Target

OnReply = Callable[[TimedReply], None]


async def closed_loop(target: Target, bodies: list[Json], streams: int, on_reply: OnReply) -> None:
    unsent = iter(bodies)

    async def stream() -> None:
        for body in unsent:
            on_reply(await send(target, body))

    async with asyncio.TaskGroup() as group:
        for _ in range(min(streams, len(bodies))):
            group.create_task(stream())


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
    draw = random.Random(f"arrivals {seed}")
    return list(accumulate((draw.expovariate(rate) for _ in range(count - 1)), initial=0.0))
