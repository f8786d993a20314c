"""Reads the files that a user names, and says why one cannot be read or written."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from llamita.kernels.errors import LlamitaError
from llamita.model.utils.json_files import failing_as


def read_text(path: Path, characters: int = -1) -> str:
    with _opened(path) as file:
        return _checked(file.read(characters))


def read_lines(path: Path) -> Generator[str, None, None]:
    with _opened(path) as file:
        yield from map(_checked, file)


def write_text(path: Path, text: str) -> None:
    with failing_as(f"cannot write {path}"):
        path.write_text(text, encoding="utf-8")


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with failing_as(f"cannot read {path}"), path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeError as error:
        raise LlamitaError(f"{path} is not UTF-8 text: save it as UTF-8 ({error})") from error


def _checked(text: str) -> str:
    if "\0" in text:
        raise UnicodeError("it holds NUL bytes")
    return text
