"""One step in flight: from the launch of its forward pass to the tokens that it draws.

Overlap: the kernels run beside Python, so the next step's pass can be launched as soon as this one
has drawn. The drawn tokens are copied to its inputs where they lie, before Python reads them.
"""

from abc import ABC, abstractmethod
from collections import abc
from collections.abc import Iterator
from typing import NamedTuple

from llamita.kernels.errors import LlamitaError
from llamita.kernels.memory.batch import Chunk, NextTokens
from llamita.kernels.memory.paged import BLOCK
from llamita.model.runner import ForwardPass, Runner, StepResult
from llamita.model.sampling import Draw, Logprobs
from llamita.server.engine.sampler import SamplingTable
from llamita.server.engine.sequence import Sequence

# A sequence, the end of its rows that are no drafts, its drafts, and what each row of logits drew.
Outcome = tuple[Sequence, int, abc.Sequence[int], abc.Iterable[tuple[int, Logprobs | None]]]


class Work(NamedTuple):
    """One sequence's rows in a step."""

    sequence: Sequence
    chunk: Chunk

    @classmethod
    def decode(cls, sequence: Sequence, drafts: list[int]) -> "Work":
        """The last token, whose KV is not computed yet, and then the drafts. Each row needs logits."""
        tokens = [sequence.tokens[-1], *drafts]
        return cls(sequence, sequence.chunk(tokens, sequence.computed, len(tokens)))

    @property
    def drafts(self) -> abc.Sequence[int]:
        """Its tokens that the sequence does not have yet. Read this before the step is committed."""
        return self.chunk.tokens[len(self.sequence.tokens) - self.chunk.start :]

    def draws(self) -> list[Draw]:
        """One for each row of logits. After a draft, it is the draw that would follow that token."""
        sequence, chunk = self.sequence, self.chunk
        end = chunk.start + len(chunk.tokens)
        # Only when a prompt is scored: the row at a position scores the prompt's next token.
        to_score = sequence.prompt[end - chunk.logits + 1 : end + 1]
        draws = [Draw(top_logprobs=sequence.params.logprobs or 0, known=each) for each in to_score]
        if len(draws) < chunk.logits:
            sampler = sequence.sampler
            draws.append(sampler.draw())
            for token in self.drafts:
                sampler = sampler.after(token)
                draws.append(sampler.draw())
        return draws


class Step(ABC):
    def __init__(self, runner: Runner, members: list[Sequence], forward: ForwardPass) -> None:
        self.members = members
        self.rows = int(runner.batch.rows.host[0])
        # Their rows are computed and then ignored. Only a later pass can reuse their blocks.
        self.dropped: set[Sequence] = set()
        self.failures: dict[Sequence, LlamitaError] = {}  # of their grammars
        self._runner = runner
        self._forward = forward

    @property
    def sequences(self) -> list[Sequence]:
        dropped = self.dropped
        return [each for each in self.members if each not in dropped] if dropped else self.members

    @property
    @abstractmethod
    def is_plain_decode(self) -> bool:
        """Whether each member is a stream with one row. After drafts, the next position is not known."""

    def finish(self, going_on: list[Sequence]) -> tuple[StepResult, "Step | None"]:
        """Draws its tokens, and launches the next step for those of its members that are going on."""
        runner, draws, staged = self._runner, self._draws(), None
        if going_on and not self.failures and self._forward.plans.forward.program.asynchronous:
            rows = self._rows_of(going_on)
            table = self._sampling_table()
            table.advance(rows)
            blocks = [each.blocks[len(each.tokens) // BLOCK] for each in going_on]
            states = [each.next_state() for each in going_on] if runner.kv.slots else []
            staged = runner.stage(NextTokens(rows, blocks, table.settings, states))
        result, following = runner.sample(self._forward, draws, staged)
        return result, following and OverlappedStep(runner, going_on, following, table)

    @abstractmethod
    def outcomes(self, result: StepResult) -> Iterator[Outcome]: ...

    @abstractmethod
    def _draws(self) -> dict[int, Draw]:
        """Gives the runner each row's settings, and returns the draws that need more than those."""

    @abstractmethod
    def _sampling_table(self) -> SamplingTable: ...

    def _rows_of(self, some: list[Sequence]) -> abc.Sequence[int]:
        if len(some) == len(self.members):
            return range(len(some))
        wanted = set(some)
        return [row for row, each in enumerate(self.members) if each in wanted]

    def _fail(self, sequence: Sequence, error: LlamitaError) -> None:
        self.failures[sequence] = error
        self.dropped.add(sequence)


class ScheduledStep(Step):
    """Any mix of prompts, streams and drafts."""

    def __init__(self, runner: Runner, batch: list[Work]) -> None:
        forward = runner.launch([work.chunk for work in batch])
        super().__init__(runner, [work.sequence for work in batch], forward)
        self._batch = batch

    @property
    def is_plain_decode(self) -> bool:
        return self.rows == len(self.members) and all(each.decoding for each in self.members)

    def outcomes(self, result: StepResult) -> Iterator[Outcome]:
        drawn, first = list(zip(result.tokens, result.logprobs, strict=True)), 0
        for work in self._batch:
            sequence, chunk = work
            if sequence not in self.dropped:
                drafts = work.drafts
                end = chunk.start + len(chunk.tokens) - len(drafts)
                yield sequence, end, drafts, drawn[first : first + chunk.logits]
            first += chunk.logits

    def _draws(self) -> dict[int, Draw]:
        draws: list[Draw] = []
        for work in self._batch:
            try:
                draws += work.draws()
            except LlamitaError as error:
                self._fail(work.sequence, error)
                draws += [Draw()] * work.chunk.logits
        return self._runner.set_draws(draws)

    def _sampling_table(self) -> SamplingTable:
        return SamplingTable([each.sampler for each in self.members])


class OverlappedStep(Step):
    """A row for each stream. Its batch is the last step's, advanced as arrays."""

    is_plain_decode = True

    def __init__(
        self, runner: Runner, streams: list[Sequence], forward: ForwardPass, table: SamplingTable
    ) -> None:
        super().__init__(runner, streams, forward)
        self._table = table

    def outcomes(self, result: StepResult) -> Iterator[Outcome]:
        for sequence, token, logprobs in zip(self.members, *result[:2], strict=True):
            if sequence not in self.dropped:
                yield sequence, sequence.computed + 1, (), ((token, logprobs),)

    def _draws(self) -> dict[int, Draw]:
        draws = {}
        for row in self._table.rows_with_more():
            if (sequence := self.members[row]) not in self.dropped:
                try:
                    draws[row] = sequence.sampler.draw()
                except LlamitaError as error:
                    self._fail(sequence, error)
        return draws

    def _sampling_table(self) -> SamplingTable:
        return self._table
