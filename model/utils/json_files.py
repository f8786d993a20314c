"""Reading a model's JSON files, and the values in them."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from llamita.kernels.errors import LlamitaError

Json = dict[str, Any]


def read_json(path: Path, optional: bool = False, kind: type = dict) -> Any:
    """An object, or with `list`, an array."""
    if optional and not os.path.exists(path):
        return kind()
    with refusing(f"{path} is not valid JSON", ValueError, RecursionError), reading(path):
        content = json.loads(path.read_bytes())
    if not isinstance(content, kind):
        raise LlamitaError(f"{path} must hold a JSON {'object' if kind is dict else 'array'}")
    return content


@contextmanager
def failing_as(problem: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LlamitaError(f"{problem}: {error.strerror}") from error


def reading(path: Path) -> AbstractContextManager[None]:
    return failing_as(f"cannot read {path}")


@contextmanager
def refusing(problem: object, *kinds: type[Exception]) -> Iterator[None]:
    """Errors of these kinds are the user's."""
    try:
        yield
    except kinds as error:
        raise LlamitaError(f"{problem}: {error}") from error


@contextmanager
def naming(file: object) -> Iterator[None]:
    with refusing(file, LlamitaError):
        try:
            yield
        except (RecursionError, ArithmeticError) as error:
            raise LlamitaError("a value is nested too deeply, or is far out of range") from error


def without_nulls(stated: Mapping[str, Any]) -> Json:
    return {name: value for name, value in stated.items() if value is not None}


def flag(raw: Json, name: str) -> bool:
    value = raw.get(name)
    if value not in (True, False, None):
        raise LlamitaError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def positive(raw: Json, name: str, default: float | None = None) -> float:
    value = raw.get(name, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise LlamitaError(f"{name} must be a positive number, not {value!r}")
    return value


def count(raw: Json, name: str, default: int | None = None) -> int:
    value = positive(raw, name, default)
    if value % 1:
        raise LlamitaError(f"{name} must be a whole number, not {value!r}")
    return int(value)


def per_layer(raw: Json, name: str, layers: int, *known: object) -> list[Any]:
    values = raw[name]
    if (
        not isinstance(values, list)
        or len(values) < layers
        or any(each not in known for each in values)
    ):
        raise LlamitaError(
            f"{name} must list {known[0]} or {known[1]} for each of {layers} layers, not {values!r}"
        )
    return values[:layers]


def layers_of_type(raw: Json, kind: str, layers: int) -> tuple[int, ...]:
    """By `layer_types`. The others must have full attention."""
    kinds = per_layer(raw, "layer_types", layers, "full_attention", kind)
    return tuple(index for index, each in enumerate(kinds) if each == kind)


def require(raw: Json, name: str, *supported: object) -> None:
    """If it is stated at all."""
    if raw.get(name) not in (None, *supported):
        raise LlamitaError(f"{name} is {raw[name]!r}, and only {supported[0]} is supported")
