"""The HTTP API's fields as typed keyword arguments. docs/api.md says what they mean."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from pydantic import BaseModel

Json = Mapping[str, Any]


class Options(TypedDict, total=False):
    max_tokens: int | None
    max_completion_tokens: int | None
    n_predict: int | None
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    skip_special_tokens: bool
    logit_bias: Mapping[int, float] | Mapping[str, float]
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    repeat_penalty: float
    response_format: Json | type[BaseModel]
    structured_outputs: Json
    cache_salt: str
    logprobs: int | None  # in a chat, True


class TextOptions(Options, total=False):
    echo: bool
    add_special_tokens: bool


class ChatOptions(Options, total=False):
    top_logprobs: int
    tools: Sequence[Json]
    tool_choice: str | Json
    parallel_tool_calls: bool
    chat_template_kwargs: Json
    continue_final_message: bool
    add_generation_prompt: bool


class StreamOptions(TextOptions, ChatOptions, total=False):
    n: int
