"""A request's result, and its record. That holds the request's digest, so the file alone says what is done."""

import json
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple, Protocol

from pydantic_core import from_json, to_json

from llamita.server.commands.batch.requests import CLASSIFY, URLS, BatchRequest, BatchSpec
from llamita.server.commands.output import Json

LINE_ENDS = re.compile("[\x85\u2028\u2029]")  # to some readers
NOT_RESULTS = "holds something other than this batch's results"


class Result(NamedTuple):
    request: BatchRequest
    status: int  # as HTTP would give it
    body: Json

    @classmethod
    def failure(
        cls, request: BatchRequest, message: str, status: int = 400, param: str | None = None
    ) -> "Result":
        kind = "server_error" if status >= 500 else "invalid_request_error"
        error = {"message": message, "type": kind, "param": param, "code": None}
        return cls(request, status, {"error": error})

    @classmethod
    def refusal(cls, request: BatchRequest) -> "Result | None":
        """Of a request that no model need see."""
        if request.fault:
            return cls.failure(request, request.fault)
        if request.url not in URLS:
            return cls.failure(
                request, f"url is {request.url!r:.64}: use {', '.join(URLS)}", param="url"
            )
        return None

    @property
    def error(self) -> Json | None:
        return self.body["error"] if self.status >= 400 else None

    def of_row(self) -> Json:
        """The fields that follow the row's own."""
        output, reason, error = None, None, self.error and self.error["message"]
        if self.error and self.request.url == CLASSIFY:
            error = self.error["message"].replace(
                "send truncate_prompt_tokens: -1", "pass --truncate true"
            )
        elif self.request.url == CLASSIFY:
            found = self.body["data"][0]
            probs = dict(zip(self.body["labels"], found["probs"], strict=True))
            output = {"label": found["label"], "probs": probs}
            reason = "length" if found.get("truncated") else "stop"
        elif not self.error:
            choice = self.body["choices"][0]
            output, reason = choice["message"]["content"], choice["finish_reason"]
            output = from_json(output) if "response_format" in self.request.body else output
        return {
            "output": output,
            "finish_reason": reason,
            "error": error,
            "digest": self.request.digest,
        }


class BatchClient(Protocol):
    """Has the requests answered, in this process or by a server."""

    setup: object  # names the models

    def labels(self, pairs: bool) -> Sequence[str]:
        """If it is a classifier that answers rows. It may download the models, as may `checksum`."""

    def check(self, batch: BatchSpec) -> None:
        return None

    def checksum(self) -> str:
        """Of the models' files."""

    def answer(
        self, batch: BatchSpec, requests: Iterable[BatchRequest]
    ) -> Generator[Result, None, None]:
        """In the order in which they end."""


class ForeignFile(Exception):
    """The file of results is not this batch's. The message follows its name."""

    def __init__(self, problem: str = NOT_RESULTS, remedy: str | None = None) -> None:
        advice = f"{remedy}, or name another file" if remedy else "name another file, or remove it"
        super().__init__(f"{problem}: {advice}")


class StoredResult(NamedTuple):
    id: str
    digest: str
    failed: bool
    cut: bool = False  # by the limit on tokens
    cells: Json | None = None  # of a table, by their columns, or else the row's fields
    resaved: bool = False  # by another program

    @classmethod
    def of_row(cls, fields: Json) -> "StoredResult":
        is_cut = fields["finish_reason"] == "length"
        return cls(str(fields["id"]), fields["digest"], bool(fields["error"]), is_cut)


class ResultFormat(Protocol):
    """How a file holds results. By default, as JSON Lines."""

    ending: bytes = b"\n"  # of every record

    @property
    def header(self) -> bytes:
        return b""

    def stored(self, file: BinaryIO) -> "ResultFormat":
        """Reads the file's header, and gives the format that it has. Raises EOFError at one that was cut."""
        return self

    def opening(self, request: BatchRequest) -> bytes:
        """What its record starts with, whatever the result."""

    def write(self, result: Result) -> bytes: ...

    def read(self, lines: Iterable[str]) -> Iterator[StoredResult]:
        """Raises ValueError or LookupError at a record that is not its own, and stops at one that was cut."""


class OpenAiJsonl(ResultFormat):
    def opening(self, request: BatchRequest) -> bytes:
        return b'{"id":"batch_req_'

    def write(self, result: Result) -> bytes:
        response = {"status_code": result.status, "request_id": result.body.get("id", "")}
        error = result.error and {
            "code": result.error.get("code") or result.error.get("type"),
            "message": result.error["message"],
        }
        record = {
            "id": f"batch_req_{result.request.digest}",
            "custom_id": result.request.id,
            "response": response | {"body": result.body},
            "error": error,
        }
        return _json_line(record)

    def read(self, lines: Iterable[str]) -> Iterator[StoredResult]:
        for record in map(json.loads, lines):
            digest = record["id"].removeprefix("batch_req_")
            yield StoredResult(str(record["custom_id"]), digest, bool(record["error"]))


class RowJsonl(ResultFormat):
    def opening(self, request: BatchRequest) -> bytes:
        start = _json_line({"id": request.id, "input": request.row.fields})
        return start.removesuffix(b"}\n") + b',"output":'

    def write(self, result: Result) -> bytes:
        return _json_line(
            {"id": result.request.id, "input": result.request.row.fields} | result.of_row()
        )

    def read(self, lines: Iterable[str]) -> Iterator[StoredResult]:
        for record in map(json.loads, lines):
            yield StoredResult.of_row(record)._replace(cells=dict(record["input"]))


def _json_line(record: Json) -> bytes:
    text = to_json(record, inf_nan_mode="null").decode()
    return LINE_ENDS.sub(lambda found: json.dumps(found[0])[1:-1], text).encode() + b"\n"
