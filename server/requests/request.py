"""A completion and a chat, which each protocol and `LLM` come down to."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, cast

from pydantic import Field, create_model, field_validator

from llamita.kernels.sampling import MAX_TOP_LOGPROBS
from llamita.model.grammar.spec import GrammarSpec
from llamita.server.core.params import MAX_BIAS_ENTRIES, RequestError, SamplingParams
from llamita.server.requests.constraints import ResponseFormat, StructuredOutputs
from llamita.server.requests.fields import (
    Fields,
    Json,
    Texts,
    Tokens,
    check_schema_size,
    unsupported,
)
from llamita.server.requests.messages import Conversation

MAX_SEQUENCES = 256  # n times prompts
DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's; a chat has no default limit
NO_LIMIT = -1  # as llama.cpp writes it

Limit = Annotated[int, Field(ge=NO_LIMIT, lt=2**63)]
Count = Annotated[int, Field(ge=0, lt=2**63)]

# SamplingParams declares the sampling fields, and checks their ranges. A request has a few in another shape.
NOT_COPIED = ("max_tokens", "logprobs", "score_prompt", "kept_tokens", "adapter")
AS_JSON: dict[Any, Any] = {
    Sequence[str]: str | Texts,
    Sequence[int]: Tokens,
    Mapping[int, float]: dict[str, float],
}
SAMPLING_FIELDS: dict[str, Any] = {
    each.name: (AS_JSON.get(each.type, each.type) | None, None)
    for each in fields(SamplingParams)
    if each.name not in NOT_COPIED
}
if TYPE_CHECKING:
    SamplingFields = Fields
else:
    SamplingFields = create_model("SamplingFields", __base__=Fields, **SAMPLING_FIELDS)


class Sampling(SamplingFields):
    """What every request that generates takes."""

    max_tokens: Limit | None = None
    n_predict: Limit | None = None
    repeat_penalty: float | None = Field(None, ge=0.01, le=100)
    structured_outputs: StructuredOutputs | None = None
    user: str | None = None
    safety_identifier: str | None = None

    @property
    def constrained(self) -> bool:
        """Whether it has a grammar to compile, which can be slow."""
        return self.structured_outputs is not None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _check_bias_keys(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        if len(raw) > MAX_BIAS_ENTRIES:
            raise ValueError(f"it has {len(raw)} entries, and the limit is {MAX_BIAS_ENTRIES}")
        if not all(key.isascii() and key.isdecimal() and len(key) < 12 for key in raw):
            raise ValueError("its keys must be token ids")
        return {key: bias for key, bias in raw.items() if bias is not None}


class Generation(Sampling):
    FORMAT_FIELD: ClassVar[str] = "response_format"  # for errors, since a protocol may rename it

    n: int = Field(1, ge=1, le=MAX_SEQUENCES)
    response_format: ResponseFormat = Field(default_factory=partial(ResponseFormat, type="text"))
    max_completion_tokens: Count | None = None

    @property
    def constrained(self) -> bool:
        return self.structured_outputs is not None or self.response_format.type != "text"

    @property
    def constraint_field(self) -> str:
        return "structured_outputs" if self.structured_outputs else self.FORMAT_FIELD

    @property
    def sequence_count(self) -> int:
        return self.n

    def content_spec(self) -> GrammarSpec | None:
        if self.structured_outputs and self.response_format.type != "text":
            raise RequestError(
                "structured_outputs cannot be sent with a JSON format", "structured_outputs"
            )
        if spec := (self.structured_outputs or self.response_format).spec():
            check_schema_size(spec.body, self.constraint_field)
        return spec

    def _sampling(self, default_limit: int) -> Json:
        """The fields of SamplingParams that it sets."""
        given = {
            name: value
            for name, value in vars(self).items()
            if name in SAMPLING_FIELDS and value is not None
        }
        given["logit_bias"] = {
            int(token): bias for token, bias in given.get("logit_bias", {}).items()
        }
        if self.repeat_penalty is not None:
            given.setdefault("repetition_penalty", self.repeat_penalty)
        if not given.get("cache_salt") and (self.user or self.safety_identifier):
            identity = json.dumps([self.user, self.safety_identifier])
            given["cache_salt"] = hashlib.sha256(identity.encode()).hexdigest()
        limits = self.max_completion_tokens, self.max_tokens, self.n_predict, default_limit
        limit = next(each for each in limits if each is not None)
        return given | {"max_tokens": None if limit == NO_LIMIT else limit}


class Completion(Generation):
    PROMPT_FIELD: ClassVar[str] = "prompt"
    CUTS_TO_FIT: ClassVar[bool] = False  # if so, it fills in the middle even with no suffix

    prompt: str | Tokens | Texts | Annotated[list[Tokens], Field(fail_fast=True)]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True
    suffix: str = ""

    @property
    def fills_in(self) -> bool:
        return self.CUTS_TO_FIT or bool(self.suffix)

    @property
    def other_files(self) -> list[tuple[str, str]]:
        """Names and texts that go before a prompt that is filled in."""
        return []

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt = self.prompt
        single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        return cast(list[str | list[int]], [prompt] if single else prompt)

    @property
    def sequence_count(self) -> int:
        if (count := self.n * len(self.prompts)) > MAX_SEQUENCES:
            raise RequestError(
                f"n times the number of prompts is {count}, and the limit is {MAX_SEQUENCES}", "n"
            )
        return count

    def sampling(self) -> Json:
        limit = max(DEFAULT_COMPLETION_TOKENS, vars(self)["min_tokens"] or 0)
        scores = {
            "logprobs": self.logprobs,
            "score_prompt": self.echo and self.logprobs is not None,
        }
        return self._sampling(limit) | scores


class Chat(Generation, Conversation):
    CAPS_OUTPUT: ClassVar[bool] = False  # whether a limit beyond the context is lowered, or refused

    truncation: Literal["auto", "disabled"] = "disabled"
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False

    @field_validator("echo")
    @classmethod
    def _refuse_echo(cls, echo: bool) -> bool:
        if echo:
            raise unsupported("only a completion can repeat its prompt")
        return echo

    @property
    def constrained(self) -> bool:
        return super().constrained or bool(self.tools)

    def sampling(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        return self._sampling(NO_LIMIT) | {"logprobs": self.top_logprobs if self.logprobs else None}
