"""Reads a text file that a user names, or says why it cannot."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from llamita.kernels.errors import LlamitaError


def read_text(path: Path, characters: int = -1) -> str:
    with _opened(path) as file:
        return _checked(file.read(characters))


def read_lines(path: Path) -> Generator[str, None, None]:
    with _opened(path) as file:
        yield from map(_checked, file)


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise LlamitaError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise LlamitaError(f"{path} is not UTF-8 text: save it as UTF-8 ({error})") from error


def _checked(text: str) -> str:
    if "\0" in text:
        raise UnicodeError("it holds NUL bytes")
    return text
