"""From a JSON Schema to a Lark grammar for the values that satisfy it, in JSON or another notation.

llguidance's own compiler fixes the order of an object's keys, and lacks most variants of a string.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.model.grammar import scalars, strings
from llamita.model.grammar.notations import (
    GAP,
    JSON,
    PARAMETER,
    PYTHON_WORDS,
    XML,
    Notation,
    Quotings,
)
from llamita.model.grammar.objects import Members, object_rules
from llamita.model.grammar.parameter_types import ParameterTypes, string_quoting
from llamita.model.grammar.schemas import (
    DEPENDENCIES,
    Parts,
    Schema,
    SchemaReader,
    Unsatisfiable,
    constants_of,
    count_range,
    required_of,
    type_of,
    types_of,
    values_of,
)
from llamita.model.grammar.spec import literal

INDENTED = {
    "{": rf"/\{{{GAP}/",
    "}": rf"/{GAP}\}}/",
    "[": rf"/\[{GAP}/",
    "]": rf"/{GAP}\]/",
    ", ": f"/,{GAP}/",
    ": ": "/: ?/",
}
ANY_KEY = {"type": "string"}
LONG_ENUM = 256  # with more values, each has fewer variants


class JsonGrammar:
    """One grammar may hold many schemas, which then share their terminals and compile sooner."""

    parameter_types: ParameterTypes  # in XML, of the schema that is added next

    def __init__(self, any_order: bool, indented: bool = False, notation: Notation = JSON) -> None:
        self._any_order = any_order
        self._indented = indented
        self.notation = notation
        self._lines: list[str] = []
        # Keyed by the notation and the parts' ids.
        self._rules: dict[tuple[Notation, tuple[int, ...]], tuple[Parts, str | LlamitaError]] = {}
        self._scalars: dict[str, str] = {}

    def add(self, name: str, schema: Schema, strict: bool, *also: Schema) -> None:
        """A rule for the values that satisfy the schema, and any others that are given."""
        self._reader = SchemaReader(schema, strict)
        self._lines.append(f"{name}: {self._value([schema, *also], self.notation)}")

    def lark(self) -> str:
        return "\n".join(self._lines)

    def _value(self, schemas: Iterable[Any], notation: Notation, *narrowing: Schema) -> str:
        options = self._reader.alternatives(schemas)
        # A Decimal is a number, or a string whose pattern looks ahead. The number will do.
        regular = [
            parts
            for parts in options
            if not any(map(strings.is_irregular, values_of(parts, "pattern")))
        ]
        if any(types_of(parts) != {"null"} for parts in regular):
            options = regular
        narrowed = (parts + narrowing for parts in options)
        return self._define(_possible(lambda parts: self._alternative(parts, notation), narrowed))

    def _alternative(self, parts: Parts, notation: Notation) -> str:
        key = notation, tuple(map(id, parts))
        if key not in self._rules:
            name = f"value{len(self._rules)}"
            self._rules[key] = parts, name  # first, since it may contain itself
            try:
                self._lines.append(f"{name}: {self._choices(parts, notation)}")
            except Unsatisfiable as error:
                self._rules[key] = parts, error
                self._lines.append(rf"{name}: /[^\s\S]/")
        if isinstance(rule := self._rules[key][1], LlamitaError):
            raise rule
        return rule

    def _unenforced(self, keyword: str) -> None:
        self._reader.cannot_enforce(f"it has the keyword {keyword}")

    def _check_value(self, parts: Parts) -> None:
        reader = self._reader
        for part in parts:
            if "not" in part and not reader.disjoint([parts], reader.alternatives([part["not"]])):
                self._unenforced("not")
            if "if" in part and not all(
                reader.allows_anything(part.get(name, True)) for name in ("then", "else")
            ):
                self._unenforced("if")
            for name in part.keys() & {"$dynamicRef", "$recursiveRef"}:
                self._unenforced(name)

    def _choices(self, parts: Parts, notation: Notation) -> str:
        self._check_value(parts)
        if (constants := constants_of(parts)) is not None:
            return self._constants(parts, constants, notation)
        types = types_of(parts)
        kinds = sorted(types - {"integer"} if "number" in types else types)
        return _possible(lambda kind: self._of_type(parts, kind, notation), kinds)

    def _of_type(self, parts: Parts, kind: str, notation: Notation) -> str:
        match kind:
            case "null":
                return self._scalar(_words(notation, "null"))
            case "boolean":
                return self._scalar(_words(notation, "true", "false"))
            case "string":
                return self._scalar(scalars.string(parts, self._reader, notation.strings))
            case "array":
                return self._array(parts, notation)
            case "object":
                return self._object(parts, notation)
        return " | ".join(
            map(self._scalar, scalars.numbers(parts, kind == "integer", self._reader))
        )

    def _constants(self, parts: Parts, constants: list[Any], notation: Notation) -> str:
        others = tuple(
            {name: part[name] for name in part if name not in ("const", "enum")} for part in parts
        )
        terminals, rules = [], []
        for value in constants:
            with suppress(Unsatisfiable):
                if isinstance(value, list | dict):
                    shape = (_shape_of(value), *others)
                    rules.append(self._of_type(shape, type_of(value), notation))
                elif self._allows(others, value):
                    terminals.append(self._constant(value, notation, len(constants) > LONG_ENUM))
        if not (terminals or rules):
            raise Unsatisfiable("none of its const or enum fits its other keywords")
        return " | ".join([self._scalar(" | ".join(terminals)), *rules] if terminals else rules)

    def _allows(self, parts: Parts, value: str | float | None) -> bool:
        if value is None or isinstance(value, bool):
            return True
        if isinstance(value, str):
            return scalars.accepts(scalars.string(parts, self._reader), value)
        scalars.fixed_number(value)  # one that is too large is refused, whatever its bounds
        allowed = scalars.numbers(parts, False, self._reader)
        return any(scalars.accepts(each, value) for each in allowed)

    def _constant(self, value: str | float | None, notation: Notation, is_one_of_many: bool) -> str:
        if value is None or isinstance(value, bool):
            return _words(notation, json.dumps(value))
        if isinstance(value, str):
            self._check_can_hold("string", value, notation.strings)
            write = strings.literal_string if is_one_of_many else strings.fixed_string
            return write(value, notation.strings)
        return scalars.fixed_number(value)

    def _check_can_hold(self, noun: str, text: str, quotings: Quotings) -> None:
        if not all(each.can_hold(text) for each in quotings):
            reason = f"in this model's syntax for calls, the {noun} {text!r:.60} would be misread"
            self._reader.cannot_enforce(reason)
            raise Unsatisfiable(reason)

    def _array(self, parts: Parts, notation: Notation) -> str:
        least, most = count_range(parts, "Items")
        shapes = [_item_schemas(part) for part in parts]
        longest = max((len(first) for first, _ in shapes), default=0)
        items: list[str] = []  # the last goes on for the rest
        for index in range(longest + 1 if most is None else min(longest + 1, most)):
            try:
                schemas = (first[index] if index < len(first) else rest for first, rest in shapes)
                items.append(self._value(schemas, notation))
            except Unsatisfiable:
                if index < least:
                    raise
                most = index
                break
        self._check_array(parts, most)
        begin, comma, end = map(self._mark, ("[", notation.comma, "]"))
        if not items:
            return f"{begin} {end}"
        rest = f"({comma} {items[-1]}){{{max(least - len(items), 0)},{'' if most is None else most - len(items)}}}"
        rest = "" if most == len(items) else rest
        for index in reversed(range(len(items))):
            rest = f"{comma * (index > 0)} {items[index]} {rest}"
            rest = self._define(rest) + "?" * (index >= least)
        return f"{begin} {rest} {end}"

    def _check_array(self, parts: Parts, most: int | None) -> None:
        for part in parts:
            if part.get("uniqueItems") and (most is None or most > 1):
                self._unenforced("uniqueItems")
            if "contains" in part and (part.get("minContains", 1) or "maxContains" in part):
                self._unenforced("contains")
            is_idle = self._reader.allows_anything(part.get("unevaluatedItems", True))
            if not (is_idle or isinstance(part.get("items"), dict | bool)):
                self._unenforced("unevaluatedItems")

    def _object(self, parts: Parts, notation: Notation) -> str:
        (least, most), required = count_range(parts, "Properties"), required_of(parts)
        names = [name for properties in values_of(parts, "properties") for name in properties]
        # A tiny model would invent keys without end, so a list of properties is taken as complete.
        others = ("additionalProperties", "patternProperties")
        closed = 0 < len(set(names)) >= least and not any(values_of(parts, each) for each in others)
        key_options = self._reader.alternatives([ANY_KEY, *values_of(parts, "propertyNames")])
        names += required
        if not closed:
            names += [name for option in key_options for name in constants_of(option) or ()]
            # The reader of calls takes these as listed, whatever this object's own schema says.
            names += self.parameter_types.listed if notation is XML else ()
        members = {}
        for name in dict.fromkeys(names):
            try:
                members[name] = self._member(parts, name, key_options, notation)
            except Unsatisfiable:
                if name in required:
                    raise
        free = None if closed else self._free_member(parts, names, key_options, notation)
        self._check_object(parts, required, None if free else members)

        if free and least > len(members) + 1:
            self._reader.cannot_enforce(
                "minProperties counts keys that are not listed, which could repeat"
            )
            least = len(members) + 1
        if least > len(members) + bool(free) or (most is not None and most < len(required)):
            raise Unsatisfiable("no object has as many properties as it asks for")
        listed = [(rule, name in required) for name, rule in members.items()]
        marks = list(map(self._mark, (notation.open, notation.comma, notation.close)))
        name = f"object{len(self._lines)}"
        self._lines += object_rules(
            name, Members(listed, free, least, most), self._any_order, *marks
        )
        return name

    def _check_object(self, parts: Parts, required: list[str], names: Iterable[str] | None) -> None:
        """`names` are the only keys that can be written, if there is such a list."""
        reader = self._reader
        for part in parts:
            is_idle = reader.allows_anything(part.get("unevaluatedProperties", True))
            if not (is_idle or "additionalProperties" in part):
                self._unenforced("unevaluatedProperties")
            for keyword in DEPENDENCIES:
                for name, needs in part.get(keyword, {}).items():
                    met = (
                        all(each in required for each in needs)
                        if isinstance(needs, list)
                        else reader.allows_anything(needs)
                    )
                    if not met and (names is None or name in names):
                        self._unenforced(keyword)

    def _member(self, parts: Parts, name: str, key_options: list[Parts], notation: Notation) -> str:
        def fits(option: Parts) -> bool:
            named = (*option, {"const": name})
            if not (constants_of(named) and self._allows(option, name)):
                return False
            self._check_value(named)
            return True

        if not any(map(fits, key_options)):
            raise Unsatisfiable(f"propertyNames forbids the key {name!r:.60}")
        self._check_can_hold("key", name, notation.keys)
        key = self._scalar(strings.fixed_string(name, notation.keys))
        matched = [
            each
            for each, terminal in self._patterns(parts, JSON.keys).items()
            if scalars.accepts(terminal, name)
        ]
        try:
            value = self._member_value(_property_schemas(parts, name, matched), name, notation)
        except Unsatisfiable:
            if self._reader.strict or name not in required_of(parts):
                raise
            value = self._member_value([], name, notation)
        return self._pair(key, value, notation)

    def _member_value(self, schemas: list[Any], key: str | None, notation: Notation) -> str:
        """`key` is None for one that is not listed. An XML parameter is a raw string, or else JSON."""
        if notation is not XML:
            return self._value(schemas, notation.values)
        types, choices = self.parameter_types.of(key), []
        if "string" in types:
            raw = Notation("xml string", strings=(string_quoting(types),))
            with suppress(Unsatisfiable):
                choices.append(self._value(schemas, raw, {"type": "string"}))
        if others := sorted(types - {"string"}):
            with suppress(Unsatisfiable):
                value = self._value(schemas, XML.values, {"type": others})
                choices.append(f"{value} {literal(PARAMETER.end)}")
        if not choices:
            raise Unsatisfiable(f"no value can be written for the parameter {key!r:.60}")
        return self._define(" | ".join(choices))

    def _pair(self, key: str, value: str, notation: Notation) -> str:
        return f"{key} {value}" if notation.bare_keys else f"{key} {self._mark(': ')} {value}"

    def _free_member(
        self, parts: Parts, names: list[str], key_options: list[Parts], notation: Notation
    ) -> str | None:
        """For a key that is not listed, and matches one pattern or none."""
        patterns, choices = self._patterns(parts, notation.keys), []
        options = [
            option for option in key_options if constants_of(option) is None and types_of(option)
        ]
        for pattern in (*patterns, None) if options else ():
            taken = [
                strings.fixed_string(name, notation.keys, every_variant=True) for name in names
            ]
            taken += [terminal for other, terminal in patterns.items() if other != pattern]
            limits = [patterns[pattern]] if pattern is not None else []
            limits += [f"~({' | '.join(taken)})"] if taken else []
            with suppress(Unsatisfiable):
                schemas = _property_schemas(parts, None, [] if pattern is None else [pattern])
                value = self._member_value(schemas, None, notation)
                keys = _possible(lambda option: self._free_key(option, limits, notation), options)  # noqa: B023
                choices.append(self._pair(self._define(keys), value, notation))
        return self._define(" | ".join(choices)) if choices else None

    def _free_key(self, option: Parts, limits: list[str], notation: Notation) -> str:
        self._check_value(option)
        key = scalars.string(option, self._reader, notation.keys)
        if limits and not scalars.is_terminal(key):
            self._reader.cannot_enforce("propertyNames has a format beside listed keys or patterns")
            key = strings.any_string()
        key = " & ".join([key, *limits])
        if (limits or notation.bare_keys) and scalars.is_empty(key):
            raise Unsatisfiable("no other key is allowed")
        return self._scalar(key)

    def _patterns(self, parts: Parts, quotings: Quotings) -> dict[str, str]:
        stated = (pattern for each in values_of(parts, "patternProperties") for pattern in each)
        return {
            each: terminal
            for each in stated
            if (terminal := scalars.matching(each, self._reader, quotings))
        }

    def _mark(self, text: str) -> str:
        return self._scalar(INDENTED[text]) if self._indented else literal(text)

    def _scalar(self, expression: str) -> str:
        if expression not in self._scalars:
            kind = "SCALAR" if scalars.is_terminal(expression) else "scalar"
            self._scalars[expression] = f"{kind}{len(self._scalars)}"
            self._lines.append(f"{self._scalars[expression]}: {expression}")
        return self._scalars[expression]

    def _define(self, body: str) -> str:
        if body.isidentifier():
            return body
        name = f"rule{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name


def lists_labels(schema: Schema) -> bool:
    """Whether it only chooses among fixed strings."""

    def are_labels(parts: Parts) -> bool:
        if (constants := constants_of(parts)) is not None:
            return all(isinstance(value, str) for value in constants)
        whole = (each for each in values_of(parts, "pattern") if each[:1] + each[-1:] == "^$")
        return types_of(parts) == {"string"} and any(map(strings.lists_words, whole))

    return all(map(are_labels, SchemaReader(schema, False).alternatives([schema])))


def _words(notation: Notation, *words: str) -> str:
    """A choice among JSON's words, in each variant that the notation has."""
    others = [PYTHON_WORDS[word] for word in words] if notation.python_words else []
    return " | ".join(map(literal, [*words, *others]))


