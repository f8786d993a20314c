"""Carries one job over HTTP, from its submission to its last byte, streamed or whole, in whatever protocol."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from llamita.server.core.engine_thread import EngineDown
from llamita.server.core.params import RequestError
from llamita.server.core.sequence import Sequence
from llamita.server.http.errors import StepFailed, describe_for, error_response
from llamita.server.http.intake import HEALTH_CHECK_SECONDS, hang_up
from llamita.server.http.protocols.base import Formatter
from llamita.server.http.stats import Stats
from llamita.server.http.wakeups import Wakeups
from llamita.server.requests.events import Event, Summary
from llamita.server.requests.models import GenerativeModel

T = TypeVar("T")

EVENTS_IN_A_WRITE = 64
# A write costs both ends CPU time that the engine could use. So tokens share one if they come faster than this, by
# device, or than this for each running sequence.
WRITE_SECONDS, WRITE_SECONDS_EACH = {"cpu": 0.001, "cuda": 0.002}, 0.0002
KEEPALIVE = ": keep-alive\n\n"
STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class JobResponse(Response):
    def __init__(self, formatter: Formatter[Any], model: GenerativeModel, stats: Stats) -> None:
        super().__init__()
        self._job = formatter.job
        self._formatter = formatter
        self._streamed = formatter.body.stream
        self._model = model
        self._worker = model.worker
        self._marks = {
            "x-request-id": formatter.id,
            "x-system-fingerprint": model.fingerprints[formatter.model],
        }
        self._stats = stats
        settings = model.settings
        self._stall_seconds = settings.stall_seconds
        self._keepalive_seconds = (self._streamed and settings.keepalive_seconds) or math.inf
        self._changed = asyncio.Event()
        self._failure: Exception | None = None
        self._recorded = False
        self._write_seconds = 0.0  # the first token does not wait
        self._writing_since: float | None = None
        self._written = self._job.sequences[0].costs.arrived  # the client has heard nothing since

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, wakeups = scope, scope["app"].state.wakeups
        if self._worker not in wakeups:
            wakeups[self._worker] = Wakeups(), Wakeups()
        self._at_once: Wakeups = wakeups[self._worker][0]
        self._paced: Wakeups = wakeups[self._worker][1]
        self._watch()
        self._worker.submit(self._job.sequences, self._on_change)
        hung_up = asyncio.create_task(hang_up(receive))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as self._end:
                    hung_up.add_done_callback(self._give_up)
                    self._check()
                    await self._reply(scope, receive, send)
        finally:
            self._timer.cancel()
            hung_up.remove_done_callback(self._give_up)
            hung_up.cancel()
            self._record("cancelled")  # first, while the sequences still show how far they got
            self._job.cancel()
            self._formatter.close()

    def _watch(self) -> None:
        for sequence in self._job.sequences if self._streamed else ():
            sequence.watched = True

    def _on_change(self, sequence: Sequence) -> bool:
        """On the engine's thread."""
        if sequence.error:
            self._failure = self._failure or self._job.error_of(sequence)
        if not (sequence.times or sequence.finish_reason):
            return False
        sequence.watched = False  # it will read all that have come by then
        if sequence.finish_reason or not self._write_seconds:
            return self._at_once.wake(self._changed)
        return self._paced.wake(self._changed, self._write_seconds)

    def _give_up(self, _: object = None) -> None:
        with suppress(RuntimeError):  # it has already ended
            self._end.reschedule(0)

    def _check(self) -> None:
        if self._writing_since and time.monotonic() - self._writing_since > self._stall_seconds:
            self._give_up()
        if problem := self._worker.problem():  # an engine that hangs tells nobody
            self._failure = self._failure or EngineDown(problem)
        if problem or not self._until_keepalive():
            self._changed.set()
        seconds = min(HEALTH_CHECK_SECONDS, self._until_keepalive() or self._keepalive_seconds)
        self._timer = asyncio.get_running_loop().call_later(seconds, self._check)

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
        response.headers.update(self._marks)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(text: str, end: bool = False) -> None:
            self._writing_since = time.monotonic()
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not end})
            self._writing_since, self._written = None, time.perf_counter()

        def read(limit: int) -> tuple[list[Event], str]:
            events = self._job.events(limit, runs=True)
            return events, self._formatter.stream(events)

        headers = STREAM_HEADERS | self._marks
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": encoded})
        while True:
            self._watch()
            long = self._job.owes_prompt_scores
            limit = 1 if long else EVENTS_IN_A_WRITE
            events, text = await _off_loop_if(long, partial(read, limit))
            if events and isinstance(events[-1], Summary):
                self._record("completed", events[-1])
                return await write(text, end=True)
            try:
                if text:
                    self._write_seconds = self._write_interval()
                    await write(text)
                elif not self._until_keepalive():
                    await write(KEEPALIVE)
                await (asyncio.sleep(0) if self._job.has_more else self._wait())
            except (StepFailed, EngineDown, RequestError) as error:
                return await write(
                    self._formatter.fail(describe_for(self._scope, error)[1]), end=True
                )

    def _write_interval(self) -> float:
        if (given := self._model.settings.stream_interval_ms) is not None:
            return given / 1000
        least = WRITE_SECONDS[self._worker.engine.runner.device.kind]
        return max(least, WRITE_SECONDS_EACH * self._worker.running)

    def _until_keepalive(self) -> float:
        return max(self._written + self._keepalive_seconds - time.perf_counter(), 0)

    async def _wait(self) -> None:
        await self._changed.wait()
        self._changed.clear()
        if error := self._failure:
            self._record("error")
            if isinstance(error, EngineDown | RequestError):
                raise error
            raise StepFailed(f"the step failed: {error}")

    def _record(self, outcome: str, summary: Summary | None = None) -> None:
        """Only a request's first outcome is filed."""
        if not self._recorded:
            self._recorded = True
            gaps = self._stats.totals[self._model.name].histograms["inter_token"]
            for sequence in self._job.sequences:
                gaps.observe_gaps(sequence.times[:])
            metrics = (summary or self._job.summary()).metrics
            self._stats.record(
                self._formatter.id,
                self._model,
                self._formatter.model,
                outcome,
                metrics,
                self._scope,
            )


async def _off_loop_if(slow: bool, work: Callable[[], T]) -> T:
    """The logprobs of a long text take a while to write out, and other streams should not wait for that."""
    return await asyncio.to_thread(work) if slow else work()
