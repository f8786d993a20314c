"""Rewrites a JSON Schema for llguidance. Only `lenient` allows more than the schema did; the rest keep or narrow it."""

import json
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from llamita.kernels.errors import LlamitaError

Schema = dict[str, Any]

NULL = {"type": "null"}
EXACT = 2**53
# Spelling out a map copies its values' schema for each key, which must not let a small schema grow huge.
MAX_KEYS, MAX_MAP_BYTES, MAX_BYTES = 256, 8 << 10, 256 << 10
INWARD = {"minimum": math.inf, "exclusiveMinimum": math.inf, "maximum": -math.inf, "exclusiveMaximum": -math.inf}
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", *DEPENDENCIES)
ANNOTATIONS = ("title", "description", "examples", "$comment")
LITERALS = ("const", "enum", "default", "examples")
FORBID_NOTHING: dict[str, tuple[Any, ...]] = {
    "format": ("path", "file-path", "directory-path", "binary", "password"),
    **dict.fromkeys(("uniqueItems", "not"), (False,)),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties", "then", "else"), (True, {})),
    **dict.fromkeys(DEPENDENCIES, ({},)),
    "propertyNames": (True,),
}
# These forbid nothing without one of their partners.
PARTNERS = {
    "if": ("then", "else"),
    **dict.fromkeys(("then", "else"), ("if",)),
    **dict.fromkeys(("minContains", "maxContains"), ("contains",)),
}
ANY_STRING = {"type": "string", "minLength": 0}
KNOWN_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
# pydantic's own formats, as a part of each that llguidance knows.
NARROWED_FORMATS = {"ipvanyaddress": {"format": "ipv4"}, "name-email": {"format": "email"}} | {
    f"uuid{version}": {"format": "uuid", "pattern": f"^.{{14}}{version}.{{4}}[89ab]"} for version in range(1, 9)
}


def enforceable(schema: Schema) -> Any:
    """The same values, or some of them, in keywords that llguidance reads correctly."""
    known = _rewrite(_rewrite(schema, _with_safe_numbers), _with_known_keywords)
    spelled_out = _rewrite(known, partial(_with_keys_as_properties, known.get("$defs")))
    return spelled_out if len(json.dumps(spelled_out)) <= MAX_BYTES else known


def closed(schema: Schema) -> Any:
    """Objects get only the properties that they list, since a tiny model would invent more without end."""
    subschemas: list[Schema] = []
    _rewrite(schema, subschemas.append)
    joined = any(map(_joins_objects, subschemas))  # each part would forbid the others' properties
    return schema if joined else _rewrite(schema, _closed)


def lenient(schema: Schema) -> Any:
    """Drops the patterns that llguidance cannot compile. Its own `lenient` option drops the other keywords."""
    return _rewrite(schema, lambda each: _without(each, "pattern") if _is_irregular(each) else each)


def _rewrite(value: Any, change: Callable[[Schema], Any]) -> Any:
    """From the leaves up. A `$ref` may point under any keyword, so unknown ones are entered too."""
    if isinstance(value, list):
        return [_rewrite(each, change) for each in value]
    if not isinstance(value, dict):
        return value
    schema = dict(value)
    for keyword, inner in value.items():
        if keyword in SCHEMAS_BY_NAME and isinstance(inner, dict):
            schema[keyword] = {name: _rewrite(each, change) for name, each in inner.items()}
        elif keyword not in LITERALS:
            schema[keyword] = _rewrite(inner, change)
    return change(schema)


def _without(schema: Schema, *keywords: str) -> Schema:
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}


def _with_safe_numbers(schema: Schema) -> Schema:
    """llguidance reads numbers as doubles. So large bounds, such as int64's, move inward, and constants are refused."""
    json.loads(json.dumps([schema.get("const"), schema.get("enum")]), parse_int=_exact_integer)
    for keyword, inward in INWARD.items():
        bound = schema.get(keyword)
        if not isinstance(bound, int | float) or not abs(bound) >= EXACT:
            continue
        if abs(bound) <= 2**64:
            schema[keyword] = int(math.nextafter(bound, inward))  # its JSON parser rounds long fractions loosely
        elif (bound < 0) == (inward > 0):  # such as the range of a float
            schema[keyword] = -EXACT if bound < 0 else EXACT
    return schema


def _exact_integer(digits: str) -> int:
    if abs(value := int(digits)) > EXACT:
        raise LlamitaError(f"the schema cannot be enforced: {digits:.40} is beyond 2^53; make it a string")
    return value


def _without_idle_keywords(schema: Schema) -> Schema:
    schema = _without(schema, *(name for name, idle in FORBID_NOTHING.items() if schema.get(name) in idle))
    keys = schema.get("propertyNames")
    if isinstance(keys, dict) and _without(keys, *ANNOTATIONS).items() <= ANY_STRING.items():
        del schema["propertyNames"]
    return _without(schema, *(name for name, partners in PARTNERS.items() if schema.keys().isdisjoint(partners)))


def _with_known_keywords(schema: Schema) -> Any:
    schema = _without_idle_keywords(schema)
    match schema:
        case {"not": never} if never in ({}, True):
            return {"enum": []}
        case {"format": str(name)} if name in NARROWED_FORMATS and "pattern" not in schema:
            return schema | NARROWED_FORMATS[name]
        case {"format": str(name), "pattern": _} if name not in KNOWN_FORMATS:  # zod's name for the pattern
            return _without(schema, "format")
        case {"anyOf": list(options)} if any(each and not _is_irregular(each) and each != NULL for each in options):
            # A Decimal is a number, or a string whose pattern looks ahead.
            return schema | {"anyOf": [False if _is_irregular(each) else each for each in options]}
    return schema


def _with_keys_as_properties(definitions: Any, schema: Schema) -> Schema:
    """A map whose keys are an enum's."""
    keys = schema.get("propertyNames")
    match keys, definitions:
        case {"$ref": str(target)}, dict():
            keys = definitions.get(target.removeprefix("#/$defs/"))
    match keys:
        case {"enum": list(names)} if len(names) <= MAX_KEYS and not schema.keys() & {
            "properties",
            "patternProperties",
        }:
            values = schema.get("additionalProperties", True)
            listed = {name: values for name in names if isinstance(name, str)}
            if sum(map(len, listed)) + len(listed) * len(json.dumps(values)) <= MAX_MAP_BYTES:
                return _without(schema, "propertyNames") | {"properties": listed, "additionalProperties": False}
    return schema


def _is_irregular(schema: Any) -> bool:
    """Whether its pattern has a look-around, a word boundary or a back-reference."""
    pattern = schema.get("pattern") if isinstance(schema, dict) else None
    found = re.findall(r"(\(\?<?[=!]|\\[1-9bBk])|\\.", pattern) if isinstance(pattern, str) else []
    return any(found)


def _joins_objects(schema: Schema) -> bool:
    parts = schema.get("allOf")
    joined = isinstance(parts, list) and len(parts) > 1
    return joined or ("properties" in schema and not schema.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref")))


def _closed(schema: Schema) -> Schema:
    listed, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or any(str(n) not in listed for n in required):
        return schema
    says_otherwise = schema.keys() & {"additionalProperties", "patternProperties", "minProperties"}
    return schema if says_otherwise else schema | {"additionalProperties": False}
