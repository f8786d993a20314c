"""The two fields that constrain a reply's text: OpenAI's `response_format` and vLLM's `structured_outputs`."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator
from pydantic_core import from_json

from llamita.model.text.grammar.rules import Rules, choice_rules, grammar_rules, regex_rules, schema_rules
from llamita.server.api.body import Body, Texts, check_schema_size, unsupported
from llamita.server.engine.params import RequestError

# A tiny model opens a reply with a sentence, or after a quotation mark with a quotation, so its choice among labels
# there is noise. These words go at the end of the prompt, to make a label the natural thing to say.
LEAD_IN = "The answer is"


class Constraint(NamedTuple):
    rules: Rules
    is_json: bool = False
    lead_in: str = ""


class JsonSchema(Body):
    body: dict[str, Any] | None = Field(default=None, alias="schema")


class ResponseFormat(JsonSchema):
    """The schema may also stand beside `type`, where llama.cpp's clients and the Responses API put it."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def constraint(self) -> Constraint | None:
        if self.type == "text":
            return None
        schema = (self.json_schema or self).body
        if schema is None and self.type == "json_schema":
            raise RequestError("a format of type json_schema needs a schema", "response_format")
        check_schema_size(schema, "response_format")
        return _following({"type": "object"} if schema is None else schema)


class StructuredOutputs(Body):
    body: dict[str, Any] | None = Field(default=None, alias="json")
    json_object: bool = False
    choice: Annotated[Texts, Field(min_length=1)] | None = None
    regex: str | None = None
    grammar: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, raw: Any) -> Any:
        for name in ("structural_tag", "whitespace_pattern"):
            if isinstance(raw, dict) and raw.get(name):
                raise unsupported(f"structured_outputs.{name} is not supported", "structured_outputs")
        return raw

    @field_validator("body", mode="before")
    @classmethod
    def _read_text(cls, raw: Any) -> Any:
        return from_json(raw) if isinstance(raw, str) else raw

    @model_validator(mode="after")
    def _check(self) -> Self:
        kinds = (self.body, self.json_object or None, self.choice, self.regex, self.grammar)
        if len(given := [kind for kind in kinds if kind is not None]) != 1:
            raise ValueError("give exactly one of choice, regex, grammar, json and json_object")
        check_schema_size(given[0], "structured_outputs")
        return self

    def constraint(self) -> Constraint:
        if self.choice is not None:
            return Constraint(choice_rules(self.choice), lead_in=f'{LEAD_IN} "')
        if self.regex is not None:
            return Constraint(regex_rules(self.regex))
        if self.grammar is not None:
            return Constraint(grammar_rules(self.grammar))
        return _following({"type": "object"} if self.body is None else self.body)


def _following(schema: dict[str, Any]) -> Constraint:
    labels = schema.get("enum")
    classifies = isinstance(labels, list) and all(isinstance(label, str) for label in labels)
    return Constraint(schema_rules(schema), True, LEAD_IN if classifies else "")