def _possible(write: Callable[[Any], str], options: Iterable[Any]) -> str:
    """A choice among the options that can be satisfied."""
    written, problem = [], Unsatisfiable("it allows no value")
    for option in options:
        try:
            written.append(write(option))
        except Unsatisfiable as error:
            problem = error
    if not written:
        raise problem
    return " | ".join(written)


def _item_schemas(part: Schema) -> tuple[list[Any], Any]:
    """For the first items, and for the rest. Before draft 2020, `items` held the list."""
    if isinstance(part.get("items"), list):
        return part["items"], part.get("additionalItems", True)
    return part.get("prefixItems", []), part.get("items", True)


def _property_schemas(parts: Parts, name: str | None, matched: list[str]) -> list[Any]:
    schemas = []
    for part in parts:
        own = [
            schema
            for pattern, schema in part.get("patternProperties", {}).items()
            if pattern in matched
        ]
        if name in part.get("properties", ()):
            own.append(part["properties"][name])
        schemas += own or [part.get("additionalProperties", True)]
    return schemas


def _shape_of(constant: list[Any] | dict[str, Any]) -> Schema:
    if isinstance(constant, list):
        items = [{"const": each} for each in constant]
        return {"prefixItems": items, "minItems": len(items), "maxItems": len(items)}
    properties = {name: {"const": each} for name, each in constant.items()}
    return {"properties": properties, "required": list(constant), "additionalProperties": False}
