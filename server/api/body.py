"""What all request bodies share. Null means absent and unknown keys are ignored."""

import json
import time
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator
from pydantic_core import ErrorDetails

from llamita.server.engine.params import RequestError

MAX_SCHEMA_BYTES = 128 << 10
MAX_PARTS = 1 << 17  # arrays, objects and keys in a body. No other thread runs while they are parsed
LONG_BYTES, BREAK_SECONDS = 1 << 20, 0.05

# Features that would change the output, with the values that ask for nothing. A body without the field refuses them.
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
    "top_n_sigma": (-1, 0),
    **dict.fromkeys(("typical_p", "tfs_z", "length_penalty"), (1,)),
    **dict.fromkeys(("mirostat", "top_a", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
    **dict.fromkeys(("no_repeat_ngram_size", "n_probs", "return_tokens_as_token_ids"), (0,)),
    **dict.fromkeys(("bad_words", "documents", "logits_processors", "lora"), ([],)),
    **dict.fromkeys(("grammar", "regex", "ebnf"), ("",)),
    **dict.fromkeys(("audio", "web_search_options", "chat_template", "prompt_embeds", "prompt_logprobs"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("json_schema", "allowed_token_ids", "truncate_prompt_tokens"), ()),
}
INSTEAD = {name: "; use structured_outputs" for name in UNSUPPORTED if name.startswith("guided_")}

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

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        """pydantic's JSON parser refuses bad UTF-8, lone surrogates and nesting past 200 levels."""
        if len(body) > MAX_PARTS and (count := _count_parts(body)) > MAX_PARTS:
            raise RequestError(f"the body has {count} arrays, objects and keys, and the limit is {MAX_PARTS}")
        try:
            return cls.model_validate_json(body, context={"long": len(body) > LONG_BYTES})
        except ValidationError as error:
            first = max(error.errors(include_input=False), key=_reach)
        path = [str(part)[:64] for part in first["loc"] if "[" not in str(part) and part != "str"]
        raise RequestError(f"{'.'.join(path) or 'body'}: {first['msg']}", path[0] if path else None)

    @property
    def constrained(self) -> bool:
        """Whether it has a grammar to compile, which can be slow."""
        return False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, raw: Any) -> Any:
        if isinstance(raw, dict):
            for name, harmless in (UNSUPPORTED | {"best_of": (1, raw.get("n"))}).items():
                if raw.get(name) is not None and name not in cls.model_fields and raw[name] not in harmless:
                    raise unsupported(f"{name} is not supported{INSTEAD.get(name, '')}", name)
        return raw

    @model_validator(mode="before")
    @classmethod
    def _take_a_break(cls, raw: Any, info: ValidationInfo) -> Any:
        """Parsing a long body and checking it each hold the GIL for up to 0.1 s. Streams get a step between the two."""
        if info.context and info.context["long"]:
            time.sleep(BREAK_SECONDS)
        return raw


def unsupported(message: str, field: str) -> RequestError:
    return RequestError(message, field, "unsupported_parameter")


def check_schema_size(value: Any, field: str) -> None:
    if (size := len(json.dumps(value))) > MAX_SCHEMA_BYTES:
        raise RequestError(f"{field} has {size} bytes to enforce, and the limit is {MAX_SCHEMA_BYTES}", field)


def _count_parts(body: bytes | bytearray) -> int:
    """Opening brackets and braces, and colons, outside strings."""
    text = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quoted = np.logical_xor.accumulate(text == ord('"'))
    return int(np.count_nonzero(((text == ord("[")) | (text == ord("{")) | (text == ord(":"))) & ~quoted))


def _reach(error: ErrorDetails) -> tuple[int, list[int], bool]:
    """Of a union's errors, the deepest and then the latest is from the form that the client meant."""
    location = error["loc"]
    return len(location), [part for part in location if isinstance(part, int)], not error["type"].endswith("_type")
