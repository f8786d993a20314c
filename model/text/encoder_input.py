"""A text as an embedder or a reranker reads it: with its prompt, in any template, and cut to a length."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Literal, NamedTuple

from llamita.kernels.errors import LlamitaError
from llamita.model.config import Pooling
from llamita.model.text.chat import ChatTemplate
from llamita.model.text.tokenizer import encode_in_parts

if TYPE_CHECKING:
    import tokenizers

Side = Literal["left", "right"]  # that loses tokens


class Read(NamedTuple):
    tokens: list[int]  # as many as were asked for
    length: int  # of the whole, or of as much as was read, which is then more than `tokens`


@dataclass
class EncoderInput:
    tokenizer: "tokenizers.Tokenizer"
    pooling: Pooling
    template: ChatTemplate | None
    prompt: str
    side: Side
    check: Callable[[], None]

    def read(self, text: str, most: int, count_all: bool = False) -> Read:
        """Only `most` tokens are held, however long the text is."""
        written = self._write(text)
        last = deque[int](maxlen=most)
        first: list[int] = []
        length = 0
        for part in self._parts(written):
            length += len(part)
            first += part[: most - len(first)]
            last += part
            if length > most and self.side == "right" and not count_all:
                break
        return Read(first if self.side == "right" else list(last), length)

    def cut(self, read: Read, room: int) -> list[int]:
        """The prompt and the template stay, and only the text is cut."""
        if read.length <= room:
            return read.tokens
        before, after = self.around
        if self.side == "right":
            return read.tokens[: room - len(after)] + after
        return before + read.tokens[len(read.tokens) - room + len(before) :]

    @cached_property
    def around(self) -> tuple[list[int], list[int]]:
        """The tokens before a text, and those after it, which two different texts share."""
        written = self._write("a"), self._write("7")
        if written[0] == written[1]:
            raise LlamitaError("the model's chat template leaves out the text to embed")
        if not (self.prompt or self.template):
            return [], []
        first, second = map(self._encode, written)
        return _common_start(first, second), _common_start(first[::-1], second[::-1])[::-1]

    def _write(self, text: str) -> str:
        if not self.template:
            return self.prompt + text
        turns = [("system", self.prompt)] if self.prompt else []
        is_flat = self.pooling.message_format == "flat"
        messages = [
            {"role": role, "content": words if is_flat else [{"type": "text", "text": words}]}
            for role, words in (*turns, ("user", text))
        ]
        return self.template.render(messages, variables={"add_generation_prompt": False})

    def _encode(self, written: str) -> list[int]:
        return [token for part in self._parts(written) for token in part]

    def _parts(self, written: str) -> Iterator[list[int]]:
        self.check()
        written = written.lower() if self.pooling.lowercase else written
        return encode_in_parts(self.tokenizer, written, self.check)


def _common_start(first: list[int], second: list[int]) -> list[int]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [token for token, _ in pairs]
