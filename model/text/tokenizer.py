"""Text to tokens and back."""

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tokenizers

# Tokenizing takes up to 350 bytes a character, so a long text goes in windows, which overlap by about two margins.
WINDOW, MARGIN = 1 << 16, 1 << 10  # characters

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
        self._pieces: dict[int, bytes] = {}
        # No part of a reply.
        self.special = frozenset(token for token, added in self._added.items() if added.special)

    def encode(
        self, text: str, add_special_tokens: bool = True, check: Callable[[], None] = lambda: None
    ) -> list[int]:
        return encode_text(self.inner, text, add_special_tokens, check)

    def decode(self, tokens: Sequence[int]) -> str:
        """A whole text, special tokens included."""
        return str(self.inner.decode(tokens, skip_special_tokens=False))

    def name(self, token: int, piece: bytes | None = None) -> str:
        """A token that is only part of a character is spelled out, as OpenAI does, so that names stay distinct."""
        piece = self.piece(token) if piece is None else piece
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def piece(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character. Empty for an unused id."""
        if (piece := self._pieces.get(token)) is None:
            piece = self._pieces[token] = self._bytes_of(token)
        return piece

    def _bytes_of(self, token: int) -> bytes:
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
    if len(text) > WINDOW and (tokens := _encode_in_windows(inner, text, check)) is not None:
        frame = inner.encode("a", add_special_tokens=add_special_tokens)
        inside = [
            index for index, sequence in enumerate(frame.sequence_ids) if sequence is not None
        ]
        return [*frame.ids[: inside[0]], *tokens, *frame.ids[inside[-1] + 1 :]]
    # Only the batch call releases the GIL.
    return list(inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


def _encode_in_windows(
    inner: "tokenizers.Tokenizer", text: str, check: Callable[[], None]
) -> list[int] | None:
    """Each starts at a word of the last. None if there is no such word, or if the two disagree on what follows."""
    tokens: list[int] = []
    overlap: list[int] = []
    start = 0
    while True:
        check()
        (window,) = inner.encode_batch([text[start : start + WINDOW]], add_special_tokens=False)
        ids: list[int] = window.ids
        if ids[: len(overlap)] != overlap:
            return None
        if start + WINDOW >= len(text):
            return tokens + ids
        # A character that a normalizer merges into another is in no word.
        near = (range(WINDOW - margins * MARGIN, WINDOW) for margins in (2, 1))
        first, last = (next(filter(None, map(window.char_to_word, each)), 0) for each in near)
        cut, end = window.word_to_tokens(first), window.word_to_tokens(last)
        if not (
            0 < first < last - 1 and cut and end and (characters := window.word_to_chars(first))
        ):
            return None
        tokens += ids[: cut[0]]
        start, overlap = start + characters[0], ids[cut[0] : end[0]]
