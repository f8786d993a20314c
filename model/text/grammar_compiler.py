"""JSON Schema as a constraint on decoding, through llguidance."""

import json
import subprocess
import sys
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any

import llguidance

from llamita.kernels.errors import LlamitaError
from llamita.model.text import grammar_trial
from llamita.model.text.format import TextFormat
from llamita.model.text.grammar import Grammar
from llamita.model.text.schema_numbers import with_safe_numbers

# With free whitespace, a tiny model can spend its whole budget on newlines.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
LEAD = "\x02"  # merges with nothing, and takes the space that SentencePiece puts at the start of a text


class GrammarCompiler:
    def __init__(self, text: TextFormat, vocab: int) -> None:
        self._text = text
        self._vocab = vocab
        self._survives = lru_cache(maxsize=128)(_survives_trial)

    def compile(self, schema: dict[str, Any]) -> Grammar:
        # The schema's own x-guidance could turn unsupported keywords from errors into silence.
        source = json.dumps({"grammars": [{"json_schema": with_safe_numbers(schema) | {"x-guidance": LAYOUT}}]})
        if not self._survives(source):
            raise LlamitaError("the schema is too deep or too complex to compile")
        grammar = Grammar(llguidance.LLMatcher(self._tokenizer, source, log_level=0))
        grammar.allowed()
        return grammar

    @cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        if not self._text.end_tokens:
            raise LlamitaError("this model has no end token, so it cannot follow a schema")
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(self._text, self._vocab)))


def _survives_trial(source: str) -> bool:
    status = subprocess.run([sys.executable, "-P", grammar_trial.__file__], input=source.encode()).returncode
    if status > 0:
        raise RuntimeError(f"{grammar_trial.__file__} could not run")
    return status == 0


class _Vocabulary:
    """A tokenizer in the form that llguidance asks for."""

    def __init__(self, text: TextFormat, vocab: int) -> None:
        self._tokenizer = text.tokenizer
        self._lead_tokens = len(text.tokenizer.encode(LEAD, add_special_tokens=False))
        self.eos_token_id = text.end_tokens[0]
        self.bos_token_id = None
        self.tokens = [text.tokenizer.piece(token) for token in range(vocab)]
        self.special_token_ids = sorted(token for token in {*text.tokenizer.special, *text.end_tokens} if token < vocab)
        self._byte_tokens = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text: str) -> list[int]:
        """Tokens that spell exactly this, in the middle of a reply."""
        tokens = self._tokenizer.encode(LEAD + text, add_special_tokens=False)[self._lead_tokens :]
        if self._tokenizer.special.isdisjoint(tokens) and b"".join(map(self._tokenizer.piece, tokens)) == text.encode():
            return tokens
        # A schema's "<|im_end|>" is text: as the token, it would end the reply. Normalizers must not change it either.
        # At a byte that has no token this stops short, and the matcher reports that nothing can follow.
        return [self._byte_tokens[byte] for byte in takewhile(self._byte_tokens.__contains__, text.encode())]
