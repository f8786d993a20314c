"""Speculation without a second model: if the last few tokens occurred before, guess what followed them then."""

from weakref import WeakKeyDictionary

from llamita.server.core.sequence import Sequence
from llamita.server.core.speculation.grammar import viable
from llamita.server.core.speculation.proposer import DraftBudget, Drafts, Proposer

# How many tokens to draft, by the length of the match. Up to three are nearly free; more must be likely to pay.
DRAFT_LENGTHS = (0, 0, 1, 2, 3, 3, 3, 3, 4, 5, 5, 5, 7)
LONGEST_MATCH = len(DRAFT_LENGTHS) - 1
TRUST = range(-4, 3)
CHEAP_ROWS = 8  # beyond this a step is bound by arithmetic, and a draft costs as much as a token


class NgramProposer(Proposer):
    def __init__(self) -> None:
        self._lookups: WeakKeyDictionary[Sequence, PromptLookup] = WeakKeyDictionary()

    def propose(self, prefixes: Drafts, budget: DraftBudget) -> Drafts:
        drafts = {}
        for each, prefix in prefixes.items():
            if guesses := self._guess(each, prefix, budget.limit(each), budget.decodes):
                drafts[each] = viable(each, prefix + guesses, budget.masks)[len(prefix) :]
        return drafts

    def expects_to_propose(self, decodes: list[Sequence]) -> bool:
        for each in decodes if 2 * len(decodes) <= CHEAP_ROWS else ():
            if self._guess(each, [], 1, len(decodes)):
                return True
        return False

    def observe(self, sequence: Sequence, proposed: int, accepted: int) -> None:
        self._lookups[sequence].learn(accepted)

    def _guess(self, sequence: Sequence, prefix: list[int], limit: int, decodes: int) -> list[int]:
        limit = min(limit, CHEAP_ROWS // decodes - 1) - len(prefix)
        if limit <= 0:
            return []
        lookup = self._lookups.get(sequence) or self._lookups.setdefault(sequence, PromptLookup())
        tokens = sequence.tokens + prefix if prefix else sequence.tokens
        return lookup.continuation(tokens, limit, decodes - 1)


class PromptLookup:
    def __init__(self) -> None:
        self._history = ""  # a character for each token, so that the search is str.rfind
        self._trust = 0  # added to the length of a match: hits raise it and misses lower it

    def continuation(self, tokens: list[int], limit: int, others: int = 0) -> list[int]:
        """With `others` decodes in the step a spare row costs more, so a match must be longer to earn it."""
        history = self._history[: len(tokens)]
        history = self._history = history + "".join(map(chr, tokens[len(history) :]))
        # A match that is shorter than this earns no draft, and the search would mostly stop sooner.
        shortest = max(DRAFT_LENGTHS.index(1) - self._trust + others, 1)
        length, end = shortest - 1, len(history) - 1  # of the longest match, and of the latest such
        while length < LONGEST_MATCH:
            if (start := history.rfind(history[-length - 1 :], 0, end)) < 0:
                break
            length, end = length + 1, start + length + 1
        if length < shortest:
            return []
        count = min(limit, DRAFT_LENGTHS[min(length + self._trust - others, LONGEST_MATCH)])
        # A short period goes round again.
        return [ord(token) for token in (history[end : end + count] * count)[:count]]

    def learn(self, accepted: int) -> None:
        self._trust = min(max(self._trust + (2 * accepted or -1), TRUST[0]), TRUST[-1])
