"""From a JSON Schema to a Lark grammar for the values that satisfy it.

llguidance's own compiler fixes the order of an object's keys, and lacks most spellings of a string.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.model.text.grammar import scalars, strings
from llamita.model.text.grammar.objects import Members, object_rules
from llamita.model.text.grammar.schemas import (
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

# With free whitespace, a tiny model can spend its whole budget on newlines.
ONE_LINE = {
    "OPEN": '"{"',
    "CLOSE": '"}"',
    "BEGIN": '"["',
    "END": '"]"',
    "COMMA": '", "',
    "COLON": '": "',
}
GAP = r"(\n[ \t]{0,32}| )?"
INDENTED = {
    "OPEN": rf"/\{{{GAP}/",
    "CLOSE": rf"/{GAP}\}}/",
    "BEGIN": rf"/\[{GAP}/",
    "END": rf"/{GAP}\]/",
}
INDENTED |= {"COMMA": f"/,{GAP}/", "COLON": "/: ?/"}
SEPARATOR = 'comma::_: "" %if eq(_, 0) | COMMA %if gt(_, 0)'
ANY_KEY = {"type": "string"}


class JsonGrammar:
    """One grammar may hold many schemas, which then share their terminals and compile sooner."""

    def __init__(self, any_order: bool, indented: bool) -> None:
        self._any_order = any_order
        layout = INDENTED if indented else ONE_LINE
        self._lines = [SEPARATOR, *(f"{name}: {text}" for name, text in layout.items())]
        # Keyed by the parts' ids.
        self._rules: dict[tuple[int, ...], tuple[Parts, str | LlamitaError]] = {}
        self._scalars: dict[str, str] = {}

    def add(self, name: str, schema: Schema, strict: bool, *also: Schema) -> None:
        """A rule for the values that satisfy the schema, and any others that are given."""
        self._reader = SchemaReader(schema, strict)
        body = self._value([schema, *also])
        self._lines.append(f"{name}: {body}")

    def lark(self) -> str:
        return "\n".join(self._lines)

    def _value(self, schemas: Iterable[Any]) -> str:
        options = self._reader.alternatives(schemas)
        # A Decimal is a number, or a string whose pattern looks ahead. The number will do.
        regular = [
            parts
            for parts in options
            if not any(map(strings.is_irregular, values_of(parts, "pattern")))
        ]
        if any(types_of(parts) != {"null"} for parts in regular):
            options = regular
        return self._define(_possible(self._alternative, options))

    def _alternative(self, parts: Parts) -> str:
        key = tuple(map(id, parts))
        if key not in self._rules:
            name = f"value{len(self._rules)}"
            self._rules[key] = parts, name  # first, since it may contain itself
            try:
                self._lines.append(f"{name}: {self._choices(parts)}")
            except Unsatisfiable as error:
                self._rules[key] = parts, error
                self._lines.append(rf"{name}: /[^\s\S]/")
        if isinstance(rule := self._rules[key][1], LlamitaError):
            raise rule
        return rule

    def _choices(self, parts: Parts) -> str:
        reader = self._reader
        for part in parts:
            if "not" in part and not reader.disjoint([parts], reader.alternatives([part["not"]])):
                reader.cannot_enforce("it has the keyword not")
            if "if" in part and not all(
                reader.allows_anything(part.get(name, True)) for name in ("then", "else")
            ):
                reader.cannot_enforce("it has the keyword if")
            for name in part.keys() & {"$dynamicRef", "$recursiveRef"}:
                reader.cannot_enforce(f"it has the keyword {name}")
        if (constants := constants_of(parts)) is not None:
            return self._constants(parts, constants)
        types = types_of(parts)
        kinds = sorted(types - {"integer"} if "number" in types else types)
        return _possible(lambda kind: self._of_type(parts, kind), kinds)

    def _of_type(self, parts: Parts, kind: str) -> str:
        match kind:
            case "null":
                return '"null"'
            case "boolean":
                return self._scalar('"true" | "false"')
            case "string":
                return self._scalar(scalars.string(parts, self._reader))
            case "array":
                return self._array(parts)
            case "object":
                return self._object(parts)
        return " | ".join(
            map(self._scalar, scalars.numbers(parts, kind == "integer", self._reader))
        )

    def _constants(self, parts: Parts, constants: list[Any]) -> str:
        others = tuple(
            {name: part[name] for name in part if name not in ("const", "enum")} for part in parts
        )
        terminals, rules = [], []
        for value in constants:
            with suppress(Unsatisfiable):
                if isinstance(value, list | dict):
                    rules.append(self._of_type((_shape_of(value), *others), type_of(value)))
                elif terminal := self._constant(others, value):
                    terminals.append(terminal)
        if not (terminals or rules):
            raise Unsatisfiable("none of its const or enum fits its other keywords")
        return " | ".join([self._scalar(" | ".join(terminals)), *rules] if terminals else rules)

    def _constant(self, parts: Parts, value: str | float | None) -> str | None:
        if value is None or isinstance(value, bool):
            return f'"{json.dumps(value)}"'
        if isinstance(value, str):
            allowed, terminal = [scalars.string(parts, self._reader)], strings.fixed_string(value)
        else:
            allowed, terminal = (
                scalars.numbers(parts, False, self._reader),
                scalars.fixed_number(value),
            )
        return terminal if any(scalars.accepts(each, value) for each in allowed) else None

    def _array(self, parts: Parts) -> str:
        least, most = count_range(parts, "Items")
        shapes = [_item_schemas(part) for part in parts]
        longest = max((len(first) for first, _ in shapes), default=0)
        items: list[str] = []  # the last goes on for the rest
        for index in range(longest + 1 if most is None else min(longest + 1, most)):
            try:
                items.append(
                    self._value(
                        first[index] if index < len(first) else rest for first, rest in shapes
                    )
                )
            except Unsatisfiable:
                if index < least:
                    raise
                most = index
                break
        self._check_array(parts, most)
        if not items:
            return "BEGIN END"
        rest = f"(COMMA {items[-1]}){{{max(least - len(items), 0)},{'' if most is None else most - len(items)}}}"
        rest = "" if most == len(items) else rest
        for index in reversed(range(len(items))):
            rest = f"{'COMMA' * (index > 0)} {items[index]} {rest}"
            rest = self._define(rest) + "?" * (index >= least)
        return f"BEGIN {rest} END"

    def _check_array(self, parts: Parts, most: int | None) -> None:
        reader = self._reader
        for part in parts:
            if part.get("uniqueItems") and (most is None or most > 1):
                reader.cannot_enforce("it has the keyword uniqueItems")
            if "contains" in part and (part.get("minContains", 1) or "maxContains" in part):
                reader.cannot_enforce("it has the keyword contains")
            if not (
                reader.allows_anything(part.get("unevaluatedItems", True))
                or isinstance(part.get("items"), dict | bool)
            ):
                reader.cannot_enforce("it has the keyword unevaluatedItems")

    def _object(self, parts: Parts) -> str:
        (least, most), required = count_range(parts, "Properties"), required_of(parts)
        names = [name for properties in values_of(parts, "properties") for name in properties]
        # A tiny model would invent keys without end, so a list of properties is taken as complete.
        others = ("additionalProperties", "patternProperties")
        closed = 0 < len(set(names)) >= least and not any(values_of(parts, each) for each in others)
        key_forms = self._reader.alternatives([ANY_KEY, *values_of(parts, "propertyNames")])
        names += required
        if not closed:
            names += [name for form in key_forms for name in constants_of(form) or ()]
        members = {}
        for name in dict.fromkeys(names):
            try:
                members[name] = self._member(parts, name, key_forms)
            except Unsatisfiable:
                if name in required:
                    raise
        free = None if closed else self._free_member(parts, names, key_forms)
        self._check_object(parts, required, None if free else members)

        if free and least > len(members) + 1:
            self._reader.cannot_enforce(
                "minProperties counts keys that are not listed, which could repeat"
            )
            least = len(members) + 1
        if least > len(members) + bool(free) or (most is not None and most < len(required)):
            raise Unsatisfiable("no object has as many properties as it asks for")
        listed = [(rule, name in required) for name, rule in members.items()]
        name = f"object{len(self._lines)}"
        self._lines += object_rules(name, Members(listed, free, least, most), self._any_order)
        return name

    def _check_object(self, parts: Parts, required: list[str], names: Iterable[str] | None) -> None:
        """`names` are the only keys that can be written, if there is such a list."""
        reader = self._reader
        for part in parts:
            if not (
                reader.allows_anything(part.get("unevaluatedProperties", True))
                or "additionalProperties" in part
            ):
                reader.cannot_enforce("it has the keyword unevaluatedProperties")
            for keyword in DEPENDENCIES:
                for name, needs in part.get(keyword, {}).items():
                    met = (
                        all(each in required for each in needs)
                        if isinstance(needs, list)
                        else reader.allows_anything(needs)
                    )
                    if not met and (names is None or name in names):
                        reader.cannot_enforce(f"it has the keyword {keyword}")

    def _member(self, parts: Parts, name: str, key_forms: list[Parts]) -> str:
        def fits(form: Parts) -> bool:
            constants = constants_of(form)
            return (constants is None or name in constants) and bool(self._constant(form, name))

        if not any(map(fits, key_forms)):
            raise Unsatisfiable(f"propertyNames forbids the key {name!r:.60}")
        matched = [
            each
            for each, terminal in self._patterns(parts).items()
            if scalars.accepts(terminal, name)
        ]
        try:
            value = self._value(_property_schemas(parts, name, matched))
        except Unsatisfiable:
            if self._reader.strict or name not in required_of(parts):
                raise
            value = self._value([])
        return f"{self._scalar(strings.fixed_string(name))} COLON {value}"

    def _free_member(self, parts: Parts, names: list[str], key_forms: list[Parts]) -> str | None:
        """For a key that is not listed, and matches one pattern or none."""
        patterns, choices = self._patterns(parts), []
        forms = [form for form in key_forms if constants_of(form) is None and types_of(form)]
        for pattern in (*patterns, None) if forms else ():
            taken = [strings.fixed_string(name, every_spelling=True) for name in names]
            taken += [terminal for other, terminal in patterns.items() if other != pattern]
            limits = [patterns[pattern]] if pattern is not None else []
            limits += [f"~({' | '.join(taken)})"] if taken else []
            with suppress(Unsatisfiable):
                value = self._value(
                    _property_schemas(parts, None, [] if pattern is None else [pattern])
                )
                keys = _possible(lambda form: self._free_key(form, limits), forms)  # noqa: B023
                choices.append(f"{self._define(keys)} COLON {value}")
        return self._define(" | ".join(choices)) if choices else None

    def _free_key(self, form: Parts, limits: list[str]) -> str:
        key = scalars.string(form, self._reader)
        if limits and not scalars.is_terminal(key):
            self._reader.cannot_enforce("propertyNames has a format beside listed keys or patterns")
            key = strings.any_string()
        if limits and scalars.is_empty(key := " & ".join([key, *limits])):
            raise Unsatisfiable("no other key is allowed")
        return self._scalar(key)

    def _patterns(self, parts: Parts) -> dict[str, str]:
        stated = (pattern for each in values_of(parts, "patternProperties") for pattern in each)
        return {
            each: terminal for each in stated if (terminal := scalars.matching(each, self._reader))
        }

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
