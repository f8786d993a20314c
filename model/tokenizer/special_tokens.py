"""The special tokens that a tokenizer puts around one text, or around a pair."""

from array import array
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from llamita.model.tokenizer.tokenizer import Tokenizer


class EncoderInput(NamedTuple):
    tokens: Sequence[int]
    types: bytes  # which text of a pair each belongs to
    truncated: bool = False


class SpecialTokens:
    def __init__(self, tokenizer: Tokenizer, pair: bool = False, special: bool = True) -> None:
        sample = tokenizer.inner.encode("a", "a" if pair else None, add_special_tokens=special)
        places = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
        # Each run is the place of a text, by its number, or else special tokens.
        self._runs = [
            (text, bytes([type]), array("i", [token for *_, token in run]))
            for (text, type), run in groupby(places, lambda place: place[:2])
        ]
        self.size: int = sample.sequence_ids.count(None)

    def around(self, *texts: Sequence[int], truncated: bool = False) -> EncoderInput:
        tokens, types = array("i"), b""  # a tenth of the memory of lists
        for text, type, special in self._runs:
            tokens.extend(special if text is None else texts[text])
            types += type * (len(tokens) - len(types))
        return EncoderInput(tokens, types, truncated)
