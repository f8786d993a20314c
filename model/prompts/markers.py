"""Keeps users' text from becoming control tokens, which only a chat template may write.

Before rendering, a noncharacter goes into whatever could start a marker. The markers that are whole
after rendering are then the template's, however it has cut or joined the text.
"""

import re
import secrets
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import tokenizers

from llamita.model.replies.reply_format import END_THINK, THINK
from llamita.model.tokenizer.tokenizer import Tokenizer, encode_text

BREAK = "\ufdd0"  # one that a user wrote is doubled
BRACKETED = re.compile(rf"<[^<>\[\]{BREAK}]{{1,64}}>|\[[^<>\[\]{BREAK}]{{1,64}}\]")
# Many vocabularies do not call these special, though their models were trained to obey them.
USUAL = re.compile(
    r"</?(think|tool_calls?|tool_response)>|<[|\uff5c].*[|\uff5c]>"
    r"|<escape>|<(start|end)_function_\w+>"
)


class Markers:
    def __init__(self, tokenizer: Tokenizer, template: str, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.tokens = {
            text: token
            for text, token in tokenizer.added.items()
            if token in tokenizer.special
            or token in end_tokens
            or USUAL.fullmatch(text)
            or (text in template and BRACKETED.fullmatch(text))
        }
        self._ids = frozenset(self.tokens.values())
        odd = [text for text in self.tokens if not BRACKETED.fullmatch(text)]
        self._odd = sorted(odd, key=len, reverse=True)
        self._marker = re.compile("|".join([*map(re.escape, self._odd), BRACKETED.pattern]))
        self._secret = secrets.token_hex(16)

    def escape(self, value: Any) -> Any:
        """Every string in a JSON value."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.escape(each) for each in value]
        if not isinstance(value, str):
            return value
        text = value.replace(BREAK, BREAK * 2).replace("<", f"<{BREAK}").replace("[", f"[{BREAK}")
        for marker in self._odd:
            text = text.replace(marker, marker[0] + BREAK + marker[1:])
        return text

    def escape_but_reasoning(self, text: str) -> str:
        """A block of reasoning that opens the text stays one, as the model wrote it."""
        escaped: str = self.escape(text)
        if text.lstrip().startswith(THINK):
            for marker in (THINK, END_THINK):
                escaped = escaped.replace(self.escape(marker), marker, 1)
        return escaped

    def encode(self, rendered: str, check: Callable[[], None]) -> list[int]:
        """If users wrote no marker, the tokens are exactly those of the plain text."""
        tokens = self._tokenizer.encode(unescape(rendered), add_special_tokens=False, check=check)
        written = (self.tokens.get(found[0]) for found in self._marker.finditer(rendered))
        if all(token in written for token in tokens if token in self._ids):  # each in its turn
            return tokens
        aliased = self._marker.sub(lambda found: self._alias(found[0]), rendered)
        twin, real_ids = self._twin
        tokens = []
        for token in encode_text(twin, unescape(aliased), False, check):
            tokens += [real_ids[token]] if token in real_ids else self._as_text(token)
        return tokens

    def _alias(self, text: str) -> str:
        return f"{self._secret}{self.tokens[text]}." if text in self.tokens else text

    @cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """It shares the vocabulary, but knows markers only by their aliases. With it, its added ids."""
        inner = self._tokenizer.inner
        twin = tokenizers.Tokenizer(inner.model)
        twin.normalizer, twin.pre_tokenizer = inner.normalizer, inner.pre_tokenizer
        added = {}
        for token, each in inner.get_added_tokens_decoder().items():
            options = {"lstrip": each.lstrip, "rstrip": each.rstrip, "normalized": False}
            alias = tokenizers.AddedToken(self._alias(each.content), **options)
            added[token] = alias if token in self._ids else each
        twin.add_tokens(list(added.values()))  # in one call, since each goes over all that it has
        real_ids: dict[Any, int] = {
            twin.token_to_id(each.content): token for token, each in added.items()
        }
        return twin, real_ids

    def _as_text(self, token: int) -> list[int]:
        """In some vocabularies, ordinary merges lead to a control token."""
        inner = self._tokenizer.inner
        if token not in self._ids or inner.id_to_token(token) == getattr(
            inner.model, "unk_token", None
        ):
            return [token]
        return [
            each.id for char in str(inner.id_to_token(token)) for each in inner.model.tokenize(char)
        ]


def unescape(text: str) -> str:
    for start in "<[":  # as `tojson` writes it with ensure_ascii
        text = text.replace(f"{start}\\ufdd0", start)
    return BREAK.join(part.replace(BREAK, "") for part in text.split(BREAK * 2))
