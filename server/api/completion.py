"""One completion request, from its submission to its last byte, streamed or whole."""

import asyncio
import json
import time
import uuid
from contextlib import suppress

from fastapi import Response
from starlette.types import Receive, Scope, Send

from llamita.model.tokenizer import Tokenizer
from llamita.server.api.choices import ChatChoice, Choice, Json, TextChoice
from llamita.server.api.errors import StepFailed, describe, error_response
from llamita.server.api.prompts import Request, prompts_of
from llamita.server.api.schemas import ChatRequest
from llamita.server.engine import RequestError, Sequence
from llamita.server.engine.report import report
from llamita.server.engine.worker import EngineDown, QueueFull, Worker
from llamita.server.settings import Settings
from llamita.server.stats import Stats

EVENTS_IN_A_WRITE = 64
STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}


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
        self._choices: list[Choice] = []
        if isinstance(request, ChatRequest):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion"
            self._choices += [ChatChoice(index, sequence, tokenizer) for index, sequence in enumerate(sequences)]
        else:
            prefix, kind = "cmpl", "text_completion"
            for index, sequence in enumerate(sequences):
                prompt = prompts_of(request)[index // request.n] if request.echo else ""
                echo = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
                self._choices.append(TextChoice(index, sequence, tokenizer, echo))
        self._id = f"{prefix}-{uuid.uuid4().hex}"
        self._head = {"id": self._id, "object": kind, "created": int(time.time()), "model": settings.model}
        self._changed = asyncio.Event()
        self._recorded = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()

        def on_change(sequence: Sequence) -> None:
            if (self._request.stream or sequence.finish_reason) and not loop.is_closed():
                loop.call_soon_threadsafe(self._changed.set)

        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        try:
            self._worker.submit(self._sequences, on_change)
        except (QueueFull, EngineDown) as error:
            return await error_response(error)(scope, receive, send)
        reply = asyncio.create_task(self._reply(scope, receive, send))
        watch = asyncio.create_task(hang_up())
        try:
            await asyncio.wait((reply, watch), return_when=asyncio.FIRST_COMPLETED)
            if reply.done():
                reply.result()
        finally:
            reply.cancel()
            watch.cancel()
            for sequence in self._sequences:
                sequence.cancelled = True
            self._record("cancelled")

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._request.stream:
                await self._wait()  # so that a failure before the first token still gets its own status
                with suppress(TimeoutError):  # the reader is gone
                    await self._stream(send)
                return
            while not all(sequence.finish_reason for sequence in self._sequences):
                await self._wait()
            self._raise_failure()
            # Logprobs of long prompts take a while to spell out.
            body = await asyncio.to_thread(self._whole, self._record("completed"))
            response = Response(body, media_type="application/json")
        except (StepFailed, EngineDown, RequestError) as error:
            response = error_response(error)
        response.headers["x-request-id"] = self._id
        await response(scope, receive, send)

    def _whole(self, figures: Json) -> str:
        choices = (each.take(len(each.sequence.outputs), each.sequence.finish_reason, False) for each in self._choices)
        rest = _dump(self._head | {"usage": self._usage(final=True)} | figures)
        return f'{rest[:-1]},"choices":[{",".join(map(_dump, choices))}]}}'  # one choice's objects alive at a time

    async def _stream(self, send: Send) -> None:
        async def write(events: list[Json], end: bool = False) -> None:
            text = "".join(f"data: {_dump(event)}\n\n" for event in events) + ("data: [DONE]\n\n" if end else "")
            async with asyncio.timeout(self._stall_seconds):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": not end})

        headers = [
            (name.encode(), value.encode()) for name, value in (STREAM_HEADERS | {"x-request-id": self._id}).items()
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while True:
            events = self._events()
            if all(choice.closed for choice in self._choices):
                break
            try:
                if events:
                    await write(events)
                await (asyncio.sleep(0) if len(events) >= EVENTS_IN_A_WRITE else self._wait())
            except (StepFailed, EngineDown, RequestError) as error:
                return await write([describe(error)[1]], end=True)
        if self._request.stream_options.include_usage:
            events.append(self._head | {"choices": [], "usage": self._usage(final=True)})
        events[-1] |= self._record("completed")
        await write(events, end=True)

    def _events(self) -> list[Json]:
        """A chunk for each token that has not been sent, and one for each finish."""
        events: list[Json] = []
        options = self._request.stream_options
        for choice in self._choices:
            reason = choice.sequence.finish_reason  # read first: outputs are complete once it is set
            while not choice.closed and len(events) < EVENTS_IN_A_WRITE:
                if choice.sent < len(choice.sequence.outputs):
                    event = self._head | {"choices": [choice.take(1, None, True)]}
                elif reason in ("stop", "length"):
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
        self._raise_failure()

    def _raise_failure(self) -> None:
        if error := next((sequence.error for sequence in self._sequences if sequence.error), None):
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
        self._stats.record(self._id, outcome, self._sequences, figures)
        return figures


def _dump(value: Json) -> str:
    return json.dumps(value, separators=(",", ":"))  # ASCII, since some clients split lines at U+2028
