"""The fields of a JSON Schema's objects, each as the path of names that leads to it."""

from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

from llamita.kernels.errors import LlamitaError

Field = tuple[str, ...]

MOST_STEPS = 16_000  # about the columns that Excel opens


def fields_of(schema: Any) -> list[Field]:
    """An object gives way to its own fields. An array is one field, as is an object within itself."""
    paths = list(islice(_paths(schema, schema, (), ("#",)), MOST_STEPS))
    if len(paths) == MOST_STEPS:
        raise LlamitaError("--schema has too many fields for a table: name a .jsonl as --out")
    parents = {path[:-1] for path in paths}
    return [path for path in dict.fromkeys(paths) if path and path not in parents]


def value_at(value: Any, field: Field) -> Any:
    for name in field:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _paths(schema: Any, root: Any, path: Field, within: tuple[str, ...]) -> Iterator[Field]:
    yield path
    if not isinstance(schema, dict):
        return
    if isinstance(reference := schema.get("$ref"), str) and reference not in within:
        steps = unquote(reference).split("/")[1:]
        target = value_at(root, tuple(s.replace("~1", "/").replace("~0", "~") for s in steps))
        yield from _paths(target, root, path, (*within, reference))
    if isinstance(properties := schema.get("properties"), dict):
        for name, each in properties.items():
            yield from _paths(each, root, (*path, name), within)
    for keyword in ("allOf", "anyOf", "oneOf"):
        if isinstance(branches := schema.get(keyword), list):
            for each in branches:
                yield from _paths(each, root, path, within)
