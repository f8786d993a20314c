"""How many guesses to ask of the draft model: those that give the most tokens a second, as measured so far."""

from collections import Counter, deque
from statistics import median
from typing import TypeVar

import numpy as np

Key = TypeVar("Key")

LONGEST_DRAFT = 8
LEAST_GAIN = 1.2  # over no guesses at all. Times are noisy, and the best of many estimates is a flattering one
SAMPLES, STALE_STEPS = 5, 256  # for each number of rows: how many times are kept, and for how long
# The acceptance rate before any evidence, and how many guesses that counts for.
PRIOR, PRIOR_WEIGHT = 0.6, 2
# The evidence fades even without guesses, so they are tried again.
KEPT_BY_GUESS, KEPT_BY_TICK = 0.93, 0.995


class AcceptanceRate:
    """The chance that a guess is accepted, if those before it were. `now` counts tokens or steps."""

    def __init__(self) -> None:
        self._hits = self._trials = 0.0
        self._last_guess = 0

    def rate(self, now: int, prior: float = PRIOR) -> float:
        kept = KEPT_BY_TICK ** (now - self._last_guess)
        return (self._hits * kept + prior * PRIOR_WEIGHT) / (self._trials * kept + PRIOR_WEIGHT)

    def learn(self, accepted: int, guessed: int, now: int) -> None:
        kept = KEPT_BY_GUESS * KEPT_BY_TICK ** (now - self._last_guess)
        self._hits = self._hits * kept + accepted
        self._trials = self._trials * kept + min(accepted + 1, guessed)
        self._last_guess = now


class StepTimes:
    """What a model's steps take, by their rows."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[float]] = {}
        self._last_step: dict[int, int] = {}
        self.steps = 0

    def add(self, rows: int, seconds: float) -> None:
        self._samples.setdefault(rows, deque(maxlen=SAMPLES)).append(seconds)
        self._last_step[rows] = self.steps = self.steps + 1
        for stale in [
            each for each, step in self._last_step.items() if step < self.steps - STALE_STEPS
        ]:
            del self._samples[stale], self._last_step[stale]

    def table(self, most: int) -> list[float]:
        """For 0 to `most` rows. More rows never take less time.

        One that is not known takes the least that its neighbours allow, so that it gets tried: the time of the one
        below, or its share of the one above. Beyond the known, one doubling is free.
        """
        known = sorted(self._samples)
        if not known:
            return [0.0] * (most + 1)
        counts, times = np.arange(most + 1), np.zeros(most + 1)
        for rows in known:
            share = np.minimum(counts / rows, 1)
            last = median(self._samples[rows])
            times = np.maximum(times, last * share)
        beyond: list[float] = np.maximum(times, last * counts / (2 * rows)).tolist()
        return beyond


class DraftLengths:
    def __init__(self) -> None:
        self.target, self.draft = StepTimes(), StepTimes()

    def choose(self, rates: dict[Key, tuple[float, int]], rows: int) -> dict[Key, int]:
        """`rates` has each sequence's acceptance rate and its most guesses.

        Guesses join the step, the likeliest first.
        """
        guesses = [
            (rate**depth, depth, sequence)
            for sequence, (rate, limit) in rates.items()
            for depth in range(1, min(limit, LONGEST_DRAFT) + 1)
        ]
        if not guesses:
            return {}
        guesses.sort(key=lambda guess: -guess[0])
        target, draft = self.target.table(rows + len(guesses)), self.draft.table(len(rates))
        tokens, drafting, widths = float(rows), 0.0, Counter[int]()
        best, best_count = target[rows] / rows / LEAST_GAIN, 0  # in seconds a token
        for count, (chance, depth, _) in enumerate(guesses, 1):
            drafting += draft[widths[depth] + 1] - draft[widths[depth]]
            widths[depth] += 1
            tokens += chance
            if (cost := (target[rows + count] + drafting) / tokens) < best:
                best, best_count = cost, count
        return Counter(sequence for _, _, sequence in guesses[:best_count])
