"""Tokenizes a short text a word at a time, where that gives the same tokens. Most words were seen before."""

import re
from array import array
from collections.abc import Callable
from functools import lru_cache

import tokenizers

CACHED_WORDS = 1 << 15  # about 8 MB
# In characters. Words are looked up with the GIL held, so a long text goes to the tokenizer whole.
LONGEST_WORD, LONGEST_TEXT = 32, 4096
# This normalizer changes each character alone, and this pre-tokenizer drops every space.
BERT_STAGES = ["BertNormalizer", "BertPreTokenizer", "WordPiece"]
ASCII_PIECE = re.compile("[A-Za-z0-9]+|.")  # as it splits them


class WordCache:
    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._word = _word_encoder(tokenizer)

    def encode(self, text: str) -> "array[int]":
        """With no special tokens added."""
        if self._word and len(text) <= LONGEST_TEXT:
            words = text.split(" ")
            if max(map(len, words)) <= LONGEST_WORD:
                return array("i", b"".join(map(self._word, words)))
        # Only the batch call releases the GIL.
        return array("i", self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _word_encoder(tokenizer: tokenizers.Tokenizer) -> Callable[[str], bytes] | None:
    """None if a word's tokens may depend on its neighbours."""
    normalizer, model = tokenizer.normalizer, tokenizer.model
    stages = normalizer, tokenizer.pre_tokenizer, model
    if [type(each).__name__ for each in stages] != BERT_STAGES:
        return None
    added = [each.content for each in tokenizer.get_added_tokens_decoder().values()]
    added += [normalizer.normalize_str(each) for each in added]
    if any(" " in each for each in added):
        return None
    find_added = re.compile("|".join(map(re.escape, added)), re.IGNORECASE).search
    lowercase = normalizer.lowercase

    @lru_cache(CACHED_WORDS)
    def encode(word: str) -> bytes:
        if word.isascii() and word.isprintable() and not find_added(word):
            # The tokenizer's other stages would take three times as long as its model.
            pieces = ASCII_PIECE.findall(word.lower() if lowercase else word)
            tokens = [token.id for piece in pieces for token in model.tokenize(piece)]
        else:
            tokens = tokenizer.encode(word, add_special_tokens=False).ids
        return array("i", tokens).tobytes()

    return encode
