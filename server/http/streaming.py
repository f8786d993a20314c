"""Carries one job over HTTP, from its submission to its last byte, streamed or whole, in whatever protocol."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from llamita.server.engine import RequestError, Sequence
from llamita.server.engine.worker import EngineDown
from llamita.server.http.errors import StepFailed, describe_for, error_response
from llamita.server.http.intake import HEALTH_CHECK_SECONDS, hang_up
from llamita.server.http.protocols.base import Formatter
from llamita.server.http.stats import Stats
from llamita.server.requests.events import Event, Summary
from llamita.server.requests.models import Generator

T = TypeVar("T")

EVENTS_IN_A_WRITE = 64
# Between a stream's writes, and for each running sequence. A GPU makes tokens faster than Python writes them singly.
GPU_WRITE_SECONDS, GPU_WRITE_SECONDS_EACH = 0.002, 0.0002
KEEPALIVE = ": keep-alive\n\n"
STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class JobResponse(Response):
    def __init__(
        self, formatter: Formatter[Any], stream: bool, model: Generator, name: str, stats: Stats
    ) -> None:
        super().__init__()
        self._job = formatter.job
        self._formatter = formatter
        self._streamed = stream
        self._model, self._name = model, name
        self._worker = model.worker
        self._stats = stats
        settings = model.settings
        self._stall_seconds = settings.stall_seconds
        self._keepalive_seconds = (stream and settings.keepalive_seconds) or None
        self._changed = asyncio.Event()
        self._failure: Exception | None = None
        self._recorded = False
        self._wants_tokens = stream  # whether a new token should wake the event loop
        self._writing_since: float | None = None
        self._written = self._job.sequences[0].costs.arrived  # the client has heard nothing since

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, loop = scope, asyncio.get_running_loop()
        seen = dict.fromkeys(self._job.sequences, 0)  # outputs
        gaps = self._stats.metrics.histograms[self._model.name].gaps

        def on_change(sequence: Sequence) -> bool:
            gaps.add(sequence.outputs, seen[sequence])
            seen[sequence] = len(sequence.outputs)
            self._formatter.watch(sequence)
            if sequence.error:
                self._failure = self._failure or self._job.error_of(sequence)
            wanted = sequence.finish_reason or (self._wants_tokens and sequence.outputs)
            if wakes := bool(wanted) and not loop.is_closed():
                self._wants_tokens = False  # it will read all that have come by then
                loop.call_soon_threadsafe(self._changed.set)
            return wakes

        self._worker.submit(self._job.sequences, on_change)
        reply = asyncio.create_task(self._reply(scope, receive, send))
        watch = asyncio.create_task(hang_up(receive))
        try:
            while not (reply.done() or watch.done() or self._reader_stalled()):
                await asyncio.wait(
                    (reply, watch),
                    timeout=HEALTH_CHECK_SECONDS,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                if problem := self._worker.problem():  # an engine that hangs tells nobody
                    self._failure = self._failure or EngineDown(problem)
                    self._changed.set()
            if reply.done():
                reply.result()
        finally:
            reply.cancel()
            watch.cancel()
            self._record("cancelled")  # first, while the sequences still show how far they got
            self._job.cancel()
            self._formatter.close()

    def _reader_stalled(self) -> bool:
        return (
            self._writing_since is not None
            and time.monotonic() - self._writing_since > self._stall_seconds
        )

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._streamed:
                await self._wait()  # so that an early failure gets its own status
                return await self._stream(send)
            while not self._job.finished:
                await self._wait()
            summary = self._job.summary()
            self._record("completed", summary)
            body = await _off_loop_if(self._job.scored, partial(self._formatter.whole, summary))
            response = Response(body, media_type="application/json")
        except (StepFailed, EngineDown, RequestError) as error:
            response = error_response(scope, error)
        response.headers["x-request-id"] = self._formatter.id
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(text: str, end: bool = False) -> None:
            self._writing_since = time.monotonic()
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not end})
            self._writing_since, self._written = None, time.perf_counter()

        def read(limit: int) -> tuple[list[Event], str]:
            events = self._job.events(limit)
            return events, self._formatter.stream(events)

        headers = STREAM_HEADERS | {"x-request-id": self._formatter.id}
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": encoded})
        loop, last_write = asyncio.get_running_loop(), 0.0
        # A write costs both ends CPU time that the engine could use, so fast tokens share one.
        paced = False
        while True:
            self._wants_tokens = not paced
            long = self._job.owes_prompt_scores
            limit = 1 if long else EVENTS_IN_A_WRITE
            events, text = await _off_loop_if(long, partial(read, limit))
            if events and isinstance(events[-1], Summary):
                self._record("completed", events[-1])
                return await write(text, end=True)
            was_paced, interval = paced, self._write_interval()
            paced = bool(text) and loop.time() - last_write < 2 * interval
            try:
                if text:
                    await write(text)
                    last_write = loop.time()
                elif self._until_keepalive() == 0:
                    await write(KEEPALIVE)
                # While it was paced, a token may have come with no wake-up.
                if len(events) >= limit or (was_paced and not paced):
                    await asyncio.sleep(0)
                elif paced:
                    self._wants_tokens = False
                    await self._wait(interval)
                else:
                    await self._wait()
            except (StepFailed, EngineDown, RequestError) as error:
                return await write(
                    self._formatter.fail(describe_for(self._scope, error)[1]), end=True
                )

    def _write_interval(self) -> float:
        if (given := self._model.settings.stream_interval_ms) is not None:
            return given / 1000
        if self._worker.engine.runner.device.kind == "cpu":
            return 0
        return max(GPU_WRITE_SECONDS, GPU_WRITE_SECONDS_EACH * self._worker.running)

    def _until_keepalive(self) -> float | None:
        return self._keepalive_seconds and max(
            self._written + self._keepalive_seconds - time.perf_counter(), 0
        )

    async def _wait(self, seconds: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds or self._until_keepalive()):
                await self._changed.wait()
        self._changed.clear()
        if error := self._failure:
            self._record("error")
            raise (
                error
                if isinstance(error, EngineDown | RequestError)
                else StepFailed(f"the step failed: {error}")
            )

    def _record(self, outcome: str, summary: Summary | None = None) -> None:
        """Only a request's first outcome is filed."""
        if not self._recorded:
            self._recorded = True
            figures = (summary or self._job.summary()).figures
            self._stats.record(
                self._formatter.id, self._model, self._name, outcome, figures, self._scope
            )


async def _off_loop_if(slow: bool, work: Callable[[], T]) -> T:
    """The logprobs of a long text take a while to write out, and other streams should not wait for that."""
    return await asyncio.to_thread(work) if slow else work()
