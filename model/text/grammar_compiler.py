"""Makes rules into a constraint on one model's decoding, through llguidance."""

import json
import os
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import takewhile

import llguidance

from llamita.kernels.errors import LlamitaError
from llamita.model.text import grammar_trial
from llamita.model.text.format import TextFormat
from llamita.model.text.grammar import Grammar
from llamita.model.text.mask_thread import Budget, MaskThread
from llamita.model.text.rules import Rules, lark_rules, schema_rules
from llamita.model.text.schemas import Schema
from llamita.model.text.tokenizer import Tokenizer

LEAD = "\x02"  # merges with nothing, and takes the space that SentencePiece puts at the start of a text
# Nothing refers to it, but its option holds for all the grammars beside it.
NO_FORCING = lark_rules('%llguidance {"no_forcing": true}\nstart: ""') | {"name": "no forcing"}
REMEMBERED = 128
REMEMBERED_SECONDS = 4  # of compiling, which stands for the memory that the results take
POLL_SECONDS = 0.05

Key = tuple[str, frozenset[int]]


class TooComplex(LlamitaError):
    pass


class GrammarCompiler:
    def __init__(self, text: TextFormat, vocab: int) -> None:
        self._text = text
        self._vocab = vocab
        self._tokenizer = cache(self._make_tokenizer)
        self._known: OrderedDict[Key, tuple[Grammar | LlamitaError, float]] = OrderedDict()  # least recent first
        self._lock = threading.Lock()

    def compile(self, schema: Schema) -> Grammar:
        return self.compile_rules([schema_rules(schema)])

    def compile_rules(
        self, grammars: list[Rules], markers: frozenset[int] = frozenset(), waiting: Callable[[], None] = lambda: None
    ) -> Grammar:
        """The first grammar may refer to the others. `markers` are special tokens that count as their text.

        For a grammar that is not known, `waiting` is called before the work and during it, and may raise to stop it.
        """
        key = json.dumps({"grammars": [*grammars, NO_FORCING]}), markers
        result, seconds = self._known.get(key) or self._compile(grammars, *key, waiting)
        with self._lock:
            self._known[key] = result, seconds
            self._known.move_to_end(key)
            if len(self._known) > REMEMBERED:
                self._known.popitem(last=False)
            while sum(cost for _, cost in self._known.values()) > REMEMBERED_SECONDS:
                del self._known[max(self._known, key=lambda each: self._known[each][1])]
        if isinstance(result, LlamitaError):
            raise type(result)(str(result))
        return result.copy(MaskThread())

    def _compile(
        self, grammars: list[Rules], unforced: str, markers: frozenset[int], waiting: Callable[[], None]
    ) -> tuple[Grammar | LlamitaError, float]:
        if (error := _trial(unforced, waiting)) is None:
            return TooComplex("the schema or grammar is too deep or too complex to compile"), 0
        if error:  # the trial did not get through all of it, so compiling it here would not be safe
            return LlamitaError(f"the schema or grammar cannot be enforced: {' '.join(error.split())}"), 0
        tokenizer, start, matchers = self._tokenizer(markers), time.thread_time(), []
        for source in (unforced, json.dumps({"grammars": grammars})):
            waiting()
            matchers.append(llguidance.LLMatcher(tokenizer, source, log_level=0))
        grammar = Grammar(matchers[0], matchers[1], self._text.tokenizer.piece, MaskThread())
        while not grammar.prepare(Budget(POLL_SECONDS)):
            waiting()
            time.sleep(POLL_SECONDS)
        try:
            grammar.allowed()
        except LlamitaError as error:
            return LlamitaError(str(error)), 0  # with no traceback to keep the matchers alive
        return grammar.copy(MaskThread()), time.thread_time() - start  # which lets the first thread end

    def _make_tokenizer(self, markers: frozenset[int]) -> llguidance.LLTokenizer:
        ends = [token for token in self._text.end_tokens if 0 <= token < self._vocab]
        if not ends:
            raise LlamitaError("this model has no end token, so it cannot follow a schema or a grammar")
        vocabulary = _Vocabulary(self._text.tokenizer, self._vocab, ends, markers)
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=ends)


def _trial(source: str, waiting: Callable[[], None]) -> str | None:
    """The grammar's error, which is empty if it has none, or None if compiling it does not end well."""
    waiting()
    with open(os.memfd_create("grammar"), "r+b") as given:  # after a timeout, `communicate` stops writing to a pipe
        given.write(source.encode())
        given.seek(0)
        trial = subprocess.Popen([sys.executable, "-P", grammar_trial.__file__], stdin=given, stdout=subprocess.PIPE)
    with trial:
        try:
            while trial.returncode is None:
                waiting()
                with suppress(subprocess.TimeoutExpired):
                    error, _ = trial.communicate(timeout=POLL_SECONDS)
        finally:
            trial.kill()
    if trial.returncode > 0:
        raise RuntimeError(f"{grammar_trial.__file__} could not run")
    return None if trial.returncode else error.decode()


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
