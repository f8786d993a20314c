"""Makes grammar specs into a constraint on one model's decoding, through llguidance.

Only a grammar's text is remembered, not its matchers. Copies of a matcher share its lexer, which
keeps every state that any of them has reached, so one that outlived its request would only grow.
"""

import hashlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from itertools import takewhile
from subprocess import PIPE
from typing import NamedTuple

import llguidance
import psutil
from cachetools import LRUCache, cached

from llamita.kernels.errors import LlamitaError
from llamita.model.grammar.grammar import Grammar, Matchers, State
from llamita.model.grammar.mask_threads import MaskQueue, MaskThreads
from llamita.model.grammar.spec import GrammarSpec, grammar_source
from llamita.model.grammar.trial import LIMITS, MEMORY_BYTES
from llamita.model.tokenizer.text_format import TextFormat
from llamita.model.tokenizer.tokenizer import Tokenizer

LEAD = "\x02"  # merges with nothing, and takes the space that SentencePiece puts at the start of a text
MOST_CACHED, CACHE_BYTES = 128, 32 << 20
POLL_SECONDS = 0.05


class GrammarError(LlamitaError):
    def __init__(self, message: str, part: str | None = None) -> None:
        super().__init__(message)
        self.part = part  # the name of the spec at fault, if that is known


class Compiled(NamedTuple):
    grammar: Grammar
    labels: bool  # whether it only chooses among fixed texts


class GrammarCompiler:
    def __init__(self, text: TextFormat, vocab: int) -> None:
        self._text = text
        self._vocab = vocab
        self._tokenizer = cache(self._make_tokenizer)
        self._threads = MaskThreads()
        self._trial = cached(
            LRUCache(CACHE_BYTES, lambda output: max(len(output), CACHE_BYTES // MOST_CACHED)),
            key=lambda given, _: hashlib.sha256(given).digest(),
            lock=threading.Lock(),
        )(_trial)

    def compile(
        self,
        named: Mapping[str, GrammarSpec],
        markers: frozenset[int] = frozenset(),
        waiting: Callable[[], None] = lambda: None,
    ) -> Compiled:
        """The first spec may refer to the others. `markers` are special tokens that count as their text.

        For new specs, `waiting` is called before the work and during it, and may raise to stop it.
        """
        output = self._trial(json.dumps(named).encode(), waiting)
        if "error" in (result := json.loads(output)):
            message = f"the schema or grammar cannot be enforced: {result['error']}"
            raise GrammarError(message, result.get("part"))
        tokenizer = self._tokenizer(markers)
        begun = self._tokenize(next(iter(named.values())).begun, tokenizer)

        @cache  # the request's sequences share them
        def matchers() -> Matchers:
            grammars = json.loads(output)["grammars"]
            free, forcing = (
                llguidance.LLMatcher(
                    tokenizer, grammar_source(grammars, forces), log_level=0, limits=LIMITS
                )
                for forces in (False, True)
            )
            for matcher in (free, forcing) if begun else ():
                matcher.consume_tokens(begun)  # a failure shows in its mask
            return free, forcing

        grammar = Grammar(State(matchers), self._text.tokenizer.piece, MaskQueue(self._threads))
        return Compiled(grammar, result["labels"])

    def _tokenize(self, text: str, tokenizer: llguidance.LLTokenizer) -> list[int]:
        tokens = tokenizer.tokenize_str(text) if text else []
        if b"".join(map(self._text.tokenizer.piece, tokens)) != text.encode():
            raise GrammarError("the model's vocabulary cannot spell the message that is continued")
        return tokens

    def _make_tokenizer(self, markers: frozenset[int]) -> llguidance.LLTokenizer:
        ends = [token for token in self._text.end_tokens if 0 <= token < self._vocab]
        if not ends:
            raise GrammarError(
                "this model has no end token, so it cannot follow a schema or a grammar"
            )
        vocabulary = _Vocabulary(self._text.tokenizer, self._vocab, ends, markers)
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=ends)


def _trial(given: bytes, waiting: Callable[[], None]) -> bytes:
    """What trial.py prints."""
    waiting()
    command = [sys.executable, "-P", "-m", "llamita.model.grammar.trial"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    # In a group of its own, so that a terminal's signal leaves it to the server, which lets requests finish.
    process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=environment, process_group=0)
    # On a thread, since `communicate` stops writing after a timeout.
    with process, ThreadPoolExecutor(1) as thread:
        exchange = thread.submit(process.communicate, given)
        try:
            while not wait([exchange], POLL_SECONDS).done and not _is_too_large(process.pid):
                waiting()
        finally:
            process.kill()
    output, _ = exchange.result()
    if process.returncode < 0:
        return json.dumps({"error": "it is too deep or too complex to compile"}).encode()
    if not output:
        raise RuntimeError(f"{command[-1]} could not run")
    return output


def _is_too_large(pid: int) -> bool:
    """For systems where the trial cannot limit its own memory."""
    with suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss > MEMORY_BYTES
    return False


class _Vocabulary:
    """A tokenizer in the shape that llguidance asks for."""

    def __init__(
        self, tokenizer: Tokenizer, vocab: int, ends: list[int], markers: frozenset[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._special = (tokenizer.special - markers) | set(ends)
        self._lead_tokens = len(tokenizer.encode(LEAD, add_special_tokens=False))
        self.eos_token_id = ends[0]
        self.bos_token_id = None
        self.tokens = [tokenizer.piece(token) for token in range(vocab)]
        self.special_token_ids = sorted(token for token in self._special if token < vocab)
        self._byte_tokens = {
            piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1
        }

    def __call__(self, text: str) -> list[int]:
        """The tokens of exactly this text, in the middle of a reply."""
        tokens = self._tokenizer.encode(LEAD + text, add_special_tokens=False)[self._lead_tokens :]
        if (
            self._special.isdisjoint(tokens)
            and b"".join(map(self._tokenizer.piece, tokens)) == text.encode()
        ):
            return tokens
        # A schema's "<|im_end|>" is text: as the token, it would end the reply. Normalizers must not change it either.
        # At a byte that has no token this stops short, and the matcher reports that nothing can follow.
        return [
            self._byte_tokens[byte]
            for byte in takewhile(self._byte_tokens.__contains__, text.encode())
        ]
