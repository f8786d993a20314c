"""Reads a JSON Schema as alternatives, each a list of parts that a value must all satisfy.

A part is a schema whose `$ref`, `allOf`, `anyOf` and `oneOf` have been taken care of.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import combinations, product
from typing import Any
from urllib.parse import unquote

from llamita.kernels.errors import LlamitaError

Schema = dict[str, Any]
Parts = tuple[Schema, ...]

SCHEMA, NUMBER = (dict, bool), (int, float)
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
JOINS = ("$ref", "allOf", "anyOf", "oneOf")
# The keywords that say something about a value, and what each holds. All others are annotations.
KEYWORDS: dict[str, type | tuple[type, ...]] = {
    "const": object,
    "type": (str, list),
    "items": (dict, bool, list),
    "uniqueItems": bool,
    **dict.fromkeys(("$ref", "$dynamicRef", "$recursiveRef", "pattern", "format"), str),
    **dict.fromkeys(("enum", "required", "prefixItems", "allOf", "anyOf", "oneOf"), list),
    **dict.fromkeys(("properties", "patternProperties", *DEPENDENCIES), dict),
    **dict.fromkeys((*COUNTS, *BOUNDS, "minContains", "maxContains"), NUMBER),
    **dict.fromkeys(
        ("additionalProperties", "additionalItems", "propertyNames", "contains"), SCHEMA
    ),
    **dict.fromkeys(
        ("not", "if", "then", "else", "unevaluatedItems", "unevaluatedProperties"), SCHEMA
    ),
}
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
DISJOINT_DEPTH = 3  # of the properties that may tell two objects apart


class Unsatisfiable(LlamitaError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"Unsatisfiable schema: {reason}")


class SchemaReader:
    """Unless `strict`, whatever cannot be enforced or understood is taken to allow anything."""

    def __init__(self, root: Schema, strict: bool) -> None:
        self.strict = strict
        self._root = root
        self._read: dict[int, tuple[Any, list[Parts]]] = {}  # by id, so each holds its schema too
        self._reading: set[int] = set()

    def cannot_enforce(self, reason: str) -> None:
        if self.strict:
            raise LlamitaError(reason)

    def alternatives(self, schemas: Iterable[Any]) -> list[Parts]:
        """Of the values that satisfy all of the schemas."""
        return _combined(map(self._alternatives, schemas))

    def allows_anything(self, schema: Any) -> bool:
        return () in self._alternatives(schema)

    def disjoint(
        self, first: list[Parts], second: list[Parts], depth: int = DISJOINT_DEPTH
    ) -> bool:
        """Whether it is plain that no value satisfies both."""
        return all(self._contradict(one, other, depth) for one in first for other in second)

    def _contradict(self, one: Parts, other: Parts, depth: int) -> bool:
        both = one + other
        types = types_of(both)
        if not types or constants_of(both) == []:
            return True
        if types != {"object"} or not depth:
            return False
        for name in required_of(both):
            listed = (
                [part["properties"][name] for part in parts if name in part.get("properties", ())]
                for parts in (one, other)
            )
            first, second = map(self.alternatives, listed)
            if self.disjoint(first, second, depth - 1):
                return True
        return False

    def _alternatives(self, schema: Any) -> list[Parts]:
        if not isinstance(schema, dict):
            if not isinstance(schema, bool):
                self.cannot_enforce(f"a schema must be an object or a boolean, not {schema!r:.40}")
            return [] if schema is False else [()]
        if id(schema) in self._reading:
            self.cannot_enforce("it is defined by itself alone, so no token can follow")
            return [()]
        if id(schema) not in self._read:
            self._reading.add(id(schema))
            try:
                self._read[id(schema)] = schema, self._expand(self._keywords(schema))
            finally:
                self._reading.remove(id(schema))
        return self._read[id(schema)][1]

    def _expand(self, keywords: Schema) -> list[Parts]:
        """In the order that the keywords are written, which gives the properties theirs."""
        own = {name: value for name, value in keywords.items() if name not in JOINS}
        if "not" in own and self.allows_anything(own["not"]):
            return []
        factors: list[list[Parts]] = []
        for name, value in keywords.items():
            if name == "$ref":
                factors.append(self._alternatives(self.resolve(value)))
            elif name == "allOf":
                factors += map(self._alternatives, value)
            elif name in JOINS:
                options = list(map(self._alternatives, value))
                factors.append([each for option in options for each in option])
                if name == "oneOf" and self.strict:
                    self._check_one_of([_combined([[(own,)], option]) for option in options])
            elif name == "properties" or "properties" not in own:
                factors.append([(own,)])
        return _combined(factors)

    def _check_one_of(self, options: list[list[Parts]]) -> None:
        if not all(self.disjoint(*pair) for pair in combinations(options, 2)):
            raise LlamitaError("the options of a oneOf may overlap; use anyOf")

    def _keywords(self, schema: Schema) -> Schema:
        keywords = {}
        for name, value in schema.items():
            if name in KEYWORDS and _is_well_formed(name, value):
                keywords[name] = int(value) if name in COUNTS else value
            elif name in KEYWORDS:
                self.cannot_enforce(f"{name} cannot be {value!r:.60}")
        return keywords

    def resolve(self, reference: str) -> Any:
        """Only within the schema: nothing is ever fetched."""
        address, _, fragment = reference.partition("#")
        try:
            target: Any = self._named[address] if address else self._root
            if fragment and not fragment.startswith("/"):
                return self._named[f"#{fragment}"]
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            self.cannot_enforce(f"the $ref {reference!r:.100} points at nothing in the schema")
            return True
        return target

    @cached_property
    def _named(self) -> dict[str, Any]:
        named = {}
        for each in _objects_in(self._root):
            if isinstance(each.get("$id"), str):
                named[each["$id"].removesuffix("#")] = each
            if "$anchor" in each:
                named[f"#{each['$anchor']}"] = each
        return named


def types_of(parts: Parts) -> set[str]:
    """With "number" goes "integer", which it includes."""
    types = set(TYPES)
    for stated in values_of(parts, "type"):
        names = {stated} if isinstance(stated, str) else set(stated)
        types &= names | ({"integer"} if "number" in names else set())
    return types


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array"}
    return names.get(type(value), "object")


def constants_of(parts: Parts) -> list[Any] | None:
    """The values that every `const`, `enum` and `type` allows. None if no part lists values."""
    lists = [[each] for each in values_of(parts, "const")] + values_of(parts, "enum")
    if not lists:
        return None
    types = types_of(parts)
    others = [list(map(_typed, each)) for each in lists[1:]]
    common = (value for value in lists[0] if all(_typed(value) in other for other in others))
    return [value for value in common if type_of(value) in types]


def _typed(value: Any) -> Any:
    """For comparing, since True == 1."""
    if isinstance(value, list):
        return list(map(_typed, value))
    if isinstance(value, dict):
        return {key: _typed(each) for key, each in value.items()}
    return type_of(value), value


def required_of(parts: Parts) -> list[str]:
    return list(dict.fromkeys(name for names in values_of(parts, "required") for name in names))


def values_of(parts: Parts, keyword: str) -> list[Any]:
    return [part[keyword] for part in parts if keyword in part]


def count_range(parts: Parts, noun: str) -> tuple[int, int | None]:
    """From, for example, minItems and maxItems."""
    least = max(values_of(parts, f"min{noun}"), default=0)
    most = min(values_of(parts, f"max{noun}"), default=None)
    if most is not None and least > most:
        raise Unsatisfiable(f"min{noun} is above max{noun}")
    return least, most


def _combined(factors: Iterable[list[Parts]]) -> list[Parts]:
    choices = product(*factors)
    return [
        tuple({id(part): part for parts in each for part in parts}.values()) for each in choices
    ]


def _is_well_formed(name: str, value: Any) -> bool:
    if name == "type":
        return all(each in TYPES for each in (value if isinstance(value, list) else [value]))
    if name == "required":
        return isinstance(value, list) and all(isinstance(each, str) for each in value)
    if name in COUNTS:
        return isinstance(value, NUMBER) and value >= 0 and value % 1 == 0
    return isinstance(value, KEYWORDS[name])


def _objects_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for inner in value if isinstance(value, list) else ():
        yield from _objects_in(inner)
