"""Request bodies. Null means absent and unknown keys are ignored; ranges are checked by SamplingParams."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from llamita.server.engine.params import MAX_TOP_LOGPROBS, RequestError

MAX_SEQUENCES = 256  # n times prompts
MAX_SCHEMA_BYTES = 128 << 10
MAX_MESSAGES = 4096

# Features that would change the output and are not built, with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "suffix": ("",),
    "modalities": (["text"],),
    "use_beam_search": (False,),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "typical_p": (1,),
    "mirostat": (0,),
    "bad_words": ([],),
    "grammar": ("",),
    "chat_template_kwargs": ({},),
    **dict.fromkeys(("audio", "web_search_options", "chat_template", "prompt_embeds", "prompt_logprobs"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
    **dict.fromkeys(("json_schema", "allowed_token_ids", "truncate_prompt_tokens"), ()),
}

# A bad list is reported by its first bad item, not by a million of them.
Tokens = Annotated[list[int], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, raw: Any) -> Any:
        return {key: value for key, value in raw.items() if value is not None} if isinstance(raw, dict) else raw


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    body: dict[str, Any] = Field(alias="schema")

    @field_validator("body")
    @classmethod
    def _limit_size(cls, body: dict[str, Any]) -> dict[str, Any]:
        if (size := len(json.dumps(body))) > MAX_SCHEMA_BYTES:
            raise RequestError(f"the schema is {size} bytes, and the limit is {MAX_SCHEMA_BYTES}", "response_format")
        return body


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def schema_to_enforce(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise RequestError("response_format of type json_schema needs json_schema.schema", "response_format")
        return self.json_schema.body


class Generation(Body):
    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_SEQUENCES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=0)
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | Texts | None = None
    stop_token_ids: Tokens | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[str, float] = {}
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    cache_salt: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, raw: Any) -> Any:
        if isinstance(raw, dict):
            for name, harmless in (UNSUPPORTED | {"best_of": (raw.get("n") or 1,)}).items():
                if raw.get(name) is not None and raw[name] not in harmless:
                    raise RequestError(f"{name} is not supported", name, "unsupported_parameter")
        return raw


class CompletionRequest(Generation):
    prompt: str | Tokens | Texts | Annotated[list[Tokens], Field(fail_fast=True)]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_tools(cls, raw: Any) -> Any:
        if isinstance(raw, dict) and (raw.get("tool_calls") or raw.get("function_call") or raw.get("role") == "tool"):
            raise RequestError("tool calls are not supported", "messages", "unsupported_parameter")
        return raw

    def for_template(self) -> dict[str, str]:
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class ChatRequest(Generation):
    messages: Messages
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    echo: Literal[False] = False


class TokenizeRequest(Body):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool = True


class DetokenizeRequest(Body):
    tokens: Tokens
