"""Continuous batching. A step schedules, proposes drafts, runs, and commits its tokens.

Overlap: the kernels run beside Python, so the next step is scheduled while this one runs, and launched as soon as this
one has sampled. The sampled tokens are copied to its inputs where they lie, before Python reads them.
"""

import logging
import time
from typing import TYPE_CHECKING

from llamita.model.runner import Runner, StepResult
from llamita.model.tokenizer.text_format import TextFormat
from llamita.server.core.admission import create_sequence, served_context
from llamita.server.core.blocks import BlockPool
from llamita.server.core.commit import Committer
from llamita.server.core.costs import StepCounter
from llamita.server.core.detokenizer import Split
from llamita.server.core.masks import MaskScheduler
from llamita.server.core.params import SamplingParams
from llamita.server.core.penalties import count_tokens
from llamita.server.core.recurrent import RecurrentScheduler
from llamita.server.core.scheduler import Scheduler
from llamita.server.core.sequence import Sequence
from llamita.server.core.speculation.speculator import Speculator
from llamita.server.core.step import ScheduledSegment, Step

if TYPE_CHECKING:
    from llamita.model.grammar.grammar import Grammar

log = logging.getLogger(__name__)

IDLE_SECONDS = 0.001  # while every sequence waits for a slow grammar mask


class EngineCore(StepCounter):
    """Without `text` it takes and gives only token ids. Only `create` is safe on any thread."""

    def __init__(
        self,
        runner: Runner,
        text: TextFormat | None = None,
        prefix_cache: bool = True,
        speculate: bool = True,
        draft: Runner | None = None,
        name: str = "",
    ) -> None:
        super().__init__()
        self.name = name
        self.runner = runner
        self.draft_runner = draft
        self.text = text
        limits = BlockPool(runner.kv.blocks), runner.capacity, served_context(runner), prefix_cache
        self.scheduler = (
            RecurrentScheduler(*limits, runner.kv, text) if runner.kv.slots else Scheduler(*limits)
        )
        self._table = self.scheduler.table
        self.speculator = Speculator(runner, draft, self._table) if speculate else None
        self.in_flight: Step | None = None  # the next step, if the last one launched it
        self._committer = Committer(self.scheduler, self.speculator)
        self._masks = MaskScheduler(self._table)

    def create(
        self,
        prompt: str | list[int],
        params: SamplingParams,
        grammar: "Grammar | None" = None,
        split: Split | None = None,
    ) -> Sequence:
        """Raises RequestError for a request that could never finish."""
        return create_sequence(self.runner, self.text, prompt, params, grammar, split)

    def add(self, sequence: Sequence) -> None:
        self.scheduler.waiting.append(sequence)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def step(self) -> list[Sequence]:
        """Returns the sequences that may have new output or have finished."""
        scheduler = self.scheduler
        cancelled = [each for each in (*scheduler.running, *scheduler.waiting) if each.cancelled]
        for sequence in cancelled:
            self._committer.finish(sequence, "cancelled")
        self._masks.begin_step()  # makes the grammars' masks, within a budget of time
        step, following = self._take_in_flight() or self._schedule(), None
        if not step:
            if self.busy and not cancelled:
                time.sleep(IDLE_SECONDS)
            return cancelled

        sequences = step.kept
        try:
            if not step.is_launched:
                step.start_clocks()  # first, since a launch may do all the work
                self.runner.launch(step.inputs)
                step.mark_launched()
            following = self._schedule_ahead(step)
            result = self._sample(step, following)
        except Exception as error:
            if self.runner.device.fault():
                raise
            sequences = self._fail(sequences, following, error)
        else:
            if following and following.is_launched:
                self.in_flight = following
                following.start_clocks()
            self.count_step(result)
            self._committer.commit(step, result)
        if not self.busy:
            self._take_in_flight()  # which abandons a step that nobody is left to want
        return cancelled + sequences

    def _take_in_flight(self) -> Step | None:
        """That step, with the sequences dropped that have ended since or await a grammar mask."""
        step, self.in_flight = self.in_flight, None
        if not step:
            return None
        step.dropped.update([each for each in step.sequences if each.finish_reason])
        for sequence in step.decoding if self._table.constrained else ():
            if not self._masks.ready(sequence):
                step.dropped.add(sequence)
                self._table.rewind(sequence)
        if len(step.dropped) == len(step.sequences):
            self.runner.abandon()
            return None
        return step

    def _schedule(self) -> Step | None:
        scheduler = self.scheduler
        decodes, scheduled, spare_rows = schedule = scheduler.schedule(self._masks.ready)
        if self.speculator and len(decodes) and spare_rows:
            self._count_tokens()
            if drafts := self.speculator.propose(schedule, scheduler.allocate, self._masks.budget):
                decodes = decodes[[each not in drafts for each in self._table.at(decodes)]]
                scheduled = [
                    *map(ScheduledSegment.with_drafts, drafts, drafts.values()),
                    *scheduled,
                ]
        return scheduler.make_step(decodes, scheduled, False) if len(decodes) or scheduled else None

    def _schedule_ahead(self, step: Step) -> Step | None:
        """The next step, if it can be known but for the tokens that this one samples. Drafts would need those."""
        table, scheduler, speculator = self._table, self.scheduler, self.speculator
        if step.inputs.drafts or not self.runner.asynchronous:
            return None
        if table.constrained:  # one may have to sit the next step out, to await its mask
            sat_out = table.constrained.keys() - step.kept
            if not scheduler.can_rewind or any(each.decoding for each in sat_out):
                return None
        has_all = len(step.sequences) == len(scheduler.running) and not scheduler.waiting
        if step.repeats_left and has_all and not step.dropped:
            has_spare_rows = 2 * len(step.sequences) <= self.runner.capacity.logit_rows
            drafts = speculator and has_spare_rows and speculator.expects_drafts(step.sequences)
            return None if drafts else step.repeat()
        schedule = scheduler.schedule_ahead(self._masks.ready)
        if not schedule or not (len(schedule.decodes) or schedule.prefills):
            return None
        decodes, prefills, spare = schedule
        if speculator and spare and speculator.expects_drafts(table.at(decodes), bool(prefills)):
            return None
        return scheduler.make_step(decodes, prefills, True)

    def _sample(self, step: Step, following: Step | None) -> StepResult:
        self._count_tokens()
        masks = self._masks.masks_for(step)  # and drops a sequence whose grammar fails
        staged = following.stage(self.runner) if following else None
        if following and staged:
            following.mark_launched()
        return self.runner.sample(masks, staged)

    def _fail(
        self, sequences: list[Sequence], following: Step | None, error: Exception
    ) -> list[Sequence]:
        if following and following.is_launched:
            sequences = list(dict.fromkeys(sequences + following.sequences))
        log.exception("A step failed, and with it %d sequences", len(sequences))
        self.runner.abandon()
        for sequence in sequences:
            self._committer.finish(sequence, "error", error)
        return sequences

    def _count_tokens(self) -> None:
        if self._table.penalized:
            count_tokens(self._table, [each for each in (self.runner, self.draft_runner) if each])
