"""What requests to embed, rerank and classify share: the prompt and truncation, as each server names them."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import Field, model_validator

from llamita.model.config import Pooling
from llamita.model.tokenizer.encoder_input import Side
from llamita.server.core.params import RequestError
from llamita.server.requests.fields import UNSUPPORTED, Fields
from llamita.server.settings import MAX_PROMPT_CHARACTERS

T = TypeVar("T")

TO_THE_LIMIT = -1  # as vLLM writes it
# What requests and models call the two sides of a search.
ROLES = (
    ("query", "search_query", "retrieval.query"),
    ("document", "passage", "corpus", "search_document", "retrieval.passage"),
)
COHERE_SIDES: dict[object, Side] = {"START": "left", "END": "right"}


class PoolingOptions(Fields):
    # Other servers' fields that would change the result, with the values that ask for nothing.
    HARMLESS: ClassVar[dict[str, tuple[Any, ...]]] = {
        "add_special_tokens": (True,),
        "padding": ("do_not_pad", False),
        **dict.fromkeys(("chat_template_kwargs", "mm_processor_kwargs"), ({},)),
        **dict.fromkeys(("instruction", "instruct", "chat_template", "task_type"), ("",)),
    }
    INSTEAD: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("instruction", "instruct"), "prompt, in the model's own wording"),
        **dict.fromkeys(("output_dimension", "truncate_dim"), "dimensions"),
        "task_type": "prompt_name",
        "embd_normalize": "normalize",
    }
    TRUNCATES: ClassVar[bool] = False  # unless it is told

    prompt: str | None = Field(None, max_length=MAX_PROMPT_CHARACTERS)
    prompt_name: str | None = None
    input_type: str | None = None
    task: str | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=TO_THE_LIMIT)
    truncate: Literal[True, False, "NONE", "START", "END"] | None = None
    truncation: bool | None = None
    truncation_side: Side | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, raw: Any) -> Any:
        for name, harmless in cls.HARMLESS.items() if isinstance(raw, dict) else ():
            if raw.get(name) is not None and raw[name] not in harmless:
                advice = f"; use {cls.INSTEAD[name]}" if name in cls.INSTEAD else ""
                message = f"{name} is not supported on this route{advice}"
                raise RequestError(message, name, UNSUPPORTED)
        return raw

    def truncates(self, default: bool | None) -> bool:
        asked = {
            "truncate_prompt_tokens": None if self.truncate_prompt_tokens is None else True,
            "truncate": None if self.truncate is None else self.truncate not in (False, "NONE"),
            "truncation": self.truncation,
        }
        return agreed(asked, self.TRUNCATES if default is None else default)

    def side(self, default: str) -> Side:
        asked = {
            "truncation_side": self.truncation_side,
            "truncation_direction": self.truncation_direction and self.truncation_direction.lower(),
            "truncate": COHERE_SIDES.get(self.truncate),
        }
        return "left" if agreed(asked, default) == "left" else "right"

    def prompt_for(self, pooling: Pooling) -> str:
        names = {"prompt_name": self.prompt_name, "input_type": self.input_type, "task": self.task}
        asked = {"prompt": self.prompt} | {
            field: _named_prompt(pooling.prompts, field, name)
            for field, name in names.items()
            if name is not None
        }
        for field, prompt in asked.items():
            if prompt and not pooling.include_prompt:
                problem = (
                    "this model has include_prompt false, which is not supported with a prompt"
                )
                raise RequestError(f"{field}: {problem}", field, UNSUPPORTED)
        return agreed(asked, pooling.prompt)


def agreed(asked: Mapping[str, T | None], default: T) -> T:
    """The value of several fields that mean the same."""
    given = [(field, value) for field, value in asked.items() if value is not None]
    for field, value in given[1:]:
        if value != given[0][1]:
            raise RequestError(f"{given[0][0]} and {field} disagree: send one of them", field)
    return given[0][1] if given else default


def _named_prompt(prompts: Mapping[str, str], field: str, name: str) -> str:
    """A `prompt_name` is exact. The other fields name a use, which models write in several ways."""
    aliases = [name]
    if field != "prompt_name":
        role = next((each for each in ROLES if name.lower() in each), ())
        aliases += [each for each in prompts if each.lower() in (name.lower(), *role)]
        # A model with a prompt for queries alone reads documents as they are.
        if role == ROLES[1] and prompts.keys() & ROLES[0]:
            prompts = {name: "", **prompts}
    if found := [prompts[each] for each in aliases if each in prompts]:
        return next(filter(None, found), "")
    has = f"its prompts are {', '.join(prompts)}" if prompts else "it states none"
    message = (
        f"{field} is {name!r:.64}, and this model has no such prompt: {has}. "
        f"Leave {field} out, and send any prefix that the model wants as prompt"
    )
    raise RequestError(message, field, UNSUPPORTED)
