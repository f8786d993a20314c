"""The two fields that constrain a reply's text: OpenAI's `response_format` and vLLM's `structured_outputs`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator
from pydantic_core import from_json

from llamita.model.grammar.spec import GrammarSpec
from llamita.server.requests.fields import Fields, Json, Texts, unsupported

ANY_OBJECT = {"type": "object"}


class JsonSchema(Fields):
    body: Json | None = Field(default=None, alias="schema")


class ResponseFormat(JsonSchema):
    """The schema may also stand beside `type`, where llama.cpp's clients and the Responses API put it."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @property
    def stated_schema(self) -> Json | None:
        return (self.json_schema or self).body

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "json_schema" and self.stated_schema is None:
            raise ValueError("a format of type json_schema needs a schema")
        return self

    def spec(self) -> GrammarSpec | None:
        schema = ANY_OBJECT if self.stated_schema is None else self.stated_schema
        return None if self.type == "text" else GrammarSpec("json", schema)


class StructuredOutputs(Fields):
    body: Json | None = Field(default=None, alias="json")
    json_object: bool = False
    choice: Annotated[Texts, Field(min_length=1)] | None = None
    regex: str | None = None
    grammar: str | None = None

    @classmethod
    def _screen(cls, raw: Json) -> Json:
        for name in ("structural_tag", "whitespace_pattern"):
            if raw.get(name):
                raise unsupported(f"{name} is not supported")
        return raw

    @field_validator("body", mode="before")
    @classmethod
    def _read_text(cls, raw: Any) -> Any:
        return from_json(raw) if isinstance(raw, str) else raw

    @model_validator(mode="after")
    def _check(self) -> Self:
        kinds = (self.body, self.json_object or None, self.choice, self.regex, self.grammar)
        if sum(kind is not None for kind in kinds) != 1:
            raise ValueError("give exactly one of choice, regex, grammar, json and json_object")
        return self

    def spec(self) -> GrammarSpec:
        if self.choice is not None:
            return GrammarSpec("choice", self.choice)
        if self.regex is not None:
            return GrammarSpec("regex", self.regex)
        if self.grammar is not None:
            return GrammarSpec("grammar", self.grammar)
        return GrammarSpec("json", ANY_OBJECT if self.body is None else self.body)
