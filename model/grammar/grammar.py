"""A constraint on decoding: which tokens may come next.

To have forced text written in its usual tokens, llguidance first writes all of it out, and a small schema can force
gigabytes. So masks come from a matcher that does not force, which also scouts how far forced text goes. Only then is
the forcing one asked.
"""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from llamita.kernels.errors import LlamitaError
from llamita.model.grammar.mask_threads import Budget, MaskQueue

MAX_FORCED_BYTES = 32 << 10  # in a row
MAX_MASK_SECONDS, MAX_SCOUTING_SECONDS = 0.25, 4  # of CPU
POLL_SECONDS = 0.001


Matchers = tuple[LLMatcher, LLMatcher]  # the one that does not force, and the one that does


class State(NamedTuple):
    """Its matchers never move, so positions and threads can share them."""

    matchers: Callable[[], Matchers]  # the first are compiled only when a mask is needed
    unread: tuple[int, ...] = ()  # tokens that the matchers have yet to consume
    scouted: bytes = b""  # the text from here to where there is a choice, if it is known
    mask: bytes | str | None = None  # or why there is none


class Grammar:
    """One sequence's position in a grammar."""

    def __init__(self, state: State, piece: Callable[[int], bytes], queue: MaskQueue) -> None:
        self._state, self._piece, self._queue = state, piece, queue
        self._next: tuple[int, Grammar] | None = None

    def copy(self) -> "Grammar":
        return Grammar(self._state, self._piece, self._queue)

    def after(self, token: int) -> "Grammar":
        """The answer is kept, so a draft that is accepted has its mask made once."""
        if self._next is None or self._next[0] != token:
            (matchers, unread, scouted, _), piece = self._state, self._piece(token)
            scouted = scouted[len(piece) :] if scouted.startswith(piece) else b""
            state = State(matchers, (*unread, token), scouted)
            self._next = token, Grammar(state, self._piece, self._queue)
        return self._next[1]

    def prepare(self, budget: Budget) -> bool:
        """Whether the mask is made, or has failed. If not, ask again later."""
        if self._state.mask is None and budget.seconds > 0:
            try:
                self._queue.run(self._make_mask, budget)
            # No thread could start, which must fail only this request.
            except RuntimeError as error:
                self._state = self._state._replace(mask=str(error))
        return self._state.mask is not None

    def mask(self) -> bytes:
        """A bit for each token, which is set if it is allowed."""
        while not self.prepare(Budget(math.inf)):
            time.sleep(POLL_SECONDS)
        if not isinstance(mask := self._state.mask, bytes):
            raise LlamitaError(f"the schema or grammar cannot be enforced: {mask}")
        return mask

    def has_mask(self, budget: Budget) -> bool:
        return self._mask_within(budget) is not None

    def forced(self, budget: Budget) -> Iterator[int]:
        """The next tokens, for as long as only one is allowed. Once the text is complete, that is the end token."""
        grammar = self
        while mask := grammar._mask_within(budget):
            if len(tokens := list(islice(allowed_tokens(mask), 2))) != 1:
                return
            yield tokens[0]
            grammar = grammar.after(tokens[0])

    def viable(self, tokens: Iterable[int], budget: Budget) -> Iterator[int]:
        """The tokens up to the first that is forbidden, or after which there is no mask."""
        grammar = self
        for token in tokens:
            mask = grammar._mask_within(budget)
            is_allowed = mask and mask[token // 8] >> token % 8 & 1
            if not (is_allowed and (grammar := grammar.after(token))._mask_within(budget)):
                return
            yield token

    def _mask_within(self, budget: Budget) -> bytes | None:
        """A failure is raised only when the sequence gets there."""
        return (
            mask if self.prepare(budget) and isinstance(mask := self._state.mask, bytes) else None
        )

    def _make_mask(self) -> None:
        try:
            self._state = self._state if self._state.mask else self._with_mask(self._state)
        except Exception as error:
            self._state = self._state._replace(mask=str(error) or repr(error))

    def _with_mask(self, state: State) -> State:
        free, forcing = (each.deep_copy() for each in state.matchers())  # some refuse a rollback
        for matcher in (free, forcing):
            matcher.consume_tokens(list(state.unread))  # a failure shows in its mask
        if not (scouted := state.scouted):
            mask = _mask_of(free)
            scouted = self._scout(free, mask)
        return State(lambda: (free, forcing), (), scouted, _mask_of(forcing) if scouted else mask)

    def _scout(self, matcher: LLMatcher, mask: bytes) -> bytes:
        text, deadline = b"", time.thread_time() + MAX_SCOUTING_SECONDS
        while (token := self._only_way(matcher, mask)) is not None:
            matcher = matcher if text else matcher.deep_copy()
            text += self._piece(token)
            if len(text) > MAX_FORCED_BYTES or time.thread_time() > deadline:
                raise LlamitaError(f"it forces too long a text, of {len(text)} bytes or more")
            matcher.consume_token(token)
            try:
                mask = _mask_of(matcher)
            except LlamitaError:  # nobody knows how much follows, so none of it is forced
                return b""
        return text

    def _only_way(self, matcher: LLMatcher, mask: bytes) -> int | None:
        """The longest allowed token, if all the others are beginnings of it and the text cannot end here."""
        longest, text = None, b""
        for token in allowed_tokens(mask):
            if not text.startswith(piece := self._piece(token)):
                if not piece.startswith(text):
                    return None
                longest, text = token, piece
        return None if matcher.is_accepting() else longest


def allowed_tokens(mask: bytes) -> Iterator[int]:
    words = np.frombuffer(mask, np.uint32)
    for index in map(int, words.nonzero()[0]):
        word = int(words[index])
        while word:
            yield 32 * index + (word & -word).bit_length() - 1
            word &= word - 1


def _mask_of(matcher: LLMatcher) -> bytes:
    start, mask = time.thread_time(), matcher.compute_bitmask()
    if matcher.is_error():
        # Without its debug dumps.
        reason = " ".join(re.split("<state>|<backtrace>", matcher.get_error())[0].split())
        raise LlamitaError(
            reason.replace("NoExtensionBias", "it reaches a point that no token can follow")
        )
    if time.thread_time() - start > MAX_MASK_SECONDS:
        raise LlamitaError(f"finding the tokens that may come next takes over {MAX_MASK_SECONDS} s")
    return mask
