"""Fits a long chat by dropping its early turns, or a long task's early calls. What goes is never tokenized whole.

Of the cuts that would do, the one whose offset in the chat is the roundest binary number is taken. Later turns
move no offset, so the same cut serves turn after turn, and the prefix cache hits, though nothing is remembered.
"""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from llamita.model.replies.reply_format import END_THINK
from llamita.server.requests.messages import Message, text_of

KEPT_ROLES = ("system", "developer")
MESSAGE_CHARACTERS = 16  # about what a template adds to each
SLICE = 1 << 14  # characters that are tokenized at a time
SLACK = 1.25  # since a template may write a message in fewer tokens than are counted here

CountTokens = Callable[[str], int]


class Cut(NamedTuple):
    first_kept: int
    task: range = range(0)  # earlier messages of the user's that stay


def truncate(
    messages: list[Message],
    room: int,
    count_tokens: CountTokens,
    fits: Callable[[list[Message]], bool],
) -> tuple[list[Message], dict[str, int]]:
    """What stays, and counts of what goes. The user's last message and the last calls stay, even if they do not fit.

    Late system messages go with their turns only if nothing else helps, as when an agent adds one to every turn.
    """
    system = [index for index, each in enumerate(messages) if each.role in KEPT_ROLES]
    leading = {index for place, index in enumerate(system) if place == index}
    *cuts, last_resort = _cuts(messages)

    def stays(index: int, cut: Cut) -> bool:
        return index >= cut.first_kept or index in cut.task or index in pinned

    def after(cut: Cut) -> list[Message]:
        return [each for index, each in enumerate(messages) if stays(index, cut)]

    for pinned in (set(system), leading):
        texts = ["" if index in pinned else _text(each) for index, each in enumerate(messages)]
        choices = _choices(cuts, texts, _earliest_kept(texts, room, count_tokens))
        cut = next((cut for cut in choices if fits(after(cut))), last_resort)
        if pinned == leading or fits(after(cut)):
            break
    dropped = [text for index, text in enumerate(texts) if not stays(index, cut)]
    return after(cut), {"messages": len(dropped), "tokens": estimate_tokens(dropped, count_tokens)}


def estimate_tokens(texts: list[str], count_tokens: CountTokens) -> int:
    """Beyond a slice's worth of text, the rest is taken to be like it."""
    tokens = counted = 0
    for piece in _slices(texts):
        tokens, counted = tokens + count_tokens(piece), counted + len(piece)
        if counted >= SLICE:
            return tokens * sum(map(len, texts)) // counted
    return tokens


def _slices(texts: Iterable[str]) -> Iterator[str]:
    return (text[start : start + SLICE] for text in texts for start in range(0, len(text), SLICE))


def _text(message: Message) -> str:
    """Without reasoning, which many templates leave out."""
    text = text_of(message.content)
    if message.role == "assistant":
        text = text.rpartition(END_THINK)[2]
    calls = (call.function.model_dump() for call in message.tool_calls)
    return text + "".join(json.dumps(call, ensure_ascii=False) for call in calls)


def _earliest_kept(texts: list[str], room: int, count_tokens: CountTokens) -> int:
    """With any earlier message, the text alone would be too long."""
    tokens = 0
    for index in reversed(range(len(texts))):
        for piece in _slices([texts[index]]):
            if (tokens := tokens + count_tokens(piece)) > room * SLACK:
                return index + 1
    return 0


def _choices(cuts: list[Cut], texts: list[str], earliest: int) -> Iterator[Cut]:
    """Each is the roundest in the first half of what is left after the one before."""
    sizes = [0, *accumulate(len(text) + MESSAGE_CHARACTERS for text in texts)]
    offsets = [sizes[cut.first_kept] for cut in cuts]
    last_task = max(at for at, cut in enumerate(cuts) if not cut.task)
    start = bisect_left(offsets, sizes[earliest])
    if start == 0:
        yield cuts[0]
        start = 1
    while start < len(cuts):
        end = bisect_right(offsets, (offsets[start] + sizes[-1]) // 2)
        if start <= last_task:  # it stays whole if it can
            end = min(end, last_task + 1)
        chosen = max(range(start, end), key=lambda at: (offsets[at - 1] ^ offsets[at]).bit_length())
        yield cuts[chosen]
        start = chosen + 1


def _cuts(messages: list[Message]) -> list[Cut]:
    """From none to the last resort. Each is before a user's message or a call, and parts no call from its result."""
    cuts, task, last_user, previous = [Cut(0)], range(0), range(0), ""
    for index, (message, is_free) in enumerate(zip(messages, _free_places(messages), strict=True)):
        if message.role == "user":
            last_user = range(index, index + 1)
            if previous == "user" and task.stop == index:
                task = range(task.start, index + 1)
            elif previous != "tool" and is_free:  # words that come with a result are not a new task
                task = last_user
        if (
            index
            and is_free
            and (message.role == "user" or (message.tool_calls and previous != "user"))
        ):
            cuts.append(Cut(index, task if index not in task else range(0)))
        previous = previous if message.role in KEPT_ROLES else message.role
    return [*cuts, Cut(cuts[-1].first_kept, last_user)]


def _free_places(messages: list[Message]) -> list[bool]:
    """For each message, whether every result from there on has its call there too."""
    free, awaited = [], set[str | None]()
    for message in reversed(messages):
        if message.role == "tool":
            awaited.add(message.tool_call_id)
        awaited -= {call.id for call in message.tool_calls}
        free.append(not awaited)
    return free[::-1]
