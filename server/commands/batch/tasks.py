"""What a row asks for: a request in OpenAI's batch form, or a prompt filled in from its fields."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.batch.disk_map import DiskMap
from llamita.server.commands.batch.rows import Input, Json, Row, is_missing
from llamita.server.commands.batch.template import Template

CHAT, EMBEDDINGS, CLASSIFY = "/v1/chat/completions", "/v1/embeddings", "/v1/classify"
URLS = (CHAT, "/v1/completions", "/v1/responses", EMBEDDINGS, CLASSIFY)
CLASSIFYING = (
    "classify",
    "rerank",
)  # models' tasks, as they are preferred. A reranker has one label
OPTIONS = ("temperature", "max_tokens", "seed", "response_format")  # a digest depends on this order
REQUEST_DIGITS = 24  # of a digest's 32. The rest are of the models' files


class Task(NamedTuple):
    id: str | int
    row: Row
    url: str
    body: Json
    fault: str | None  # why it cannot be run
    digest: str  # of all that decides its result, by which a later run knows that it is done


@dataclass(frozen=True)
class Batch:
    rows: Input
    template: Template | None
    options: Json  # of each request that the template makes
    id_field: str
    setup: object  # names the models
    checksum: str  # of their files
    labels: Sequence[str] = ()  # if a classifier answers the template
    # Of the results. Version 1 had no checksum, sampled under a schema, gave all rows one --seed, and dropped
    # the spaces that start a cell.
    version: int = 2

    def tasks(self) -> Iterator[Task]:
        """A row with no id goes by its number, which must not pass for another's id."""
        keep_spaces = self.version > 1
        has_ids = self.rows.may_have(self.id_field) and any(
            self._id_of(row) is not None for row in self.rows.read(keep_spaces)
        )
        with DiskMap() as ids:
            for row in self.rows.read(keep_spaces):
                if (id := self._id_of(row)) is None:
                    id = f"row {row.number}" if has_ids else row.number
                if has_ids and not ids.add(repr(id)) and not row.fault:
                    row = row._replace(fault=f"row {row.number} has the id of an earlier row")
                yield self.task(id, row)

    def trial(self) -> Task:
        """Of a row that is sure to fit, so that a bad option stops the command, and does not fail every row."""
        assert self.template
        task = self.task(0, Row(0, dict.fromkeys(self.template.fields, "a")))
        return task._replace(body=task.body | self.options)

    def task(self, id: str | int, row: Row) -> Task:
        url, body, fault = "", Json(), row.fault
        try:
            if not fault and self.template and self.labels:
                texts = self.template.texts(row)
                url, body = CLASSIFY, {"input": texts if len(texts) == 1 else [texts]}
            elif not fault and self.template:
                url, body = CHAT, self._options_for(id) | {"messages": self.template.messages(row)}
            elif not fault:
                url, body = _request(row)
        except LlamitaError as error:
            fault = str(error)
        if url not in (EMBEDDINGS, CLASSIFY) and body.get("seed") is None:
            body["seed"] = xxh3_64_intdigest(str(id).encode())
        digest = xxh3_128_hexdigest(json.dumps([self.setup, id, url, body, fault]).encode())
        if self.version > 1:
            digest = (digest[:REQUEST_DIGITS] + self.checksum)[: len(digest)]
        return Task(id, row, url, body, fault, digest)

    def _options_for(self, id: str | int) -> Json:
        options = dict(self.options)
        if self.version > 1 and "response_format" in options:
            options.setdefault("temperature", 0.0)  # a label must not be drawn by lot
        if self.version > 1 and "seed" in options:
            options["seed"] = xxh3_64_intdigest(f"{options['seed']} {id}".encode())
        return {name: options[name] for name in OPTIONS if name in options}

    def _id_of(self, row: Row) -> str | int | None:
        id = row.get(self.id_field)
        if is_missing(id) or id == "" or (self.version > 1 and str(id).isspace()):
            return None
        return id if type(id) in (str, int) else json.dumps(id)


def _request(row: Row) -> tuple[str, Json]:
    match row.fields:
        case {"url": str(url), "body": dict(body)}:
            return url, body | {"stream": False}
    raise LlamitaError(
        f"row {row.number} needs a url and a body, or else the command needs --prompt"
    )
