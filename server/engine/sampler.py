"""Turns a sequence's parameters and history into the draw for its next token."""

import random
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import islice, takewhile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamita.model.sampling import Draw, Edits, uniform
from llamita.model.text.grammar.mask_threads import Budget
from llamita.server.engine.params import SamplingParams

if TYPE_CHECKING:
    from llamita.model.text.grammar.grammar import Grammar

DISCOURAGED = -1e9  # not infinite, so that a finished schema can still end before min_tokens


class Sampler:
    """For one position. It never changes, so looking past a draft leaves nothing to undo."""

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
        self.seed = random.getrandbits(64) if params.seed is None else params.seed % 2**64
        self.index = 0  # of the output token
        self._seen = frozenset(prompt if params.repetition_penalty != 1 else ())
        self._counts: Counter[int] = Counter()

    @property
    def constrained(self) -> bool:
        return self._grammar is not None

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
        vars(following).update(vars(self))
        following.index += 1
        if self._seen and token not in self._seen:
            following._seen = self._seen | {token}
        if self.params.presence_penalty or self.params.frequency_penalty:
            following._counts = self._counts.copy()
            following._counts[token] += 1
        if self._grammar:
            following._grammar = self._grammar.after(token)
        return following

    def without_grammar(self) -> "Sampler":
        """For a sequence that has ended, so that its matchers are freed."""
        return Sampler(self.params, (), self.end_tokens, None)

    def prepare(self, budget: Budget) -> bool:
        """Whether `draw` has no work left on the grammar."""
        return self._grammar is None or self._grammar.prepare(budget)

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


class SamplingTable(NamedTuple):
    """Many samplers' settings, as arrays that advance together."""

    filters: NDArray[np.float32]
    seeds: NDArray[np.uint64]
    indices: NDArray[np.uint64]
    needs_more: NDArray[np.bool_]

    @classmethod
    def of(cls, samplers: Sequence[Sampler]) -> "SamplingTable":
        return cls(
            np.array([each.filters for each in samplers], np.float32),
            np.array([each.seed for each in samplers], np.uint64),
            np.array([each.index for each in samplers], np.uint64),
            np.array([each.needs_more for each in samplers]),
        )

    def following(self, rows: Sequence[int]) -> "SamplingTable":
        """For the next token of these rows."""
        kept = self if len(rows) == len(self.seeds) else self._make(each[rows] for each in self)
        return kept._replace(indices=kept.indices + np.uint64(1))

    @property
    def settings(self) -> NDArray[np.float32]:
        """The rows of Batch.sampling."""
        return np.column_stack([self.filters, uniform(self.seeds, self.indices)])

    def rows_with_more(self) -> list[int]:
        rows: list[int] = self.needs_more.nonzero()[0].tolist()
        return rows
