"""From what a Python caller passes to the fields of a request."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from numbers import Integral
from typing import Any, NamedTuple

from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import to_json, to_jsonable_python

from llamita.server.core.params import RequestError
from llamita.server.requests.fields import Json
from llamita.server.requests.request import Chat, Completion

WHICH = ("model", "adapter")


class InputList(NamedTuple):
    items: Iterator[Any]
    is_one: bool  # a prompt, as opposed to a list of them
    has_messages: bool


def read_inputs(given: Any, field: str) -> InputList:
    """It reads only the first item, so a generator stays lazy."""
    if isinstance(given, Mapping):
        raise RequestError("messages must be a list, even of one message", "messages")
    if isinstance(given, str):
        return InputList(iter([given]), True, False)
    items = iterate(given, field)
    for first in items:
        if isinstance(first, Integral | Mapping):
            return InputList(iter([[first, *items]]), True, isinstance(first, Mapping))
        if isinstance(first, Iterable) and not isinstance(first, str | bytes):
            first = list(first)
        is_chat = isinstance(first, list) and any(isinstance(each, Mapping) for each in first[:1])
        return InputList(chain([first], items), False, is_chat)
    return InputList(items, False, False)


def iterate(given: Any, field: str) -> Iterator[Any]:
    if hasattr(given, "columns"):  # iterating would give their names
        raise RequestError(f"{field} is a table: pass one of its columns", field)
    if isinstance(given, Mapping):  # or its keys
        raise RequestError(f"{field} is a mapping: pass its values", field)
    if isinstance(given, bytes) or not isinstance(given, Iterable):
        raise RequestError(f"{field} must be text or a list, not {type(given).__name__}", field)
    return iter(given)


class SharedOptions:
    """What the prompts of one call share."""

    def __init__(self, kind: type[Chat | Completion], given: Mapping[str, Any]) -> None:
        check_names(given, {"schema", *WHICH, *kind.model_fields} - {kind.PROMPT_FIELD})
        self.kind, self.given = kind, given
        self.schema: Any = None  # the type to parse replies as
        fields = {name: value for name, value in given.items() if name in kind.model_fields}
        if (schema := given.get("schema")) is not None and "response_format" in given:
            raise TypeError("give schema or response_format, not both")
        stated = fields.get("response_format") if schema is None else schema
        if not isinstance(stated, Mapping | str | bool | None):
            self.schema, schema = stated, _json_schema(stated)
        if schema is not None:
            fields["response_format"] = {"type": "json_schema", "schema": schema}
        self._fields: Json = plain_fields(fields)

    def request(self, prompt: Any) -> Chat | Completion:
        field = self.kind.PROMPT_FIELD
        prompt = _plain(prompt, field)
        if not isinstance(prompt, str | list):
            raise RequestError(f"{field} must be text or a list, not {prompt!r:.64}", field)
        if self.kind is Chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        return self.kind.read(self._fields | {field: prompt})


def plain_fields(fields: Mapping[str, Any]) -> Json:
    return {name: _plain(value, name) for name, value in fields.items()}


def check_names(given: Mapping[str, Any], known: set[str]) -> None:
    """HTTP ignores unknown keys, but here one is a slip of the pen."""
    if unknown := sorted(given.keys() - known):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")


def _json_schema(kind: Any) -> Json:
    try:
        return TypeAdapter(kind).json_schema()
    except (PydanticUserError, TypeError, AttributeError) as error:
        message = (
            f"schema must be a JSON Schema, or a type that pydantic can describe, not {kind!r:.100}"
        )
        raise RequestError(message, "schema") from error


def _plain(value: Any, field: str) -> Any:
    """As JSON would carry it. The values and arrays of numpy, pandas and torch have `tolist`."""

    def convert(each: Any) -> Any:
        if not hasattr(each, "tolist"):
            raise TypeError(f"it has {each!r:.64}, which is not a value of JSON")
        return each.tolist()

    try:
        plain = to_jsonable_python(value, fallback=convert)
        to_json(plain)  # which refuses half of a surrogate pair
    except (TypeError, ValueError) as error:
        raise RequestError(f"{field}: {error}", field) from None
    return plain
