"""The part of a model that is about text: its tokenizer, chat template, end tokens and sampling defaults."""

from dataclasses import dataclass
from typing import Any

import jinja2

from llamita.kernels.errors import LlamitaError
from llamita.model.tokenizer.chat_template import ChatTemplate
from llamita.model.tokenizer.resolve import ResolvedText
from llamita.model.tokenizer.tokenizer import Tokenizer
from llamita.model.utils.json_files import refusing

# A code model writes one of these where its file ends, though its config does not list them.
FILE_ENDS = ("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>")
# FunctionGemma writes this after its calls, where their results belong.
CALLS_END = "<start_function_response>"
REPLY = "probed_reply"


@dataclass(frozen=True)
class TextFormat:
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    end_tokens: tuple[int, ...]
    sampling_defaults: dict[str, Any]

    @classmethod
    def of(cls, text: ResolvedText) -> "TextFormat":
        named, templates = text["named_tokens"], text["templates"]
        # `tokenizers` raises the base class.
        with refusing("cannot make the model's tokenizer", Exception):
            tokenizer = Tokenizer(text["tokenizer"], named)
        errors = jinja2.TemplateError, TypeError, RecursionError
        with refusing("cannot read the model's chat template", *errors):
            source = templates.get("default")
            template = ChatTemplate(source, named, templates.get("tool_use")) if source else None
        ends = text["end_tokens"] + [
            tokenizer.added[name] for name in (*FILE_ENDS, CALLS_END) if name in tokenizer.added
        ]
        ends += _turn_ends(template, tokenizer) if template else []
        return cls(tokenizer, template, tuple(dict.fromkeys(ends)), text["sampling_defaults"])


def _turn_ends(template: ChatTemplate, tokenizer: Tokenizer) -> list[int]:
    """The control token that the template puts after a reply, if any. Some configs do not list it."""
    question = {"role": "user", "content": "Hello"}
    try:
        text = template.render([question, {"role": "assistant", "content": REPLY}, question])
    except LlamitaError:  # each chat that it refuses gets this error
        return []
    after = text.partition(REPLY)[2].lstrip()
    name = max(filter(after.startswith, tokenizer.added), key=len, default="")
    is_control = name and (tokenizer.added[name] in tokenizer.special or name[0] in "<[")
    return [tokenizer.added[name]] if is_control else []
