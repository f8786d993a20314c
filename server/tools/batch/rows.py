"""The rows of an input file, read one at a time: JSON Lines, or a table with a header."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

from llamita.kernels.errors import LlamitaError
from llamita.server.tools.text_file import read_lines

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
NOT_TEXT = (".xlsx", ".xls", ".ods", ".parquet")
DELIMITERS = ",;\t|"
HEADER_LINES = 20  # within which the header is looked for, since a title may come first
ONE_A_LINE = "write one whole object on each line"
MAX_CELL = 1 << 24  # characters


class Row(NamedTuple):
    number: int  # from 1, without blank rows
    fields: dict[str, Any]
    fault: str | None = None

    def get(self, name: str) -> Any:
        """A name's letter case counts only where it tells two fields apart."""
        similar = (value for key, value in self.fields.items() if folded(key) == folded(name))
        return self.fields.get(name, next(similar, None))


def folded(name: str) -> str:
    return " ".join(name.replace("\ufeff", "").split()).casefold()


class Input:
    """`needed` are the fields that the prompt names. They tell which line is the header, and its delimiter."""

    def __init__(self, path: Path, needed: Collection[str]) -> None:
        if path.exists() and not path.is_file():
            raise LlamitaError(f"{path} must be a file, since it is read more than once")
        if path.suffix.lower() in NOT_TEXT:
            raise LlamitaError(f"{path} is not text: save it as CSV in UTF-8, or as JSON Lines")
        self._path = path
        with closing(read_lines(path)) as lines:
            head = list(islice(lines, HEADER_LINES))
        start = "".join(head).lstrip()
        if re.match(r"\[\s*\{", start):
            raise LlamitaError(f"{path} is one JSON array: {ONE_A_LINE}")
        self.is_table = not start.startswith("{") and path.suffix.lower() not in JSON_SUFFIXES
        self.columns = list(needed)
        if self.is_table:
            self._header_line, self._delimiter, self.columns = self._find_header(head, needed)

    def __iter__(self) -> Iterator[Row]:
        records = self._cells() if self.is_table else self._objects()
        return (Row(number, *record) for number, record in enumerate(records, 1))

    def _objects(self) -> Iterator[tuple[dict[str, Any], str | None]]:
        for number, line in enumerate(read_lines(self._path), 1):
            if text := line.strip().strip("\ufeff"):  # joining files leaves such marks inside
                try:
                    value = from_json(text)
                except ValueError as error:
                    yield (
                        {},
                        f"line {number} is not JSON: {str(error).replace('line 1 ', '')}; {ONE_A_LINE}",
                    )
                else:
                    is_object = isinstance(value, dict)
                    yield (
                        (value, None)
                        if is_object
                        else ({}, f"line {number} is not an object; {ONE_A_LINE}")
                    )

    def _cells(self) -> Iterator[tuple[dict[str, Any], str | None]]:
        csv.field_size_limit(MAX_CELL)
        lines = islice(read_lines(self._path), self._header_line, None)
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True)
        line, width = self._header_line + 1, len(self.columns)
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    fault = None
                    if any(cell.strip() for cell in cells[width:]):
                        advice = f"put quotes around a text that holds {self._delimiter!r}"
                        fault = (
                            f"line {line} has {len(cells)} cells, and the header {width}: {advice}"
                        )
                    named = zip(self.columns, cells, strict=False)
                    yield {name: cell for name, cell in named if name}, fault
                line = self._header_line + reader.line_num + 1
        except csv.Error as error:
            advice = "a quotation mark must open and close a whole cell, and be doubled within it"
            raise LlamitaError(f"{self._path}, line {line}: {error}; {advice}") from None

    def _find_header(self, head: list[str], needed: Collection[str]) -> tuple[int, str, list[str]]:
        if not needed:
            raise LlamitaError(
                f"{self._path} is a table, so it needs --prompt, such as 'Classify: {{text}}'"
            )
        for number, line in enumerate(head, 1):
            readings = {
                each: [
                    cell.strip()
                    for cell in next(csv.reader([line], delimiter=each, skipinitialspace=True))
                ]
                for each in DELIMITERS
            }
            for delimiter, cells in sorted(readings.items(), key=lambda each: -len(each[1])):
                if set(map(folded, needed)) <= set(map(folded, cells)):
                    while not cells[-1]:
                        cells.pop()
                    if twice := [cell for cell in cells if cell and cells.count(cell) > 1]:
                        raise LlamitaError(f"{self._path} has two columns named {twice[0]!r}")
                    return number, delimiter, cells
        first = next(filter(str.strip, head), "").strip()
        names = ", ".join(map(repr, needed))
        raise LlamitaError(
            f"{self._path} has no header with {names}, which --prompt names; it starts {first!r:.200}"
        )
