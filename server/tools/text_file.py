"""Reads a text file that a user names, or says why it cannot."""

from pathlib import Path

from llamita.kernels.errors import LlamitaError


def read_text(path: Path, characters: int = -1) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(characters)
    except OSError as error:
        raise LlamitaError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise LlamitaError(f"{path} is not UTF-8 text: save it as UTF-8 ({error})") from error
    if "\0" in text:
        raise LlamitaError(f"{path} is not UTF-8 text: save it as UTF-8 (it holds NUL bytes)")
    return text
