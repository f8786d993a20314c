"""A text as an encoder reads it: with its prompt, in any template, and cut to a length."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Literal, NamedTuple

from llamita.kernels.errors import LlamitaError
from llamita.model.config import Pooling
from llamita.model.tokenizer.chat_template import ChatTemplate
from llamita.model.tokenizer.tokenizer import WINDOW, encode_in_parts
from llamita.model.tokenizer.words import WordCache

Side = Literal["left", "right"]  # that loses tokens


class TextTokens(NamedTuple):
    tokens: Sequence[int]  # as many as were asked for
    length: int  # of the whole, or of as much as was read, which is then more than `tokens`


@dataclass
class InputTokenizer:
    words: WordCache
    pooling: Pooling
    template: ChatTemplate | None
    prompt: str
    side: Side
    check: Callable[[], None]

    def read(self, text: str, most: int, count_all: bool = False) -> TextTokens:
        """Only `most` tokens are held, however long the text is."""
        written = self._write(text)
        if len(written) <= WINDOW:
            tokens = self.words.encode(written)
            start = 0 if self.side == "right" else max(len(tokens) - most, 0)
            return TextTokens(tokens[start : start + most], len(tokens))
        last = deque[int](maxlen=most)
        first: list[int] = []
        length = 0
        for part in encode_in_parts(self.words.tokenizer, written, self.check):
            length += len(part)
            first += part[: most - len(first)]
            last += part
            if length > most and self.side == "right" and not count_all:
                break
        return TextTokens(first if self.side == "right" else list(last), length)

    def cut(self, read: TextTokens, room: int) -> Sequence[int]:
        """The prompt and the template stay, and only the text is cut."""
        if read.length <= room:
            return read.tokens
        before, after = self.around
        if self.side == "right":
            return [*read.tokens[: room - len(after)], *after]
        return [*before, *read.tokens[len(read.tokens) - room + len(before) :]]

    @cached_property
    def around(self) -> tuple[list[int], list[int]]:
        """The tokens before a text, and those after it, which two different texts share."""
        written = self._write("a"), self._write("7")
        if written[0] == written[1]:
            raise LlamitaError("the model's chat template leaves out the text to embed")
        if not (self.prompt or self.template):
            return [], []
        first, second = map(self.words.encode, written)
        return _common_start(first, second), _common_start(first[::-1], second[::-1])[::-1]

    def _write(self, text: str) -> str:
        self.check()
        written = self._render(self.template, text) if self.template else self.prompt + text
        return written.lower() if self.pooling.lowercase else written

    def _render(self, template: ChatTemplate, text: str) -> str:
        turns = [("system", self.prompt)] if self.prompt else []
        is_flat = self.pooling.message_format == "flat"
        messages = [
            {"role": role, "content": words if is_flat else [{"type": "text", "text": words}]}
            for role, words in (*turns, ("user", text))
        ]
        return template.render(messages, variables={"add_generation_prompt": False})


def _common_start(first: Sequence[int], second: Sequence[int]) -> list[int]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [token for token, _ in pairs]
