"""`--prompts FILE`: text with a prompt on each line, or JSON records."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.model.utils.json_files import refusing
from llamita.server.commands.files import read_text
from llamita.server.commands.output import Json

Prompt = str | list[int] | list[Json]  # text, token ids or messages

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
# The first found wins.
PROMPT_KEYS = ("messages", "conversations", "prompt", "instruction", "question", "text", "input")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
STARTS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*[{"])')
BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # joining files leaves byte-order marks inside


def read_prompts(path: Path) -> list[Prompt]:
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise LlamitaError(
            f"{path} is a table: save its prompts as text, one a line, or as JSON Lines"
        )
    text = read_text(path)
    prompts: list[Prompt] = []
    if path.suffix.lower() in JSON_SUFFIXES or STARTS_AS_JSON.match(text):
        for where, record in _records(path, text):
            with refusing(f"{path}, {where}", ValueError):
                prompts.append(_prompt_of(record))
    else:
        prompts += filter(None, (line.strip("\ufeff").strip() for line in text.split("\n")))
    if not prompts:
        raise LlamitaError(f"{path} holds no prompts")
    return prompts


def _records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """JSON values one after another, on one line each or indented, or all in one array."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (gap := BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        with (
            # Too long a number, or too deep a nesting.
            refusing(f"{path}, line {line}", ValueError, RecursionError),
            refusing(f"{path} is not valid JSON", json.JSONDecodeError),
        ):
            value, end = decoder.raw_decode(text, start)
        if isinstance(value, list) and not _is_list_prompt(value):
            for index, item in enumerate(value, 1):
                yield f"item {index} of the list at line {line}", item
        else:
            yield f"line {line}", value


def _is_list_prompt(value: list[Any]) -> bool:
    are_ids = all(type(item) is int for item in value)
    return bool(value) and (are_ids or _all_have("role", value))


def _all_have(key: str, items: list[Any]) -> bool:
    return all(isinstance(item, dict) and key in item for item in items)


def _message_of(turn: Json) -> Json:
    role = SHAREGPT_ROLES.get(str(turn["from"]), turn["from"])
    return {"role": role, "content": turn.get("value")}


def _prompt_of(record: Any) -> Prompt:
    if isinstance(record, dict):
        fields = {key.strip().lower(): value for key, value in record.items() if value is not None}
        match fields:
            case {"body": dict(body)}:  # OpenAI's batch files
                return _prompt_of(body)
            case {"instruction": str(instruction), "input": str(context)} if (
                "prompt" not in fields
            ):  # Alpaca
                record = f"{instruction}\n\n{context}".strip()
            case {"conversations": list(turns)} if _all_have("from", turns):
                record = list(map(_message_of, turns))
            case _ if key := next((key for key in PROMPT_KEYS if key in fields), None):
                record = fields[key]
            case _:
                raise ValueError(
                    f"no prompt among the keys with a value, {list(fields)}: use {', '.join(PROMPT_KEYS)}"
                )

    if isinstance(record, str) and record.strip():
        return record
    if not isinstance(record, list) or not _is_list_prompt(record):
        raise ValueError(
            f"{json.dumps(record):.60} is not a prompt: use text, token ids or a list of messages"
        )
    # A training example ends with its answer, which is the server's to write.
    while record and isinstance(record[-1], dict) and record[-1]["role"] == "assistant":
        record = record[:-1]
    if not record:
        raise ValueError("all the messages are the assistant's")
    if any(
        isinstance(each, dict) and each["role"] != "assistant" and not each.get("content")
        for each in record
    ):
        raise ValueError("a message has no content")
    return list(record)
