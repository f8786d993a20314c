"""Whether an XML parameter's text is a string. Nothing marks one, so its schema decides.

The grammar and the reader of calls both go by this, so a value is read as what it was checked as.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from llamita.model.grammar.notations import PARAMETER, Quoting
from llamita.model.grammar.schemas import (
    TYPES,
    Schema,
    SchemaReader,
    constants_of,
    type_of,
    types_of,
    values_of,
)

Types = frozenset[str]

ANY_TYPE = frozenset(TYPES)
SCALARS = {
    "null": "null|None",
    "boolean": "true|True|false|False",
    "integer": "-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
BRACKETS = {"array": r"\[", "object": r"\{"}


class ParameterTypes(NamedTuple):
    listed: dict[str, Types]
    others: Types

    def of(self, key: str | None) -> Types:
        return self.others if key is None else self.listed.get(key, self.others)


def parameter_types(schema: Schema) -> ParameterTypes:
    """A schema can make this slow, so the server asks only after the grammar's trial."""
    reader = SchemaReader(schema, strict=False)
    listed: dict[str, Types] = {}
    others: Types = frozenset()
    try:
        for parts in reader.alternatives([schema]):
            stated = values_of(parts, "properties")
            for key in dict.fromkeys(key for each in stated for key in each):
                types = _types(reader, [each[key] for each in stated if key in each])
                listed[key] = listed.get(key, frozenset()) | types
            others |= _types(reader, values_of(parts, "additionalProperties"))
            for patterns in values_of(parts, "patternProperties"):
                others = others.union(*(_types(reader, [each]) for each in patterns.values()))
    except RecursionError:  # the grammar refuses such a schema, or leaves it to the model
        return ParameterTypes({}, ANY_TYPE)
    # What nothing satisfies may be left to the model too.
    listed = {key: types or ANY_TYPE for key, types in listed.items()}
    return ParameterTypes(listed, others or ANY_TYPE)


def json_starts(types: Types) -> list[str]:
    """Regexes for how a parameter starts if it is not a string. Its first line tells."""
    lines = [rf"({pattern})\n" for kind, pattern in SCALARS.items() if kind in types]
    return lines + [pattern for kind, pattern in BRACKETS.items() if kind in types]


def string_quoting(types: Types) -> Quoting:
    """For the strings that would not be read as another of these types."""
    scalars = [pattern for kind, pattern in SCALARS.items() if kind in types]
    return PARAMETER._replace(
        bad_starts="|".join([PARAMETER.bad_starts, *json_starts(types)]),
        bad_texts="|".join([PARAMETER.bad_texts, *scalars]),
    )


def _types(reader: SchemaReader, schemas: Iterable[Any]) -> Types:
    types: set[str] = set()
    for parts in reader.alternatives(schemas):
        constants = constants_of(parts)
        if constants is None:
            types |= types_of(parts)
        else:  # 1.0 is an integer, but is not written as one
            types |= {"number" if isinstance(each, float) else type_of(each) for each in constants}
    return frozenset(types)
