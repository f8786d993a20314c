"""Text to tokens and back, through `tokenizers` or, for a checkpoint with only tokenizer.model, `sentencepiece`."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llamita.kernels.errors import LlamitaError
from llamita.model.files import read_json

# Byte-level BPE writes a printable byte as itself, and the others as the code points from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
# Protobuf merges what is appended: normalizer_spec {add_dummy_prefix: false, remove_extra_whitespaces: false}.
_KEEP_SPACES_AS_GIVEN = b"\x1a\x04\x18\x00\x20\x00"


class Tokenizer(ABC):
    special: frozenset[int]  # tokens that are no part of generated text

    def __init__(self, settings: dict[str, Any]) -> None:
        self.named: dict[str, str] = {}  # bos_token, eos_token and so on
        for name in ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token"):
            match settings.get(name):
                case None | "":
                    pass
                case str(content) | {"content": str(content)}:
                    self.named[name] = content
                case other:
                    raise LlamitaError(f"tokenizer_config.json: {name} must be a token's text, not {other!r}")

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
        self._inner = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
        self._inner.no_truncation()
        self._inner.no_padding()
        self._added = self._inner.get_added_tokens_decoder()
        if "Prepend" in repr(self._inner.normalizer) and "Llama" in settings.get("tokenizer_class", ""):
            # Files as old as TinyLlama's put a space after every special token. transformers goes by the settings.
            self._inner.normalizer = None
            self._inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("\u2581", _leading_space(settings), False)
            self._inner = tokenizers.Tokenizer.from_str(self._inner.to_str())  # 0.22 normalizes added tokens on load
        self._byte_level = "ByteLevel" in repr(self._inner.decoder)
        self.special = frozenset(token for token, added in self._added.items() if added.special)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the batch call releases the GIL.
        return list(self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._inner.decode(tokens, skip_special_tokens=False))

    def piece(self, token: int) -> bytes:
        name: str = self._inner.id_to_token(token) or ""
        if not self._byte_level:
            return _sentencepiece_bytes(name)
        if token in self._added:
            return name.encode()
        return b"".join(bytes([_BYTE_OF[char]]) if char in _BYTE_OF else char.encode() for char in name)


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, file: Path, settings: dict[str, Any]) -> None:
        from sentencepiece import SentencePieceProcessor

        super().__init__(settings)
        model = file.read_bytes()
        self._inner = inner = SentencePieceProcessor(model_proto=model + _KEEP_SPACES_AS_GIVEN)
        trained_with_space = SentencePieceProcessor(model_proto=model).normalize("a") != "a"
        self._leading_space = _leading_space(settings) if trained_with_space else "never"
        self._prefix = [inner.bos_id()] if settings.get("add_bos_token", True) and inner.bos_id() >= 0 else []
        self._suffix = [inner.eos_id()] if settings.get("add_eos_token") else []
        for name, token in (("bos", inner.bos_id()), ("eos", inner.eos_id()), ("unk", inner.unk_id())):
            if token >= 0:
                self.named.setdefault(f"{name}_token", inner.id_to_piece(token))

        control = [token for token in range(len(inner)) if inner.is_control(token) or inner.is_unknown(token)]
        entries = {int(token): entry for token, entry in settings.get("added_tokens_decoder", {}).items()}
        self._added_ids = {inner.id_to_piece(token): token for token in control}
        self._added_ids |= {name: int(token) for name, token in settings["added_tokens"].items()}
        self._added_ids |= {entry["content"]: token for token, entry in entries.items()}
        self._added = {token: name for name, token in self._added_ids.items()}
        self._splitter = re.compile(f"({'|'.join(map(re.escape, sorted(self._added_ids, key=len, reverse=True)))})")
        named = [token for name, token in self._added_ids.items() if name in self.named.values()]
        self.special = frozenset(control + named + [token for token, entry in entries.items() if entry.get("special")])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        tokens: list[int] = []
        for index, part in enumerate(self._splitter.split(text)):
            if index % 2:
                tokens.append(self._added_ids[part])
            elif part:
                spaced = self._leading_space == "always" or (self._leading_space == "first" and index == 0)
                tokens += self._inner.encode(" " + part.removeprefix(" ") if spaced else part)
        return self._prefix + tokens + self._suffix if add_special_tokens else tokens

    def decode(self, tokens: Sequence[int]) -> str:
        text = b"".join(map(self.piece, tokens)).decode(errors="replace")
        return text if self._leading_space == "never" else text.removeprefix(" ")

    def piece(self, token: int) -> bytes:
        if token in self._added:
            return _sentencepiece_bytes(self._added[token])
        return _sentencepiece_bytes(self._inner.id_to_piece(token)) if token < len(self._inner) else b""


def load_tokenizer(folder: Path) -> Tokenizer:
    settings = read_json(folder / "special_tokens_map.json", optional=True)
    settings |= read_json(folder / "tokenizer_config.json", optional=True)
    settings["added_tokens"] = read_json(folder / "added_tokens.json", optional=True)
    for name in ("add_bos_token", "add_eos_token", "add_prefix_space", "legacy"):
        if settings.get(name) not in (True, False, None):
            raise LlamitaError(f"tokenizer_config.json: {name} must be true or false, not {settings[name]!r}")
    settings = {name: value for name, value in settings.items() if value is not None}
    for name, kind in (("tokenizer.json", FastTokenizer), ("tokenizer.model", SentencePieceTokenizer)):
        if (folder / name).exists():
            try:
                return kind(folder / name, settings)
            except LlamitaError:
                raise
            except Exception as error:  # `tokenizers` raises the base class
                raise LlamitaError(f"cannot make a tokenizer of {folder / name} and its settings: {error}") from error
    raise LlamitaError(f"{folder} has neither tokenizer.json nor tokenizer.model")


def _leading_space(settings: dict[str, Any]) -> str:
    """Which runs of text between added tokens are made to start with a space, in a SentencePiece vocabulary."""
    if not settings.get("add_prefix_space", True):
        return "never"
    return "always" if settings.get("legacy") else "first"


def _sentencepiece_bytes(name: str) -> bytes:
    byte = re.fullmatch("<0x([0-9A-F]{2})>", name)
    return bytes.fromhex(byte[1]) if byte else name.replace("\u2581", " ").encode()
