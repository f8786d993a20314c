"""Anthropic's `POST /v1/messages`. A whole reply is the message that its stream would build."""

import sys

from llamita.model.utils.json_text import json_text
from llamita.server.http.protocols.base import HOLE, EventTemplate, Formatter, named_event
from llamita.server.http.protocols.messages_request import MessagesRequest
from llamita.server.requests.events import Delta, Event, Summary, Usage
from llamita.server.requests.fields import Json
from llamita.server.requests.job import Job
from llamita.server.requests.messages import read_arguments

# For each type of block, the type of its deltas and their field.
DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessagesFormatter(Formatter[MessagesRequest]):
    BODY = MessagesRequest
    ID_PREFIX = "msg_"

    def __init__(self, body: MessagesRequest, job: Job, model: str) -> None:
        super().__init__(body, job, model)
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": model}
        self._blocks: list[Json] = []  # as they start
        self._texts: list[str] = []  # what each has been sent since
        self._events: list[str] = []  # not yet sent
        self._deltas = EventTemplate("")  # of the open block
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def whole(self, summary: Summary) -> str:
        for event in self.job.events(sys.maxsize, runs=True):
            if isinstance(event, Delta):
                self._read(event)
        content = [_filled(*each) for each in zip(self._blocks, self._texts, strict=True)]
        message = self._message(content, summary.usage) | summary.metrics
        return json_text(message, separators=(",", ":"))

    def stream(self, events: list[Event]) -> str:
        for event in events:
            if isinstance(event, Delta):
                self._read(event)
                continue
            usage = _usage(event.usage)
            self._tell("message_delta", delta=self._stop, usage=usage, **event.metrics)
            self._tell("message_stop")
        return self._flush()

    def fail(self, error: Json) -> str:
        self._events.append(named_event(error))
        return self._flush()

    def _read(self, delta: Delta) -> None:
        if delta.first:
            self._tell("message_start", message=self._message([], self.job.usage(0)))
        thinking = {"type": "thinking", "thinking": "", "signature": ""}
        for block, texts in (
            (thinking, [delta.reasoning]),
            ({"type": "text", "text": ""}, delta.run or [delta.text]),
        ):
            if any(texts) and self._blocks[-1:] != [block]:
                self._open(block)
            self._add(texts)
        for piece in delta.calls:
            if piece.id:
                self._open({"type": "tool_use", "id": piece.id, "name": piece.name, "input": {}})
            self._add([piece.arguments])
        if delta.finish_reason:
            if not self._blocks:
                self._open({"type": "text", "text": ""})  # clients read the first block
            self._close()
            self._stop = self._ending(delta.finish_reason)

    def _ending(self, finish_reason: str) -> Json:
        (sequence,), word = self.job.sequences, None
        if finish_reason == "length":
            is_asked = sequence.max_tokens == self.body.max_tokens
            reason = "max_tokens" if is_asked else "model_context_window_exceeded"
        elif finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            word = sequence.stop_string
            reason = "stop_sequence" if word else "end_turn"
        return {"stop_reason": reason, "stop_sequence": word}

    def _open(self, block: Json) -> None:
        if self._blocks:
            self._close()
        self._tell("content_block_start", index=len(self._blocks), content_block=block)
        self._blocks.append(block)
        self._texts.append("")
        kind, field = DELTAS[block["type"]]
        delta = {"index": len(self._blocks) - 1, "delta": {"type": kind, field: HOLE}}
        self._deltas = EventTemplate(named_event({"type": "content_block_delta", **delta}))

    def _add(self, texts: list[str]) -> None:
        if any(texts):
            self._texts[-1] += "".join(texts)
            self._events += self._deltas.fill(filter(None, texts))

    def _close(self) -> None:
        self._tell("content_block_stop", index=len(self._blocks) - 1)

    def _tell(self, kind: str, **fields: object) -> None:
        self._events.append(named_event({"type": kind, **fields}))

    def _flush(self) -> str:
        events, self._events = self._events, []
        return "".join(events)

    def _message(self, content: list[Json], usage: Usage) -> Json:
        return self._head | {"content": content, **self._stop, "usage": _usage(usage)}


def _filled(block: Json, text: str) -> Json:
    if block["type"] == "tool_use":
        return block | {"input": read_arguments(text)}
    return block | {block["type"]: text}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
