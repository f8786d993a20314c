"""What a request yields, in no protocol's terms: deltas for each of its choices, and then one summary."""

from typing import Any, NamedTuple

from llamita.model.replies.parser import CallPiece
from llamita.model.sampling import Logprobs


class ScoredToken(NamedTuple):
    token: int
    offset: int  # where in the choice's text it starts
    logprobs: Logprobs | None  # None for a prompt's first token
    # The part of it that is in a chat's content, if that is not all of it.
    piece: bytes | None = None


class Delta(NamedTuple):
    """A stretch of one choice: a token, a run of them, its finish, or all of it at once."""

    choice: int
    first: bool
    tokens: int  # how many were generated in it
    text: str
    reasoning: str
    thinking: bool  # whether it is within the block of reasoning, or one of its ends
    calls: list[CallPiece]
    scores: list[ScoredToken] | None  # None unless logprobs were asked for
    finish_reason: str | None  # stop, length or tool_calls
    run: list[str] | None = None  # each token's text, if it is a run. Those have nothing but text


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Summary(NamedTuple):
    usage: Usage
    metrics: dict[str, Any]  # timings, memory and backends


Event = Delta | Summary
