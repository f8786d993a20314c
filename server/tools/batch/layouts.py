"""The three layouts of results. Each record holds its task's digest, so the file alone says what is done."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from pydantic_core import from_json, to_json

from llamita.server.requests.fields import Json
from llamita.server.tools.batch.table import read_cells
from llamita.server.tools.batch.tasks import Task

FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")
RESULT_COLUMNS = ("output", "finish_reason", "error", "digest")


class Result(NamedTuple):
    task: Task
    status: int  # as HTTP would give it
    body: Json

    @property
    def error(self) -> Json | None:
        return self.body["error"] if self.status >= 400 else None


class Done(NamedTuple):
    id: str
    digest: str
    failed: bool
    cut: bool = False  # by the limit on tokens

    def is_of(self, task: Task) -> bool:
        return self.id in (str(task.id), _cell(task.id))


class Layout(Protocol):
    header: bytes
    ending: bytes  # of every record

    def opening(self, task: Task) -> bytes:
        """What its record starts with, whatever the result."""

    def write(self, result: Result) -> bytes: ...

    def read(self, lines: Iterable[str]) -> Iterator[Done]:
        """Raises ValueError or LookupError at a record that is not its own, and stops at one that was cut."""


class OpenAiLines:
    header, ending = b"", b"\n"

    def opening(self, task: Task) -> bytes:
        return b'{"id":"batch_req_'

    def write(self, result: Result) -> bytes:
        response = {"status_code": result.status, "request_id": result.body.get("id", "")}
        error = result.error and {
            "code": result.error["code"] or result.error["type"],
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

    def __init__(self, has_schema: bool) -> None:
        self._has_schema = has_schema

    def opening(self, task: Task) -> bytes:
        start = _json_line({"id": task.id, "input": task.row.fields})
        return start.removesuffix(b"}\n") + b',"output":'

    def write(self, result: Result) -> bytes:
        task, fields = result.task, _row_result(result, self._has_schema)
        return _json_line({"id": task.id, "input": task.row.fields, **fields})

    def read(self, lines: Iterable[str]) -> Iterator[Done]:
        for record in map(json.loads, lines):
            yield _row_done(record["id"], record)


class RowTable:
    ending = b"\r\n"

    def __init__(self, has_schema: bool, columns: list[str]) -> None:
        self._has_schema, self._columns = has_schema, columns
        own = "id", *RESULT_COLUMNS
        names = (f"input.{name}" if name.casefold() in own else name for name in columns)
        self.header = _table_line(["id", *names, *RESULT_COLUMNS])

    def opening(self, task: Task) -> bytes:
        start = _table_line([task.id, *map(task.row.get, self._columns)])
        return start.removesuffix(self.ending) + b","

    def write(self, result: Result) -> bytes:
        task, fields = result.task, _row_result(result, self._has_schema)
        return _table_line([task.id, *map(task.row.get, self._columns), *fields.values()])

    def read(self, lines: Iterable[str]) -> Iterator[Done]:
        width = 1 + len(self._columns) + len(RESULT_COLUMNS)
        try:
            for cells in read_cells(lines, strict=True):
                if len(cells) != width:
                    raise ValueError
                own = zip(RESULT_COLUMNS, cells[-len(RESULT_COLUMNS) :], strict=True)
                yield _row_done(cells[0], dict(own))
        except csv.Error as error:
            if "unexpected end of data" not in str(error):  # within a cell of several lines
                raise ValueError from error


def _row_done(id: object, fields: Json) -> Done:
    is_cut = fields["finish_reason"] == "length"
    return Done(str(id), fields["digest"], bool(fields["error"]), is_cut)


def _row_result(result: Result, has_schema: bool) -> Json:
    output, reason, error = None, None, result.error and result.error["message"]
    if not error:
        (choice,) = result.body["choices"]
        output, reason = choice["message"]["content"], choice["finish_reason"]
        output = from_json(output) if has_schema else output
    return dict(zip(RESULT_COLUMNS, (output, reason, error, result.task.digest), strict=True))


def _json_line(record: Json) -> bytes:
    """Some readers would end a line at these three."""
    text = to_json(record, inf_nan_mode="null").decode()
    return (
        re.sub("[\x85\u2028\u2029]", lambda found: json.dumps(found[0])[1:-1], text).encode()
        + b"\n"
    )


def _table_line(values: Iterable[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(map(_cell, values))
    return line.getvalue().encode()


def _cell(value: object) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    text = value if isinstance(value, str) else "" if value is None else to_json(value).decode()
    text = text.replace("\0", "\ufffd")
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text
