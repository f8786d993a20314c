"""Prompts for filling in the middle of a file, for vocabularies that have the tokens."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Self

from llamita.model.prompts.markers import Markers
from llamita.model.tokenizer.tokenizer import Tokenizer


class InfillTokens(NamedTuple):
    prefix: str
    suffix: str
    middle: str
    file: str = ""  # before a file's name, where the model was trained on whole repositories


KNOWN_TOKENS = (
    InfillTokens("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"),
    InfillTokens("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"),
)


class InfillPrompt(NamedTuple):
    start: list[int]  # any BOS
    others: list[int]
    prefix: list[int]  # this and the next start with their marker
    suffix: list[int]
    middle: list[int]

    @property
    def tokens(self) -> list[int]:
        return [token for part in self for token in part]

    def cut_to(self, room: int) -> Self:
        """What is furthest from the gap goes first. Of the file itself, the prefix gets three quarters."""
        room = max(room - len(self.start) - len(self.middle), 2)
        suffix = self.suffix[: max(room // 4, room - len(self.prefix), 1)]
        prefix = self.prefix[:1] + _last(self.prefix[1:], room - len(suffix) - 1)
        others = _last(self.others, room - len(suffix) - len(prefix))
        return self._replace(others=others, prefix=prefix, suffix=suffix)


class Infill:
    def __init__(self, tokenizer: Tokenizer, names: InfillTokens, ends: Collection[int]) -> None:
        self._names = names if names.file in tokenizer.added else names._replace(file="")
        self._markers = Markers(tokenizer, "".join(self._names), ends)
        self._start = tokenizer.encode("")[:1]
        self.end_tokens = [tokenizer.added[name] for name in self._names if name]

    def prompt(
        self, prefix: str, suffix: str, others: Sequence[tuple[str, str]], check: Callable[[], None]
    ) -> InfillPrompt:
        """`others` are the names and texts of other files. A marker in any text stays text."""
        names, escape = self._names, self._markers.escape
        before = "".join(f"{names.file}{escape(name)}\n{escape(text)}\n" for name, text in others)
        if others and names.file:
            before += f"{names.file}file\n"
        parts = before, names.prefix + escape(prefix), names.suffix + escape(suffix), names.middle
        return InfillPrompt(self._start, *(self._markers.encode(part, check) for part in parts))


def find_infill(tokenizer: Tokenizer, end_tokens: Collection[int]) -> Infill | None:
    for names in KNOWN_TOKENS:
        if {names.prefix, names.suffix, names.middle} <= tokenizer.added.keys():
            return Infill(tokenizer, names, end_tokens)
    return None


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(len(tokens) - count, 0) :]
