"""Fits a long chat by dropping its early turns.

A cut may fall only where the chat's size passes a multiple of a step. Later turns do not move those places, so the
same cut serves turn after turn, and the prefix cache hits, though nothing is remembered between requests.
"""

import json
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

from llamita.server.requests.messages import Message, text_of

STEPS_IN_A_CONTEXT = 3
MESSAGE_TOKENS = 4  # about what a template adds to each
KEPT_ROLES = ("system", "developer")


class Cut(NamedTuple):
    first_kept: int
    messages: int  # that go
    tokens: int  # of their text


def truncate(
    messages: list[Message],
    context: int,
    count_tokens: Callable[[str], int],
    fits: Callable[[list[Message]], bool],
) -> tuple[list[Message], Cut]:
    """The last turn always stays, even if it does not fit."""

    def after(cut: Cut) -> list[Message]:
        early = [each for each in messages[: cut.first_kept] if each.role in KEPT_ROLES]
        return early + messages[cut.first_kept :]

    if fits(messages):
        return messages, Cut(0, 0, 0)
    cuts = _cuts(messages, max(context // STEPS_IN_A_CONTEXT, 1), count_tokens)
    cut = cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: fits(after(cut)))]
    return after(cut), cut


def _cuts(messages: list[Message], step: int, count_tokens: Callable[[str], int]) -> list[Cut]:
    """Each is before a user's message, and never between a call and its result."""
    cuts, latest = [], Cut(0, 0, 0)
    dropped = tokens = steps = 0
    for index, (message, may_cut) in enumerate(zip(messages, _turn_starts(messages), strict=True)):
        if may_cut:
            latest = Cut(index, dropped, tokens)
            if (passed := (tokens + MESSAGE_TOKENS * dropped) // step) > steps:
                cuts.append(latest)
                steps = passed
        if message.role not in KEPT_ROLES:
            calls = (json.dumps(call.function.model_dump()) for call in message.tool_calls)
            tokens += count_tokens(text_of(message.content) + "".join(calls))
            dropped += 1
    return [*cuts, latest]


def _turn_starts(messages: list[Message]) -> list[bool]:
    starts, awaited = [], set[str | None]()
    for message in reversed(messages):
        if message.role == "tool":
            awaited.add(message.tool_call_id)
        awaited -= {call.id for call in message.tool_calls}
        starts.append(message.role == "user" and not awaited)
    return starts[::-1]
