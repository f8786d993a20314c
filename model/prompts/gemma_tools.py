"""Tools in the part of JSON Schema that FunctionGemma's template can write.

It reads only a parameter's own `type`, `description`, `enum`, `items`, `properties` and `required`.
The grammar still enforces the schema that the client sent.
"""

from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.model.grammar.schemas import Schema, SchemaReader, type_of
from llamita.model.prompts.markers import BREAK

# The template skips parameters with these names.
KEYWORDS = ("description", "type", "properties", "required", "nullable")
UNIONS = ("anyOf", "oneOf")
MAX_SCHEMAS = 1 << 15  # since references can multiply them


def flat_tools(tools: list[Schema]) -> list[Schema]:
    """With references written out, and each union as its first option that is not null."""
    flattener = _Flattener()
    try:
        return [tool | {"function": flattener.function(tool["function"])} for tool in tools]
    except RecursionError:
        raise LlamitaError("a tool's schema is too deep for the model's chat template") from None


def with_keywords_hidden(schema: Any) -> Any:
    """For escaped tools. A break hides a parameter's name from the template, and is not in the prompt."""
    if isinstance(schema, list):
        return list(map(with_keywords_hidden, schema))
    if not isinstance(schema, dict):
        return schema
    hidden = {
        key: with_keywords_hidden(each) for key, each in schema.items() if key != "properties"
    }
    if isinstance(properties := schema.get("properties"), dict):
        hidden["properties"] = {
            name + BREAK * (name in KEYWORDS): with_keywords_hidden(each)
            for name, each in properties.items()
        }
    return schema | hidden


class _Flattener:
    def __init__(self) -> None:
        self._left = MAX_SCHEMAS

    def function(self, function: Schema) -> Schema:
        if not (parameters := function.get("parameters")):
            return function
        self._reader = SchemaReader(parameters, strict=False)
        return function | {"parameters": self._flat(parameters, ()) | {"type": "object"}}

    def _flat(self, schema: Any, outer: tuple[str, ...]) -> Schema:
        """`outer` are the references that lead here. One that comes again is left as an object."""
        flat, outer = self._joined(schema, outer)
        if "const" in flat:
            flat["enum"] = [flat.pop("const")]
        if kind := _type_of(flat):
            flat["type"] = kind
        if isinstance(flat.get("items"), dict):
            flat["items"] = self._flat(flat["items"], outer)
        if kind == "object":  # with no properties, the template would list its keywords as those
            listed = _properties(flat).items()
            flat["properties"] = {name: self._flat(each, outer) for name, each in listed}
        return flat

    def _joined(self, schema: Any, outer: tuple[str, ...]) -> tuple[Schema, tuple[str, ...]]:
        self._left -= 1
        if self._left < 0:
            raise LlamitaError(
                f"written out for this model, the tools have over {MAX_SCHEMAS} schemas"
            )
        if not isinstance(schema, dict):
            return {}, outer
        own, parts = dict(schema), []
        if isinstance(reference := own.pop("$ref", None), str):
            parts.append(
                {"type": "object"} if reference in outer else self._reader.resolve(reference)
            )
            outer = (*outer, reference)
        parts += _listed(own.pop("allOf", None))
        for name in UNIONS:
            options = _listed(own.pop(name, None))
            parts += [each for each in options if each.get("type") != "null"][:1]
        joined: Schema = {}
        followed = set(outer)
        for part in parts:
            inner, references = self._joined(part, outer)
            joined = _merged(joined, inner)
            followed.update(references)
        return _merged(joined, own), tuple(followed)


def _merged(first: Schema, second: Schema) -> Schema:
    merged = first | second
    if properties := _properties(first) | _properties(second):
        merged["properties"] = properties
    if isinstance(first.get("required"), list) and isinstance(second.get("required"), list):
        merged["required"] = first["required"] + second["required"]
    return merged


def _type_of(schema: Schema) -> Any:
    match schema:
        case {"type": list(kinds)}:
            return next((kind for kind in kinds if kind != "null"), "null")
        case {"type": kind}:
            return kind
        case {"properties": _}:
            return "object"
        case {"enum": [first, *_]}:
            return type_of(first)
    return None


def _properties(schema: Schema) -> Schema:
    return schema["properties"] if isinstance(schema.get("properties"), dict) else {}


def _listed(schemas: Any) -> list[Schema]:
    return [each for each in schemas if isinstance(each, dict)] if isinstance(schemas, list) else []
