"""Text to tokens and back, through `tokenizers` or, for a checkpoint with only tokenizer.model, `sentencepiece`."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.model.folder import read_json

# Byte-level BPE writes a printable byte as itself, and the others as the code points from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer(ABC):
    special: frozenset[int]  # tokens that are no part of generated text

    def __init__(self, settings: dict[str, Any]) -> None:
        self.named = {  # bos_token, eos_token and so on
            name: value["content"] if isinstance(value, dict) else value
            for name, value in settings.items()
            if re.fullmatch("(bos|eos|unk|pad)_token", name) and value
        }

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """A whole text, special tokens included."""

    @abstractmethod
    def piece(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character. Empty for an unused id."""


class FastTokenizer(Tokenizer):
    def __init__(self, file: Path, settings: dict[str, Any]) -> None:
        import tokenizers

        super().__init__(settings)
        self._inner = tokenizers.Tokenizer.from_file(str(file))
        self._inner.no_truncation()
        self._inner.no_padding()
        self._added = self._inner.get_added_tokens_decoder()
        self._byte_level = "ByteLevel" in repr(self._inner.decoder)
        self.special = frozenset(token for token, added in self._added.items() if added.special)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the batch call releases the GIL.
        return list(self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._inner.decode(tokens, skip_special_tokens=False))

    def piece(self, token: int) -> bytes:
        name: str = self._inner.id_to_token(token) or ""
        if token in self._added:
            return name.encode()
        if self._byte_level:
            return b"".join(bytes([_BYTE_OF[char]]) if char in _BYTE_OF else char.encode() for char in name)
        return _sentencepiece_bytes(name)


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, file: Path, settings: dict[str, Any]) -> None:
        import sentencepiece

        super().__init__(settings)
        self._inner = inner = sentencepiece.SentencePieceProcessor(model_file=str(file))
        self._prefix = [inner.bos_id()] if settings.get("add_bos_token", True) and inner.bos_id() >= 0 else []
        self._suffix = [inner.eos_id()] if settings.get("add_eos_token") else []
        self._legacy = settings.get("legacy", False)
        control = [token for token in range(len(inner)) if inner.is_control(token) or inner.is_unknown(token)]
        added = {int(token): entry for token, entry in settings.get("added_tokens_decoder", {}).items()}
        self._added = {token: inner.id_to_piece(token) for token in control}
        self._added |= {token: entry["content"] for token, entry in added.items()}
        self._added_ids = {name: token for token, name in self._added.items()}
        self._splitter = re.compile(f"({'|'.join(map(re.escape, sorted(self._added_ids, key=len, reverse=True)))})")
        self.special = frozenset(control + [token for token, entry in added.items() if entry.get("special")])
        for name, token in (("bos_token", inner.bos_id()), ("eos_token", inner.eos_id())):
            if token >= 0:
                self.named.setdefault(name, inner.id_to_piece(token))
        # Text that follows a special token does not start a sentence, so it gets no leading space.
        self._continuing = sentencepiece.SentencePieceProcessor(model_file=str(file))
        self._continuing.override_normalizer_spec(add_dummy_prefix=False)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        tokens: list[int] = []
        for index, part in enumerate(self._splitter.split(text)):
            processor = self._inner if index == 0 or self._legacy else self._continuing
            tokens += [self._added_ids[part]] if index % 2 else processor.encode(part)
        return self._prefix + tokens + self._suffix if add_special_tokens else tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace").removeprefix(" ")

    def piece(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token]).encode()
        return _sentencepiece_bytes(self._inner.id_to_piece(token)) if token < len(self._inner) else b""


def load_tokenizer(folder: Path) -> Tokenizer:
    settings = read_json(folder / "special_tokens_map.json", optional=True)
    settings |= read_json(folder / "tokenizer_config.json", optional=True)
    fast, plain = folder / "tokenizer.json", folder / "tokenizer.model"
    if not fast.exists() and not plain.exists():
        raise LlamitaError(f"{folder} has neither tokenizer.json nor tokenizer.model")
    try:
        return FastTokenizer(fast, settings) if fast.exists() else SentencePieceTokenizer(plain, settings)
    except Exception as error:  # `tokenizers` raises the base class
        raise LlamitaError(f"cannot read {fast if fast.exists() else plain}: {error}") from error


def _sentencepiece_bytes(name: str) -> bytes:
    byte = re.fullmatch("<0x([0-9A-F]{2})>", name)
    return bytes.fromhex(byte[1]) if byte else name.replace("\u2581", " ").encode()
