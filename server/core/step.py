"""One step's rows: a token for each sequence that is decoding, and then the segments of drafts and prompts."""

from collections import abc
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamita.kernels.batch import Segment, StepInputs
from llamita.kernels.sampling import COLUMN, RowParams
from llamita.model.runner import PreparedStep, Runner
from llamita.server.core.sequence import Sequence
from llamita.server.core.table import Indices, SequenceTable

# Its RowParams, its longest context, and its sequences' next positions.
Repeat = tuple[NDArray[np.float32], int, NDArray[np.int32]]


class ScheduledSegment(NamedTuple):
    sequence: Sequence
    segment: Segment
    drafts: abc.Sequence[int] = ()  # the segment's last tokens

    @classmethod
    def with_drafts(cls, sequence: Sequence, drafts: list[int]) -> "ScheduledSegment":
        """The last token, whose KV is not computed yet, and then the drafts. Each row needs logits."""
        tokens = [sequence.tokens[-1], *drafts]
        return cls(sequence, sequence.segment(tokens, sequence.computed, len(tokens)), drafts)

    @property
    def end(self) -> int:
        return self.segment.start + len(self.segment.tokens)


class Step:
    def __init__(
        self, table: SequenceTable, indices: Indices, scheduled: list[ScheduledSegment], ahead: bool
    ) -> None:
        """`indices` are those of the decodes. It may be `ahead` of a step that is in flight."""
        self._table, self.indices, self.segments = table, indices, scheduled
        self.decoding = table.at(indices)
        self.sequences = self.decoding + [each.sequence for each in scheduled]
        # Their rows are computed and then ignored. Only a later pass can reuse their blocks.
        self.dropped: set[Sequence] = set()
        self.failures: dict[Sequence, Exception] = {}  # of their grammars
        self.is_launched = False
        decodes = table.decodes(indices, self.decoding, ahead) if self.decoding else None
        self.positions = decodes.positions if decodes else table.positions[indices]
        segments = [each.segment for each in scheduled]
        drafts = [token for each in scheduled for token in each.drafts]
        self.inputs = StepInputs(segments, decodes, self._params(), drafts)
        self.token_count = len(indices) + sum([len(each.tokens) for each in segments])
        self.repeats_left = table.steady_steps(indices) if ahead and not scheduled else 0
        self._repeats: list[Repeat] = []  # once it is a repeat, indexed by `repeats_left`

    def repeat(self) -> "Step":
        """The same sequences, a token further on. Nothing is scheduled or filled in again."""
        step = object.__new__(Step)  # copy.copy takes five times as long
        step.__dict__ = vars(self).copy()
        step._repeats = self._repeats or self._all_repeats()
        step.dropped, step.failures, step.is_launched = set(), {}, False
        step.repeats_left -= 1
        return step

    def stage(self, runner: Runner) -> PreparedStep | None:
        if not self._repeats:
            return runner.stage(self.inputs)
        params, context, _ = self._repeats[self.repeats_left]
        return runner.stage_again(params, context)

    @property
    def kept(self) -> list[Sequence]:
        dropped = self.dropped
        return [s for s in self.sequences if s not in dropped] if dropped else self.sequences

    def mark_launched(self) -> None:
        """Moves its sequences on, so that the next step can be scheduled before this one ends."""
        table, logit_rows = self._table, len(self.decoding)
        if self._repeats:
            table.positions[self.indices] = self._repeats[self.repeats_left][2]
        else:
            table.positions[self.indices] = self.positions + 1
            table.last_logit_row[self.indices] = np.arange(logit_rows)
        for each in self.segments:
            index, logit_rows = each.sequence.index, logit_rows + each.segment.logits
            table.positions[index], table.last_logit_row[index] = each.end, logit_rows - 1
        self.is_launched = True

    def start_clocks(self) -> None:
        for each in self.segments:
            each.sequence.costs.start(cached_tokens=each.segment.start)

    def _all_repeats(self) -> list[Repeat]:
        count = self.repeats_left
        positions = self.positions + np.arange(count, 0, -1, dtype=np.int32)[:, None]
        params = self._table.params(np.tile(self.indices, count), positions.ravel())
        params, ends = params.reshape(*positions.shape, -1), positions + 1
        return list(zip(params, ends.max(axis=1).tolist(), ends, strict=True))

    def _params(self) -> NDArray[np.float32]:
        if not self.segments:
            return self._table.params(self.indices, self.positions)
        indices, positions = self.indices.tolist(), self.positions.tolist()
        for each in self.segments:
            indices += [each.sequence.index] * each.segment.logits
            positions += range(each.end - each.segment.logits, each.end)
        params = self._table.params(np.array(indices, np.intp), np.array(positions, np.int32))
        first, first_draft = len(self.decoding), 0
        for each in self.segments:
            own, sequence = params[first : first + each.segment.logits], each.sequence
            if each.drafts:
                own[:, COLUMN.first_draft], own[:, COLUMN.drafts] = first_draft, range(len(own))
            # Only for a prompt's logprobs: the row at a position scores the prompt's next token.
            elif known := sequence.prompt[each.end - len(own) + 1 : each.end + 1]:
                top = sequence.params.logprobs or 0
                own[: len(known)] = RowParams(scored=True, top_logprobs=top)
                own[: len(known), COLUMN.target] = known
            first, first_draft = first + len(own), first_draft + len(each.drafts)
        return params
