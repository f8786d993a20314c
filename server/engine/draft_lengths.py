"""How many guesses to ask of the draft model: those that give the most tokens a second, as measured so far."""

from collections import Counter, deque
from statistics import median_low
from typing import TypeVar

Key = TypeVar("Key")

LONGEST_DRAFT = 8
LEAST_GAIN = 1.05  # over no guesses at all, since both costs are noisy
SAMPLES, STALE_STEPS = 5, 256  # for each number of rows: how many times are kept, and for how long
HOPE, HOPE_WEIGHT = 0.6, 2  # the acceptance that a stream starts with, and how many guesses that counts for
KEPT_BY_STEP, KEPT_BY_TOKEN = 0.93, 0.995  # of the evidence. It fades even without guesses, so they are tried again


class Acceptance:
    """The chance that one stream's guess stands, if those before it did."""

    def __init__(self) -> None:
        self._hits = self._trials = 0.0
        self._outputs = 0  # at the last guess

    def rate(self, outputs: int) -> float:
        kept = KEPT_BY_TOKEN ** (outputs - self._outputs)
        return (self._hits * kept + HOPE * HOPE_WEIGHT) / (self._trials * kept + HOPE_WEIGHT)

    def learn(self, accepted: int, guessed: int, outputs: int) -> None:
        kept = KEPT_BY_STEP * KEPT_BY_TOKEN ** (outputs - self._outputs)
        self._hits, self._trials = self._hits * kept + accepted, self._trials * kept + min(accepted + 1, guessed)
        self._outputs = outputs


class StepTimes:
    """What a model's steps take, by their rows."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[float]] = {}
        self._last_step: dict[int, int] = {}
        self._steps = 0

    def add(self, rows: int, seconds: float) -> None:
        self._samples.setdefault(rows, deque(maxlen=SAMPLES)).append(seconds)
        self._last_step[rows] = self._steps = self._steps + 1
        for stale in [each for each, step in self._last_step.items() if step < self._steps - STALE_STEPS]:
            del self._samples[stale], self._last_step[stale]

    def __call__(self, rows: int) -> float:
        """Where nothing is known, the least that is possible, so that it gets tried if it might pay.

        More rows take no less time, and fewer no less for each.
        """
        below = max((each for each in self._samples if each <= rows), default=None)
        above = min((each for each in self._samples if each >= rows), default=None)
        return max(
            (median_low(self._samples[each]) * min(rows / each, 1) for each in (below, above) if each), default=0
        )


class DraftLengths:
    def __init__(self) -> None:
        self.target, self.draft = StepTimes(), StepTimes()

    def choose(self, hopes: dict[Key, tuple[float, int]], rows: int) -> dict[Key, int]:
        """`hopes` has each stream's acceptance and its most guesses. Guesses join the step, the likeliest first."""
        guesses = [
            (rate**depth, depth, stream)
            for stream, (rate, limit) in hopes.items()
            for depth in range(1, min(limit, LONGEST_DRAFT) + 1)
        ]
        guesses.sort(key=lambda guess: -guess[0])
        tokens, drafting, widths = float(rows), 0.0, Counter[int]()
        best, best_count = self.target(rows) / rows / LEAST_GAIN, 0  # in seconds a token
        for count, (chance, depth, _) in enumerate(guesses, 1):
            drafting += self.draft(widths[depth] + 1) - self.draft(widths[depth])
            widths[depth] += 1
            tokens += chance
            if (cost := (self.target(rows + count) + drafting) / tokens) < best:
                best, best_count = cost, count
        return Counter(stream for _, _, stream in guesses[:best_count])
