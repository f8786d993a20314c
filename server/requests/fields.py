"""What all parts of a request share. Null means absent, and unknown keys are ignored."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from llamita.server.core.params import RequestError

MAX_SCHEMA_BYTES = 128 << 10
UNSUPPORTED = "unsupported_parameter"
TOO_LONG = "context_length_exceeded"

Json = dict[str, Any]
# A bad list is reported by its first bad item, not by a million of them.
Tokens = Annotated[list[int], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]


class PromptTooLong(RequestError):
    """With its numbers, since a protocol may have its own words for it."""

    def __init__(self, message: str, tokens: int, context: int) -> None:
        super().__init__(message, "prompt", TOO_LONG)
        self.tokens, self.context = tokens, context


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @classmethod
    def read(cls, raw: Any) -> Self:
        with naming_fields():
            return cls.model_validate(raw)

    @classmethod
    def _screen(cls, raw: Json) -> Json:
        """Refuses or rewrites keys as they were sent."""
        return raw

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, raw: Any) -> Any:
        """Drops nulls, and reads 5.0 as 5, as JSON Schema does."""
        if not isinstance(raw, dict):
            return raw
        raw = cls._screen(raw)
        return {key: _whole_if_exact(value) for key, value in raw.items() if value is not None}


def _whole_if_exact(value: Any) -> Any:
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if is_whole else value


def unsupported(reason: str) -> PydanticCustomError:
    """For a validator to raise. The field is then named as the request has it."""
    return PydanticCustomError(UNSUPPORTED, "{reason}", {"reason": reason})


def not_on_this_route(name: str, instead: Mapping[str, str]) -> RequestError:
    advice = f"; use {instead[name]}" if name in instead else ""
    return RequestError(f"{name} is not supported on this route{advice}", name, UNSUPPORTED)


@contextmanager
def naming_fields() -> Iterator[None]:
    """Turns pydantic's errors into one that names the field."""
    try:
        yield
    except ValidationError as error:
        worst = max(error.errors(include_input=False), key=_reach)
        path = [str(part)[:64] for part in worst["loc"] if "[" not in str(part) and part != "str"]
        message = f"{'.'.join(path) or 'body'}: {worst['msg']}"
        code = UNSUPPORTED if worst["type"] == UNSUPPORTED else None
        raise RequestError(message, path[0] if path else None, code) from None


def check_schema_size(value: Any, field: str) -> None:
    if (size := len(json.dumps(value))) > MAX_SCHEMA_BYTES:
        raise RequestError(
            f"{field} has {size} bytes to enforce, and the limit is {MAX_SCHEMA_BYTES}", field
        )


def _reach(error: ErrorDetails) -> tuple[bool, int, list[int], bool]:
    """Of a union's errors, the deepest and then the latest is from the alternative that the client meant."""
    location, kind = error["loc"], error["type"]
    indices = [part for part in location if isinstance(part, int)]
    return kind == UNSUPPORTED, len(location), indices, not kind.endswith("_type")
