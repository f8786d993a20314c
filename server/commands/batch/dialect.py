"""How a table is saved, and its lines in that form."""

import re
from collections.abc import Iterable
from typing import NamedTuple, Self

from pydantic_core import to_json

BOM = "\ufeff"
FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
NUMBER = re.compile(r"[+-]?(\d+[.,]|[.,])*\d+([eE][+-]?\d+)?%?")
HINT = re.compile(rb'(\xef\xbb\xbf)?"?sep=.{0,50}[\r\n]', re.IGNORECASE)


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
