"""The rows of an input file, read one at a time: JSON Lines, or a table with a header."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.batch.csv_file import CsvReader, Dialect, is_spaced, read_cells
from llamita.server.commands.files import read_lines
from llamita.server.commands.output import Json

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TAB_SUFFIXES = (".tsv", ".tab")
NOT_TEXT = (".xlsx", ".xls", ".ods", ".parquet")
DELIMITERS = ",;\t|"
HEADER_LINES = 20  # within which the header is looked for, since a title may come first
ONE_A_LINE = "write one whole object on each line"


class InputRow(NamedTuple):
    number: int  # from 1, without blank rows
    fields: Json
    fault: str | None = None
    cells: list[str | None] | None = None  # of a table: one for each column, with or without a name

    def get(self, name: str) -> Any:
        """A name's letter case counts only where it tells two fields apart."""
        if name in self.fields:
            return self.fields[name]
        name = folded(name)
        return next((value for key, value in self.fields.items() if folded(key) == name), None)


def folded(name: str) -> str:
    return " ".join(name.replace("\ufeff", "").split()).casefold()


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


class InputFile:
    """The prompt names the `needed` fields, and perhaps the `possible` ones. They tell which line is the header."""

    def __init__(
        self,
        path: Path,
        needed: Collection[str],
        possible: Collection[str] = (),
        quotes: str | None = None,
    ) -> None:
        if path.exists() and not path.is_file():
            raise LlamitaError(f"{path} must be a file, since it is read more than once")
        if path.suffix.lower() in NOT_TEXT:
            raise LlamitaError(f"{path} is not text: save it as CSV in UTF-8, or as JSON Lines")
        self._path = path
        self.dialect = Dialect()
        with closing(read_lines(path)) as lines:
            head = list(islice(lines, HEADER_LINES))
        start = "".join(head).lstrip()
        if re.match(r"\[\s*\{", start):
            raise LlamitaError(f"{path} is one JSON array: {ONE_A_LINE}")
        self._table: CsvReader | None = None
        if not start.startswith("{") and path.suffix.lower() not in JSON_SUFFIXES:
            line, delimiter, self.columns = self._find_header(head, needed, possible)
            # A row may well end with the last column that has a name.
            width = max(place for place, name in enumerate(self.columns, 1) if name)
            self._table = CsvReader(path, line, delimiter, width, quotes)
            self._is_spaced = is_spaced(head[line - 1], delimiter)
            self.present = _among(possible, self.columns)
            with path.open(encoding="utf-8", newline="") as file:
                self.dialect = Dialect.of(file.readline().encode(), delimiter)
        elif quotes:
            raise LlamitaError(f"--quotes is for a table, and {path} is JSON Lines")
        else:
            self.present = _among(possible, (name for row in self.read() for name in row.fields))
            self.columns = list(dict.fromkeys([*needed, *self.present]))
        self._stamp = _stamp(path)

    def read(self, keep_spaces: bool = True) -> Iterator[InputRow]:
        if self._table:
            return self._rows(self._table, keep_spaces and not self._is_spaced)
        return (InputRow(number, *record) for number, record in enumerate(self._objects(), 1))

    def may_have(self, field: str) -> bool:
        return not self._table or bool(_among([field], self.columns))

    def check_unchanged(self) -> None:
        if _stamp(self._path) != self._stamp:
            raise LlamitaError(f"{self._path} changed while the batch ran: run the command again")

    def _objects(self) -> Iterator[tuple[Json, str | None]]:
        for number, line in enumerate(read_lines(self._path), 1):
            if text := line.strip().strip("\ufeff"):  # joining files leaves such marks inside
                try:
                    value, fault = from_json(text), "an object"
                except ValueError as error:
                    value, fault = None, f"JSON: {str(error).replace('line 1 ', '')}"
                if isinstance(value, dict):
                    yield value, None
                else:
                    yield {}, f"line {number} is not {fault}; {ONE_A_LINE}"

    def _rows(self, table: CsvReader, keep_spaces: bool) -> Iterator[InputRow]:
        width, numbers = len(self.columns), count(1)
        for line, _, cells, _ in table.read(keep_spaces):
            if any(cell.strip() for cell in cells):
                fault = None
                if any(cell.strip() for cell in cells[width:]):
                    advice = f"put quotes around a text that holds {table.delimiter!r}"
                    fault = f"line {line} has {len(cells)} cells, and the header {width}: {advice}"
                named = zip(self.columns, cells, strict=False)
                fields = {name: cell for name, cell in named if name}
                yield InputRow(
                    next(numbers), fields, fault, [*cells, *[None] * (width - len(cells))]
                )

    def _find_header(
        self, head: list[str], needed: Collection[str], possible: Collection[str]
    ) -> tuple[int, str, list[str]]:
        if not needed and not possible:
            raise LlamitaError(
                f"{self._path} is a table, so it needs --prompt, such as 'Classify: {{text}}'"
            )
        # The first is that of a single column.
        delimiters = f"\t{DELIMITERS}" if self._path.suffix.lower() in TAB_SUFFIXES else DELIMITERS
        for number, line in enumerate(head, 1):
            readings = {
                each: [
                    cell.strip()
                    for cell in next(read_cells([line], delimiter=each, skipinitialspace=True))
                ]
                for each in delimiters
            }
            for delimiter, cells in sorted(readings.items(), key=lambda each: -len(each[1])):
                has_needed = set(map(folded, needed)) <= set(map(folded, cells))
                if has_needed and (needed or _among(possible, cells)):
                    if twice := [cell for cell in cells if cell and cells.count(cell) > 1]:
                        raise LlamitaError(f"{self._path} has two columns named {twice[0]!r}")
                    return number, delimiter, cells
        first = next(filter(str.strip, head), "").strip()
        names = ", ".join(map(repr, needed or possible))
        raise LlamitaError(
            f"{self._path} has no header with {names}, which --prompt names; it starts {first!r:.200}"
        )


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None


def _among(names: Collection[str], fields: Iterable[str]) -> list[str]:
    wanted = set(map(folded, names))
    found = wanted.intersection(map(folded, fields)) if wanted else wanted
    return [name for name in names if folded(name) in found]
