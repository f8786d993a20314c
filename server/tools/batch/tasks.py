"""What a row asks for: a request in OpenAI's batch form, or a prompt filled in from its fields."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from llamita.kernels.errors import LlamitaError
from llamita.server.requests.fields import Json
from llamita.server.tools.batch.rows import Input, Row
from llamita.server.tools.batch.seen import Seen

CHAT, EMBEDDINGS = "/v1/chat/completions", "/v1/embeddings"
# Other braces, as in an example of JSON, are text. So is a name in two pairs.
FIELD = re.compile(r"\{(\{\w[^{}\"':,\n]*\})\}|\{(\w[^{}\"':,\n]*)\}")


class Task(NamedTuple):
    id: str | int
    row: Row
    url: str
    body: Json
    fault: str | None  # why it cannot be run
    digest: str  # of all that decides its result, by which a later run knows that it is done


class Template:
    def __init__(self, prompt: str, system: str | None, options: Json) -> None:
        self._prompt = prompt
        self._opening = [{"role": "system", "content": system}] if system else []
        self._options = options
        self.fields = list(dict.fromkeys(found[2] for found in FIELD.finditer(prompt) if found[2]))
        if not self.fields:
            raise LlamitaError(
                "--prompt names no field of a row: write one in braces, as in {text}"
            )

    def body(self, row: Row) -> Json:
        def value(found: re.Match[str]) -> str:
            if found[1]:
                return found[1]
            if _is_missing(cell := row.get(found[2])):
                raise LlamitaError(f"row {row.number} has no {found[2]!r}")
            return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)

        message = {"role": "user", "content": FIELD.sub(value, self._prompt)}
        if not any(
            str(row.get(name)).strip() for name in self.fields
        ):  # an answer would be made up
            raise LlamitaError(
                f"row {row.number} has nothing in {', '.join(map(repr, self.fields))}"
            )
        return self._options | {"messages": [*self._opening, message]}


def read_tasks(
    rows: Input, template: Template | None, id_field: str, setup: object
) -> Iterator[Task]:
    """`setup` names the models. A row with no id goes by its number, which must not pass for another's id."""
    has_ids = any(_id_of(row, id_field) is not None for row in rows)
    with Seen() as ids:
        for row in rows:
            if (id := _id_of(row, id_field)) is None:
                id = f"row {row.number}" if has_ids else row.number
            url, body, fault = "", Json(), row.fault
            if not ids.add(repr(id)):
                fault = fault or f"row {row.number} has the id of an earlier row"
            try:
                if not fault:
                    url, body = (CHAT, template.body(row)) if template else _request(row)
            except LlamitaError as error:
                fault = str(error)
            if url != EMBEDDINGS and body.get("seed") is None:
                body["seed"] = xxh3_64_intdigest(str(id).encode())
            digest = xxh3_128_hexdigest(json.dumps([setup, id, url, body, fault]).encode())
            yield Task(id, row, url, body, fault, digest)


def _id_of(row: Row, field: str) -> str | int | None:
    if _is_missing(id := row.get(field)) or id == "":
        return None
    return id if type(id) in (str, int) else json.dumps(id)


def _request(row: Row) -> tuple[str, Json]:
    match row.fields:
        case {"url": str(url), "body": dict(body)}:
            return url, body | {"stream": False}
    raise LlamitaError(
        f"row {row.number} needs a url and a body, or else the command needs --prompt"
    )


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))
