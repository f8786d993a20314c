"""Rewritings of a chat's messages, for templates that would refuse them or leave some out."""

import hashlib
from collections import Counter
from itertools import groupby, pairwise, takewhile
from typing import Any

from llamita.model.replies.tool_syntax import CallSyntax

Message = dict[str, Any]

# After a bare result, SmolLM2 makes the same call again. After one in tags, it copies the tags.
RESULT, AFTER_RESULTS = "Here is the result: {}", "What does that tell me?"
NO_RESULT = "(no result)"


def results_in_order(messages: list[Message]) -> list[Message]:
    """Few templates write a call's id, so only its place says which call a result answers."""
    ordered: list[Message] = []
    calls: list[str] = []  # their ids, which some clients use again
    places: dict[str, list[int]] = {}  # of each id, in the latest turn that has it
    answered = {message.get("tool_call_id") for message in messages}
    next_place = 0
    for from_assistant, group in groupby(messages, lambda message: message["role"] == "assistant"):
        stretch = list(group)
        if from_assistant:
            next_place = len(calls)
            calls += [call["id"] for message in stretch for call in message.get("tool_calls", ())]
            places |= {id: [] for id in calls[next_place:]}
            for place in range(next_place, len(calls)):
                places[calls[place]].append(place)
            ordered += stretch
            continue
        results = _one_for_each_call(stretch, places)
        unwritten = sorted(results, reverse=True)
        for message in stretch:
            if message["role"] != "tool":
                ordered.append(message)
            elif unwritten:
                place = unwritten.pop()
                for id in calls[next_place:place]:
                    if id not in answered:
                        ordered.append({"role": "tool", "content": NO_RESULT, "tool_call_id": id})
                ordered.append(results[place])
                next_place = max(next_place, place)
    return ordered


def _one_for_each_call(messages: list[Message], places: dict[str, list[int]]) -> dict[int, Message]:
    """The results, by their calls' places. Calls that share an id take its results in turn."""
    parts: dict[int, list[Message]] = {}
    seen: Counter[str] = Counter()
    for message in messages:
        if message["role"] == "tool":
            id = message["tool_call_id"]
            parts.setdefault(places[id][min(seen[id], len(places[id]) - 1)], []).append(message)
            seen[id] += 1
    return {
        place: same[0] | {"content": _join("\n", *(each["content"] for each in same))}
        for place, same in parts.items()
    }


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates insist on nine letters and digits."""

    def short(id: str) -> str:
        return hashlib.sha256(id.encode()).hexdigest()[:9]

    copies = list(map(dict, messages))
    for each in copies:
        if "tool_call_id" in each:
            each["tool_call_id"] = short(each["tool_call_id"])
        elif "tool_calls" in each:
            each["tool_calls"] = [call | {"id": short(call["id"])} for call in each["tool_calls"]]
    return copies


def with_named_results(messages: list[Message]) -> list[Message]:
    """Each has its function's name and some text, without which FunctionGemma's template refuses or skips it."""
    names: dict[str, list[str]] = {}  # by id, in the latest turn that has it
    named = []
    for message in messages:
        calls = message.get("tool_calls", ())
        names |= {call["id"]: [] for call in calls}
        for call in calls:
            names[call["id"]].append(call["function"]["name"])
        if message["role"] == "tool":
            waiting = names[message["tool_call_id"]]  # calls that share an id are answered in turn
            name = waiting.pop(0) if len(waiting) > 1 else waiting[0]
            message = message | {"name": name, "content": message["content"] or NO_RESULT}
        named.append(message)
    return named


def with_turns_closed(messages: list[Message]) -> list[Message]:
    """Where results are part of the model's turn, a user's words that follow them would be too."""
    closed = messages[:1]
    for previous, message in pairwise(messages):
        if previous["role"] == "tool" and message["role"] not in ("tool", "assistant"):
            closed.append({"role": "assistant", "content": ""})
        closed.append(message)
    return closed


def with_reasoning_as_thinking(messages: list[Message]) -> list[Message]:
    """LFM2.5's templates look for it under that name."""
    return [
        each | {"thinking": each["reasoning_content"]} if "reasoning_content" in each else each
        for each in messages
    ]


def opening_length(messages: list[Message]) -> int:
    """How many system messages the chat starts with."""
    return len(list(takewhile(lambda message: message["role"] == "system", messages)))


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """At the start. Later ones keep their places."""
    count = opening_length(messages)
    text = _join("\n\n", *(message["content"] for message in messages[:count]))
    return [{"role": "system", "content": text}, *messages[count:]] if count else messages


def with_late_system_from_user(messages: list[Message]) -> list[Message]:
    count = opening_length(messages)
    late = (
        each | {"role": "user"} if each["role"] == "system" else each for each in messages[count:]
    )
    return [*messages[:count], *late]


def with_user_first(messages: list[Message]) -> list[Message]:
    """An empty turn, before an assistant who speaks first."""
    count = opening_length(messages)
    if count == len(messages) or messages[count]["role"] != "assistant":
        return messages
    return [*messages[:count], {"role": "user", "content": ""}, *messages[count:]]


def with_instructions(messages: list[Message], instructions: str) -> list[Message]:
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": instructions}, *messages]
    return [first | {"content": _join("\n\n", first["content"], instructions)}, *rest]


def without_system_role(messages: list[Message]) -> list[Message]:
    first, *rest = messages
    if first["role"] != "system":
        return messages
    if rest and rest[0]["role"] == "user":
        return [
            rest[0] | {"content": _join("\n\n", first["content"], rest[0]["content"])},
            *rest[1:],
        ]
    return [first | {"role": "user"}, *rest]


def with_calls_as_content(messages: list[Message], syntax: CallSyntax) -> list[Message]:
    copies = list(map(dict, messages))
    for message in copies:
        if "tool_calls" in message:
            calls = syntax.write([call["function"] for call in message.pop("tool_calls")])
            message["content"] = _join("\n", message["content"], calls)
    return copies


def with_worded_results(messages: list[Message], role: str) -> list[Message]:
    """Adjacent results share a turn."""
    turns: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = [RESULT.format(message["content"]) for message in group]
            turns.append({"role": role, "content": _join("\n", *results, AFTER_RESULTS)})
        else:
            turns += group
    return turns


def alternating(messages: list[Message]) -> list[Message]:
    """Neighbours with one role share a turn."""
    turns = []
    for role, group in groupby(messages, lambda message: message["role"]):
        same = list(group)
        if role == "tool" or any("tool_calls" in message for message in same[:-1]):
            turns += same
        else:
            turns.append(same[-1] | {"content": _join("\n\n", *(each["content"] for each in same))})
    return turns


def _join(gap: str, *texts: str) -> str:
    return gap.join(filter(None, texts))
