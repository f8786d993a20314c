"""The file of results. It grows a whole record at a time, and one process writes it."""

import fcntl
import filecmp
import hashlib
import io
import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_128

from llamita.kernels.errors import LlamitaError
from llamita.server.commands.batch.csv_format import CsvFormat
from llamita.server.commands.batch.disk_map import DiskMap
from llamita.server.commands.batch.input_file import InputFile
from llamita.server.commands.batch.requests import BatchRequest
from llamita.server.commands.batch.results import ForeignFile, Result, ResultFormat, StoredResult

log = logging.getLogger(__name__)

DIGEST = re.compile("[0-9a-f]{32}")
NOT_A_RECORD = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class OutputFile:
    """JSON Lines only grow."""

    def __init__(self, path: Path, format: ResultFormat, stack: ExitStack) -> None:
        self._path, self._format, self._stack = path, format, stack
        self._file = self._open(path, "a+b")
        self._stored = format  # which the file has
        self._failed = stack.enter_context(DiskMap())  # the digests of its errors
        self._resaved = False  # by another program
        self._whole = 0  # bytes, up to the end of the last whole record
        self._rest = b""  # after that
        self._missing = b""  # of that record's line ending

    def earlier(self) -> Iterator[StoredResult]:
        """What other runs wrote. It changes nothing."""
        file = self._file
        file.seek(0)

        def whole_lines() -> Iterator[str]:
            return (line.decode() for line in file if line.endswith(b"\n"))

        try:
            self._stored = self._format.stored(file)
            self._whole = file.tell()
            for done in self._read(whole_lines()):
                self._whole = file.tell()
                yield done
        except EOFError:  # within the header
            return
        except UnicodeError:
            raise LlamitaError(f"{self._path} is not UTF-8 text: save it as UTF-8") from None
        except NOT_A_RECORD:
            raise ForeignFile from None
        file.seek(self._whole)
        self._rest = file.read()
        try:  # a last record may lack only its line ending
            records = list(self._read(io.StringIO(self._rest.decode(), newline="")))
        except NOT_A_RECORD:
            return
        if records:
            self._missing = b"\n" if self._rest.endswith(b"\r") else self._stored.ending
            self._whole, self._rest = self._whole + len(self._rest), b""
            yield from records

    def has_error_of(self, requests: Iterable[BatchRequest]) -> bool:
        """After `earlier`."""
        return bool(self._failed) and any(request.digest in self._failed for request in requests)

    def check_ending(self, requests: Iterable[BatchRequest]) -> None:
        """After `earlier`. What follows the last whole record will go, so it must be the start of one of these."""
        rest, openings = self._rest, map(self._stored.opening, requests)
        if self._whole and not rest.strip(b",;|\t\r\n"):  # a spreadsheet's blank rows
            return
        if rest and not any(rest.startswith(each) or each.startswith(rest) for each in openings):
            raise ForeignFile

    def keep(self, request: BatchRequest, done: StoredResult) -> None:
        """Before `resume`: this earlier record is the request's."""

    def resume(self) -> None:
        """After `check_ending`. It removes a record that a kill cut short."""
        if self._file.seek(0, os.SEEK_END) > self._whole:
            self._file.truncate(self._whole)
        self._append(self._missing if self._whole else self._format.header)

    def add(self, result: Result) -> bytes:
        """Returns its record. A file that has the same error already does not get it again."""
        record = self._format.write(result)
        if not (result.error and result.request.digest in self._failed):
            self._append(record)
        return record

    def finish(self, rows: InputFile) -> None:
        """Once every row has a record."""

    def _open(self, path: Path, mode: str) -> BinaryIO:
        file: BinaryIO = self._stack.enter_context(path.open(mode))  # type: ignore[assignment]
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):  # its writer replaced it
            raise BlockingIOError
        return file

    def _read(self, lines: Iterable[str]) -> Iterator[StoredResult]:
        for done in self._stored.read(lines):
            if not DIGEST.fullmatch(done.digest):
                raise ValueError
            if done.failed:
                self._failed.add(done.digest)
            self._resaved |= done.resaved
            yield done

    def _append(self, record: bytes) -> None:
        self._file.write(record)
        self._file.flush()


