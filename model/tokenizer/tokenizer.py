"""Text to tokens and back."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tokenizers

# Tokenizing takes up to 350 bytes a character, so a long text goes in windows, which overlap by three margins.
WINDOW, MARGIN = 1 << 16, 1 << 10  # characters
WIDE_WINDOW = 1 << 17  # once a long word has been met
STARTS = 32  # that are tried for the next window

# Byte-level BPE writes a printable byte as itself, and the others as the code points from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, serialized: str, named: dict[str, str]) -> None:
        import tokenizers  # here, since a model with random weights runs without it

        self.named = named  # bos_token, eos_token and so on
        self.inner = tokenizers.Tokenizer.from_str(serialized)
        self._added = self.inner.get_added_tokens_decoder()
        self.added = {added.content: token for token, added in self._added.items()}
        self._byte_level = "ByteLevel" in repr(self.inner.decoder)
        self.piece, self.name = cache(self._piece), cache(self._name)
        # No part of a reply.
        self.special = frozenset(token for token, added in self._added.items() if added.special)

    def encode(
        self, text: str, add_special_tokens: bool = True, check: Callable[[], None] = lambda: None
    ) -> list[int]:
        return encode_text(self.inner, text, add_special_tokens, check)

    def decode(self, tokens: Sequence[int]) -> str:
        """A whole text, special tokens included."""
        return str(self.inner.decode(tokens, skip_special_tokens=False))

    def _name(self, token: int, piece: bytes | None = None) -> str:
        """A token that is only part of a character is written as bytes, as OpenAI does, so that names stay distinct."""
        piece = self.piece(token) if piece is None else piece
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _piece(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character. Empty for an unused id."""
        name: str = self.inner.id_to_token(token) or ""
        if not self._byte_level:
            byte = re.fullmatch("<0x([0-9A-F]{2})>", name)
            return bytes.fromhex(byte[1]) if byte else name.replace("\u2581", " ").encode()
        if token in self._added:
            return name.encode()
        return b"".join(
            bytes([_BYTE_OF[char]]) if char in _BYTE_OF else char.encode() for char in name
        )


def encode_text(
    inner: "tokenizers.Tokenizer", text: str, add_special_tokens: bool, check: Callable[[], None]
) -> list[int]:
    """`check` is called along a long text, and may raise to stop the work."""
    if len(text) <= WINDOW:
        # Only the batch call releases the GIL.
        return list(inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
    sample = inner.encode("a", add_special_tokens=add_special_tokens)
    inside = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    tokens: list[int] = sample.ids[: inside[0]]
    for part in encode_in_parts(inner, text, check):
        tokens += part
    tokens += sample.ids[inside[-1] + 1 :]
    return tokens


def encode_in_parts(
    inner: "tokenizers.Tokenizer", text: str, check: Callable[[], None]
) -> Iterator[list[int]]:
    """The tokens, with no special ones added, a window at a time. Two windows are joined where they agree.

    If they cannot agree, as within a very long word under some tokenizers, the text is split there.
    """
    done, size = -1, WINDOW  # the tokens that end by `done` have been given
    window = _Window(inner, text, 0, size)
    while window.end < len(text):
        check()
        seam = window.end - 2 * MARGIN
        is_widest = size == WIDE_WINDOW
        following = window.following(seam, size) if is_widest or window.has_word(seam) else None
        if following:
            yield window.ids[window.count(done) : window.count(seam)]
            window, done = following, seam
        elif is_widest:
            window = _Window(inner, text, window.start, seam)
            yield window.ids[window.count(done) :]
            window, done = _Window(inner, text, seam, seam + size), -1
        else:
            size = WIDE_WINDOW
            window = _Window(inner, text, window.start, window.start + size)
    yield window.ids[window.count(done) :]


class _Window:
    """A stretch of a text, tokenized alone. Places count characters from the start of the whole text."""

    def __init__(self, inner: "tokenizers.Tokenizer", text: str, start: int, end: int) -> None:
        self._inner, self._text = inner, text
        self.start, self.end = start, end
        (self._encoding,) = inner.encode_batch([text[start:end]], add_special_tokens=False)
        self.ids: list[int] = self._encoding.ids

    def count(self, place: int) -> int:
        """Of the tokens that end by this place."""
        return bisect_right(range(len(self.ids)), place, key=self._end_of)

    def has_word(self, seam: int) -> bool:
        """Whether a whole one lies in the margin after the seam, so that later text cannot change earlier tokens."""
        margin = range(self.count(seam), self.count(seam + MARGIN))
        return len(set(map(self._encoding.token_to_word, margin))) > 2

    def following(self, seam: int, size: int) -> "_Window | None":
        """One that starts before the seam, and has the same tokens in the margin after it."""
        ours = self._margin(seam)
        latest = max(self._end_of(self.count(seam - MARGIN) - 1), seam - 2 * MARGIN)
        # In a run of one character, or of digits, only some starts fall into step.
        for start in range(latest, latest - STARTS, -1):
            if _Window(self._inner, self._text, start, self.end)._margin(seam) == ours:
                window = _Window(self._inner, self._text, start, start + size)
                return window if window._margin(seam) == ours else None
        return None

    def _margin(self, seam: int) -> list[tuple[int, int]]:
        indices = range(self.count(seam), self.count(seam + MARGIN))
        return [(self.ids[index], self._end_of(index)) for index in indices]

    def _end_of(self, index: int) -> int:
        characters = self._encoding.token_to_chars(index) if index >= 0 else None
        return self.start + (characters[1] if characters else 0)
