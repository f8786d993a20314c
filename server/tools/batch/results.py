"""The file of results. It only grows, a whole record at a time, and one process writes it."""

import fcntl
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from llamita.kernels.errors import LlamitaError
from llamita.server.tools.batch.layouts import Done, Layout, Result
from llamita.server.tools.batch.tasks import Task

DIGEST = re.compile("[0-9a-f]{32}")
NOT_A_RECORD = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
OTHER_RESULTS = "holds results of other rows, options or models, or was saved by another program"


class Results:
    def __init__(self, path: Path, file: BinaryIO, layout: Layout) -> None:
        self._path, self._file, self._layout = path, file, layout
        self._whole = 0  # bytes, up to the end of the last whole record
        self._rest = b""  # after that
        self._missing = b""  # of that record's line ending

    def earlier(self) -> Iterator[Done]:
        """What other runs wrote. It changes nothing."""
        file, layout, read = self._file, self._layout, 0

        def whole_lines() -> Iterator[str]:
            nonlocal read
            for line in file:
                if line.endswith(b"\n"):
                    read += len(line)
                    yield line.decode()

        file.seek(0)
        try:
            if not layout.header.startswith(start := file.read(len(layout.header))):
                raise ValueError
            self._whole = read = len(start) if start == layout.header else 0
            for done in self._read(whole_lines()):
                self._whole = read
                yield done
        except NOT_A_RECORD:
            raise self.foreign() from None
        file.seek(max(self._whole, len(start)))
        self._rest = file.read()
        with suppress(*NOT_A_RECORD):  # a last record may lack only its line ending
            (done,) = self._read(io.StringIO(self._rest.decode(), newline=""))
            self._missing = b"\n" if self._rest.endswith(b"\r") else layout.ending
            self._whole, self._rest = self._whole + len(self._rest), b""
            yield done

    def check_ending(self, tasks: Iterable[Task]) -> None:
        """After `earlier`. What follows the last whole record will go, so it must be the start of one of these."""
        rest, openings = self._rest, map(self._layout.opening, tasks)
        if rest and not any(rest.startswith(each) or each.startswith(rest) for each in openings):
            raise self.foreign()

    def foreign(self, problem: str = OTHER_RESULTS) -> LlamitaError:
        return LlamitaError(f"{self._path} {problem}: name another file, or remove it")

    def resume(self) -> None:
        """After `check_ending`. It removes a record that a kill cut short."""
        self._file.truncate(self._whole)
        self._append(self._missing if self._whole else self._layout.header)

    def add(self, result: Result) -> None:
        self._append(self._layout.write(result))

    def _read(self, lines: Iterable[str]) -> Iterator[Done]:
        for done in self._layout.read(lines):
            if not DIGEST.fullmatch(done.digest):
                raise ValueError
            yield done

    def _append(self, record: bytes) -> None:
        self._file.write(record)
        self._file.flush()


@contextmanager
def open_results(path: Path, layout: Layout) -> Iterator[Results]:
    if path.exists() and not path.is_file():
        raise LlamitaError(f"{path} must be a file, since a later run reads it to go on")
    try:
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield Results(path, file, layout)
    except BlockingIOError:
        raise LlamitaError(f"another batch is writing {path}") from None
    except OSError as error:
        raise LlamitaError(f"cannot write {path}: {error.strerror}") from error
