"""`POST /v1/completions` and `POST /v1/chat/completions`, whose replies are lists of choices."""

import time
from abc import abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from pydantic_core import to_json

from llamita.model.replies.parser import CallPiece
from llamita.model.sampling import Logprobs
from llamita.server.http.body import GenerationBody
from llamita.server.http.protocols.base import HOLE, EventTemplate, Formatter, Parsed, data_event
from llamita.server.requests.events import Delta, Event, Summary, Usage
from llamita.server.requests.fields import Json
from llamita.server.requests.job import Job
from llamita.server.requests.request import Chat, Completion


class ChoicesFormatter(Formatter[Parsed]):
    """A whole reply and each chunk of a stream have one shape, with a list of choices."""

    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, body: Parsed, job: Job, model: str) -> None:
        super().__init__(body, job, model)
        kind = self.CHUNK_OBJECT if body.stream else self.WHOLE_OBJECT
        self._head = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        self._tokenizer = job.tokenizer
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
            if self.body.stream_options.include_usage:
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
        if self.body.stream_options.continuous_usage_stats or not self._is_uniform(delta.run):
            return [self._chunk(delta._replace(tokens=1, text=text)) for text in delta.run]
        if delta.choice not in self._templates:
            chunk = self._chunk(delta._replace(text=HOLE))
            self._templates[delta.choice] = EventTemplate(data_event(chunk))
        return self._templates[delta.choice].fill(delta.run)

    def _chunk(self, delta: Delta) -> Json:
        chunk, options = self._head | {"choices": [self._choice(delta)]}, self.body.stream_options
        self._streamed_tokens += delta.tokens
        if not options.include_usage:
            return chunk
        if not options.continuous_usage_stats:
            return chunk | {"usage": None}
        return chunk | {"usage": _usage(self.job.usage(self._streamed_tokens))}

    def _choice(self, delta: Delta) -> Json:
        return {"index": delta.choice, **self._content(delta), "finish_reason": delta.finish_reason}


class CompletionRequest(Completion, GenerationBody):
    pass


class CompletionFormatter(ChoicesFormatter[CompletionRequest]):
    BODY = CompletionRequest
    ID_PREFIX = "cmpl-"
    WHOLE_OBJECT = CHUNK_OBJECT = "text_completion"

    def _content(self, delta: Delta) -> Json:
        if delta.scores is None:
            return {"text": delta.text, "logprobs": None}
        logprobs = {
            "tokens": [self._tokenizer.name(each.token) for each in delta.scores],
            "token_logprobs": [each.logprobs and each.logprobs.chosen for each in delta.scores],
            "top_logprobs": [
                each.logprobs and self._top(each.token, each.logprobs) for each in delta.scores
            ],
            "text_offset": [each.offset for each in delta.scores],
        }
        return {"text": delta.text, "logprobs": logprobs}

    def _top(self, token: int, logprobs: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        # Two tokens can have one name, and the likelier is first.
        for each, logprob in logprobs.top:
            top.setdefault(self._tokenizer.name(each), logprob)
        return top | {self._tokenizer.name(token): logprobs.chosen}


class ChatRequest(Chat, GenerationBody):
    pass


class ChatFormatter(ChoicesFormatter[ChatRequest]):
    BODY = ChatRequest
    ID_PREFIX = "chatcmpl-"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def _split(self, delta: Delta) -> list[Delta]:
        """The openai SDK counts twice the logprobs in the chunk that opens a further choice."""
        if delta.first and delta.scores is not None and self.body.n > 1:
            return [
                Delta(delta.choice, True, 0, "", "", False, [], None, None),
                delta._replace(first=False),
            ]
        return [delta]

    def _is_uniform(self, texts: list[str]) -> bool:
        return not self.body.tools or all(texts)

    def _content(self, delta: Delta) -> Json:
        stream = self.body.stream
        message: Json = {"role": "assistant"} if delta.first else {}
        if not stream:
            message["content"] = delta.text or (None if delta.calls else "")
        elif delta.text or (
            (delta.tokens or delta.first) and not (delta.thinking or self.body.tools)
        ):
            # An empty one would tell some clients that a text has begun.
            message["content"] = delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [
                ({"index": each.index} if stream else {}) | _call(each) for each in delta.calls
            ]
        return {"delta" if stream else "message": message, "logprobs": self._logprobs(delta)}

    def _logprobs(self, delta: Delta) -> Json | None:
        if delta.scores is None:
            return None
        entries = [
            self._entry(token, logprobs.chosen, piece)
            | {"top_logprobs": [self._entry(*each) for each in logprobs.top]}
            for token, _, logprobs, piece in delta.scores
            if logprobs
        ]
        return {"content": entries, "refusal": None}

    def _entry(self, token: int, logprob: float, piece: bytes | None = None) -> Json:
        piece = self._tokenizer.piece(token) if piece is None else piece
        return {
            "token": self._tokenizer.name(token, piece),
            "logprob": logprob,
            "bytes": list(piece),
        }


def _call(piece: CallPiece) -> Json:
    if piece.id is None:
        return {"function": {"arguments": piece.arguments}}
    return {
        "id": piece.id,
        "type": "function",
        "function": {"name": piece.name, "arguments": piece.arguments},
    }


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
