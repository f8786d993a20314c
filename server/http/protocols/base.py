"""What a protocol must do with a job's events, and the envelope that completions and chat share."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from typing import ClassVar, Generic, TypeVar

from llamita.model.text.tokenizer import Tokenizer
from llamita.server.engine.sequence import Sequence
from llamita.server.http.body import GenerationBody
from llamita.server.requests.events import Delta, Event, Summary, Usage
from llamita.server.requests.fields import Json
from llamita.server.requests.job import Job
from llamita.server.requests.request import Chat, Completion

Parsed = TypeVar("Parsed", bound=GenerationBody)

# ASCII, since some clients split lines at U+2028.
dump = json.JSONEncoder(separators=(",", ":")).encode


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

    def watch(self, sequence: Sequence) -> None:
        """Called on the engine's thread, between steps, whenever the sequence may have changed."""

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

    @abstractmethod
    def _content(self, delta: Delta) -> Json:
        """A choice, but for its index and finish reason."""

    def whole(self, summary: Summary) -> str:
        reply = (
            self._head
            | {"choices": self.job.choices, "usage": _usage(summary.usage)}
            | summary.figures
        )
        # The encoder asks for each choice in turn, so only one's logprobs are objects at a time.
        return json.dumps(
            reply, separators=(",", ":"), default=lambda choice: self._choice(choice.whole())
        )

    def stream(self, events: list[Event]) -> str:
        chunks: list[Json] = []
        end = ""
        for event in events:
            if isinstance(event, Delta):
                chunks += map(self._chunk, self._split(event))
                continue
            if self._body.stream_options.include_usage:
                chunks.append(self._head | {"choices": [], "usage": _usage(event.usage)})
            chunks[-1] |= event.figures
            end = "data: [DONE]\n\n"
        return "".join(f"data: {dump(chunk)}\n\n" for chunk in chunks) + end

    def fail(self, error: Json) -> str:
        return f"data: {dump(error)}\n\ndata: [DONE]\n\n"

    def _split(self, delta: Delta) -> list[Delta]:
        """A delta for each chunk that it takes."""
        return [delta]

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


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
