"""What a protocol must do with a job's events, and the envelope that completions and chat share."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from json.encoder import encode_basestring_ascii
from typing import ClassVar, Generic, TypeVar

from pydantic_core import to_json

from llamita.model.tokenizer.tokenizer import Tokenizer
from llamita.server.http.body import GenerationBody
from llamita.server.requests.events import Delta, Event, Summary, Usage
from llamita.server.requests.fields import Json
from llamita.server.requests.job import Job
from llamita.server.requests.request import Chat, Completion

Parsed = TypeVar("Parsed", bound=GenerationBody)

# ASCII, since some clients split lines at U+2028.
dump = json.JSONEncoder(separators=(",", ":")).encode
HOLE = "\ud800"  # no text has a lone surrogate


def named_event(event: Json) -> str:
    return f"event: {event['type']}\ndata: {dump(event)}\n\n"


class EventTemplate:
    """An event that is written once, and then filled with each token's text where it has HOLE."""

    def __init__(self, written: str) -> None:
        self._before, _, self._after = written.rpartition(dump(HOLE))

    def fill(self, texts: Iterable[str]) -> list[str]:
        before, after = self._before, self._after
        return [f"{before}{text}{after}" for text in map(encode_basestring_ascii, texts)]


class Formatter(ABC, Generic[Parsed]):
    """Writes one reply in one protocol."""

    ID_PREFIX: ClassVar[str]

    def __init__(self, body: Parsed, job: Job, model: str, tokenizer: Tokenizer) -> None:
        self.id = self.ID_PREFIX + uuid.uuid4().hex
        self.job = job
        self._body = body
        self._tokenizer = tokenizer

    @staticmethod
    @abstractmethod
    def request_of(body: Parsed) -> Chat | Completion: ...

    @abstractmethod
    def whole(self, summary: Summary) -> str:
        """The JSON of a finished job that has not been read."""

    @abstractmethod
    def stream(self, events: list[Event]) -> str:
        """Server-sent events. A summary ends the stream."""

    @abstractmethod
    def fail(self, error: Json) -> str:
        """The end of a stream that has begun and cannot go on."""

    def close(self) -> None:
        """Called last, however the reply has ended."""


class ChoicesFormatter(Formatter[Parsed]):
    """A whole reply and each chunk of a stream have one shape, with a list of choices."""

    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, body: Parsed, job: Job, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, job, model, tokenizer)
        kind = self.CHUNK_OBJECT if body.stream else self.WHOLE_OBJECT
        self._head = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        self._streamed_tokens = 0
        self._templates: dict[int, EventTemplate] = {}  # by choice

    @abstractmethod
    def _content(self, delta: Delta) -> Json:
        """A choice, but for its index and finish reason."""

    def whole(self, summary: Summary) -> str:
        reply = (
            self._head
            | {"choices": self.job.choices, "usage": _usage(summary.usage)}
            | summary.metrics
        )
        # The encoder asks for each choice in turn, so only one's logprobs are objects at a time.
        return to_json(
            reply, ensure_ascii=True, fallback=lambda choice: self._choice(choice.whole())
        ).decode()

    def stream(self, events: list[Event]) -> str:
        chunks: list[Json | str] = []  # those of runs are already written
        for event in events:
            if isinstance(event, Delta):
                chunks += self._run(event) if event.run else map(self._chunk, self._split(event))
                continue
            if self._body.stream_options.include_usage:
                chunks.append(self._head | {"choices": [], "usage": _usage(event.usage)})
            last = chunks.pop()
            assert isinstance(last, dict)
            chunks += last | event.metrics, "data: [DONE]\n\n"
        return "".join([each if isinstance(each, str) else data_event(each) for each in chunks])

    def fail(self, error: Json) -> str:
        return data_event(error) + "data: [DONE]\n\n"

    def _split(self, delta: Delta) -> list[Delta]:
        """A delta for each chunk that it takes."""
        return [delta]

    def _is_uniform(self, texts: list[str]) -> bool:
        """Whether their chunks differ only in the text."""
        return True

    def _run(self, delta: Delta) -> Iterable[Json | str]:
        """A chunk for each token."""
        assert delta.run
        if self._body.stream_options.continuous_usage_stats or not self._is_uniform(delta.run):
            return [self._chunk(delta._replace(tokens=1, text=text)) for text in delta.run]
        if delta.choice not in self._templates:
            chunk = self._chunk(delta._replace(text=HOLE))
            self._templates[delta.choice] = EventTemplate(data_event(chunk))
        return self._templates[delta.choice].fill(delta.run)

    def _chunk(self, delta: Delta) -> Json:
        chunk, options = self._head | {"choices": [self._choice(delta)]}, self._body.stream_options
        self._streamed_tokens += delta.tokens
        if not options.include_usage:
            return chunk
        usage = (
            _usage(self.job.usage(self._streamed_tokens))
            if options.continuous_usage_stats
            else None
        )
        return chunk | {"usage": usage}

    def _choice(self, delta: Delta) -> Json:
        return {"index": delta.choice, **self._content(delta), "finish_reason": delta.finish_reason}


def data_event(chunk: Json) -> str:
    return f"data: {dump(chunk)}\n\n"


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
