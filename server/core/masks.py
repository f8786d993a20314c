"""Divides a step's time for grammars. A sequence whose mask is not made in it sits the step out."""

import time
from collections import abc
from weakref import WeakKeyDictionary

from llamita.kernels.errors import LlamitaError
from llamita.model.grammar.mask_threads import Budget
from llamita.server.core.sequence import Sequence
from llamita.server.core.step import Step
from llamita.server.core.table import SequenceTable

STEP_SECONDS = 0.05  # of CPU
PENALTY = 200  # a mask puts off its sequence's next turn by this many times its cost


class MaskScheduler:
    def __init__(self, table: SequenceTable) -> None:
        self._constrained = table.constrained
        self.budget = Budget(STEP_SECONDS)
        self._turns: WeakKeyDictionary[Sequence, float] = WeakKeyDictionary()

    def begin_step(self) -> None:
        """Makes the cheap masks first."""
        self.budget.seconds = STEP_SECONDS
        for sequence in sorted(self._constrained, key=self._turn_of) if self._constrained else ():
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

    def masks_for(self, step: Step) -> dict[int, bytes]:
        """By row of logits. After a draft, it is the mask that would follow that token."""
        if not self._constrained:
            return {}
        masks = {}
        last_rows: list[tuple[Sequence, int, abc.Sequence[int]]]
        last_rows = [(each, row, ()) for row, each in enumerate(step.decoding)]
        row = len(step.decoding)
        for each in step.segments:
            row += each.segment.logits
            if each.end >= len(each.sequence.tokens):
                last_rows.append((each.sequence, row - 1, each.drafts))
        for sequence, last_row, drafts in last_rows:
            if not (grammar := sequence.grammar) or sequence in step.dropped:
                continue
            try:
                masks[last_row - len(drafts)] = grammar.mask()
                for row, token in enumerate(drafts, last_row - len(drafts) + 1):
                    masks[row] = (grammar := grammar.after(token)).mask()
            except LlamitaError as error:
                step.failures[sequence] = error
                step.dropped.add(sequence)
        return masks
