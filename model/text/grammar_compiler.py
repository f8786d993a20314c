"""Makes rules into a constraint on one model's decoding, through llguidance."""

import json
import subprocess
import sys
from functools import cache, lru_cache
from itertools import takewhile
from subprocess import PIPE

import llguidance

from llamita.kernels.errors import LlamitaError
from llamita.model.text import grammar_trial
from llamita.model.text.format import TextFormat
from llamita.model.text.grammar import Grammar
from llamita.model.text.rules import Rules, schema_rules
from llamita.model.text.schemas import Schema
from llamita.model.text.tokenizer import Tokenizer

LEAD = "\x02"  # merges with nothing, and takes the space that SentencePiece puts at the start of a text


class TooComplex(LlamitaError):
    pass


class GrammarCompiler:
    def __init__(self, text: TextFormat, vocab: int) -> None:
        self._text = text
        self._vocab = vocab
        self._trial = lru_cache(maxsize=128)(_trial)
        self._tokenizer = cache(self._make_tokenizer)

    def compile(self, schema: Schema) -> Grammar:
        return self.compile_rules([schema_rules(schema)])

    def compile_rules(self, grammars: list[Rules], markers: frozenset[int] = frozenset()) -> Grammar:
        """The first grammar may refer to the others. `markers` are special tokens that count as their text."""
        source = json.dumps({"grammars": grammars})
        if (error := self._trial(source)) is None:
            raise TooComplex("the schema or grammar is too deep or too complex to compile")
        if error:  # the trial did not get through all of it, so compiling it here would not be safe
            raise LlamitaError(f"the schema or grammar cannot be enforced: {' '.join(error.split())}")
        grammar = Grammar(llguidance.LLMatcher(self._tokenizer(markers), source, log_level=0))
        grammar.allowed()
        return grammar

    def _make_tokenizer(self, markers: frozenset[int]) -> llguidance.LLTokenizer:
        ends = [token for token in self._text.end_tokens if 0 <= token < self._vocab]
        if not ends:
            raise LlamitaError("this model has no end token, so it cannot follow a schema or a grammar")
        vocabulary = _Vocabulary(self._text.tokenizer, self._vocab, ends, markers)
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=ends)


def _trial(source: str) -> str | None:
    """The grammar's error, which is empty if it has none, or None if compiling it does not end well."""
    trial = subprocess.run([sys.executable, "-P", grammar_trial.__file__], input=source.encode(), stdout=PIPE)
    if trial.returncode > 0:
        raise RuntimeError(f"{grammar_trial.__file__} could not run")
    return None if trial.returncode else trial.stdout.decode()


class _Vocabulary:
    """A tokenizer in the form that llguidance asks for."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, ends: list[int], markers: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._special = (tokenizer.special - markers) | set(ends)
        self._lead_tokens = len(tokenizer.encode(LEAD, add_special_tokens=False))
        self.eos_token_id = ends[0]
        self.bos_token_id = None
        self.tokens = [tokenizer.piece(token) for token in range(vocab)]
        self.special_token_ids = sorted(token for token in self._special if token < vocab)
        self._byte_tokens = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text: str) -> list[int]:
        """Tokens that spell exactly this, in the middle of a reply."""
        tokens = self._tokenizer.encode(LEAD + text, add_special_tokens=False)[self._lead_tokens :]
        if self._special.isdisjoint(tokens) and b"".join(map(self._tokenizer.piece, tokens)) == text.encode():
            return tokens
        # A schema's "<|im_end|>" is text: as the token, it would end the reply. Normalizers must not change it either.
        # At a byte that has no token this stops short, and the matcher reports that nothing can follow.
        return [self._byte_tokens[byte] for byte in takewhile(self._byte_tokens.__contains__, text.encode())]
