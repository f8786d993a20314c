"""Request bodies: what HTTP adds to a request, what it refuses, and reading one within bounds."""

import time
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, ValidationInfo, model_validator

from llamita.server.core.params import RequestError
from llamita.server.requests.fields import (
    UNSUPPORTED,
    Fields,
    Json,
    Tokens,
    naming_fields,
    not_on_this_route,
)
from llamita.server.requests.messages import Conversation, Messages
from llamita.server.requests.pooling import ClassifyRequest, EmbedRequest, RerankRequest
from llamita.server.requests.request import Chat, Completion

# Arrays, objects and keys in a body. No other thread runs while they are parsed.
MAX_PARTS = 1 << 17
MAX_DETOKENIZED = 1 << 18
LONG_BYTES, BREAK_SECONDS = 1 << 20, 0.05

# Fields that would change the output, with the values that ask for nothing.
# A route that generates refuses any that it does not have.
HARMLESS: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "truncation": ("disabled",),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "chat_template_kwargs": ({},),
    "top_n_sigma": (-1, 0),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), (True,)),
    **dict.fromkeys(
        ("use_beam_search", "continue_final_message", "include_stop_str_in_output"), (False,)
    ),
    **dict.fromkeys(
        ("echo", "logprobs", "top_logprobs", "add_special_tokens", "background"), (False,)
    ),
    **dict.fromkeys(("typical_p", "tfs_z", "length_penalty"), (1,)),
    **dict.fromkeys(
        ("mirostat", "top_a", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)
    ),
    **dict.fromkeys(("no_repeat_ngram_size", "n_probs", "return_tokens_as_token_ids"), (0,)),
    **dict.fromkeys(
        ("tools", "functions", "bad_words", "documents", "logits_processors", "lora"), ([],)
    ),
    **dict.fromkeys(
        ("suffix", "grammar", "regex", "ebnf", "instructions", "previous_response_id"), ("",)
    ),
    **dict.fromkeys(
        ("audio", "web_search_options", "chat_template", "prompt_embeds", "prompt_logprobs"), ()
    ),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(
        ("json_schema", "allowed_token_ids", "truncate_prompt_tokens", "moderation"), ()
    ),
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens", "adapter"), ()),
}
INSTEAD = {name: "structured_outputs" for name in HARMLESS if name.startswith("guided_")} | {
    "adapter": "model",
    "response_format": "text.format",
    "max_completion_tokens": "max_output_tokens",
    "max_output_tokens": "max_tokens",
}


class Body(Fields):
    model: str | None = None

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        """pydantic's JSON parser refuses bad UTF-8, lone surrogates and nesting past 200 levels."""
        if len(body) > MAX_PARTS and (count := _count_parts(body)) > MAX_PARTS:
            raise RequestError(
                f"the body has {count} arrays, objects and keys, and the limit is {MAX_PARTS}"
            )
        with naming_fields():
            return cls.model_validate_json(body, context={"long": len(body) > LONG_BYTES})

    @property
    def constrained(self) -> bool:
        return False

    @property
    def is_light(self) -> bool:
        """Whether the work on it is bounded by its size."""
        return not self.constrained and getattr(self, "n", 1) == 1

    @model_validator(mode="before")
    @classmethod
    def _take_a_break(cls, raw: Any, info: ValidationInfo) -> Any:
        """Parsing a long body and checking it each hold the GIL for up to 0.1 s. Streams get a step between."""
        if info.context and info.context["long"]:
            time.sleep(BREAK_SECONDS)
        return raw


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body):
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    @classmethod
    def _screen(cls, raw: Json) -> Json:
        match raw:
            case {"text": {"format": {"type": kind}}} if (
                kind != "text" and "text" not in cls.model_fields
            ):
                message = "text.format is not supported on this route; use response_format"
                raise RequestError(message, "text", UNSUPPORTED)
        all_harmless = HARMLESS | {"best_of": (1, raw.get("n"))}
        for name in filter(raw.__contains__, all_harmless):
            if raw[name] not in (None, *all_harmless[name]) and name not in cls.model_fields:
                raise not_on_this_route(name, INSTEAD)
        return raw

    def as_request(self) -> Chat | Completion:
        assert isinstance(self, Chat | Completion)
        return self


class TokenizeRequest(Body, Conversation):
    prompt: str | None = None
    messages: Messages | None = None  # type: ignore[assignment]
    add_special_tokens: bool = True


class EmbeddingsBody(Body, EmbedRequest):
    encoding_format: Literal["float", "base64"] = "float"


class RerankBody(Body, RerankRequest):
    return_documents: bool = True


class ClassifyBody(Body, ClassifyRequest):
    pass


PoolingBody = EmbeddingsBody | RerankBody | ClassifyBody


class DetokenizeRequest(Body):
    tokens: Tokens = Field(max_length=MAX_DETOKENIZED)


def _count_parts(body: bytes | bytearray) -> int:
    """Opening brackets and braces, and colons, outside strings."""
    text = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quoted = np.logical_xor.accumulate(text == ord('"'))
    parts = (text == ord("[")) | (text == ord("{")) | (text == ord(":"))
    return int(np.count_nonzero(parts & ~quoted))
