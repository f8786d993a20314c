"""FairShare a step's time for grammars. A sequence whose mask is not made in it sits the step out."""

import time
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from llamita.model.grammar.mask_threads import Budget
from llamita.server.core.sequence import Sequence

STEP_SECONDS = 0.05  # of CPU
PENALTY = 200  # a mask puts off its sequence's next turn by this many times its cost


class MaskScheduler:
    def __init__(self) -> None:
        self.budget = Budget(STEP_SECONDS)
        self._turns: WeakKeyDictionary[Sequence, float] = WeakKeyDictionary()

    def begin_step(self, constrained: Iterable[Sequence]) -> None:
        """Makes the cheap masks first."""
        self.budget.seconds = STEP_SECONDS
        for sequence in sorted(constrained, key=self._turn_of):
            self.ready(sequence)

    def _turn_of(self, sequence: Sequence) -> float:
        return self._turns.get(sequence, 0)

    def ready(self, sequence: Sequence) -> bool:
        if not sequence.grammar:
            return True
        before = self.budget.seconds
        is_ready = sequence.grammar.prepare(self.budget)
        if cost := before - self.budget.seconds:
            self._turns[sequence] = time.monotonic() + PENALTY * cost
        return is_ready
