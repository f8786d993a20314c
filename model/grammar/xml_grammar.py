"""Tools' arguments as XML parameters, each a raw string or else JSON."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from llamita.model.grammar.json_grammar import JsonGrammar
from llamita.model.grammar.notations import PARAMETER, XML, Notation
from llamita.model.grammar.parameter_types import parameter_types, string_quoting
from llamita.model.grammar.schemas import Schema, Unsatisfiable
from llamita.model.grammar.spec import literal


class XmlGrammar(JsonGrammar):
    def __init__(self, schemas: Mapping[str, Schema]) -> None:
        """The reader of calls goes by these schemas, even where a looser one is added under the name."""
        super().__init__(any_order=True, notation=XML)
        self._schemas = schemas

    def add(self, name: str, schema: Schema, strict: bool, *also: Schema) -> None:
        self._types = parameter_types(self._schemas[name])
        super().add(name, schema, strict, *also)

    def _reserved_keys(self, notation: Notation) -> list[str]:
        return list(self._types.listed) if notation is XML else []

    def _member_value(self, schemas: list[Any], key: str | None, notation: Notation) -> str:
        if notation is not XML:
            return super()._member_value(schemas, key, notation)
        types, choices = self._types.of(key), []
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
