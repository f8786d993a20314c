"""Speculation without a second model: if the last few tokens occurred before, guess what followed them then."""

from collections.abc import Sequence

MATCH_LENGTHS = (8, 5, 3, 2)  # a longer match is a better guess, and earns a longer draft
MAX_PAUSE = 16


class Drafter:
    def __init__(self) -> None:
        self._history = ""  # a character for each token, so that the search is str.rfind
        self._pause = 0
        self._misses = 0
        self._streak = 0

    def propose(self, tokens: Sequence[int], limit: int) -> list[int]:
        self._history += "".join(map(chr, tokens[len(self._history) :]))
        self._pause -= 1
        history = self._history
        for length in MATCH_LENGTHS:
            if self._pause >= 0 and length < MATCH_LENGTHS[0]:
                break
            start = history.rfind(history[-length:], 0, -1) if len(history) > length else -1
            if start >= 0:
                count = min(limit, length - 1 + self._streak)
                following = history[start + length : start + length + count]
                return [ord(token) for token in (following * count)[:count]]  # a short period goes round again
        return []

    def learn(self, drafted: int, accepted: int) -> None:
        """Hits lengthen the next draft. Misses in a row make it ignore short matches for longer and longer."""
        self._streak = self._streak + accepted if accepted == drafted else 0
        self._misses = 0 if accepted else self._misses + 1
        self._pause = min(2**self._misses - 2, MAX_PAUSE)
