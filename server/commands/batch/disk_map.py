"""A mapping that spills to a temporary file, so that memory does not grow with a batch."""

import sqlite3
from collections.abc import Iterator
from typing import Self

from llamita.kernels.errors import LlamitaError


class DiskMap:
    def __enter__(self) -> Self:
        self._database = sqlite3.connect("")
        self._ask("CREATE TABLE map (key PRIMARY KEY, value BLOB)")
        return self

    def __exit__(self, *error: object) -> None:
        self._database.close()

    def add(self, key: str) -> bool:
        """As to a set. Returns whether it was new."""
        return bool(self._ask("INSERT OR IGNORE INTO map VALUES (?, x'')", key).rowcount)

    def __setitem__(self, key: str | int, value: bytes) -> None:
        self._ask("REPLACE INTO map VALUES (?, ?)", key, value)

    def get(self, key: str) -> bytes | None:
        found = self._ask("SELECT value FROM map WHERE key = ?", key).fetchone()
        return found[0] if found else None

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def __len__(self) -> int:
        return int(self._ask("SELECT count(*) FROM map").fetchone()[0])

    def values(self) -> Iterator[bytes]:
        """In the order of their keys."""
        return (value for (value,) in self._ask("SELECT value FROM map ORDER BY key"))

    def _ask(self, query: str, *values: object) -> sqlite3.Cursor:
        try:
            return self._database.execute(query, values)
        except sqlite3.OperationalError as error:
            advice = "make room, or set TMPDIR to another folder, and run the command again"
            raise LlamitaError(f"cannot write a temporary file ({error}): {advice}") from error
