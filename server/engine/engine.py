"""Continuous batching: each step runs what the scheduler chose and hands the tokens back to their sequences.

While streams decode, the next step's forward pass begins before that, so Python's work is done beside the kernels'.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import TYPE_CHECKING

from llamita.kernels.errors import LlamitaError
from llamita.model.runner import Runner, StepResult
from llamita.model.sampling import Draw
from llamita.model.text.format import TextFormat
from llamita.server.engine.blocks import BlockPool
from llamita.server.engine.checks import check_in_vocabulary, output_limit, prompt_tokens
from llamita.server.engine.detokenizer import Split
from llamita.server.engine.draft_model import DraftModel
from llamita.server.engine.params import RequestError, SamplingParams
from llamita.server.engine.scheduler import Scheduler
from llamita.server.engine.sequence import Sequence
from llamita.server.engine.work import Work
from llamita.server.settings import Settings

if TYPE_CHECKING:
    from llamita.model.text.grammar.grammar import Grammar

log = logging.getLogger(__name__)

IDLE_SECONDS = 0.001  # while every sequence waits for a slow mask


class Engine:
    """Without a TextFormat it takes and gives only token ids. `create` is safe on any thread; the rest is for one."""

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
        self.text = text
        self.draft_runner = draft
        self._draft = DraftModel(draft, runner) if draft else None
        self.scheduler = Scheduler(BlockPool(runner.kv.blocks), runner.capacity, prefix_cache, speculate, self._draft)
        self.steps: Counter[tuple[str, str]] = Counter()  # by kind and backend
        self.activation_peak_bytes = 0
        self._running = threading.Lock()
        self._ahead: list[Work] = []  # the next step, which the runner may have begun

    @classmethod
    def load(cls, settings: Settings | None = None) -> "Engine":
        from llamita.server.loading import load_engine  # which imports this module

        return load_engine(settings or Settings())

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def generate(self, prompt: str | list[int], params: SamplingParams | None = None) -> Sequence:
        return self.run([self.create(prompt, params or SamplingParams())])[0]

    def run(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """Runs them together to their ends. Raises the first error, if any failed."""
        sequences = list(sequences)
        with self._running:  # a run that was interrupted twice may still be ending
            self.scheduler.waiting += sequences
        # On a thread of its own, so that Ctrl-C cannot land in the middle of a step.
        with ThreadPoolExecutor(1, "llamita-engine") as thread:
            try:
                thread.submit(self._run_until_idle).result()
            finally:
                for sequence in sequences:
                    sequence.cancelled = not sequence.finish_reason
        for sequence in sequences:
            if sequence.error:
                raise sequence.error
        return sequences

    def _run_until_idle(self) -> None:
        with self._running:
            while self.busy:
                self.step()

    def create(
        self,
        prompt: str | list[int],
        params: SamplingParams,
        grammar: "Grammar | None" = None,
        split: Split | None = None,
    ) -> Sequence:
        """Raises RequestError for a request that could never finish."""
        text = self.text
        prompt = prompt_tokens(prompt, text)
        max_tokens = output_limit(len(prompt), params, self.runner)
        self.check_tokens(prompt, "prompt")
        self.check_tokens(params.logit_bias, "logit_bias")
        self.check_tokens(params.stop_token_ids, "stop_token_ids")
        ends = set(params.stop_token_ids)
        if text and (grammar or not params.ignore_eos):  # a finished schema allows nothing else
            ends |= {token for token in text.end_tokens if 0 <= token < self.runner.config.vocab}
        return Sequence(
            prompt, params, max_tokens, ends, text.tokenizer if text else None, grammar and grammar.copy(), split
        )

    def check_tokens(self, tokens: Iterable[int], name: str) -> None:
        check_in_vocabulary(tokens, name, self.runner.config.vocab)

    def add(self, sequence: Sequence) -> None:
        self.scheduler.waiting.append(sequence)

    def step(self) -> list[Sequence]:
        """Returns the sequences that may have new output or have finished."""
        changed = [each for each in (*self.scheduler.running, *self.scheduler.waiting) if each.cancelled]
        for sequence in changed:
            self._finish(sequence, "cancelled")

        batch, self._ahead = self._ahead, []
        wanted = self.scheduler.still_wanted(batch) if self.runner.under_way else set()
        if not (begun := bool(wanted)):
            self.runner.abandon()
            batch = self.scheduler.schedule()
            wanted = {work.sequence for work in batch}
        changed += (work.sequence for work in batch if work.sequence in wanted)
        if batch:
            self._run_batch(batch, wanted, begun)
        elif self.busy and not changed:
            time.sleep(IDLE_SECONDS)
        if not self.busy:
            self.runner.abandon()
        return changed

    def _run_batch(self, batch: list[Work], wanted: set[Sequence], begun: bool) -> None:
        """The rows of a sequence that is not wanted are computed, and then nobody looks at them."""
        try:
            if not begun:
                self.runner.start([work.chunk for work in batch])
            draws = [draw for work in batch for draw in self._draws(work, wanted)]
            ahead = self.scheduler.ahead(batch) if len(wanted) == len(batch) else []
            result = self.runner.finish(draws, [work.chunk for work in ahead])
        except Exception as error:
            if self.runner.device.fault():
                raise
            log.exception("A step failed, and with it %d sequences", len(wanted))
            for sequence in wanted:
                self._finish(sequence, "error", error)
            return
        self._ahead = ahead
        self.steps.update((kind, name) for kind, names in result.backends.items() for name in names)
        self.activation_peak_bytes = max(self.activation_peak_bytes, result.activation_bytes)
        for work, first_row in zip(batch, accumulate((work.chunk.logits for work in batch), initial=0), strict=False):
            if work.sequence in wanted:
                self._take(work, result, first_row)
        if self._draft:
            self._draft.learn(batch, result.seconds)

    def _draws(self, work: Work, wanted: set[Sequence]) -> list[Draw]:
        try:
            if work.sequence in wanted:
                return work.draws()
        except LlamitaError as error:  # its schema outgrew the matcher's limits
            self._finish(work.sequence, "error", RequestError(str(error), "response_format"))
            wanted.remove(work.sequence)
        return [Draw()] * work.chunk.logits

    def _take(self, work: Work, result: StepResult, first_row: int) -> None:
        try:
            computed, reason = work.take(result, first_row)
        except FloatingPointError as error:
            return self._finish(work.sequence, "error", error)
        self.scheduler.advance(work.sequence, computed)
        if reason:
            self._finish(work.sequence, reason)

    def _finish(self, sequence: Sequence, reason: str, error: Exception | None = None) -> None:
        self.scheduler.remove(sequence, trust_kv=error is None)
        sequence.sampler = sequence.sampler.without_grammar()
        sequence.error = error
        sequence.finish_reason = reason
