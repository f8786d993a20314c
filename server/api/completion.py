"""One completion request, from its submission to its last byte, streamed or whole."""

import asyncio
import json
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from llamita.model.text.tokenizer import Tokenizer
from llamita.server.api.choices import ChatChoice, Choice, Json, TextChoice
from llamita.server.api.errors import StepFailed, describe, error_response
from llamita.server.api.prompts import Request, prompts_of
from llamita.server.api.schemas import ChatRequest
from llamita.server.engine import RequestError, Sequence
from llamita.server.engine.report import report
from llamita.server.engine.worker import EngineDown, Worker
from llamita.server.settings import Settings
from llamita.server.stats import Stats

T = TypeVar("T")

EVENTS_IN_A_WRITE = 64
HEALTH_CHECK_SECONDS = 0.5
FINISHED = ("stop", "length")
STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}

_dump = json.JSONEncoder(separators=(",", ":")).encode  # ASCII, since some clients split lines at U+2028


class Completion(Response):
    """Nothing is queued for a reader: it takes outputs from the sequences at its own pace. The engine never waits."""

    def __init__(
        self,
        request: Request,
        sequences: list[Sequence],
        tokenizer: Tokenizer,
        worker: Worker,
        stats: Stats,
        settings: Settings,
    ) -> None:
        super().__init__()
        self._request = request
        self._sequences = sequences
        self._worker = worker
        self._stats = stats
        self._stall_seconds = settings.stall_seconds
        self._write_interval = settings.stream_interval_ms / 1000
        self._choices: list[Choice] = []
        if isinstance(request, ChatRequest):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion"
            self._choices += [ChatChoice(index, sequence, tokenizer) for index, sequence in enumerate(sequences)]
        else:
            prefix, kind = "cmpl", "text_completion"
            prompts = [prompt if request.echo else "" for prompt in prompts_of(request)]
            echoes = [prompt if isinstance(prompt, str) else tokenizer.decode(prompt) for prompt in prompts]
            for index, sequence in enumerate(sequences):
                self._choices.append(TextChoice(index, sequence, tokenizer, echoes[index // request.n]))
        self._id = f"{prefix}-{uuid.uuid4().hex}"
        self._head = {"id": self._id, "object": kind, "created": int(time.time()), "model": settings.model}
        self._changed = asyncio.Event()
        self._scored = sequences[0].params.logprobs is not None
        self._failure: Exception | None = None
        self._recorded = False
        self._wants_tokens = request.stream  # whether a new token should wake the event loop
        self._writing_since: float | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()
        seen = dict.fromkeys(self._sequences, 0)  # outputs

        def on_change(sequence: Sequence) -> None:
            self._stats.record_gaps(sequence.outputs, seen[sequence])
            seen[sequence] = len(sequence.outputs)
            self._failure = self._failure or sequence.error
            if (sequence.finish_reason or (self._wants_tokens and sequence.outputs)) and not loop.is_closed():
                loop.call_soon_threadsafe(self._changed.set)

        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        self._worker.submit(self._sequences, on_change)
        reply = asyncio.create_task(self._reply(scope, receive, send))
        watch = asyncio.create_task(hang_up())
        try:
            while not (reply.done() or watch.done() or self._reader_stalled()):
                await asyncio.wait((reply, watch), timeout=HEALTH_CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                if problem := self._worker.problem():  # an engine that hangs tells nobody
                    self._failure = self._failure or EngineDown(problem)
                    self._changed.set()
            if reply.done():
                reply.result()
        finally:
            reply.cancel()
            watch.cancel()
            self._record("cancelled")  # first, while the sequences still show how far they got
            for sequence in self._sequences:
                sequence.cancelled = True

    def _reader_stalled(self) -> bool:
        return self._writing_since is not None and time.monotonic() - self._writing_since > self._stall_seconds

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._request.stream:
                await self._wait()  # so that a failure before the first token still gets its own status
                return await self._stream(send)
            while not all(sequence.finish_reason in FINISHED for sequence in self._sequences):
                await self._wait()
            body = await self._spell(partial(self._whole, self._record("completed")), self._scored)
            response = Response(body, media_type="application/json")
        except (StepFailed, EngineDown, RequestError) as error:
            response = error_response(error)
        response.headers["x-request-id"] = self._id
        await response(scope, receive, send)

    @staticmethod
    async def _spell(make: Callable[[], T], slow: bool) -> T:
        """The logprobs of a long text take a while to write out, and other streams should not wait for that."""
        return await asyncio.to_thread(make) if slow else make()

    def _whole(self, figures: Json) -> str:
        choices = (each.take(len(each.sequence.outputs), each.sequence.finish_reason, False) for each in self._choices)
        rest = _dump(self._head | {"usage": self._usage(final=True)} | figures)
        return f'{rest[:-1]},"choices":[{",".join(map(_dump, choices))}]}}'  # one choice's objects alive at a time

    async def _stream(self, send: Send) -> None:
        async def write(events: list[Json], end: bool = False) -> None:
            text = "".join(f"data: {_dump(event)}\n\n" for event in events) + ("data: [DONE]\n\n" if end else "")
            self._writing_since = time.monotonic()
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not end})
            self._writing_since = None

        headers = [
            (name.encode(), value.encode()) for name, value in (STREAM_HEADERS | {"x-request-id": self._id}).items()
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        loop, last_write = asyncio.get_running_loop(), 0.0
        while True:
            self._wants_tokens = True
            long = self._scored and any(map(_owes_prompt_scores, self._choices))
            limit = 1 if long else EVENTS_IN_A_WRITE
            events = await self._spell(partial(self._events, limit), long)
            if all(choice.closed for choice in self._choices):
                break
            try:
                if events:
                    await write(events)
                    # A write costs both ends CPU time that the kernels could use, so fast tokens share one.
                    if loop.time() - last_write < 2 * self._write_interval:
                        self._wants_tokens = False
                        loop.call_later(self._write_interval, self._changed.set)
                    last_write = loop.time()
                await (asyncio.sleep(0) if len(events) >= limit else self._wait())
            except (StepFailed, EngineDown, RequestError) as error:
                return await write([describe(error)[1]], end=True)
        if self._request.stream_options.include_usage:
            events.append(self._head | {"choices": [], "usage": self._usage(final=True)})
        events[-1] |= self._record("completed")
        await write(events, end=True)

    def _events(self, limit: int) -> list[Json]:
        """A chunk for each token that has not been sent, and one for each finish."""
        events: list[Json] = []
        options = self._request.stream_options
        for choice in self._choices:
            reason = choice.sequence.finish_reason  # read first: outputs are complete once it is set
            while not choice.closed and len(events) < limit:
                if choice.sent < len(choice.sequence.outputs):
                    event = self._head | {"choices": [choice.take(1, None, True)]}
                elif reason in FINISHED:
                    event = self._head | {"choices": [choice.take(0, reason, True)]}
                else:
                    break
                if options.include_usage:
                    event["usage"] = self._usage(final=False) if options.continuous_usage_stats else None
                events.append(event)
        return events

    async def _wait(self) -> None:
        await self._changed.wait()
        self._changed.clear()
        if error := self._failure:
            self._record("error")
            raise error if isinstance(error, EngineDown | RequestError) else StepFailed(f"the step failed: {error}")

    def _usage(self, final: bool) -> Json:
        prompts = self._sequences[:: self._request.n]  # as OpenAI counts: a prompt once, however many choices it has
        prompt_tokens = sum(len(sequence.prompt) for sequence in prompts)
        completion_tokens = sum(len(each.sequence.outputs) if final else each.sent for each in self._choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(sequence.costs.cached_tokens for sequence in prompts)},
        }

    def _record(self, outcome: str) -> Json:
        """Files the request's figures, the first time that it is called, and returns them."""
        if self._recorded:
            return {}
        self._recorded = True
        figures = report(self._sequences, self._worker.engine.runner)
        self._stats.record(self._id, outcome, figures)
        return figures


def _owes_prompt_scores(choice: Choice) -> bool:
    return choice.sequence.params.score_prompt and not choice.opened
