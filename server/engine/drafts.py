"""Speculation without a second model: if the last few tokens occurred before, guess what followed them then."""

from collections.abc import Sequence

# How many tokens to draft, by the length of the match. Up to three are nearly free; more must be likely to pay.
DRAFT_LENGTHS = (0, 0, 1, 2, 3, 3, 3, 3, 4, 5, 5, 5, 7)
LONGEST_MATCH = len(DRAFT_LENGTHS) - 1
TRUST = range(-4, 3)


class Drafter:
    def __init__(self) -> None:
        self._history = ""  # a character for each token, so that the search is str.rfind
        self._trust = 0  # added to the length of a match: hits raise it and misses lower it

    def propose(self, tokens: Sequence[int], limit: int, others: int = 0) -> list[int]:
        """With `others` streams in the step a spare row costs more, so a match must be longer to earn it."""
        history = self._history = self._history[: len(tokens)] + "".join(map(chr, tokens[len(self._history) :]))
        length, end = 0, len(history) - 1  # of the longest match, and of the latest among those
        while length < LONGEST_MATCH and (start := history.rfind(history[-length - 1 :], 0, end)) >= 0:
            length, end = length + 1, start + length + 1
        count = min(limit, DRAFT_LENGTHS[min(max(length + self._trust - others, 0), LONGEST_MATCH)]) if length else 0
        return [ord(token) for token in (history[end : end + count] * count)[:count]]  # a short period goes round again

    def learn(self, accepted: int) -> None:
        self._trust = min(max(self._trust + (2 * accepted or -1), TRUST[0]), TRUST[-1])
