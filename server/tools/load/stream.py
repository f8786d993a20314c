"""One streamed request, and the time at which each of its tokens came."""

import asyncio
import json
import time
from dataclasses import dataclass, field

import httpx

from llamita.server.tools.load.target import Json, Target, error_message, one_line

OUTPUT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")
ERROR_KINDS: dict[type, str] = {httpx.ConnectError: "connect", httpx.ReadError: "disconnect"}


class Failure(Exception):
    def __init__(self, kind: str, message: str) -> None:
        self.kind = kind
        self.message = message


@dataclass
class Reply:
    planned: float  # every latency counts from here
    sent: float
    ended: float = 0.0
    resent: bool = False
    token_times: list[float] = field(default_factory=list)
    figures: Json = field(default_factory=dict)  # the server's usage, timings, memory and backends
    failure: Failure | None = None


async def send(target: Target, body: Json, planned: float | None = None) -> Reply:
    now = time.perf_counter()
    reply = Reply(planned or now, now)
    try:
        async with asyncio.timeout(target.timeout):
            await _exchange(target, body, reply)
    except Failure as failure:
        reply.failure = failure
    except TimeoutError:
        reply.failure = Failure("timeout", f"not finished after {target.timeout:g} s (--timeout)")
    except httpx.HTTPError as error:
        reply.failure = Failure(ERROR_KINDS.get(type(error), "bad_response"), str(error))
    reply.ended = time.perf_counter()
    return reply


async def _exchange(target: Target, body: Json, reply: Reply) -> None:
    url = target.chat_url if "messages" in body else target.completions_url
    async with target.client.stream("POST", url, content=json.dumps(body)) as response:
        reply.resent = response.extensions.get("resent", False)
        if not response.is_success:
            await response.aread()
            raise Failure(f"http_{response.status_code}", error_message(response))
        reader = EventReader(reply, every_chunk_is_a_token=target.is_llamita)
        async for data in response.aiter_raw():
            reader.feed(data, time.perf_counter())
        reader.close(response.headers.get("content-type", "no content type"))


class EventReader:
    """Splits bytes, not text: httpx's line reader would also break a line at a U+2028 in the model's output."""

    def __init__(self, reply: Reply, every_chunk_is_a_token: bool) -> None:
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
            raise Failure("bad_response", f"the reply ({one_line(content_type)}) is not a stream of completion chunks")
        if not self._finished:
            raise Failure("disconnect", "the stream ended with neither a finish reason nor [DONE]")

    def _event(self, payload: bytes, now: float) -> None:
        if payload == b"[DONE]":
            self._finished = True
            return
        try:
            event = json.loads(payload.decode(errors="replace"))
            if error := event.get("error"):
                raise Failure("stream_error", one_line(str(error.get("message") if isinstance(error, dict) else error)))
            for choice in event.get("choices") or ():
                self._choice(choice, now)
        except (ValueError, AttributeError, TypeError):
            raise Failure("bad_response", f"not a completion chunk: {one_line(repr(payload)[1:])}") from None
        for name in ("usage", "timings", "memory", "backends"):
            if isinstance(event.get(name), dict):
                self._reply.figures[name] = event[name]

    def _choice(self, choice: Json, now: float) -> None:
        self._started = True
        reason = choice.get("finish_reason")
        if reason in ("error", "abort"):
            raise Failure("stream_error", f"the finish reason is {reason}")
        self._finished |= bool(reason)
        if self._every_chunk_is_a_token:
            is_token = not reason
        else:
            is_token = bool(choice.get("text")) or any(map((choice.get("delta") or {}).get, OUTPUT_FIELDS))
        if is_token:
            self._reply.token_times.append(now)
