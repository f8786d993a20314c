"""A constraint on decoding: which tokens may come next."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

import llguidance

from llamita.kernels.errors import LlamitaError

ALLOWED = 200  # llguidance's mark in a mask


class Grammar:
    """Where one sequence stands in a schema."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher
        self._allowed: bytes | None = None
        self._next: tuple[int, Grammar] | None = None

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def allowed(self) -> bytes:
        """A byte for each token; zero forbids it."""
        if self._allowed is None:
            allowed = self._matcher.compute_logit_bias()
            if self._matcher.is_error():
                reason = re.split("<state>|<backtrace>", self._matcher.get_error())[0]  # without its debug dumps
                reason = " ".join(reason.split())
                reason = reason.replace("NoExtensionBias", "it reaches a point that no token can follow")
                raise LlamitaError(f"the schema cannot be enforced: {reason}")
            self._allowed = allowed
        return self._allowed

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)  # a failure shows in the next `allowed`
        self._allowed = self._next = None

    def after(self, token: int) -> "Grammar":
        """Where it would stand after a token. The answer is kept, so a draft that stands has its mask made once."""
        if self._next is None or self._next[0] != token:
            self._next = token, self.copy()  # not a rollback, which some grammars refuse
            self._next[1].advance(token)
        return self._next[1]

    def forced(self) -> Iterator[int]:
        """The next tokens, for as long as only one is allowed. Once the text is complete, that is the end token."""
        grammar = self
        with suppress(LlamitaError):  # raised again when the sequence gets there
            while (token := grammar.allowed().find(ALLOWED)) == grammar.allowed().rfind(ALLOWED) >= 0:
                yield token
                grammar = grammar.after(token)

    def viable(self, tokens: Iterable[int]) -> Iterator[int]:
        """The tokens up to the first that is forbidden, or after which there is no mask."""
        grammar = self
        with suppress(LlamitaError):
            for token in tokens:
                if not grammar.allowed()[token]:
                    return
                grammar = grammar.after(token)
                grammar.allowed()
                yield token
