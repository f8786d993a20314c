"""Text to tokens and back."""

import re
from collections.abc import Sequence

# Byte-level BPE writes a printable byte as itself, and the others as the code points from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, serialized: str, named: dict[str, str]) -> None:
        import tokenizers

        self.named = named  # bos_token, eos_token and so on
        self._inner = tokenizers.Tokenizer.from_str(serialized)
        self._added = self._inner.get_added_tokens_decoder()
        self._byte_level = "ByteLevel" in repr(self._inner.decoder)
        self.special = frozenset(token for token, added in self._added.items() if added.special)  # no part of a reply

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the batch call releases the GIL.
        return list(self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, tokens: Sequence[int]) -> str:
        """A whole text, special tokens included."""
        return str(self._inner.decode(tokens, skip_special_tokens=False))

    def piece(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character. Empty for an unused id."""
        name: str = self._inner.id_to_token(token) or ""
        if not self._byte_level:
            byte = re.fullmatch("<0x([0-9A-F]{2})>", name)
            return bytes.fromhex(byte[1]) if byte else name.replace("\u2581", " ").encode()
        if token in self._added:
            return name.encode()
        return b"".join(bytes([_BYTE_OF[char]]) if char in _BYTE_OF else char.encode() for char in name)
