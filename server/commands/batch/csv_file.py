"""Tables as people save them: their dialect, their records, and what their quotation marks mean."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic_core import to_json

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.files import read_lines

BOM = "\ufeff"
FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
NUMBER = re.compile(r"[+-]?(\d+[.,]|[.,])*\d+([eE][+-]?\d+)?%?")
HINT = re.compile(rb'(\xef\xbb\xbf)?"?sep=.{0,50}[\r\n]', re.IGNORECASE)
log = logging.getLogger(__name__)

QUOTES = ("csv", "text")
# Texts seldom hold these, so many programs write such tables with no quoting.
OFTEN_UNQUOTED = "\t|"
CHOOSE = "pass --quotes csv if quotation marks enclose cells, or --quotes text if they are text"


class Dialect(NamedTuple):
    delimiter: str = ","
    ending: str = "\r\n"
    has_bom: bool = False
    has_hint: bool = False  # a first line such as `sep=;`, which tells Excel the delimiter

    @classmethod
    def of(cls, first_line: bytes, delimiter: str) -> Self:
        is_unix = first_line.endswith(b"\n") and not first_line.endswith(b"\r\n")
        has_bom, has_hint = first_line.startswith(BOM.encode()), bool(HINT.match(first_line))
        return cls(delimiter, "\n" if is_unix else "\r\n", has_bom, has_hint)

    def header(self, names: Iterable[str]) -> bytes:
        hint = f"sep={self.delimiter}{self.ending}" if self.has_hint else ""
        return (BOM * self.has_bom + hint).encode() + self.line(names)

    def line(self, values: Iterable[object]) -> bytes:
        """Every cell is quoted, so that a record that was cut cannot pass for a whole one."""
        cells = (cell(each).replace('"', '""') for each in values)
        return ('"' + f'"{self.delimiter}"'.join(cells) + '"' + self.ending).encode()


def cell(value: object) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    text = value if isinstance(value, str) else "" if value is None else to_json(value).decode()
    text = text.replace("\0", "\ufffd")
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text


def read_cells(lines: Iterable[str], **dialect: Any) -> Iterator[list[str]]:
    csv.field_size_limit(2**31 - 1)  # the module's own is 131,072 characters
    return csv.reader(lines, **dialect)


class CsvRecord(NamedTuple):
    line: int  # on which it starts
    lines: list[str]
    cells: list[str]
    error: str | None = None  # which ends the reading


def read_records(lines: Iterable[str], line: int = 1, **dialect: Any) -> Iterator[CsvRecord]:
    taken: list[str] = []

    def take() -> Iterator[str]:
        for text in lines:
            taken.append(text)
            yield text

    try:
        for cells in read_cells(take(), strict=True, **dialect):
            yield CsvRecord(line, taken.copy(), cells)
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        yield CsvRecord(line, taken, [], str(error))


def with_spaces(record: CsvRecord, are_quoted: bool) -> list[str]:
    """Its cells, with the spaces that start them. Those before an opening quotation mark are no part of a cell."""
    text, at, cells = "".join(record.lines), 0, []
    for cell in record.cells:
        start = at
        while text.startswith(" ", at):
            at += 1
        if are_quoted and text.startswith('"', at):
            at += len(cell) + cell.count('"') + 2
            cells.append(cell)
        else:
            at += len(cell)
            cells.append(text[start:at])
        at += 1
    return cells


def is_spaced(header: str, delimiter: str) -> bool:
    """Whether a space follows each delimiter. The table's spaces are then its layout, and no cell's."""
    bare = re.sub('"[^"]*"', "x", header).rstrip(f"{delimiter} \r\n")
    return 0 < bare.count(delimiter) == bare.count(f"{delimiter} ")


class CsvReader:
    """The part of a file below its header."""

    def __init__(
        self, path: Path, header_line: int, delimiter: str, width: int, quotes: str | None
    ) -> None:
        self._path, self._header_line, self._width = path, header_line, width
        self.delimiter = delimiter
        self._quotes = quotes or self._infer_quotes()

    def read(self, keep_spaces: bool) -> Iterator[CsvRecord]:
        for record in self._records(self._quotes):
            if record.error:
                rule = "a quotation mark must open and close a whole cell, and be doubled within it"
                advice = f"{rule}. If they are all part of the text, pass --quotes text"
                raise LlamitaError(f"{self._path}, line {record.line}: {record.error}; {advice}")
            if keep_spaces:
                record = record._replace(cells=with_spaces(record, self._quotes == "csv"))
            yield record

    def _records(self, quotes: str) -> Iterator[CsvRecord]:
        quoting = csv.QUOTE_MINIMAL if quotes == "csv" else csv.QUOTE_NONE
        dialect = {"delimiter": self.delimiter, "quoting": quoting, "skipinitialspace": True}
        return read_records(self._lines(), self._header_line + 1, **dialect)

    def _lines(self) -> Iterator[str]:
        return islice(read_lines(self._path), self._header_line, None)

    def _infer_quotes(self) -> str:
        doubt = next(filter(self._may_have_bare_quotes, self._records("csv")), None)
        if not doubt:
            return "csv"
        where = f"{self._path}, line {doubt.line}"
        problem = f"{where}: quotation marks join what may be separate rows or cells"
        if self.delimiter not in OFTEN_UNQUOTED:
            if not doubt.error:
                log.warning("%s. If they are part of the text, pass --quotes text", problem)
            return "csv"
        # A line that starts with a tab may be indented text, and in one column any line is a whole row.
        quoted = (line for line in self._lines() if '"' in line)
        are_rows = all(self._is_whole(line) and line[0] != "\t" for line in quoted)
        if are_rows and (doubt.error or self._width > 1):
            log.warning("%s has a bare quotation mark, so all are read as part of the text", where)
            return "text"
        if doubt.error:
            return "csv"
        raise LlamitaError(f"{problem}: {CHOOSE}")

    def _may_have_bare_quotes(self, record: CsvRecord) -> bool:
        lines = [line for line in record.lines if '"' in line]
        is_joined = len(lines) > 1 or (bool(lines) and len(record.cells) < self._width)
        return bool(record.error) or (is_joined and all(map(self._is_whole, lines)))

    def _is_whole(self, line: str) -> bool:
        return line.count(self.delimiter) + 1 >= self._width
