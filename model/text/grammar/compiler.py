"""Makes rules into a constraint on one model's decoding, through llguidance.

Only the verdict on a grammar is remembered, not its matchers. Copies of a matcher share its lexer, which keeps every
state that any of them has reached, so a matcher that outlived its request could grow by many MB with each new one.
"""

import hashlib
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
from typing import Literal

import llguidance

from llamita.kernels.errors import LlamitaError
from llamita.model.text.format import TextFormat
from llamita.model.text.grammar import trial
from llamita.model.text.grammar.grammar import Grammar
from llamita.model.text.grammar.mask_thread import Budget, MaskThread
from llamita.model.text.grammar.rules import Rules, lark_rules, schema_rules
from llamita.model.text.grammar.schemas import Schema
from llamita.model.text.tokenizer import Tokenizer

LEAD = "\x02"  # merges with nothing, and takes the space that SentencePiece puts at the start of a text
# Nothing refers to it, but its option holds for all the grammars beside it.
NO_FORCING = lark_rules('%llguidance {"no_forcing": true}\nstart: ""') | {"name": "no forcing"}
REMEMBERED = 128
QUICK_SECONDS = 0.05  # of CPU, to compile
POLL_SECONDS = 0.05

Key = tuple[bytes, frozenset[int]]
Verdict = Literal["quick", "slow"] | LlamitaError


class TooComplex(LlamitaError):
    pass


class GrammarCompiler:
    def __init__(self, text: TextFormat, vocab: int) -> None:
        self._text = text
        self._vocab = vocab
        self._tokenizer = cache(self._make_tokenizer)
        self._known: OrderedDict[Key, Verdict] = OrderedDict()  # least recent first
        self._lock = threading.Lock()

    def compile(self, schema: Schema) -> Grammar:
        return self.compile_rules([schema_rules(schema)])

    def compile_rules(
        self, grammars: list[Rules], markers: frozenset[int] = frozenset(), waiting: Callable[[], None] = lambda: None
    ) -> Grammar:
        """The first grammar may refer to the others. `markers` are special tokens that count as their text.

        Unless it is known to be quick, `waiting` is called before the work and during it, and may raise to stop it.
        """
        unforced = json.dumps({"grammars": [*grammars, NO_FORCING]})
        key = hashlib.sha256(unforced.encode()).digest(), markers
        verdict = self._known.get(key) or _trial(unforced, waiting)
        if not isinstance(verdict, LlamitaError):
            sources = unforced, json.dumps({"grammars": grammars})
            verdict, grammar = self._compile(sources, markers, (lambda: None) if verdict == "quick" else waiting)
        with self._lock:
            self._known[key] = verdict
            self._known.move_to_end(key)
            if len(self._known) > REMEMBERED:
                self._known.popitem(last=False)
        if isinstance(verdict, LlamitaError):
            raise type(verdict)(str(verdict))
        assert grammar
        return grammar

    def _compile(
        self, sources: tuple[str, str], markers: frozenset[int], waiting: Callable[[], None]
    ) -> tuple[Verdict, Grammar | None]:
        tokenizer, start, matchers = self._tokenizer(markers), time.thread_time(), []
        for source in sources:
            waiting()
            matchers.append(llguidance.LLMatcher(tokenizer, source, log_level=0))
        quick = time.thread_time() - start < QUICK_SECONDS
        grammar = Grammar(matchers[0], matchers[1], self._text.tokenizer.piece, MaskThread())
        while not grammar.prepare(Budget(POLL_SECONDS)):
            quick = False
            waiting()
            time.sleep(POLL_SECONDS)
        try:
            grammar.allowed()
        except LlamitaError as error:
            return LlamitaError(str(error)), None  # with no traceback to keep the matchers alive
        return "quick" if quick else "slow", grammar.copy(MaskThread())  # which lets the first thread end

    def _make_tokenizer(self, markers: frozenset[int]) -> llguidance.LLTokenizer:
        ends = [token for token in self._text.end_tokens if 0 <= token < self._vocab]
        if not ends:
            raise LlamitaError("this model has no end token, so it cannot follow a schema or a grammar")
        vocabulary = _Vocabulary(self._text.tokenizer, self._vocab, ends, markers)
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=ends)


def _trial(source: str, waiting: Callable[[], None]) -> Verdict:
    """Compiling it in this process is safe only if the trial got through all of it."""
    waiting()
    with open(os.memfd_create("grammar"), "r+b") as given:  # after a timeout, `communicate` stops writing to a pipe
        given.write(source.encode())
        given.seek(0)
        process = subprocess.Popen([sys.executable, "-P", trial.__file__], stdin=given, stdout=subprocess.PIPE)
    with process:
        try:
            while process.returncode is None:
                waiting()
                with suppress(subprocess.TimeoutExpired):
                    error, _ = process.communicate(timeout=POLL_SECONDS)
        finally:
            process.kill()
    if process.returncode > 0:
        raise RuntimeError(f"{trial.__file__} could not run")
    if process.returncode:
        return TooComplex("the schema or grammar is too deep or too complex to compile")
    if error:
        return LlamitaError(f"the schema or grammar cannot be enforced: {' '.join(error.decode().split())}")
    return "slow"  # until it has been timed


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
