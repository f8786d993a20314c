"""One request, and the time at which each of its tokens came."""

import asyncio
import json
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from llamita.server.commands.client import Failure, JsonResponse, read_json
from llamita.server.commands.load.target import Target
from llamita.server.commands.output import Json
from llamita.server.commands.terminal import one_line


@dataclass
class TimedReply:
    planned: float  # every latency counts from here
    sent: float
    ended: float = 0.0
    resent: bool = False
    token_times: list[float] = field(default_factory=list)
    texts: int = 0  # that were embedded
    digest: int = 0  # of the text or the vectors; it compares only within one process
    metrics: Json = field(default_factory=dict)  # the server's usage, timings, memory and backends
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

    route = "chat/completions" if "messages" in body else "completions"
    url = target.route("embeddings" if target.embeddings else route)
    async with target.request(url, json.dumps(body), on_resend) as response:
        if response.status >= 300:
            raise Failure(f"http_{response.status}", (await read_json(response)).message)
        if target.embeddings:
            return _take_embeddings(await read_json(response), len(body["input"]), reply)
        reader = EventReader(reply, every_chunk_is_a_token=target.is_llamita)
        async for data in response.content.iter_any():
            reader.feed(data, time.perf_counter())
        reader.close(response.headers.get("content-type", "no content type"))


def _take_embeddings(answer: JsonResponse, asked: int, reply: TimedReply) -> None:
    match answer.document:
        case {"data": list(items)} if len(items) == asked:
            reply.texts, reply.metrics = asked, _metrics(answer.document)
            reply.digest = hash(str(items))
        case _:
            raise Failure("bad_response", f"not a list of {asked} embeddings: {answer.message}")


def _metrics(document: Json) -> Json:
    names = "usage", "timings", "memory", "backends"
    return {name: document[name] for name in names if isinstance(document.get(name), dict)}


class EventReader:
    """Splits bytes, not text: a reader of lines of text would also break a line at a U+2028 in the model's output."""

    def __init__(self, reply: TimedReply, every_chunk_is_a_token: bool) -> None:
        self._reply = reply
        # Other servers send empty chunks before any token exists. llamita's are tokens with no text of their own.
        self._every_chunk_is_a_token = every_chunk_is_a_token
        self._rest = b""
        self._texts: defaultdict[object, list[str]] = defaultdict(list)  # by choice
        self._finished = False

    def feed(self, data: bytes, now: float) -> None:
        """Tokens that come in one read all have its time."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in filter(None, lines):
            if line.startswith(b"data:") and (payload := line[5:].strip()):
                self._event(payload, now)

    def close(self, content_type: str) -> None:
        self.feed(b"\n", time.perf_counter())
        if not self._texts:
            problem = f"the reply ({one_line(content_type)}) is not a stream of completion chunks"
            raise Failure("bad_response", problem)
        if not self._finished:
            raise Failure("disconnect", "the stream ended with neither a finish reason nor [DONE]")
        texts = ((index, "".join(map(str, pieces))) for index, pieces in self._texts.items())
        self._reply.digest = hash(frozenset(texts))

    def _event(self, payload: bytes, now: float) -> None:
        if payload == b"[DONE]":
            self._finished = True
            return
        try:
            event = _parse(payload)
            if error := event.get("error"):
                message = error.get("message") if isinstance(error, dict) else error
                raise Failure("stream_error", one_line(str(message)))
            for choice in event.get("choices") or ():
                self._choice(choice, now)
        except (ValueError, AttributeError, TypeError):
            raise Failure(
                "bad_response", f"not a completion chunk: {one_line(repr(payload)[1:])}"
            ) from None
        if event.get("usage") or "timings" in event:
            self._reply.metrics |= _metrics(event)

    def _choice(self, choice: Json, now: float) -> None:
        if reason := choice.get("finish_reason"):
            if reason in ("error", "abort"):
                raise Failure("stream_error", f"the finish reason is {reason}")
            self._finished = True
        delta = choice.get("delta")
        text = (delta.get("content") or _other_output(delta)) if delta else choice.get("text")
        self._texts[choice.get("index")].append(text or "")
        if (not reason) if self._every_chunk_is_a_token else text:
            self._reply.token_times.append(now)


def _parse(payload: bytes) -> Any:
    try:
        return from_json(payload)  # in under half the time of `json`
    except ValueError:  # it refuses half a character, which some servers send
        return json.loads(payload.decode(errors="replace"))


def _other_output(delta: Json) -> str:
    """Reasoning or tool calls, less the calls' ids, which are random."""
    calls = "".join(str(call.get("function")) for call in delta.get("tool_calls") or ())
    return delta.get("reasoning_content") or delta.get("reasoning") or calls
