"""Turns a sequence's parameters and history into the draw for its next token."""

import random
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import islice, takewhile
from typing import TYPE_CHECKING

import numpy as np

from llamita.model.sampling import Draw, Edits, uniform
from llamita.model.text.grammar.mask_threads import Budget
from llamita.server.engine.params import SamplingParams

if TYPE_CHECKING:
    from llamita.model.text.grammar.grammar import Grammar

DISCOURAGED = -1e9  # not infinite, so that a finished schema can still end before min_tokens
UNIFORMS_AT_ONCE = 256  # numpy makes so many nearly as fast as one


class Sampler:
    """For one position. It never changes, so looking past a draft leaves nothing to undo."""

    __slots__ = (
        "_counts",
        "_grammar",
        "_seen",
        "constrained",
        "end_tokens",
        "index",
        "params",
        "seed",
    )

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        end_tokens: Collection[int],
        grammar: "Grammar | None",
    ) -> None:
        self.params = params
        self.end_tokens = end_tokens
        self._grammar = grammar
        self.constrained = grammar is not None
        self.seed = random.getrandbits(64) if params.seed is None else params.seed % 2**64
        self.index = 0  # of the output token
        self._seen = frozenset(prompt if params.repetition_penalty != 1 else ())
        self._counts: Counter[int] = Counter()

    @property
    def filters(self) -> tuple[float, float, float, float]:
        params = self.params
        return params.temperature, max(params.top_k, 0), params.top_p, params.min_p

    @property
    def needs_more(self) -> bool:
        """Whether any draw from here on may have edits or logprobs."""
        params = self.params
        penalized = self._seen or params.presence_penalty or params.frequency_penalty
        edited = penalized or params.logit_bias or self.index < params.min_tokens or self._grammar
        return bool(edited) or params.logprobs is not None

    def draw(self) -> Draw:
        params = self.params
        added = dict(params.logit_bias)
        for token, count in self._counts.items():
            added[token] = (
                added.get(token, 0) - params.presence_penalty - params.frequency_penalty * count
            )
        if self.index < params.min_tokens:
            added |= dict.fromkeys(self.end_tokens, DISCOURAGED)
        allowed = self._grammar.allowed() if self._grammar else None
        edits = (
            Edits(self._seen, params.repetition_penalty, added, allowed)
            if added or self._seen or allowed
            else None
        )
        return Draw((*self.filters, uniform(self.seed, self.index)), edits, params.logprobs)

    def after(self, token: int) -> "Sampler":
        following = object.__new__(Sampler)  # copy.copy would be a tenth of a step's time in Python
        following.params, following.end_tokens = self.params, self.end_tokens
        following.seed, following.index = self.seed, self.index + 1
        following._seen, following._counts = self._seen, self._counts
        following.constrained = self.constrained
        if self._seen and token not in self._seen:
            following._seen = self._seen | {token}
        if self.params.presence_penalty or self.params.frequency_penalty:
            following._counts = self._counts.copy()
            following._counts[token] += 1
        following._grammar = self._grammar and self._grammar.after(token)
        return following

    def without_grammar(self) -> "Sampler":
        """For a sequence that has ended, so that its matchers are freed."""
        return Sampler(self.params, (), self.end_tokens, None)

    def prepare(self, budget: Budget) -> bool:
        """Whether `draw` has no work left on the grammar."""
        return self._grammar is None or self._grammar.prepare(budget)

    def can_draw(self, budget: Budget) -> bool:
        """Whether `draw` would neither wait nor fail."""
        return self._grammar is None or self._grammar.has_mask(budget)

    def forced(self, limit: int, budget: Budget) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        return (
            self.viable(islice(self._grammar.forced(budget), limit), budget)
            if self._grammar
            else []
        )

    def viable(self, drafts: Iterable[int], budget: Budget) -> list[int]:
        """The drafts up to the first that the grammar forbids, or that nothing would follow."""
        drafts = takewhile(lambda token: token not in self.end_tokens, drafts)
        return list(self._grammar.viable(drafts, budget) if self._grammar else drafts)


class SamplingTable:
    """Many samplers' settings, as arrays that advance together."""

    def __init__(self, samplers: Sequence[Sampler]) -> None:
        # The rows of Batch.sampling.
        self.settings = np.array([(*each.filters, 0) for each in samplers], np.float32)
        self._seeds = np.array([[each.seed] for each in samplers], np.uint64)
        self._indices = np.array([[each.index] for each in samplers], np.uint64)
        self._needs_more = np.array([each.needs_more for each in samplers])
        self._uniforms = np.empty((len(samplers), 0))  # made ahead, up to those at the indices

    def rows_with_more(self) -> list[int]:
        rows: list[int] = self._needs_more.nonzero()[0].tolist()
        return rows

    def advance(self, rows: Sequence[int]) -> None:
        """Keeps these rows, and moves them on to their next draw."""
        if len(rows) < len(self.settings):
            self.settings, self._needs_more = self.settings[rows], self._needs_more[rows]
            self._seeds, self._indices = self._seeds[rows], self._indices[rows]
            self._uniforms = self._uniforms[rows]
        if not self._uniforms.size:
            ahead = np.arange(1, 2 + UNIFORMS_AT_ONCE // len(rows), dtype=np.uint64)
            self._uniforms = uniform(self._seeds, self._indices + ahead)
            self._indices += ahead[-1]
        self.settings[:, -1], self._uniforms = self._uniforms[:, 0], self._uniforms[:, 1:]
