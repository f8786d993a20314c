"""The records of a table, and whether its quotation marks enclose cells or are part of the text."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.text_file import read_lines

log = logging.getLogger(__name__)

QUOTES = ("csv", "text")
OFTEN_UNQUOTED = (
    "\t|"  # texts seldom hold these, so many programs write such tables with no quoting
)
CHOOSE = "pass --quotes csv if quotation marks enclose cells, or --quotes text if they are text"


def read_cells(lines: Iterable[str], **dialect: Any) -> Iterator[list[str]]:
    csv.field_size_limit(2**31 - 1)  # the module's own is 131,072 characters
    return csv.reader(lines, **dialect)


class Record(NamedTuple):
    line: int  # on which it starts
    lines: list[str]
    cells: list[str]
    error: str | None = None  # which ends the reading


def with_spaces(record: Record, are_quoted: bool) -> list[str]:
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


class Table:
    """The part of a file below its header."""

    def __init__(
        self, path: Path, header_line: int, delimiter: str, width: int, quotes: str | None
    ) -> None:
        self._path, self._header_line, self._width = path, header_line, width
        self.delimiter = delimiter
        self._quotes = quotes or self._infer_quotes()

    def read(self, keep_spaces: bool) -> Iterator[Record]:
        for record in self._records(self._quotes):
            if record.error:
                rule = "a quotation mark must open and close a whole cell, and be doubled within it"
                advice = f"{rule}. If they are all part of the text, pass --quotes text"
                raise LlamitaError(f"{self._path}, line {record.line}: {record.error}; {advice}")
            if keep_spaces:
                record = record._replace(cells=with_spaces(record, self._quotes == "csv"))
            yield record

    def _records(self, quotes: str) -> Iterator[Record]:
        taken: list[str] = []

        def take() -> Iterator[str]:
            for text in self._lines():
                taken.append(text)
                yield text

        quoting = csv.QUOTE_MINIMAL if quotes == "csv" else csv.QUOTE_NONE
        line = self._header_line + 1
        try:
            for cells in read_cells(
                take(),
                delimiter=self.delimiter,
                quoting=quoting,
                skipinitialspace=True,
                strict=True,
            ):
                yield Record(line, taken.copy(), cells)
                line += len(taken)
                taken.clear()
        except csv.Error as error:
            yield Record(line, taken, [], str(error))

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

    def _may_have_bare_quotes(self, record: Record) -> bool:
        lines = [line for line in record.lines if '"' in line]
        is_joined = len(lines) > 1 or (bool(lines) and len(record.cells) < self._width)
        return bool(record.error) or (is_joined and all(map(self._is_whole, lines)))

    def _is_whole(self, line: str) -> bool:
        return line.count(self.delimiter) + 1 >= self._width
