"""Results as JSON Lines. Each record holds its task's digest, so the file alone says what is done."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple, Protocol

from pydantic_core import from_json, to_json

from llamita.server.commands.batch.dialect import cell
from llamita.server.commands.batch.rows import Json
from llamita.server.commands.batch.tasks import CLASSIFY, URLS, Task

LINE_ENDS = re.compile("[\x85\u2028\u2029]")  # to some readers


class Result(NamedTuple):
    task: Task
    status: int  # as HTTP would give it
    body: Json

    @classmethod
    def failure(
        cls, task: Task, message: str, status: int = 400, param: str | None = None
    ) -> "Result":
        kind = "server_error" if status >= 500 else "invalid_request_error"
        error = {"message": message, "type": kind, "param": param, "code": None}
        return cls(task, status, {"error": error})

    @classmethod
    def refusal(cls, task: Task) -> "Result | None":
        """Of a task that no model need see."""
        if task.fault:
            return cls.failure(task, task.fault)
        if task.url not in URLS:
            return cls.failure(task, f"url is {task.url!r:.64}: use {', '.join(URLS)}", param="url")
        return None

    @property
    def error(self) -> Json | None:
        return self.body["error"] if self.status >= 400 else None

    def of_row(self) -> Json:
        """The fields that follow the row's own."""
        output, reason, error = None, None, self.error and self.error["message"]
        if self.error and self.task.url == CLASSIFY:
            error = self.error["message"].replace(
                "send truncate_prompt_tokens: -1", "pass --truncate true"
            )
        elif self.task.url == CLASSIFY:
            found = self.body["data"][0]
            probs = dict(zip(self.body["labels"], found["probs"], strict=True))
            output = {"label": found["label"], "probs": probs}
            reason = "length" if found.get("truncated") else "stop"
        elif not self.error:
            choice = self.body["choices"][0]
            output, reason = choice["message"]["content"], choice["finish_reason"]
            output = from_json(output) if "response_format" in self.task.body else output
        return {
            "output": output,
            "finish_reason": reason,
            "error": error,
            "digest": self.task.digest,
        }


class Done(NamedTuple):
    id: str
    digest: str
    failed: bool
    cut: bool = False  # by the limit on tokens
    cells: Json | None = None  # of a table, by their columns, or else the row's fields
    resaved: bool = False  # by another program

    @classmethod
    def of_row(cls, fields: Json) -> "Done":
        is_cut = fields["finish_reason"] == "length"
        return cls(str(fields["id"]), fields["digest"], bool(fields["error"]), is_cut)

    def is_of(self, task: Task) -> bool:
        return self.id in (str(task.id), cell(task.id))


class Layout(Protocol):
    @property
    def header(self) -> bytes: ...

    @property
    def ending(self) -> bytes:
        """Of every record."""

    def stored(self, file: BinaryIO) -> "Layout":
        """Reads the file's header, and gives the layout that it has. Raises EOFError at one that was cut."""

    def opening(self, task: Task) -> bytes:
        """What its record starts with, whatever the result."""

    def write(self, result: Result) -> bytes: ...

    def read(self, lines: Iterable[str]) -> Iterator[Done]:
        """Raises ValueError or LookupError at a record that is not its own, and stops at one that was cut."""


class OpenAiLines:
    header, ending = b"", b"\n"

    def stored(self, file: BinaryIO) -> Layout:
        return self

    def opening(self, task: Task) -> bytes:
        return b'{"id":"batch_req_'

    def write(self, result: Result) -> bytes:
        response = {"status_code": result.status, "request_id": result.body.get("id", "")}
        error = result.error and {
            "code": result.error.get("code") or result.error.get("type"),
            "message": result.error["message"],
        }
        record = {
            "id": f"batch_req_{result.task.digest}",
            "custom_id": result.task.id,
            "response": response | {"body": result.body},
            "error": error,
        }
        return _json_line(record)

    def read(self, lines: Iterable[str]) -> Iterator[Done]:
        for record in map(json.loads, lines):
            digest = record["id"].removeprefix("batch_req_")
            yield Done(str(record["custom_id"]), digest, bool(record["error"]))


class RowLines:
    header, ending = b"", b"\n"

    def stored(self, file: BinaryIO) -> Layout:
        return self

    def opening(self, task: Task) -> bytes:
        start = _json_line({"id": task.id, "input": task.row.fields})
        return start.removesuffix(b"}\n") + b',"output":'

    def write(self, result: Result) -> bytes:
        return _json_line({"id": result.task.id, "input": result.task.row.fields} | result.of_row())

    def read(self, lines: Iterable[str]) -> Iterator[Done]:
        for record in map(json.loads, lines):
            yield Done.of_row(record)._replace(cells=dict(record["input"]))


def _json_line(record: Json) -> bytes:
    text = to_json(record, inf_nan_mode="null").decode()
    return LINE_ENDS.sub(lambda found: json.dumps(found[0])[1:-1], text).encode() + b"\n"
