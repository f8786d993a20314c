"""A set of strings that spills to a temporary file, so that memory does not grow with a batch."""

import sqlite3
from typing import Self

from xxhash import xxh3_128_digest

from llamita.kernels.errors import LlamitaError


class Seen:
    def __enter__(self) -> Self:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE seen (key BLOB PRIMARY KEY) WITHOUT ROWID")
        return self

    def __exit__(self, *error: object) -> None:
        self._database.close()

    def add(self, text: str) -> bool:
        """Whether it was new."""
        return bool(self._ask("INSERT OR IGNORE INTO seen VALUES (?)", text).rowcount)

    def __contains__(self, text: str) -> bool:
        return bool(self._ask("SELECT 1 FROM seen WHERE key = ?", text).fetchone())

    def _ask(self, query: str, text: str) -> sqlite3.Cursor:
        try:
            return self._database.execute(query, [xxh3_128_digest(text.encode())])
        except sqlite3.OperationalError as error:
            advice = "make room, or set TMPDIR to another folder, and run the command again"
            raise LlamitaError(f"cannot write a temporary file ({error}): {advice}") from error
