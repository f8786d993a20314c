"""One step's rows: a token for each sequence that is decoding, and then the segments of drafts and prompts."""

from collections import abc
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamita.kernels.batch import Inputs, Segment
from llamita.kernels.errors import LlamitaError
from llamita.kernels.sampling import COLUMN, RowParams
from llamita.model.runner import Prepared, Runner
from llamita.server.core.sequence import Sequence
from llamita.server.core.table import Rows, SequenceTable


class Scheduled(NamedTuple):
    """One sequence's segment."""

    sequence: Sequence
    segment: Segment
    drafts: abc.Sequence[int] = ()  # its last tokens

    @classmethod
    def with_drafts(cls, sequence: Sequence, drafts: list[int]) -> "Scheduled":
        """The last token, whose KV is not computed yet, and then the drafts. Each row needs logits."""
        tokens = [sequence.tokens[-1], *drafts]
        return cls(sequence, sequence.segment(tokens, sequence.computed, len(tokens)), drafts)

    @property
    def end(self) -> int:
        return self.segment.start + len(self.segment.tokens)


class Step:
    def __init__(
        self, table: SequenceTable, rows: Rows, scheduled: list[Scheduled], ahead: bool
    ) -> None:
        """`ahead` of a step that is in flight."""
        self._table, self.rows, self.scheduled = table, rows, scheduled
        self.decoding = table.at(rows)
        self.members = self.decoding + [work.sequence for work in scheduled]
        # Their rows are computed and then ignored. Only a later pass can reuse their blocks.
        self.dropped: set[Sequence] = set()
        self.failures: dict[Sequence, LlamitaError] = {}  # of their grammars
        self.is_launched = False
        decodes = table.decodes(rows, self.decoding, ahead) if self.decoding else None
        self.positions = decodes.positions if decodes else table.positions[rows]
        drafts = [token for work in scheduled for token in work.drafts]
        self.inputs = Inputs([work.segment for work in scheduled], decodes, self._draws(), drafts)
        is_steady = ahead and decodes and not (scheduled or decodes.states)
        self.repeats = table.steady_steps(rows) if is_steady else 0
        self._is_repeat = False

    def repeat(self) -> "Step":
        """The same sequences, a token further on. Nothing is scheduled or filled in again."""
        step = object.__new__(Step)  # copy.copy takes five times as long
        step.__dict__ = vars(self).copy()
        step.dropped, step.failures, step.is_launched = set(), {}, False
        step.positions, step.repeats, step._is_repeat = self.positions + 1, self.repeats - 1, True
        return step

    def stage(self, runner: Runner) -> Prepared | None:
        if self._is_repeat:
            return runner.stage_again(self._draws(), max(self.positions.tolist()) + 1)
        return runner.stage(self.inputs)

    @property
    def sequences(self) -> list[Sequence]:
        dropped = self.dropped
        return [each for each in self.members if each not in dropped] if dropped else self.members

    @property
    def token_count(self) -> int:
        return len(self.decoding) + sum([len(segment.tokens) for segment in self.inputs.segments])

    def launched(self) -> None:
        """Moves its sequences on, so that the next step can be scheduled before this one ends."""
        table, logit_rows = self._table, len(self.decoding)
        table.positions[self.rows] = self.positions + 1
        if not self._is_repeat:
            table.logit_rows[self.rows] = np.arange(logit_rows)
        for work in self.scheduled:
            sequence, logit_rows = work.sequence, logit_rows + work.segment.logits
            table.positions[sequence.row], table.logit_rows[sequence.row] = work.end, logit_rows - 1
            sequence.costs.start(cached_tokens=work.segment.start)
        self.is_launched = True

    def masks(self) -> dict[int, bytes]:
        """By row of logits. After a draft, it is the mask that would follow that token."""
        if not self._table.constrained:
            return {}
        masks = {}
        last_rows: list[tuple[Sequence, int, abc.Sequence[int]]]
        last_rows = [(each, row, ()) for row, each in enumerate(self.decoding)]
        row = len(self.decoding)
        for work in self.scheduled:
            row += work.segment.logits
            if work.end >= len(work.sequence.tokens):
                last_rows.append((work.sequence, row - 1, work.drafts))
        for sequence, last_row, drafts in last_rows:
            if not (grammar := sequence.grammar) or sequence in self.dropped:
                continue
            try:
                masks[last_row - len(drafts)] = grammar.mask()
                for row, token in enumerate(drafts, last_row - len(drafts) + 1):
                    masks[row] = (grammar := grammar.after(token)).mask()
            except LlamitaError as error:
                self.failures[sequence] = error
                self.dropped.add(sequence)
        return masks

    def _draws(self) -> NDArray[np.float32]:
        if not self.scheduled:
            return self._table.draws(self.rows, self.positions)
        rows, positions = self.rows.tolist(), self.positions.tolist()
        for work in self.scheduled:
            rows += [work.sequence.row] * work.segment.logits
            positions += range(work.end - work.segment.logits, work.end)
        draws = self._table.draws(np.array(rows, np.intp), np.array(positions, np.int32))
        first, first_draft = len(self.decoding), 0
        for work in self.scheduled:
            own, sequence = draws[first : first + work.segment.logits], work.sequence
            if work.drafts:
                own[:, COLUMN.first_draft], own[:, COLUMN.drafts] = first_draft, range(len(own))
            # Only when a prompt is scored: the row at a position scores the prompt's next token.
            elif known := sequence.prompt[work.end - len(own) + 1 : work.end + 1]:
                own[: len(known)] = RowParams(
                    scored=True, top_logprobs=sequence.params.logprobs or 0
                )
                own[: len(known), COLUMN.known] = known
            first, first_draft = first + len(own), first_draft + len(work.drafts)
        return draws
