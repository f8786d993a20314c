"""Request bodies. Null means absent and unknown keys are ignored; ranges are checked by SamplingParams."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from llamita.server.engine.params import MAX_BIAS_ENTRIES, MAX_TOP_LOGPROBS, RequestError

MAX_SEQUENCES = 256  # n times prompts
MAX_SCHEMA_BYTES = 128 << 10
MAX_MESSAGES = 4096
MAX_DETOKENIZED = 1 << 18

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
    "chat_template_kwargs": ({},),
    "n_predict": (-1,),
    "top_n_sigma": (-1, 0),
    **dict.fromkeys(("typical_p", "tfs_z", "repeat_penalty", "length_penalty"), (1,)),
    **dict.fromkeys(("mirostat", "top_a", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
    **dict.fromkeys(("no_repeat_ngram_size", "n_probs", "return_tokens_as_token_ids"), (0,)),
    **dict.fromkeys(("bad_words", "documents", "logits_processors", "lora"), ([],)),
    **dict.fromkeys(("grammar", "regex", "ebnf"), ("",)),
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
    def _tidy(cls, raw: Any) -> Any:
        """Drops nulls, and reads 5.0 as 5, as JSON Schema does."""
        if not isinstance(raw, dict):
            return raw
        return {
            key: int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value
            for key, value in raw.items()
            if value is not None
        }


class ModelRequest(Body):
    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, raw: Any) -> Any:
        if isinstance(raw, dict):
            for name, harmless in (UNSUPPORTED | {"best_of": (1, raw.get("n"))}).items():
                if raw.get(name) is not None and raw[name] not in harmless:
                    raise RequestError(f"{name} is not supported", name, "unsupported_parameter")
        return raw


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    body: dict[str, Any] | None = Field(default=None, alias="schema")

    @field_validator("body")
    @classmethod
    def _limit_size(cls, body: dict[str, Any]) -> dict[str, Any]:
        if (size := len(json.dumps(body))) > MAX_SCHEMA_BYTES:
            raise RequestError(f"the schema is {size} bytes, and the limit is {MAX_SCHEMA_BYTES}", "response_format")
        return body


class ResponseFormat(JsonSchema):
    """The schema may also stand beside `type`, where llama.cpp's clients put it."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def schema_to_enforce(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        schema = (self.json_schema or self).body
        if schema is None and self.type == "json_schema":
            raise RequestError("response_format of type json_schema needs json_schema.schema", "response_format")
        return {"type": "object"} if schema is None else schema


class Generation(ModelRequest):
    n: int = Field(1, ge=1, le=MAX_SEQUENCES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=0, lt=2**63)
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

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _check_bias_keys(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        if len(raw) > MAX_BIAS_ENTRIES:
            raise RequestError(f"logit_bias has {len(raw)} entries, and the limit is {MAX_BIAS_ENTRIES}", "logit_bias")
        if not all(key.isascii() and key.isdecimal() and len(key) < 12 for key in raw):
            raise RequestError("the keys of logit_bias must be token ids", "logit_bias")
        return {key: bias for key, bias in raw.items() if bias is not None}


class CompletionRequest(Generation):
    prompt: str | Tokens | Texts | Annotated[list[Tokens], Field(fail_fast=True)]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class TextPart(Body):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _refuse_media(cls, raw: Any) -> Any:
        if isinstance(raw, dict) and raw.get("type") != "text":
            message = f"messages: a content part has the type {raw.get('type')!r:.64}, and only text is supported"
            raise RequestError(message, "messages", "unsupported_parameter")
        return raw


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_tools(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        if raw.get("tool_calls") or raw.get("function_call") or raw.get("role") in ("tool", "function"):
            raise RequestError("tool calls are not supported", "messages", "unsupported_parameter")
        silent = raw.get("role") == "assistant" and raw.get("content") is None  # OpenAI allows it
        return raw | {"content": ""} if silent else raw

    def for_template(self) -> dict[str, str]:
        content = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class ChatRequest(Generation):
    messages: Messages
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    echo: Literal[False] = False


class TokenizeRequest(ModelRequest):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool = True


class DetokenizeRequest(ModelRequest):
    tokens: Tokens = Field(max_length=MAX_DETOKENIZED)
