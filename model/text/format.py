"""The part of a checkpoint that is about text: its tokenizer, chat template, end tokens and sampling defaults."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.model.files import read_json
from llamita.model.text.chat import ChatTemplate, load_chat_template
from llamita.model.text.tokenizer import Tokenizer, load_tokenizer

SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class TextFormat:
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    end_tokens: tuple[int, ...]
    sampling_defaults: dict[str, Any]

    @classmethod
    def load(cls, folder: Path) -> "TextFormat":
        tokenizer = load_tokenizer(folder)
        generation = read_json(folder / "generation_config.json", optional=True)
        ends = tokenizer.encode(tokenizer.named.get("eos_token", ""), add_special_tokens=False)
        ends = ends if len(ends) == 1 else []
        ends += _stated_ends(folder / "generation_config.json") + _stated_ends(folder / "config.json")
        defaults = {name: generation[name] for name in SAMPLING_DEFAULTS if generation.get(name) is not None}
        if generation.get("do_sample") not in (True, False, None):
            raise LlamitaError(f"{folder / 'generation_config.json'}: do_sample must be true or false")
        if generation.get("do_sample") not in (True, None):
            defaults["temperature"] = 0
        return cls(tokenizer, load_chat_template(folder, tokenizer.named), tuple(dict.fromkeys(ends)), defaults)

    def encode_chat(self, messages: list[dict[str, Any]]) -> list[int]:
        if self.chat_template is None:
            raise LlamitaError("this model has no chat template; use /v1/completions")
        return self.tokenizer.encode(self.chat_template.render(messages), add_special_tokens=False)


def _stated_ends(file: Path) -> list[int]:
    stated = read_json(file, optional=True).get("eos_token_id")
    ends = [] if stated is None else stated if isinstance(stated, list) else [stated]
    if not all(type(token) is int for token in ends):
        raise LlamitaError(f"{file}: eos_token_id must be a token id or a list of them, not {stated!r}")
    return ends
