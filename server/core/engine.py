"""Continuous batching. A step schedules, proposes drafts, runs, and commits its tokens.

Overlap: the kernels run beside Python, so the next step is scheduled while this one runs, and launched as soon as this
one has drawn. The drawn tokens are copied to its inputs where they lie, before Python reads them.
"""

import logging
import time
from collections import Counter
from typing import TYPE_CHECKING

from llamita.model.runner import Runner, StepResult
from llamita.model.tokenizer.text_format import TextFormat
from llamita.server.core.admission import create_sequence, served_context
from llamita.server.core.blocks import BlockPool
from llamita.server.core.commit import Committer
from llamita.server.core.detokenizer import Split
from llamita.server.core.masks import MaskScheduler
from llamita.server.core.params import SamplingParams
from llamita.server.core.penalties import count_tokens
from llamita.server.core.scheduler import Scheduler
from llamita.server.core.sequence import Sequence
from llamita.server.core.speculation.speculator import Speculator
from llamita.server.core.states import States
from llamita.server.core.step import Scheduled, Step

if TYPE_CHECKING:
    from llamita.model.grammar.grammar import Grammar

log = logging.getLogger(__name__)

IDLE_SECONDS = 0.001  # while every sequence waits for a slow grammar mask


class EngineCore:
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
        self.name = name
        self.runner = runner
        self.draft_runner = draft
        self.text = text
        kv, ends = runner.kv, text.end_tokens if text else ()
        states = States(kv.slots, kv.has_small_states, prefix_cache, ends)
        pool, context = BlockPool(kv.blocks), served_context(runner)
        self.scheduler = Scheduler(pool, runner.capacity, context, prefix_cache, states)
        self._table = self.scheduler.table
        self.speculator = Speculator(runner, draft, self._table) if speculate else None
        self.in_flight: Step | None = None  # the next step, if the last one launched it
        self.steps: Counter[tuple[str, str]] = Counter()  # by op and backend
        self.activation_peak_bytes = 0
        self._committer = Committer(self.scheduler, self.speculator)
        self._masks = MaskScheduler()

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
        changed = [each for each in (*scheduler.running, *scheduler.waiting) if each.cancelled]
        for sequence in changed:
            self._committer.finish(sequence, "cancelled")
        self._masks.begin_step(self._table.constrained)
        step, following = self._resume() or self._plan(), None
        if not step:
            if self.busy and not changed:
                time.sleep(IDLE_SECONDS)
            return changed

        sequences = step.sequences
        try:
            if not step.is_launched:
                self.runner.launch(step.inputs)
                step.launched()
            following = self._plan_ahead(step)
            result = self._sample(step, following)
        except Exception as error:
            if self.runner.device.fault():
                raise
            if following and following.is_launched:
                sequences = list(dict.fromkeys(sequences + following.members))
            log.exception("A step failed, and with it %d sequences", len(sequences))
            self.runner.abandon()
            for sequence in sequences:
                self._committer.finish(sequence, "error", error)
        else:
            self.in_flight = following if following and following.is_launched else None
            self._count_step(result)
            self._committer.commit(step, result)
        if not self.busy:
            self._resume()  # which abandons a step that nobody is left to want
        return changed + sequences

    def _resume(self) -> Step | None:
        """The step in flight, without the sequences that have ended since or await a grammar mask."""
        step, self.in_flight = self.in_flight, None
        if not step:
            return None
        step.dropped.update([each for each in step.members if each.finish_reason])
        for sequence in step.decoding if self._table.constrained else ():
            if not self._masks.ready(sequence):
                step.dropped.add(sequence)
                self._table.rewind(sequence)
        if len(step.dropped) == len(step.members):
            self.runner.abandon()
            return None
        return step

    def _plan(self) -> Step | None:
        table, schedule = self._table, self.scheduler.schedule(self._masks.ready)
        rows, scheduled = schedule.streams, schedule.prefills
        if self.speculator and len(rows) and schedule.spare_rows:
            self._count_tokens()
            drafts = self.speculator.propose(schedule, self.scheduler.reserve, self._masks.budget)
            if drafts:
                rows = rows[[each not in drafts for each in table.at(rows)]]
                scheduled = [*map(Scheduled.with_drafts, drafts, drafts.values()), *scheduled]
        return Step(table, rows, scheduled, ahead=False) if len(rows) or scheduled else None

    def _plan_ahead(self, step: Step) -> Step | None:
        """The next step, if it can be known but for the token that each stream draws now."""
        table = self._table
        if step.inputs.drafts or not self.runner.asynchronous:
            return None
        if table.constrained:
            # One that awaited its mask in the next step could not take its state back.
            sat_out = table.constrained.keys() - step.sequences
            if self.runner.kv.slots or any(each.decoding for each in sat_out):
                return None
        scheduler, speculator = self.scheduler, self.speculator
        is_all = len(step.members) == len(scheduler.running) and not scheduler.waiting
        if step.repeats and is_all and not step.dropped:
            is_full = 2 * len(step.members) > self.runner.capacity.logit_rows
            drafts = speculator and not is_full and speculator.expects_drafts(step.members)
            return None if drafts else step.repeat()
        schedule = scheduler.schedule_ahead(self._masks.ready)
        if not schedule or not (len(schedule.streams) or schedule.prefills):
            return None
        rows, prefills, spare_rows = schedule
        if speculator and spare_rows and speculator.expects_drafts(table.at(rows), bool(prefills)):
            return None
        return Step(table, rows, prefills, ahead=True)

    def _sample(self, step: Step, following: Step | None) -> StepResult:
        self._count_tokens()
        masks, staged = step.masks(), following.stage(self.runner) if following else None
        if following and staged:
            following.launched()
        return self.runner.sample(masks, staged)

    def _count_tokens(self) -> None:
        if self._table.penalized:
            count_tokens(self._table, [each for each in (self.runner, self.draft_runner) if each])

    def _count_step(self, result: StepResult) -> None:
        for kind, names in result.backends.items():
            for name in names:
                self.steps[kind, name] += 1
        self.activation_peak_bytes = max(self.activation_peak_bytes, result.activation_bytes)
