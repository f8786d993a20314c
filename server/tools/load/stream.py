"""One request, and the time at which each of its tokens came."""

import asyncio
import json
import time
from dataclasses import dataclass, field

from llamita.server.tools.load.client import Failure, one_line, request
from llamita.server.tools.load.target import Answer, Json, Target, read_answer

OUTPUT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")


@dataclass
class TimedReply:
    planned: float  # every latency counts from here
    sent: float
    ended: float = 0.0
    resent: bool = False
    token_times: list[float] = field(default_factory=list)
    texts: int = 0  # that were embedded
    figures: Json = field(default_factory=dict)  # the server's usage, timings, memory and backends
    failure: Failure | None = None


async def send(target: Target, body: Json, planned: float | None = None) -> TimedReply:
    now = time.perf_counter()
    reply = TimedReply(planned or now, now)
    try:
        async with asyncio.timeout(target.timeout):
            await _exchange(target, body, reply)
    except Failure as failure:
        reply.failure = failure
    except TimeoutError:
        reply.failure = Failure("timeout", f"not finished after {target.timeout:g} s (--timeout)")
    reply.ended = time.perf_counter()
    return reply


async def _exchange(target: Target, body: Json, reply: TimedReply) -> None:
    def on_resend() -> None:
        reply.resent = True

    url = target.chat_url if "messages" in body else target.completions_url
    url = target.embeddings_url if target.embeddings else url
    async with request(target.session, url, json.dumps(body), on_resend) as response:
        if response.status >= 300:
            raise Failure(f"http_{response.status}", (await read_answer(response)).message)
        if target.embeddings:
            return _take_embeddings(await read_answer(response), len(body["input"]), reply)
        reader = EventReader(reply, every_chunk_is_a_token=target.is_llamita)
        async for data in response.content.iter_any():
            reader.feed(data, time.perf_counter())
        reader.close(response.headers.get("content-type", "no content type"))


def _take_embeddings(answer: Answer, asked: int, reply: TimedReply) -> None:
    match answer.document:
        case {"data": list(items)} if len(items) == asked:
            reply.texts, reply.figures = asked, _figures(answer.document)
        case _:
            raise Failure("bad_response", f"not a list of {asked} embeddings: {answer.message}")


def _figures(document: Json) -> Json:
    names = "usage", "timings", "memory", "backends"
    return {name: document[name] for name in names if isinstance(document.get(name), dict)}


class EventReader:
    """Splits bytes, not text: a reader of lines of text would also break a line at a U+2028 in the model's output."""

    def __init__(self, reply: TimedReply, every_chunk_is_a_token: bool) -> None:
        self._reply = reply
        # Other servers send empty chunks before any token exists. llamita's are tokens with no text of their own.
        self._every_chunk_is_a_token = every_chunk_is_a_token
        self._rest = b""
        self._started = self._finished = False

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()):
                self._event(payload, now)

    def close(self, content_type: str) -> None:
        self.feed(b"\n", time.perf_counter())
        if not self._started:
            raise Failure(
                "bad_response",
                f"the reply ({one_line(content_type)}) is not a stream of completion chunks",
            )
        if not self._finished:
            raise Failure("disconnect", "the stream ended with neither a finish reason nor [DONE]")

    def _event(self, payload: bytes, now: float) -> None:
        if payload == b"[DONE]":
            self._finished = True
            return
        try:
            event = json.loads(payload.decode(errors="replace"))
            if error := event.get("error"):
                raise Failure(
                    "stream_error",
                    one_line(str(error.get("message") if isinstance(error, dict) else error)),
                )
            for choice in event.get("choices") or ():
                self._choice(choice, now)
        except (ValueError, AttributeError, TypeError):
            raise Failure(
                "bad_response", f"not a completion chunk: {one_line(repr(payload)[1:])}"
            ) from None
        self._reply.figures |= _figures(event)

    def _choice(self, choice: Json, now: float) -> None:
        self._started = True
        reason = choice.get("finish_reason")
        if reason in ("error", "abort"):
            raise Failure("stream_error", f"the finish reason is {reason}")
        self._finished |= bool(reason)
        if self._every_chunk_is_a_token:
            is_token = not reason
        else:
            is_token = bool(choice.get("text")) or any(
                map((choice.get("delta") or {}).get, OUTPUT_FIELDS)
            )
        if is_token:
            self._reply.token_times.append(now)
