"""A job's events as the objects that `LLM` returns."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, cast

from pydantic import TypeAdapter
from typing_extensions import TypeVar

from llamita.kernels.errors import LlamitaError
from llamita.model.replies.parser import CallPiece
from llamita.model.tokenizer.tokenizer import Tokenizer
from llamita.server.requests.events import Delta, Summary, Usage

Parsed = TypeVar("Parsed", default=Any)


class Token(NamedTuple):
    id: int
    text: str
    logprob: float | None  # None for a prompt's first token
    top: list["Token"]  # the likeliest tokens at its place


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Reply(Generic[Parsed]):
    """With `n`, the usage and the metrics are those of all the prompt's replies together."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    finish_reason: str
    logprobs: list[Token] | None
    usage: Usage
    timings: dict[str, Any]
    memory: dict[str, int]
    backends: dict[str, dict[str, list[str]]]
    schema: Any  # the type that `parsed` gives
    truncated: dict[str, int] | None = None  # what was dropped, with truncation="auto"

    @property
    def parsed(self) -> Parsed:
        """The text as a value of the schema's type."""
        if self.schema is None:
            raise LlamitaError("there is nothing to parse: no type was given as the schema")
        if self.finish_reason == "length":
            raise LlamitaError("the reply was cut before its JSON ended; raise max_tokens")
        return cast(Parsed, TypeAdapter(self.schema).validate_json(self.text))

    @property
    def message(self) -> dict[str, Any]:
        """As a turn to add to the conversation."""
        calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, name, arguments in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {
            key: value for key, value in optional.items() if value
        }


@dataclass(frozen=True)
class Chunk:
    """A token of one reply, or its finish."""

    index: int  # of the reply, in the list that `generate` or `chat` would return
    text: str
    reasoning: str
    tool_calls: list[CallPiece]
    finish_reason: str | None
    logprobs: list[Token] | None


@dataclass(frozen=True)
class Score:
    logprob: float  # the sum over the tokens
    tokens: list[Token]


@dataclass(frozen=True)
class Ranked:
    index: int
    score: float
    document: str
    truncated: bool = False


def reply_of(whole: Delta, summary: Summary, tokenizer: Tokenizer, schema: Any) -> Reply:
    calls = [
        ToolCall(each.id, each.name, each.arguments)
        for each in whole.calls
        if each.id and each.name
    ]
    assert whole.finish_reason
    content = whole.text, whole.reasoning, calls, whole.finish_reason, _tokens(whole, tokenizer)
    return Reply(*content, summary.usage, **summary.metrics, schema=schema)


def chunk_of(delta: Delta, index: int, tokenizer: Tokenizer) -> Chunk:
    tokens = _tokens(delta, tokenizer)
    return Chunk(index, delta.text, delta.reasoning, delta.calls, delta.finish_reason, tokens)


def _tokens(delta: Delta, tokenizer: Tokenizer) -> list[Token] | None:
    def token(
        id: int, piece: bytes | None, logprob: float | None, top: list[tuple[int, float]]
    ) -> Token:
        others = [token(each, None, its, []) for each, its in top]
        return Token(id, tokenizer.name(id, piece), logprob, others)

    if delta.scores is None:
        return None
    return [
        token(id, piece, *logprobs) if logprobs else token(id, piece, None, [])
        for id, _, logprobs, piece in delta.scores
    ]
