"""The file of results. It only grows, a whole record at a time, and one process writes it."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from llamita.kernels.errors import LlamitaError
from llamita.server.tools.batch.layouts import Done, Layout, Result


class Results:
    def __init__(self, path: Path, file: BinaryIO, layout: Layout) -> None:
        self._path, self._file, self._layout = path, file, layout
        self._whole = 0  # bytes, up to the end of the last whole record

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
            for done in layout.read(whole_lines()):
                self._whole = read
                yield done
            file.seek(max(self._whole, len(start)))
            if not layout.opening.startswith(file.read(len(layout.opening))):
                raise ValueError
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self.foreign() from None

    def foreign(self) -> LlamitaError:
        problem = "holds results of other rows, options or models, or was saved by another program"
        return LlamitaError(f"{self._path} {problem}: name another file, or remove it")

    def resume(self) -> None:
        """After `earlier`. It removes a record that a kill cut short."""
        self._file.truncate(self._whole)
        if not self._whole:
            self._append(self._layout.header)

    def add(self, result: Result) -> None:
        self._append(self._layout.write(result))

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
