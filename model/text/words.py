"""Tokenizes short texts a word at a time, where that gives the same tokens. Most words were seen before."""

from array import array
from functools import lru_cache, partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tokenizers

CACHED_WORDS = 1 << 15  # about 8 MB
# In characters. Words are looked up with the GIL held, so a long text goes to the tokenizer whole.
LONGEST_WORD, LONGEST_TEXT = 32, 4096


class WordCache:
    def __init__(self, tokenizer: "tokenizers.Tokenizer") -> None:
        self.tokenizer = tokenizer
        self._by_word = _splits_at_spaces(tokenizer)
        self._cached = lru_cache(CACHED_WORDS)(partial(_encode_word, tokenizer))

    def encode(self, text: str) -> "array[int]":
        """With no special tokens added."""
        by_word = self._by_word and len(text) <= LONGEST_TEXT
        if by_word and max(map(len, words := text.split(" "))) <= LONGEST_WORD:
            return array("i", b"".join(map(self._cached, words)))
        # Only the batch call releases the GIL.
        return array("i", self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _encode_word(tokenizer: "tokenizers.Tokenizer", word: str) -> bytes:
    return array("i", tokenizer.encode(word, add_special_tokens=False).ids).tobytes()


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
