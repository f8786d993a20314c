"""Turns a sequence's parameters and history into the draw for its next token."""

import random
from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from llamita.model.sampling import Draw, Edits, uniform
from llamita.server.engine.params import SamplingParams

if TYPE_CHECKING:
    from llamita.model.text.grammar import Grammar

DISCOURAGED = -1e9  # not infinite, so that a finished schema can still end before min_tokens


class Sampler:
    def __init__(
        self, params: SamplingParams, prompt: Sequence[int], end_tokens: Collection[int], grammar: "Grammar | None"
    ) -> None:
        self._params = params
        self._end_tokens = end_tokens
        self._grammar = grammar
        self._seed = random.getrandbits(64) if params.seed is None else params.seed
        self._seen = set(prompt) if params.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()
        self._penalizes = bool(params.presence_penalty or params.frequency_penalty)
        # Draws for drafted tokens are made before the tokens ahead of them are known.
        self.can_draw_ahead = not (grammar or self._seen or self._penalizes)

    def draw(self, index: int) -> Draw:
        """The draw for output token `index`."""
        params = self._params
        added = dict(params.logit_bias)
        for token, count in self._counts.items():
            added[token] = added.get(token, 0) - params.presence_penalty - params.frequency_penalty * count
        if index < params.min_tokens:
            added |= dict.fromkeys(self._end_tokens, DISCOURAGED)
        allowed = self._grammar.allowed() if self._grammar else None
        edits = Edits(self._seen, params.repetition_penalty, added, allowed) if added or self._seen or allowed else None
        settings = params.temperature, max(params.top_k, 0), params.top_p, params.min_p, uniform(self._seed, index)
        return Draw(settings, edits, params.logprobs)

    def accept(self, token: int) -> None:
        if self._seen:
            self._seen.add(token)
        if self._penalizes:
            self._counts[token] += 1
        if self._grammar:
            self._grammar.advance(token)
