"""What a row asks for: a request in OpenAI's batch form, or a prompt filled in from its fields."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.batch.disk_map import DiskMap
from llamita.server.commands.batch.input_file import InputFile, InputRow, is_missing
from llamita.server.commands.output import Json

BRACES = re.compile(r"\{(\{)?([^{}\n]*)\}(?(1)\})")  # one pair, or two
# A name that can only be a field's. Any other, as in an example of JSON, is text unless the rows have it.
PLAIN_NAME = re.compile(r"\w([^\"':,]|(?<=\w)'(?=[\w ]))*")
CHAT, EMBEDDINGS, CLASSIFY = "/v1/chat/completions", "/v1/embeddings", "/v1/classify"
URLS = (CHAT, "/v1/completions", "/v1/responses", EMBEDDINGS, CLASSIFY)
CLASSIFYING = ("classify", "rerank")  # kinds of model, as preferred. A reranker has one label
OPTIONS = ("temperature", "max_tokens", "seed", "response_format")  # a digest depends on this order
REQUEST_DIGITS = 24  # of a digest's 32. The rest are of the models' files


def names_in(prompt: str) -> tuple[list[str], list[str]]:
    """The fields in braces that the rows must have, and those that they may have."""
    found = (each[2] for each in BRACES.finditer(prompt) if not each[1] and each[2].strip())
    names = list(dict.fromkeys(found))
    needed = list(filter(PLAIN_NAME.fullmatch, names))
    return needed, [name for name in names if name not in needed]


class PromptTemplate:
    def __init__(self, prompts: Sequence[str], system: str | None, fields: Collection[str]) -> None:
        """`prompts` has one, or the two of a classifier's pair."""
        self._opening = [{"role": "system", "content": system}] if system else []
        self._prompts = prompts
        self._names = [[*filter(fields.__contains__, chain(*names_in(each)))] for each in prompts]
        self.fields = fields

    def messages(self, row: InputRow) -> list[Json]:
        return [*self._opening, {"role": "user", "content": self.texts(row)[0]}]

    def texts(self, row: InputRow) -> list[str]:
        def value(found: re.Match[str]) -> str:
            is_doubled, name = found.groups()
            if name not in self.fields and not PLAIN_NAME.fullmatch(name):
                return found[0]
            if is_doubled:
                return f"{{{name}}}"
            if is_missing(cell := row.get(name)):
                raise LlamitaError(f"row {row.number} has no {name!r}")
            return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)

        texts = [BRACES.sub(value, each) for each in self._prompts]
        for names in filter(None, self._names):
            # An answer would be made up.
            if not any(str(row.get(name)).strip() for name in names):
                raise LlamitaError(f"row {row.number} has nothing in {', '.join(map(repr, names))}")
        return texts


class BatchRequest(NamedTuple):
    id: str | int
    row: InputRow
    url: str
    body: Json
    fault: str | None  # why it cannot be run
    digest: str  # of all that decides its result, by which a later run knows that it is done


@dataclass(frozen=True)
class BatchSpec:
    rows: InputFile
    template: PromptTemplate | None
    options: Json  # of each request that the template makes
    id_field: str
    setup: object  # names the models
    checksum: str  # of their files
    labels: Sequence[str] = ()  # if a classifier answers the template
    # Of the results. Version 1 had no checksum, sampled under a schema, gave all rows one --seed, and dropped
    # the spaces that start a cell.
    version: int = 2

    def requests(self) -> Iterator[BatchRequest]:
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
                yield self.request(id, row)

    def trial(self) -> BatchRequest:
        """Of a row that is sure to fit, so that a bad option stops the command, and does not fail every row."""
        assert self.template
        request = self.request(0, InputRow(0, dict.fromkeys(self.template.fields, "a")))
        return request._replace(body=request.body | self.options)

    def request(self, id: str | int, row: InputRow) -> BatchRequest:
        url, body, fault = "", Json(), row.fault
        try:
            if not fault and self.template and self.labels:
                texts = self.template.texts(row)
                url, body = CLASSIFY, {"input": texts if len(texts) == 1 else [texts]}
            elif not fault and self.template:
                url, body = CHAT, self._options_for(id) | {"messages": self.template.messages(row)}
            elif not fault:
                url, body = _openai_request(row)
        except LlamitaError as error:
            fault = str(error)
        if url not in (EMBEDDINGS, CLASSIFY) and body.get("seed") is None:
            body["seed"] = xxh3_64_intdigest(str(id).encode())
        digest = xxh3_128_hexdigest(json.dumps([self.setup, id, url, body, fault]).encode())
        if self.version > 1:
            digest = (digest[:REQUEST_DIGITS] + self.checksum)[: len(digest)]
        return BatchRequest(id, row, url, body, fault, digest)

    def _options_for(self, id: str | int) -> Json:
        options = dict(self.options)
        if self.version > 1 and "response_format" in options:
            options.setdefault("temperature", 0.0)  # a label must not be sampled
        if self.version > 1 and "seed" in options:
            options["seed"] = xxh3_64_intdigest(f"{options['seed']} {id}".encode())
        return {name: options[name] for name in OPTIONS if name in options}

    def _id_of(self, row: InputRow) -> str | int | None:
        id = row.get(self.id_field)
        if is_missing(id) or id == "" or (self.version > 1 and str(id).isspace()):
            return None
        return id if type(id) in (str, int) else json.dumps(id)


def _openai_request(row: InputRow) -> tuple[str, Json]:
    match row.fields:
        case {"url": str(url), "body": dict(body)}:
            return url, body | {"stream": False}
    raise LlamitaError(
        f"row {row.number} needs a url and a body, or else the command needs --prompt"
    )
