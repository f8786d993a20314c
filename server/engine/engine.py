"""Continuous batching. A step schedules, proposes drafts, runs, and commits its tokens."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from llamita.kernels.memory.paged import blocks_for
from llamita.model.runner import Runner, StepResult
from llamita.model.text.format import TextFormat
from llamita.server.engine.admission import create_sequence
from llamita.server.engine.blocks import BlockPool
from llamita.server.engine.detokenizer import Split
from llamita.server.engine.masks import Masks
from llamita.server.engine.params import RequestError, SamplingParams
from llamita.server.engine.scheduler import Scheduler
from llamita.server.engine.sequence import Sequence
from llamita.server.engine.speculation.speculator import Speculator
from llamita.server.engine.states import States
from llamita.server.engine.step import Outcome, ScheduledStep, Step, Work

if TYPE_CHECKING:
    from llamita.model.text.grammar.grammar import Grammar
    from llamita.server.settings import Settings

log = logging.getLogger(__name__)

IDLE_SECONDS = 0.001  # while every sequence waits for a slow grammar mask


class Engine:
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
        self.scheduler = Scheduler(BlockPool(kv.blocks), runner.capacity, prefix_cache, states)
        self.speculator = Speculator(runner, draft) if speculate else None
        self.in_flight: Step | None = None  # the next step, if the last one launched it
        self.steps: Counter[tuple[str, str]] = Counter()  # by op and backend
        self.activation_peak_bytes = 0
        self._masks = Masks()
        self._running = threading.Lock()

    @classmethod
    def load(cls, settings: "Settings | None" = None) -> "Engine":
        from llamita.server.loading import load_engine  # which imports this module

        return load_engine(settings)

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
        changed = [each for each in self.scheduler.sequences() if each.cancelled]
        for sequence in changed:
            self._finish(sequence, "cancelled")
        self._masks.begin_step(self.scheduler.running)

        step = self._resume()
        batch = [] if step else self._plan()
        sequences = step.sequences if step else [work.sequence for work in batch]
        if not sequences:
            if self.busy and not changed:
                time.sleep(IDLE_SECONDS)
            return changed

        try:
            step = step or ScheduledStep(self.runner, batch)
            result, self.in_flight = step.finish(self._going_on(step))
        except Exception as error:
            if self.runner.device.fault():
                raise
            log.exception("A step failed, and with it %d sequences", len(sequences))
            self.runner.abandon()
            for sequence in sequences:
                self._finish(sequence, "error", error)
        else:
            self._commit(step, result)
        if not self.busy:
            self._resume()  # which abandons a step that nobody is left to want
        return changed + sequences

    def _resume(self) -> Step | None:
        """The step in flight, without the sequences that have ended since or await a grammar mask."""
        step, self.in_flight = self.in_flight, None
        if not step:
            return None
        ready = self._masks.ready
        for sequence in step.sequences:
            if sequence.finish_reason or (sequence.sampler.constrained and not ready(sequence)):
                step.dropped.add(sequence)
        if not step.sequences:
            self.runner.abandon()
            return None
        return step

    def _plan(self) -> list[Work]:
        schedule = self.scheduler.schedule(self._masks.ready)
        drafts = {}
        if self.speculator and schedule.streams:
            drafts = self.speculator.propose(schedule, self.scheduler.reserve, self._masks.budget)
        decodes = [Work.decode(each, drafts.get(each, [])) for each in schedule.streams]
        return decodes + schedule.prefills

    def _going_on(self, step: Step) -> list[Sequence]:
        """The next step's streams, if it is already known but for the token that each draws now."""
        streams = step.sequences
        if not step.is_plain_decode or (
            self.speculator and self.speculator.expects_drafts(streams)
        ):
            return []
        return self.scheduler.would_repeat(streams)

    def _commit(self, step: Step, result: StepResult) -> None:
        self.steps.update((op, name) for op, names in result.backends.items() for name in names)
        self.activation_peak_bytes = max(self.activation_peak_bytes, result.activation_bytes)
        for sequence, error in step.failures.items():
            self._finish(sequence, "error", RequestError(str(error), "response_format"))
        for outcome in step.outcomes(result):
            sequence, end, drafts, _ = outcome
            phase = "decode" if sequence.decoding else "prefill"
            # Without any block that it holds for the next step.
            blocks = blocks_for(end + len(drafts) if drafts else len(sequence.tokens))
            sequence.costs.add_step(phase, blocks, result)
            try:
                self._accept(outcome)
            except FloatingPointError as error:
                self._finish(sequence, "error", error)
        if self.speculator:
            self.speculator.after_step(step.sequences, step.rows, result.seconds)

    def _accept(self, outcome: Outcome) -> None:
        """A draft is accepted only if it is the very token that the row before it drew.

        At the first that is not, the drawn token takes its place and the later rows are ignored.
        Their KV lies past `computed`, so nothing reads it until it is written over.
        """
        sequence, before_drafts, drafts, drawn = outcome
        accepted, reason = 0, None
        for token, logprobs in drawn:
            if token < 0:
                raise FloatingPointError("the model's logits are NaN or infinite")
            if sequence.scoring:
                assert logprobs
                sequence.prompt_logprobs.append(logprobs)
                continue
            reason = sequence.append(token, logprobs)
            if reason or accepted == len(drafts) or token != drafts[accepted]:
                break
            accepted += 1
        if self.speculator and drafts:
            self.speculator.observe(sequence, len(drafts), accepted)
        self.scheduler.advance(sequence, before_drafts + accepted)
        if reason:
            self._finish(sequence, reason)

    def _finish(self, sequence: Sequence, reason: str, error: Exception | None = None) -> None:
        model_failed = error is not None and not isinstance(error, RequestError)
        self.scheduler.remove(sequence, trust_kv=not model_failed)
        sequence.finish(reason, error)

    def generate(self, prompt: str | list[int], params: SamplingParams | None = None) -> Sequence:
        return self.run([self.create(prompt, params or SamplingParams())])[0]

    def run(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """Runs them together to their ends. Raises the first error, if any failed."""
        sequences = list(sequences)

        def run_until_idle() -> None:
            with self._running:
                self.scheduler.waiting += sequences
                while self.busy:
                    self.step()

        # On a thread of its own, so that Ctrl-C cannot land in the middle of a step.
        with ThreadPoolExecutor(1, "llamita-engine") as thread:
            try:
                thread.submit(run_until_idle).result()
            finally:
                for sequence in sequences:
                    sequence.cancelled = not sequence.finish_reason
        for sequence in sequences:
            if sequence.error:
                raise sequence.error
        return sequences
