"""Tokenizes short texts a word at a time, where that gives the same tokens. Most words were seen before."""

from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tokenizers

CACHED_WORDS = 1 << 15  # about 8 MB
LONGEST_WORD = 32  # characters


class WordCache:
    def __init__(self, tokenizer: "tokenizers.Tokenizer") -> None:
        self.tokenizer = tokenizer

        def encode(text: str) -> list[int]:
            # Only the batch call releases the GIL.
            return list(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

        def encode_word(word: str) -> tuple[int, ...]:
            return tuple(tokenizer.encode(word, add_special_tokens=False).ids)

        self._whole = encode
        self._word = lru_cache(CACHED_WORDS)(encode_word) if _splits_at_spaces(tokenizer) else None

    def encode(self, text: str) -> list[int]:
        """With no special tokens added."""
        if self._word and max(map(len, words := text.split(" "))) <= LONGEST_WORD:
            return list(chain.from_iterable(map(self._word, words)))
        return self._whole(text)


def _splits_at_spaces(tokenizer: "tokenizers.Tokenizer") -> bool:
    """BERT's normalizer changes each character alone, and its pre-tokenizer drops every space."""
    stages = tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.model
    if [type(each).__name__ for each in stages] != [
        "BertNormalizer",
        "BertPreTokenizer",
        "WordPiece",
    ]:
        return False
    added = (each.content for each in tokenizer.get_added_tokens_decoder().values())
    return not any(" " in tokenizer.normalizer.normalize_str(each) + each for each in added)
