"""One step in flight: from the launch of its forward pass to the tokens that it draws.

Overlap: the kernels run beside Python, so the next step's pass can be launched as soon as this one
has drawn. The drawn tokens are copied to its inputs where they lie, before Python reads them.
"""

from collections.abc import Iterator
from typing import NamedTuple

from llamita.kernels.errors import LlamitaError
from llamita.kernels.memory.batch import Chunk
from llamita.model.runner import ForwardPass, Runner, StepResult
from llamita.model.sampling import Draw, Logprobs
from llamita.server.engine.sequence import Sequence

NOT_DRAWN_YET = 0  # a placeholder for the input token of an overlapped step


class Work(NamedTuple):
    """One sequence's rows in a step."""

    sequence: Sequence
    chunk: Chunk

    @classmethod
    def decode(cls, sequence: Sequence, drafts: list[int]) -> "Work":
        """The last token, whose KV is not computed yet, and then the drafts. Each row needs logits."""
        tokens = [sequence.tokens[-1], *drafts]
        return cls(sequence, sequence.chunk(tokens, sequence.computed, len(tokens)))

    @classmethod
    def overlapped(cls, sequence: Sequence) -> "Work":
        """For the token that the step in flight is about to draw."""
        return cls(sequence, sequence.chunk([NOT_DRAWN_YET], len(sequence.tokens), 1))

    @property
    def drafts(self) -> list[int]:
        """Its tokens that the sequence does not have yet. Read this before the step is committed."""
        return list(self.chunk.tokens[len(self.sequence.tokens) - self.chunk.start :])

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


class Outcome(NamedTuple):
    """For each of a work's rows of logits."""

    tokens: list[int]
    logprobs: list[Logprobs | None]


class Step:
    def __init__(self, runner: Runner, batch: list[Work], forward: ForwardPass) -> None:
        self.batch = batch
        # Their rows are computed and then ignored. Only a later pass can reuse their blocks.
        self.dropped: set[Sequence] = set()
        self.failures: dict[Sequence, LlamitaError] = {}  # of their grammars
        self._runner = runner
        self._forward = forward

    @classmethod
    def launch(cls, runner: Runner, batch: list[Work]) -> "Step":
        return cls(runner, batch, runner.launch([work.chunk for work in batch]))

    @property
    def sequences(self) -> list[Sequence]:
        return [work.sequence for work in self.batch if work.sequence not in self.dropped]

    def finish(self, overlap: bool) -> tuple[StepResult, "Step | None"]:
        """Draws its tokens. With `overlap`, also launches the next step for the same sequences."""
        runner = self._runner
        draws = [draw for work in self.batch for draw in self._draws(work)]
        staged = None
        if overlap and not self.dropped:
            next_batch = [Work.overlapped(work.sequence) for work in self.batch]
            staged = runner.stage([work.chunk for work in next_batch])
        read_result = runner.sample(self._forward, draws)
        following = Step(runner, next_batch, runner.launch_staged(staged)) if staged else None
        return read_result(), following

    def outcomes(self, result: StepResult) -> Iterator[tuple[Work, Outcome]]:
        first = 0
        for work in self.batch:
            rows = slice(first, first + work.chunk.logits)
            first = rows.stop
            if work.sequence not in self.dropped:
                yield work, Outcome(result.tokens[rows], result.logprobs[rows])

    def _draws(self, work: Work) -> list[Draw]:
        if work.sequence not in self.dropped:
            try:
                return work.draws()
            except LlamitaError as error:
                self.failures[work.sequence] = error
                self.dropped.add(work.sequence)
        return [Draw()] * work.chunk.logits