class CsvOutputFile(OutputFile):
    """A table is at last replaced, in one step, by one with a record for each row, in their order."""

    def __init__(self, path: Path, format: CsvFormat, stack: ExitStack) -> None:
        super().__init__(path, format, stack)
        self._csv = format
        self._records = stack.enter_context(DiskMap())  # by their rows' numbers
        self._appended = xxh3_128()  # by this run

    def keep(self, request: BatchRequest, done: StoredResult) -> None:
        self._records[request.row.number] = self._csv.rewrite(request, done.cells or {})

    def resume(self) -> None:
        self._file.seek(0)
        header = self._csv.header
        if self._resaved or (self._whole and self._file.read(len(header)) != header):
            self._replace()
        else:
            super().resume()

    def add(self, result: Result) -> bytes:
        self._records[result.request.row.number] = record = super().add(result)
        return record

    def finish(self, rows: InputFile) -> None:
        rows.check_unchanged()  # or else a number may have stood for two rows
        self._replace()

    def _append(self, record: bytes) -> None:
        super()._append(record)
        self._appended.update(record)

    def _replace(self) -> None:
        path = self._path.resolve()  # a link stays one
        draft = path.with_name(f".{path.name}.tmp")
        draft.unlink(missing_ok=True)  # which a kill left
        try:
            # It is locked before it takes the name.
            file = self._open(draft, "xb")
            draft.chmod(os.fstat(self._file.fileno()).st_mode)
            file.write(self._csv.header)
            file.writelines(self._records.values())
            file.flush()
            filecmp.clear_cache()
            if path.exists() and filecmp.cmp(draft, path, shallow=False):
                return
            os.fsync(file.fileno())
            if path.exists() and (self._resaved or self._was_saved_meanwhile() or self._loses()):
                self._back_up()
            draft.replace(path)
            self._file, self._resaved = file, False
        finally:
            draft.unlink(missing_ok=True)

    def _was_saved_meanwhile(self) -> bool:
        return not os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())

    def _loses(self) -> bool:
        """Whether the file has a cell that the new one lacks. An editor leaves no other sign of what was typed."""
        with self._path.open("rb") as file, DiskMap() as rows:
            if hashlib.file_digest(file, xxh3_128).digest() == self._appended.digest():
                return False
            for new in self._csv.read(each.decode() for each in self._records.values()):
                rows[new.digest] = rows[f"id {new.id}"] = json.dumps(new.cells).encode()
            file.seek(0)
            try:
                for old in self._csv.stored(file).read(line.decode() for line in file):
                    cells = rows.get(old.digest) or rows.get(f"id {old.id}")
                    if not (cells and self._csv.carries(json.loads(cells), old.cells or {})):
                        return True
            except (EOFError, ForeignFile, *NOT_A_RECORD):
                return True
        return False

    def _back_up(self) -> None:
        path = self._path
        names = (path.with_stem(f"{path.stem}.saved-{number}") for number in count(1))
        backup = shutil.copy2(path, next(each for each in names if not os.path.lexists(each)))
        log.warning("%s or its input was edited, so it is kept as it was in %s", path, backup)


@contextmanager
def open_output(path: Path, format: ResultFormat) -> Iterator[OutputFile]:
    if path.exists() and not path.is_file():
        raise LlamitaError(f"{path} must be a file, since a later run reads it to go on")
    try:
        with ExitStack() as stack:
            if isinstance(format, CsvFormat):
                yield CsvOutputFile(path, format, stack)
            else:
                yield OutputFile(path, format, stack)
    except ForeignFile as error:
        raise LlamitaError(f"{path} {error}") from None
    except BlockingIOError:
        raise LlamitaError(f"another batch is writing {path}") from None
    except OSError as error:
        raise LlamitaError(f"cannot write {path}: {error.strerror}") from error
