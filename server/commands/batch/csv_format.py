"""Results as a table, in the input's dialect: its columns, and then those of the answer and of its schema's fields."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, BinaryIO
from urllib.parse import unquote

from pydantic_core import from_json

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.batch.csv_file import (
    HINT,
    NUMBER,
    Dialect,
    cell,
    read_cells,
    read_records,
)
from llamita.server.commands.batch.input_file import DELIMITERS, folded
from llamita.server.commands.batch.requests import BatchRequest
from llamita.server.commands.batch.results import ForeignFile, Result, StoredResult
from llamita.server.commands.output import Json, value_at

OWN = ("id", "output", "finish_reason", "error", "digest")
FieldPath = tuple[str, ...]

MOST_STEPS = 16_000  # about the columns that Excel opens


@dataclass
class CsvFormat:
    dialect: Dialect
    columns: Sequence[str]  # the input's
    id_field: str
    fields: Sequence[FieldPath]  # of an output, which are columns too
    decimal_mark: str = "."  # in those
    # Version 1 had no column for a field, nor for one of the input's that --id named or that had no name.
    version: int = 2

    def __post_init__(self) -> None:
        self.ending = self.dialect.ending.encode()
        id_field = folded(self.id_field)
        left_out = {id_field, ""} if self.version == 1 else {id_field} & {"id"}
        # Of the input's columns that follow `id`.
        self._places = [at for at, name in enumerate(self.columns) if folded(name) not in left_out]
        kept = [self.columns[place] for place in self._places]
        taken = {*OWN, *map(folded, kept if self.version > 1 else ())}
        inputs = [_free(name, "input.", taken) if folded(name) in OWN else name for name in kept]

        taken = {"", *OWN, *map(folded, inputs)}
        names = (" ".join(".".join(field).split()) for field in self.fields)
        free = (_free(name, "output.", taken) for name in names)
        self._parts = dict(zip(free, self.fields, strict=True))
        self._answers = ["output", *self._parts, "finish_reason", "error", "digest"]
        self._names = ["id", *inputs, *self._answers]
        # Of a record's cells. Several columns may have no name.
        self._keys = [name or f"\0{place}" for place, name in enumerate(self._names)]

    @property
    def header(self) -> bytes:
        return self.dialect.header(self._names)

    def stored(self, file: BinaryIO) -> "CsvFormat":
        versions = self, replace(self, dialect=Dialect(), fields=(), version=1)
        start = file.read(len(self.header) + len(versions[1].header))
        if any(each.header.startswith(start) and each.header != start for each in versions):
            raise EOFError
        file.seek(0)
        first = file.readline()
        line = (file.readline() if HINT.match(first) else first).decode("utf-8-sig")
        readings = {each: _trimmed(next(read_cells([line], delimiter=each))) for each in DELIMITERS}
        for format in versions:
            for delimiter, names in readings.items():
                if names == list(map(cell, format._names)):
                    return replace(format, dialect=Dialect.of(first, delimiter))
        found = max(readings.values(), key=len)
        if "digest" not in found:
            raise ValueError
        raise ForeignFile(f"has the columns {_shown(found)}, and not {_shown(self._names)}")

    def opening(self, request: BatchRequest) -> bytes:
        start = self.dialect.line(self._inputs(request))
        return start.removesuffix(self.ending) + self.dialect.delimiter.encode()

    def write(self, result: Result) -> bytes:
        own = result.of_row()
        return self._line(result.request, own | self._parts_of(own["output"]))

    def rewrite(self, request: BatchRequest, cells: Json) -> bytes:
        """A stored record: its answer as it stands, beside the row as the input has it."""
        try:
            parts = self._parts_of(from_json(cells["output"]) if self._parts else None)
        except ValueError:  # it was edited
            parts = self._parts_of(None)
        # A cell that says the same takes the present decimal mark.
        same = {name: each for name, each in parts.items() if _is_same(each, cells.get(name, ""))}
        return self._line(request, parts | cells | same)

    def read(self, lines: Iterable[str]) -> Iterator[StoredResult]:
        for _, saved, cells, error in read_records(lines, delimiter=self.dialect.delimiter):
            if error and "unexpected end of data" not in error:  # within a cell of several lines
                raise ValueError(error)
            if cells := _trimmed(cells):
                if len(cells) > len(self._names):
                    raise ForeignFile(f"has cells beyond its header in row {cells[0]!r:.64}")
                named = dict(zip(self._keys, cells, strict=True))
                record = "".join(saved).rstrip("\r\n").encode() + self.ending
                resaved = record != self.dialect.line(cells)
                yield StoredResult.of_row(named)._replace(cells=named, resaved=resaved)

    def carries(self, new: Json, old: Json) -> bool:
        """Whether a row's new cells hold all that someone may have typed among its old ones."""
        own = {"digest"} if new["error"] else {"digest", "error"}
        if old["finish_reason"] == "length" and new["output"].startswith(old["output"]):
            own |= {"output", "finish_reason"}
        return all(
            cell(text) == new.get(key) or (key in self._parts and _is_same(new[key], text))
            for key, text in old.items()
            if text and key not in own
        )

    def _line(self, request: BatchRequest, answer: Json) -> bytes:
        return self.dialect.line([*self._inputs(request), *map(answer.__getitem__, self._answers)])

    def _inputs(self, request: BatchRequest) -> list[object]:
        cells = request.row.cells or list(map(request.row.get, self.columns))
        return [request.id, *(cells[place] for place in self._places)]

    def _parts_of(self, output: object) -> Json:
        values = {name: value_at(output, *field) for name, field in self._parts.items()}
        return {
            name: cell(value).replace(".", self.decimal_mark) if type(value) is float else value
            for name, value in values.items()
        }


def _free(name: str, prefix: str, taken: set[str]) -> str:
    """The name, with the prefix as often as it takes. It is then taken too."""
    while folded(name) in taken:
        name = prefix + name
    taken.add(folded(name))
    return name


def _is_same(value: object, stored: str) -> bool:
    is_number = bool(NUMBER.fullmatch(stored))
    return is_number and cell(value).replace(",", ".") == stored.replace(",", ".")


def _trimmed(cells: list[str]) -> list[str]:
    """A spreadsheet may pad its lines with empty cells."""
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _shown(names: Iterable[str]) -> str:
    return f"{', '.join(names):.400}"


def fields_of(schema: Any) -> list[FieldPath]:
    """An object gives way to its own fields. An array is one field, as is an object within itself."""
    paths = list(islice(_paths(schema, schema, (), ("#",)), MOST_STEPS))
    if len(paths) == MOST_STEPS:
        raise LlamitaError("--schema has too many fields for a table: name a .jsonl as --out")
    parents = {path[:-1] for path in paths}
    return [path for path in dict.fromkeys(paths) if path and path not in parents]


def _paths(schema: Any, root: Any, path: FieldPath, within: tuple[str, ...]) -> Iterator[FieldPath]:
    yield path
    if not isinstance(schema, dict):
        return
    if isinstance(reference := schema.get("$ref"), str) and reference not in within:
        steps = unquote(reference).split("/")[1:]
        target = value_at(root, *(s.replace("~1", "/").replace("~0", "~") for s in steps))
        yield from _paths(target, root, path, (*within, reference))
    if isinstance(properties := schema.get("properties"), dict):
        for name, each in properties.items():
            yield from _paths(each, root, (*path, name), within)
    for keyword in ("allOf", "anyOf", "oneOf"):
        if isinstance(branches := schema.get(keyword), list):
            for each in branches:
                yield from _paths(each, root, path, within)
