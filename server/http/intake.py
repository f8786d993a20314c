"""Reads a request's body, within bounds, and keeps the work on it off the event loop."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from llamita.model.utils.threads import lower_priority
from llamita.server.core.engine_thread import EngineDown, QueueFull
from llamita.server.http.body import Body
from llamita.server.http.heap import return_memory
from llamita.server.requests.caller import Caller, TooLarge, WouldWait

MAX_BODY_BYTES = 4 << 20
MAX_UPLOADING_BYTES = 256 << 20  # of all bodies together; past it, only small ones are read
TINY_BYTES = 2 << 10  # such a request is read sooner than another thread could be asked to
SMALL_BYTES, MEDIUM_BYTES = 64 << 10, 512 << 10
HEALTH_CHECK_SECONDS = 0.5
# After heavy work, by when its body, and work that was dropped, have been freed too.
RETURN_MEMORY_SECONDS = 1
NICENESS = 5  # of the threads that do heavy work, and of their trials, so that steps go first

Parsed = TypeVar("Parsed", bound=Body)
T = TypeVar("T")


async def hang_up(receive: Receive) -> None:
    """Ends when the client has gone."""
    while (await receive())["type"] != "http.disconnect":
        pass


class Lane:
    """Threads for one kind of work, so that no other kind waits behind it."""

    def __init__(self, kind: str, threads: int, places: int, heavy: bool = True) -> None:
        self._kind = kind
        self._heavy = heavy
        self._threads = ThreadPoolExecutor(
            threads, "llamita-intake", lower_priority, (NICENESS * heavy,)
        )
        self._places = places
        self.taken = 0

    async def run(self, work: Callable[[], T]) -> T:
        """If this is cancelled before the work starts, it never does."""
        if self.taken >= self._places:
            raise QueueFull(
                f"{self._places} {self._kind} are already waiting to be read; try again shortly"
            )
        self.taken += 1
        # A cancelled item stays in the executor's queue, and must not keep a body alive there.
        held = [work]
        try:
            return await asyncio.wrap_future(self._threads.submit(lambda: held[0]()))
        finally:
            held.clear()
            if self._heavy and self.taken == 1:
                asyncio.get_running_loop().call_later(
                    RETURN_MEMORY_SECONDS, self._threads.submit, return_memory
                )
            self.taken -= 1


class Intake:
    def __init__(self, engine_problem: Callable[[], str | None], stall_seconds: float) -> None:
        self._engine_problem = engine_problem
        self._stall_seconds = stall_seconds
        self._uploading = 0  # bytes
        self._plain = Lane("requests", 4, 2048, heavy=False)
        self._grammars = Lane("requests with grammars", 2, 2048, heavy=False)
        self._new_grammars = Lane("requests with new grammars", 4, 256)
        self._medium = Lane(f"bodies over {SMALL_BYTES} bytes", 1, 256)
        # One thread, since parsing takes much memory.
        self._large = Lane(f"bodies over {MEDIUM_BYTES} bytes", 1, 16)
        self._large_new_grammars = Lane(
            f"bodies over {MEDIUM_BYTES} bytes with new grammars", 1, 16
        )

    @property
    def preparing(self) -> int:
        return sum(lane.taken for lane in vars(self).values() if isinstance(lane, Lane))

    async def handle(
        self, http: Request, kind: type[Parsed], work: Callable[[Parsed, Caller], T]
    ) -> T:
        """The work is dropped if the client hangs up or the server stops."""
        caller = Caller(may_wait=False)
        body = await self._read(http)
        if len(body) <= TINY_BYTES and (request := kind.parse(body)).is_light:
            caller.size, caller.max_size = len(body), TINY_BYTES
            with suppress(TooLarge, WouldWait):
                return work(request, caller)
        try:
            return await self.while_wanted(http, self._prepare(body, kind, work, caller))
        finally:
            caller.gone = True

    async def while_wanted(self, http: Request, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.create_task(work)
        tasks = task, asyncio.create_task(hang_up(http.receive))
        wait = partial(
            asyncio.wait, timeout=HEALTH_CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED
        )
        try:
            while not (await wait(tasks))[0]:
                self._check_serving()
            if not task.done():
                raise ClientDisconnect
            return task.result()
        finally:
            for each in tasks:
                each.cancel()

    async def _prepare(
        self,
        body: bytearray,
        kind: type[Parsed],
        work: Callable[[Parsed, Caller], T],
        caller: Caller,
    ) -> T:
        """Work that turns out to be heavier than its lane is for starts again in another."""
        size = len(body)
        while True:
            caller.size = len(body)
            try:
                if size <= SMALL_BYTES and not caller.may_wait:
                    request, caller.max_size = kind.parse(body), SMALL_BYTES
                    lane = self._grammars if request.constrained else self._plain
                    return await lane.run(partial(work, request, caller))
                if size <= MEDIUM_BYTES:
                    caller.max_size = MEDIUM_BYTES
                    lane = self._new_grammars if caller.may_wait else self._medium
                else:
                    caller.max_size = math.inf
                    lane = self._large_new_grammars if caller.may_wait else self._large
                return await lane.run(lambda: work(kind.parse(body), caller))
            except TooLarge:
                size = caller.size
            except WouldWait:
                size, caller.may_wait = caller.size, True

    def _check_serving(self) -> None:
        if problem := self._engine_problem():
            raise EngineDown(problem)

    async def _read(self, http: Request) -> bytearray:
        if (encoding := http.headers.get("content-encoding", "")).lower() not in ("", "identity"):
            advice = f"the body has the Content-Encoding {encoding!r:.64}; send it uncompressed"
            raise HTTPException(415, advice, {"accept-encoding": "identity"})
        _check_size(int(http.headers.get("content-length", 0)))
        body, deadline = bytearray(), time.monotonic() + self._stall_seconds
        try:
            while True:
                message = await _next_part(http.receive)
                body += (part := message.get("body", b""))
                self._uploading += len(part)
                _check_size(len(body))
                if len(body) > SMALL_BYTES and self._uploading > MAX_UPLOADING_BYTES:
                    raise QueueFull(
                        "too many large bodies are being sent at once; try again shortly"
                    )
                if not message.get("more_body"):
                    return body
                self._check_serving()
                if time.monotonic() > deadline:
                    late = f"the request body did not arrive within {self._stall_seconds:g} s"
                    raise HTTPException(408, late)
        finally:
            self._uploading -= len(body)


async def _next_part(receive: Receive) -> Message:
    """It is empty if none has come in time for a health check."""
    try:
        async with asyncio.timeout(HEALTH_CHECK_SECONDS):
            message = await receive()
    except TimeoutError:
        return {"more_body": True}
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    return message


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"the request body is over the limit of {MAX_BODY_BYTES} bytes")
