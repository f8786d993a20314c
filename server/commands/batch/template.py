"""A prompt that names a row's fields in braces."""

import json
import re
from collections.abc import Collection, Sequence
from itertools import chain

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.batch.rows import Json, Row, is_missing

BRACES = re.compile(r"\{(\{)?([^{}\n]*)\}(?(1)\})")  # one pair, or two
# A name that can only be a field's. Any other, as in an example of JSON, is text unless the rows have it.
PLAIN_NAME = re.compile(r"\w([^\"':,]|(?<=\w)'(?=[\w ]))*")


def names_in(prompt: str) -> tuple[list[str], list[str]]:
    """Those that the rows must have, and those that they may have."""
    found = (each[2] for each in BRACES.finditer(prompt) if not each[1] and each[2].strip())
    names = list(dict.fromkeys(found))
    needed = list(filter(PLAIN_NAME.fullmatch, names))
    return needed, [name for name in names if name not in needed]


class Template:
    def __init__(self, prompts: Sequence[str], system: str | None, fields: Collection[str]) -> None:
        """`prompts` has one, or the two of a classifier's pair."""
        self._opening = [{"role": "system", "content": system}] if system else []
        self._prompts = prompts
        self._names = [[*filter(fields.__contains__, chain(*names_in(each)))] for each in prompts]
        self.fields = fields

    def messages(self, row: Row) -> list[Json]:
        return [*self._opening, {"role": "user", "content": self.texts(row)[0]}]

    def texts(self, row: Row) -> list[str]:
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
