"""Request bodies. Ranges are checked by SamplingParams, but for the fields that it knows by another name."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from llamita.server.api.body import Body, ModelRequest, Texts, Tokens
from llamita.server.api.constraints import Constraint, ResponseFormat, StructuredOutputs
from llamita.server.api.conversation import Conversation, Messages
from llamita.server.engine.params import MAX_BIAS_ENTRIES, MAX_TOP_LOGPROBS, RANGES, RequestError

MAX_SEQUENCES = 256  # n times prompts
MAX_DETOKENIZED = 1 << 18
NO_LIMIT = -1  # as llama.cpp writes it

Limit = Annotated[int, Field(ge=NO_LIMIT, lt=2**63)]
_, _MIN_PENALTY, _MAX_PENALTY = RANGES["repetition_penalty"]


class Sampling(ModelRequest):
    """What every route that generates takes."""

    stream: bool = False
    structured_outputs: StructuredOutputs | None = None
    max_tokens: Limit | None = None
    n_predict: Limit | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | Texts | None = None
    stop_token_ids: Tokens | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    logit_bias: dict[str, float] = Field({})
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = Field(None, ge=_MIN_PENALTY, le=_MAX_PENALTY)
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


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Generation(Sampling):
    n: int = Field(1, ge=1, le=MAX_SEQUENCES)
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    max_completion_tokens: int | None = Field(None, ge=0, lt=2**63)

    @property
    def constrained(self) -> bool:
        return self.structured_outputs is not None or self.response_format.type != "text"

    @property
    def constraint_field(self) -> str:
        return "structured_outputs" if self.structured_outputs else "response_format"

    def constraint(self) -> Constraint | None:
        if self.structured_outputs and self.response_format.type != "text":
            raise RequestError("structured_outputs cannot be sent with a JSON format", "structured_outputs")
        return (self.structured_outputs or self.response_format).constraint()


class CompletionRequest(Generation):
    prompt: str | Tokens | Texts | Annotated[list[Tokens], Field(fail_fast=True)]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class ChatRequest(Generation, Conversation):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    echo: Literal[False] = False

    @property
    def constrained(self) -> bool:
        return super().constrained or bool(self.callable_functions)


class TokenizeRequest(Conversation):
    prompt: str | None = None
    messages: Messages | None = None  # type: ignore[assignment]
    add_special_tokens: bool = True


class DetokenizeRequest(ModelRequest):
    tokens: Tokens = Field(max_length=MAX_DETOKENIZED)
